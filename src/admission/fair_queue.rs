//! Who is next: backend time is shared fairly between groups of clients, and within a group between tiers of shapes.
//!
//! Each group and each lane has a clock that runs with the backend time that it is given, and the one that is furthest
//! behind goes first. Within a lane it is first come, first served, until the group's clients start giving up.

use std::collections::VecDeque;
use std::time::Instant;

use super::loads::TIERS;
use super::patience::Patience;
use super::{Demand, OnOverload};

/// Past this many, applications share groups.
const MAX_GROUPS: usize = 64;
/// How far into a lane the queue looks for a request whose shape has room.
const LOOK_AHEAD: usize = 64;

pub struct Queued<W> {
    pub demand: Demand,
    pub waiter: W,
    /// It is left to wait although it looks hopeless.
    pub is_scout: bool,
}

pub struct Lane<W> {
    pub queue: VecDeque<Queued<W>>,
    clock: f64,
}

/// The clients of one class and one application.
pub struct Group<W> {
    class: usize,
    application: u64,
    weight: f64,
    clock: f64,
    /// The clock of the lane that was served last.
    lane_clock: f64,
    pub lanes: [Lane<W>; TIERS],
    pub patience: Patience,
    pub running: usize,
}

impl<W> Group<W> {
    fn is_waiting(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.queue.is_empty())
    }

    /// Keeps the lane in order of arrival.
    pub fn file(&mut self, tier: usize, queued: Queued<W>) {
        let lane = &mut self.lanes[tier];
        if lane.queue.is_empty() {
            // Time spent away earns no credit.
            lane.clock = lane.clock.max(self.lane_clock);
        }
        match lane.queue.back() {
            Some(last) if last.demand.arrival > queued.demand.arrival => {
                let place = lane.queue.partition_point(|other| other.demand.arrival <= queued.demand.arrival);
                lane.queue.insert(place, queued);
            }
            _ => lane.queue.push_back(queued),
        }
    }

    /// The lane and the place of the request that is next in this group.
    fn next(&self, now: Instant, has_room: &impl Fn(&Demand) -> bool) -> Option<(usize, usize)> {
        let mut best: Option<(usize, usize)> = None;
        for (tier, lane) in self.lanes.iter().enumerate() {
            let Some(oldest) = lane.queue.front().map(|queued| &queued.demand) else { continue };
            if best.is_some_and(|(best, _)| self.lanes[best].clock <= lane.clock) {
                continue;
            }
            let newest_first =
                oldest.on_overload == OnOverload::Auto && self.patience.prefers_newest(now - oldest.arrival);
            let mut places = (0..lane.queue.len().min(LOOK_AHEAD))
                .map(|at| if newest_first { lane.queue.len() - 1 - at } else { at });
            best = places.find(|&at| has_room(&lane.queue[at].demand)).map(|at| (tier, at)).or(best);
        }
        best
    }
}

pub struct FairQueue<W> {
    pub groups: Vec<Group<W>>,
    /// The clock of the group that was served last.
    clock: f64,
    pub len: usize,
}

impl<W> Default for FairQueue<W> {
    fn default() -> Self {
        Self { groups: Vec::new(), clock: 0.0, len: 0 }
    }
}

impl<W> FairQueue<W> {
    #[inline]
    pub fn group_of(&mut self, demand: &Demand) -> usize {
        let of_class = || self.groups.iter().enumerate().filter(|(_, group)| group.class == demand.class);
        if let Some((index, _)) = of_class().find(|(_, group)| group.application == demand.application) {
            return index;
        }
        let count = of_class().count();
        let unused =
            |(_, group): &(_, &Group<W>)| group.running == 0 && !group.is_waiting() && !group.patience.is_known();
        let index = match of_class().find(unused).filter(|_| count >= MAX_GROUPS / 8) {
            Some((index, _)) => index,
            None if count < MAX_GROUPS => self.groups.len(),
            None => return of_class().nth(demand.application as usize % count).map_or(0, |(index, _)| index),
        };
        let group = Group {
            class: demand.class,
            application: demand.application,
            weight: demand.weight,
            clock: self.clock,
            lane_clock: 0.0,
            lanes: std::array::from_fn(|_| Lane { queue: VecDeque::new(), clock: 0.0 }),
            patience: Patience::default(),
            running: 0,
        };
        if index == self.groups.len() {
            self.groups.push(group)
        } else {
            self.groups[index] = group
        }
        index
    }

    pub fn push(&mut self, group: usize, tier: usize, queued: Queued<W>) {
        let group = &mut self.groups[group];
        if !group.is_waiting() {
            group.clock = group.clock.max(self.clock);
        }
        group.file(tier, queued);
        self.len += 1;
    }

    /// Removes the next request that has room, and returns it with its group and tier.
    pub fn pop(&mut self, now: Instant, has_room: impl Fn(&Demand) -> bool) -> Option<(usize, usize, Queued<W>)> {
        let mut best: Option<(usize, (usize, usize))> = None;
        for (index, group) in self.groups.iter().enumerate() {
            if best.is_none_or(|(best, _)| group.clock < self.groups[best].clock) {
                best = group.next(now, &has_room).map(|found| (index, found)).or(best);
            }
        }
        let (index, (tier, at)) = best?;
        let group = &mut self.groups[index];
        self.clock = self.clock.max(group.clock);
        group.lane_clock = group.lane_clock.max(group.lanes[tier].clock);
        self.len -= 1;
        Some((index, tier, group.lanes[tier].queue.remove(at)?))
    }

    /// Charges backend time, or refunds it. Time that nobody else was waiting for is free.
    #[inline]
    pub fn charge(&mut self, index: usize, tier: usize, seconds: f64) {
        // A class's weight is divided among its applications.
        let class = self.groups[index].class;
        let others = || self.groups.iter().enumerate().filter(|(other, group)| *other != index && group.is_waiting());
        let (is_contested, siblings) =
            (others().next().is_some(), others().filter(|(_, group)| group.class == class).count());
        let group = &mut self.groups[index];
        if is_contested {
            group.clock += seconds * (siblings + 1) as f64 / group.weight;
        }
        if group.lanes.iter().enumerate().any(|(other, lane)| other != tier && !lane.queue.is_empty()) {
            group.lanes[tier].clock += seconds;
        }
    }
}
