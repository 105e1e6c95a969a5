//! Decides which of a pool's waiting requests gets a backend, and which will never get one in time.
//!
//! It joins the fair queue, the bulkheads, the adaptive limit and what is known of clients' patience.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Refusal;
use super::concurrency::{Concurrency, Sample};
use super::fair_queue::{FairQueue, Queued};
use super::loads::{Loads, ShapeId, TIERS, id_of, tier_of};
use crate::sql::Shape;

pub const RULE: &str = "pool.size";
/// A statement is slowed at this many times its usual time, and never below `NEVER_SLOW`.
const SLOWED: f64 = 8.0;
const NEVER_SLOW: Duration = Duration::from_millis(25);
/// Transactions that all wait for their clients may be waiting for the very requests that the bulkheads hold back. So
/// after this long the bulkheads let one through, and after longer even to the last backend.
const STANDSTILL: (f64, f64) = (0.5, 3.0);
/// What a shape is charged before its cost is known.
const LEAST_CHARGE: f64 = 0.0001;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnOverload {
    /// Waits in order, but is refused early once its like are giving up.
    Auto,
    /// Is refused only at its deadline.
    Wait,
    /// Is refused rather than queued.
    Refuse,
}

#[derive(Clone, Debug)]
pub struct Demand {
    pub shape: Arc<Shape>,
    pub class: usize,
    pub weight: f64,
    pub on_overload: OnOverload,
    /// A hash of `application_name`.
    pub application: u64,
    pub arrival: Instant,
    pub deadline: Instant,
    /// How long its client is known to wait.
    pub patience: Option<Duration>,
}

pub trait Waiter {
    fn has_left(&self) -> bool;
}

/// Stands for a lease. Its number is small, and reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub usize);

#[derive(Clone, Copy, Debug)]
pub enum Ending {
    /// With the time that the server spent on it.
    Answered(Duration),
    /// Its client cancelled it or left.
    GivenUp,
    /// It shows nothing of its shape or its client.
    Unmeasured,
}

struct Run {
    shape: ShapeId,
    group: usize,
    lane: usize,
    /// Rises as it runs on.
    tier: usize,
    arrival: Instant,
    granted: Instant,
    charged: f64,
    active: usize,
    had_waited: bool,
    /// It waits for a lock or for its client, so it does not count against the adaptive limit.
    is_excused: bool,
}

pub struct Scheduler<W> {
    /// Otherwise it is one queue, first come, first served.
    is_adaptive: bool,
    queue: FairQueue<W>,
    loads: Loads,
    concurrency: Concurrency,
    runs: Vec<Option<Run>>,
    free_tickets: Vec<Ticket>,
    running: [usize; TIERS],
    excused: usize,
    /// For how many seconds every lease that is not quick has been overdue and waiting for its client.
    standstill: f64,
    /// The shapes whose tier the last tick raised.
    aged: Vec<ShapeId>,
}

impl<W: Waiter> Scheduler<W> {
    pub fn new(size: usize, is_adaptive: bool, now: Instant) -> Self {
        let (queue, loads, runs, free_tickets, running, excused, aged) = Default::default();
        Self {
            is_adaptive,
            queue,
            loads,
            concurrency: Concurrency::new(size, now),
            runs,
            free_tickets,
            running,
            excused,
            standstill: 0.0,
            aged,
        }
    }

    /// What it has learned of shapes and clients stays.
    pub fn configure(&mut self, size: usize, is_adaptive: bool, now: Instant) {
        if (size, is_adaptive) != (self.concurrency.cap, self.is_adaptive) {
            (self.concurrency, self.is_adaptive) = (Concurrency::new(size, now), is_adaptive);
        }
    }

    #[inline]
    pub fn waiting(&self) -> usize {
        self.queue.len
    }

    #[inline]
    pub fn running(&self) -> usize {
        self.running.iter().sum()
    }

    pub fn limit(&self) -> usize {
        self.concurrency.limit()
    }

    /// How many more could start now, of `available` backends that the pool could still lease.
    pub fn room(&self, available: usize) -> usize {
        // One more for a quick shape that finds the limit taken by slow ones.
        available.min((self.limit() + self.excused).saturating_sub(self.running()).max(1))
    }

    /// Starts a request at once if nobody is ahead of it and it has room among `free` backends; otherwise queues it.
    #[inline]
    pub fn arrive(
        &mut self,
        mut demand: Demand,
        free: usize,
        has_backend: bool,
        waiter: impl FnOnce() -> W,
        now: Instant,
    ) -> Option<Ticket> {
        let mut tier = self.loads.arrive(&demand.shape, now);
        if !self.is_adaptive {
            (tier, demand.application) = (0, 0);
        }
        let group = self.queue.group_of(&demand);
        if has_backend && self.waiting() == 0 && self.has_room_for(&demand, free, now) {
            return Some(self.start(&demand, group, tier, false, now));
        }
        self.queue.push(group, tier, Queued { demand, waiter: waiter(), is_scout: false });
        None
    }

    #[inline]
    fn has_room_for(&self, demand: &Demand, free: usize, now: Instant) -> bool {
        free > 0
            && (self.is_unrestricted(free)
                || has_room(&self.loads, &self.running, self.is_at_limit(), demand, free, now))
    }

    #[inline]
    fn is_unrestricted(&self, free: usize) -> bool {
        !self.is_adaptive || self.standstill > if free > 1 { STANDSTILL.0 } else { STANDSTILL.1 }
    }

    /// What holds requests back while backends are free.
    pub fn holding_rule(&self) -> &'static str {
        if self.is_at_limit() { "the adaptive limit" } else { "the room kept for quicker statements" }
    }

    #[inline]
    fn is_at_limit(&self) -> bool {
        self.running() >= self.limit() + self.excused
    }

    /// Starts the next waiting request that has room among `free` backends.
    pub fn next(&mut self, free: usize, now: Instant) -> Option<(Ticket, W)> {
        while free > 0 && self.waiting() > 0 {
            let (is_unrestricted, is_at_limit, loads, running) =
                (self.is_unrestricted(free), self.is_at_limit(), &self.loads, &self.running);
            let (group, tier, queued) = self
                .queue
                .pop(now, |demand| is_unrestricted || has_room(loads, running, is_at_limit, demand, free, now))?;
            if !queued.waiter.has_left() {
                return Some((self.start(&queued.demand, group, tier, true, now), queued.waiter));
            }
            self.loads.of(id_of(&queued.demand.shape)).present -= 1;
            if self.is_adaptive {
                self.queue.groups[group].patience.gave_up(now - queued.demand.arrival, now);
            }
        }
        None
    }

    #[inline]
    fn start(&mut self, demand: &Demand, group: usize, lane: usize, had_waited: bool, now: Instant) -> Ticket {
        let shape = id_of(&demand.shape);
        let load = self.loads.granted(shape);
        if load.tier() > 0 {
            self.standstill = 0.0;
        }
        let (tier, charged) = (load.tier(), load.held.max(LEAST_CHARGE));
        self.queue.charge(group, lane, charged);
        self.queue.groups[group].running += 1;
        self.running[tier] += 1;
        let (arrival, active) = (demand.arrival, self.running() - self.excused);
        let ticket = self.free_tickets.pop().unwrap_or_else(|| {
            self.runs.push(None);
            Ticket(self.runs.len() - 1)
        });
        self.runs[ticket.0] = Some(Run {
            shape,
            group,
            lane,
            tier,
            arrival,
            granted: now,
            charged,
            active,
            had_waited,
            is_excused: false,
        });
        ticket
    }

    /// How long the server may work on a lease before that counts as slowed, if its shape is known well enough.
    /// Some slowness is of our own making: the more of our statements a server has, the longer each takes.
    #[inline]
    pub fn slow_after(&mut self, ticket: Ticket, active_on_server: usize) -> Option<Duration> {
        let run = self.runs[ticket.0].as_ref()?;
        let is_cause_elsewhere = self.concurrency.cuts_are_useless() && active_on_server <= 2 * self.limit();
        let crowding = if is_cause_elsewhere { 1.0 } else { (active_on_server.max(run.active) as f64 / 4.0).max(1.0) };
        let usual = self.loads.of(run.shape).usual()?;
        Some(Duration::from_secs_f64(usual * SLOWED * crowding).max(NEVER_SLOW))
    }

    #[inline]
    pub fn finish(&mut self, ticket: Ticket, ending: Ending, now: Instant) {
        let Some(run) = self.runs[ticket.0].take() else { return };
        self.free_tickets.push(ticket);
        self.running[run.tier] -= 1;
        self.excused -= usize::from(run.is_excused);
        let (held, age) =
            (now.saturating_duration_since(run.granted).as_secs_f64(), now.saturating_duration_since(run.arrival));
        self.queue.charge(run.group, run.lane, held - run.charged);
        let (group, load) = (&mut self.queue.groups[run.group], self.loads.finished(run.shape, held, ending, now));
        group.running -= 1;
        match (ending, load.usual()) {
            _ if !self.is_adaptive => {}
            (Ending::GivenUp, usual) => {
                // One that hardly waited was given up for its own slowness, which says nothing of the queue.
                if 4.0 * held < 3.0 * age.as_secs_f64() {
                    group.patience.gave_up(age, now);
                }
                if usual.is_some_and(|usual| held > 2.0 * usual) && 2.0 * held > age.as_secs_f64() {
                    self.concurrency.record_abandoned();
                }
            }
            (Ending::Answered(busy), usual) => {
                group.patience.answered(age, now);
                if let Some(usual) = usual {
                    let (Run { granted, active, had_waited, .. }, weight) = (run, load.weight(self.concurrency.epoch));
                    self.concurrency.record(&Sample {
                        granted,
                        active,
                        held,
                        busy: busy.as_secs_f64(),
                        usual,
                        weight,
                        had_waited,
                    });
                }
            }
            (Ending::Unmeasured, _) => {}
        }
    }

    /// Looks over what is running, and refuses what has waited in vain.
    /// `is_working` says whether the server is at work on a lease; `outage` refuses all who are not bound to wait.
    pub fn tick(
        &mut self,
        now: Instant,
        is_working: impl Fn(Ticket) -> bool,
        outage: Option<Refusal>,
        mut refuse: impl FnMut(W, Refusal),
    ) {
        self.loads.tick(&mut self.aged);
        if self.is_adaptive {
            self.review_runs(now, is_working);
            self.concurrency.tick(now);
        }
        for group in &mut self.queue.groups {
            group.patience.tick(now);
            let mut moved = Vec::new();
            for (tier, lane) in group.lanes.iter_mut().enumerate() {
                for _ in 0..lane.queue.len() {
                    let Some(mut queued) = lane.queue.pop_front() else { break };
                    let (demand, load) = (&queued.demand, self.loads.of(id_of(&queued.demand.shape)));
                    let (age, is_late) = (now.saturating_duration_since(demand.arrival), now >= demand.deadline);
                    let is_useless = demand.patience.is_some_and(|patience| age >= patience);
                    let is_hopeless = demand.on_overload == OnOverload::Auto && group.patience.is_hopeless(age);
                    queued.is_scout |= is_hopeless && !queued.is_scout && group.patience.wants_scout(now);
                    let has_left = queued.waiter.has_left();
                    let refusal = (outage.filter(|_| demand.on_overload != OnOverload::Wait))
                        .or(is_late.then_some(Refusal::WaitedTooLong(RULE)))
                        .or((is_useless || (is_hopeless && !queued.is_scout)).then_some(Refusal::Shed));
                    if !has_left && refusal.is_none() {
                        match load.tier() {
                            now_in if now_in != tier && self.is_adaptive => moved.push((now_in, queued)),
                            _ => lane.queue.push_back(queued),
                        }
                        continue;
                    }
                    if (has_left || is_late || is_useless) && self.is_adaptive {
                        group.patience.gave_up(age, now);
                    }
                    load.present -= 1;
                    self.queue.len -= 1;
                    refusal
                        .filter(|_| !has_left)
                        .into_iter()
                        .zip([queued.waiter])
                        .for_each(|(refusal, waiter)| refuse(waiter, refusal));
                }
            }
            moved.into_iter().for_each(|(tier, queued)| group.file(tier, queued));
        }
    }

    fn review_runs(&mut self, now: Instant, is_working: impl Fn(Ticket) -> bool) {
        const OVERDUE_AFTER: f64 = 0.05;
        (self.running, self.excused) = Default::default();
        let mut standstill = None;
        for (index, run) in self.runs.iter_mut().enumerate().filter_map(|(index, run)| Some((index, run.as_mut()?))) {
            let (age, load) = (now.saturating_duration_since(run.granted).as_secs_f64(), self.loads.of(run.shape));
            // One straggler does not make its shape slow; two at once do.
            if tier_of(age) > load.tier() {
                if self.aged.contains(&run.shape) {
                    load.note_running_for(age);
                }
                self.aged.push(run.shape);
            }
            run.tier = load.tier().max(tier_of(age));
            let (is_overdue, is_idle) = (age > OVERDUE_AFTER + 4.0 * load.held, !is_working(Ticket(index)));
            run.is_excused = is_overdue || (tier_of(age) > 0 && is_idle);
            if run.tier > 0 {
                standstill = Some(f64::min(standstill.unwrap_or(age), if is_overdue && is_idle { age } else { 0.0 }));
            }
            self.running[run.tier] += 1;
            self.excused += usize::from(run.is_excused);
        }
        self.standstill = standstill.unwrap_or(0.0);
    }

    /// Removes every waiter.
    pub fn drain(&mut self) -> Vec<W> {
        let lanes = self.queue.groups.iter_mut().flat_map(|group| &mut group.lanes);
        let drained: Vec<_> = lanes.flat_map(|lane| lane.queue.drain(..)).collect();
        self.queue.len = 0;
        drained.iter().for_each(|queued| self.loads.of(id_of(&queued.demand.shape)).present -= 1);
        drained.into_iter().map(|queued| queued.waiter).collect()
    }

    /// The backend time of each shape since the last call, most first.
    pub fn take_spent(&mut self) -> Vec<(Arc<Shape>, f64)> {
        self.loads.take_spent()
    }
}

#[inline]
fn has_room(
    loads: &Loads,
    running: &[usize; TIERS],
    is_at_limit: bool,
    demand: &Demand,
    free: usize,
    now: Instant,
) -> bool {
    let id = id_of(&demand.shape);
    // The adaptive limit never shuts out a whole tier in favour of slower ones.
    let is_within_limit = !is_at_limit || loads.is_quicker_than_all(id, running);
    is_within_limit && loads.has_room_for(id, running, free, now)
}
