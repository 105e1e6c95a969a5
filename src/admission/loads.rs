//! What each statement shape costs, and the bulkheads that keep room for the quick ones.
//!
//! A transaction counts under the shape of its first statement.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::Ending;
use crate::sql::Shape;

/// Shapes are ranked by how long they hold a backend: under 10 ms, 100 ms, 1 s, or more.
pub const TIERS: usize = 4;
const TIER_LIMITS: [f64; TIERS - 1] = [0.01, 0.1, 1.0];
/// While others need room, slow or stuck work may hold this many backends for each one that is left free.
const HELD_PER_FREE: usize = 4;
/// Room is kept for a shape for three times the pauses between its requests, within these bounds.
const KEPT_FOR: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
const SAMPLES_TO_TRUST: u32 = 8;
const SMOOTHING: u32 = 16;
/// A shape's usual time can double in this long, so an incident is not learned as normal, but a lasting change is.
const DOUBLING_TIME: f64 = 60.0;
const MAX_SHAPES: usize = 4096;
const MAX_TEXT_BYTES: usize = 8 << 20;

pub fn tier_of(seconds: f64) -> usize {
    TIER_LIMITS.iter().filter(|&&limit| seconds >= limit).count()
}

pub type ShapeId = usize;

pub fn id_of(shape: &Arc<Shape>) -> ShapeId {
    Arc::as_ptr(shape).addr()
}

/// Times are in seconds.
pub struct Load {
    pub shape: Arc<Shape>,
    samples: u32,
    /// Recent averages: how long it holds a backend, and how much of that the server is at work.
    pub held: f64,
    busy: f64,
    /// The lowest that `busy` has been lately.
    usual: f64,
    weight: (u32, f64),
    /// The tier of its oldest running lease, as of the last tick.
    running_tier: usize,
    /// Leases granted since one of them last finished.
    unanswered: usize,
    running: usize,
    /// Waiting or running.
    pub present: usize,
    seen: Instant,
    /// The longest recent pause between its requests.
    pause: Duration,
    learned: Instant,
    /// Backend time since it was last reported.
    pub spent: f64,
}

impl Load {
    #[inline]
    pub fn tier(&self) -> usize {
        tier_of(self.held).max(self.running_tier)
    }

    #[inline]
    pub fn usual(&self) -> Option<f64> {
        (self.samples >= SAMPLES_TO_TRUST).then_some(self.usual)
    }

    /// Its usual time, as it was when `epoch` began.
    #[inline]
    pub fn weight(&mut self, epoch: u32) -> f64 {
        if self.weight.0 != epoch {
            self.weight = (epoch, self.usual);
        }
        self.weight.1
    }

    pub fn note_running_for(&mut self, seconds: f64) {
        self.running_tier = self.running_tier.max(tier_of(seconds));
    }

    #[inline]
    fn learn(&mut self, held: f64, busy: f64, now: Instant) {
        self.samples = self.samples.saturating_add(1);
        let share = 1.0 / f64::from(self.samples.min(SMOOTHING));
        self.held += (held - self.held) * share;
        self.busy += (busy.max(1e-6) - self.busy) * share;
        let elapsed = now.saturating_duration_since(std::mem::replace(&mut self.learned, now)).as_secs_f64();
        let drifted = self.usual * (1.0 + (elapsed * std::f64::consts::LN_2 / DOUBLING_TIME).min(0.1));
        self.usual = if self.samples <= SAMPLES_TO_TRUST { self.busy } else { drifted.min(self.busy) };
    }
}

fn notable(unanswered: usize) -> usize {
    if unanswered > 2 { unanswered } else { 0 }
}

#[derive(Default)]
pub struct Loads {
    by_shape: HashMap<ShapeId, Load>,
    text_bytes: usize,
    /// The sum over the shapes that have more than a couple.
    unanswered: usize,
    /// The last two different shapes to arrive in each tier.
    arrivals: [[Option<ShapeId>; 2]; TIERS],
}

impl Loads {
    /// Returns the shape's tier.
    #[inline]
    pub fn arrive(&mut self, shape: &Arc<Shape>, now: Instant) -> usize {
        let id = id_of(shape);
        let entry = self.by_shape.entry(id);
        if let Entry::Vacant(_) = entry {
            self.text_bytes += shape.text.len();
        }
        let load = entry.or_insert_with(|| Load {
            shape: shape.clone(),
            samples: 0,
            held: 0.0,
            busy: 0.0,
            usual: 0.0,
            weight: (0, 0.0),
            running_tier: 0,
            unanswered: 0,
            running: 0,
            present: 0,
            seen: now,
            pause: Duration::ZERO,
            learned: now,
            spent: 0.0,
        });
        let pause = Some(now.saturating_duration_since(load.seen)).filter(|pause| *pause < KEPT_FOR.1);
        load.pause = (load.pause - load.pause / 8).max(pause.unwrap_or_default());
        (load.present, load.seen) = (load.present + 1, now);
        let latest = &mut self.arrivals[load.tier()];
        if latest[0].is_some_and(|last| last != id) {
            latest[1] = latest[0];
        }
        latest[0] = Some(id);
        load.tier()
    }

    /// The load of a shape that is waiting or running.
    #[inline]
    pub fn of(&mut self, id: ShapeId) -> &mut Load {
        self.by_shape.get_mut(&id).expect("a shape that is present is kept")
    }

    #[inline]
    pub fn granted(&mut self, id: ShapeId) -> &Load {
        let load = self.by_shape.get_mut(&id).expect("a shape that is present is kept");
        self.unanswered += notable(load.unanswered + 1) - notable(load.unanswered);
        (load.unanswered, load.running) = (load.unanswered + 1, load.running + 1);
        load
    }

    #[inline]
    pub fn finished(&mut self, id: ShapeId, held: f64, ending: Ending, now: Instant) -> &mut Load {
        let load = self.by_shape.get_mut(&id).expect("a shape that is present is kept");
        self.unanswered -= notable(std::mem::take(&mut load.unanswered));
        (load.running, load.present, load.spent) = (load.running - 1, load.present - 1, load.spent + held);
        load.shape.ran_for(Duration::from_secs_f64(held));
        match ending {
            Ending::Answered(busy) => load.learn(held, busy.as_secs_f64(), now),
            // It only shows how long the shape takes at least.
            Ending::GivenUp => load.held = load.held.max(held.min(2.0 * load.held + TIER_LIMITS[0])),
            Ending::Unmeasured => {}
        }
        load
    }

    /// Whether nothing is running that is as quick as this shape usually is.
    pub fn is_quicker_than_all(&self, id: ShapeId, running: &[usize; TIERS]) -> bool {
        self.by_shape.get(&id).is_some_and(|load| {
            running[..=tier_of(load.usual).max(load.running_tier)].iter().all(|&count| count == 0) && load.running == 0
        })
    }

    /// Whether a shape may take one of `free` backends, while `running` are in use by each tier.
    #[inline]
    pub fn has_room_for(&self, id: ShapeId, running: &[usize; TIERS], free: usize, now: Instant) -> bool {
        let allowed = HELD_PER_FREE * free;
        if running.iter().sum::<usize>() < allowed {
            return true;
        }
        let Some(load) = self.by_shape.get(&id) else { return true };
        let tier = load.tier();
        let is_wanted_by = |tiers: &[[Option<ShapeId>; 2]]| {
            let mut others = tiers
                .iter()
                .flatten()
                .flatten()
                .filter(|&&other| other != id)
                .filter_map(|other| self.by_shape.get(other));
            others.any(|other| {
                other.tier() < tiers.len() && now < other.seen + (3 * other.pause).clamp(KEPT_FOR.0, KEPT_FOR.1)
            })
        };
        // A quick shape that has stopped finishing may be behind a lock, and must not be let fill the pool first.
        let stuck = if load.unanswered < free {
            0
        } else {
            self.unanswered.max(load.unanswered + running[tier + 1..].iter().sum::<usize>())
        };
        let crowds_quicker = running[tier..].iter().sum::<usize>() >= allowed && is_wanted_by(&self.arrivals[..tier]);
        !(crowds_quicker || (stuck >= allowed && is_wanted_by(&self.arrivals[..=tier])))
    }

    /// Comes before `note_running_for`, and forgets the shapes that were seen longest ago if there are too many.
    pub fn tick(&mut self, aged: &mut Vec<ShapeId>) {
        for id in aged.drain(..) {
            self.by_shape.get_mut(&id).into_iter().for_each(|load| load.running_tier = 0);
        }
        if self.by_shape.len() > MAX_SHAPES || self.text_bytes > MAX_TEXT_BYTES {
            let mut seen: Vec<_> = self.by_shape.values().map(|load| load.seen).collect();
            let (_, &mut middle, _) = seen.select_nth_unstable(self.by_shape.len() / 2);
            self.by_shape.retain(|_, load| load.present > 0 || load.seen > middle);
            self.text_bytes = self.by_shape.values().map(|load| load.shape.text.len()).sum();
        }
    }

    /// The backend time of each shape since the last call, most first.
    pub fn take_spent(&mut self) -> Vec<(Arc<Shape>, f64)> {
        let used = self.by_shape.values_mut().filter(|load| load.spent > 0.0);
        let mut spent: Vec<_> = used.map(|load| (load.shape.clone(), std::mem::take(&mut load.spent))).collect();
        spent.sort_unstable_by(|a, b| b.1.total_cmp(&a.1));
        spent
    }
}
