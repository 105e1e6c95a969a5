//! Sends the quick pure reads of many clients down a few backends.
//!
//! The cost of a short read is system calls and wake-ups, here and on the server, and a batch shares them. There is no
//! timer: a batch is whatever gathered while the last one ran. A lane is a task that has leased a backend, and it
//! exists only while reads are waiting. The number of lanes follows what raises throughput.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::{Arc, LazyLock};
use std::task::Poll;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Sleep, sleep_until};

use super::reads::Pending;
use super::runner::Runner;
use super::{Answer, Pool, Read};
use crate::admission::{Climber, Demand, Margins, POOL_RULE, Refusal};
use crate::protocol::PgError;
use crate::session::Settings;
use crate::sql::Shape;

static BATCHED: LazyLock<Arc<Shape>> = LazyLock::new(|| Shape::labelled("(batched reads)"));
const MAX_REPLY: usize = 64 << 10;
/// With two, the server works on one batch while the next gathers.
const FEWEST_LANES: usize = 2;
const MAX_DEPTH: usize = 128;
/// A batch holds about this much work, and a lane gives its backend back this often.
const SLICE: Duration = Duration::from_millis(4);
/// After this long, reads that are stuck behind another are sent elsewhere.
const STALL: Duration = Duration::from_millis(25);
const WINDOW: Duration = Duration::from_millis(100);
/// If no batch is answered sooner than this, waiting for a lane costs more than sharing one saves.
const DISTANT: Duration = Duration::from_micros(400);

pub(super) struct Batches(Mutex<Inner>);

struct Inner {
    /// By the clients' settings.
    groups: HashMap<Settings, Group>,
    last_settings: Option<Settings>,
    width: Climber,
    is_distant: bool,
    /// The average time of one read in a batch.
    per_read: Duration,
    window: Window,
}

struct Group {
    pending: VecDeque<Pending>,
    lanes: usize,
    /// Lanes that have yet to take their first batch.
    starting: usize,
    /// When a lane last had a backend for it.
    served_at: Instant,
}

impl Group {
    fn new(now: Instant) -> Self {
        Self { pending: VecDeque::new(), lanes: 0, starting: 0, served_at: now }
    }

    /// Its reads are waiting for a backend, and not just for the next batch.
    #[inline]
    fn is_stuck(&self, now: Instant) -> bool {
        now > self.served_at + STALL
    }
}

impl Batches {
    /// The reads that wait for a backend, besides one for each lane, which stands in the pool's queue.
    pub fn queued(&self, now: Instant) -> usize {
        let batches = self.0.lock();
        let stuck = batches.groups.values().filter(|group| group.is_stuck(now));
        stuck.map(|group| group.pending.len().saturating_sub(group.lanes)).sum()
    }
}

#[derive(Clone, Copy)]
struct Finished {
    reads: usize,
    sent: Instant,
    round_trip: Duration,
}

struct Window {
    opened: Instant,
    reads: usize,
    /// A read found every lane busy.
    was_full: bool,
}

impl Window {
    fn new(opened: Instant) -> Self {
        Self { opened, reads: 0, was_full: false }
    }
}

impl Default for Batches {
    fn default() -> Self {
        Self(Mutex::new(Inner {
            groups: HashMap::default(),
            last_settings: None,
            width: Climber::new(FEWEST_LANES, Margins { up: 1.15, down: 0.95 }).wary(),
            is_distant: false,
            per_read: SLICE / 16,
            window: Window::new(Instant::now()),
        }))
    }
}

#[inline]
pub(super) fn is_lane(demand: &Demand) -> bool {
    Arc::ptr_eq(&demand.shape, &BATCHED)
}

impl Pool {
    /// Whether a read under these settings would have company. Alone, it is cheaper on a backend of its own.
    #[inline]
    pub fn has_batch_for(&self, settings: &Settings) -> bool {
        let mut batches = self.batches.0.lock();
        if batches.groups.contains_key(settings) {
            return true;
        }
        let is_like_last = batches.last_settings.as_ref() == Some(settings);
        if !is_like_last {
            batches.last_settings = Some(settings.clone());
        }
        drop(batches);
        is_like_last && self.state.lock().leased > 0
    }

    /// The receiver fails if the read was not answered, and is to be run alone.
    #[inline]
    pub fn batch(
        self: &Arc<Self>,
        read: Read,
        settings: &Settings,
        now: Instant,
    ) -> Result<oneshot::Receiver<Answer>, PgError> {
        let (recipient, answer) = oneshot::channel();
        let mut batches = self.batches.0.lock();
        let group = match batches.groups.get_mut(settings) {
            Some(group) => group,
            None => batches.groups.entry(settings.clone()).or_insert(Group::new(now)),
        };
        if group.is_stuck(now) {
            let most = self.config.admission.queue.max_length;
            // Clients that come and go while it waits must not add up.
            if group.pending.len() >= most.min(group.pending.capacity()) {
                group.pending.retain(|(_, recipient)| !recipient.is_closed());
            }
            if group.pending.len() >= most.max(1) {
                return Err(self.refuse(Refusal::QueueFull(POOL_RULE)));
            }
        }
        group.pending.push_back((read, recipient));
        if group.starting == 0 {
            self.add_lane(&mut batches, settings);
        }
        Ok(answer)
    }

    /// Lanes leave a quarter of the pool for other work.
    fn most_lanes(&self) -> usize {
        (self.config.pool.size.get() * 3 / 4).max(1)
    }

    #[inline]
    fn add_lane(self: &Arc<Self>, batches: &mut Inner, settings: &Settings) {
        let width = batches.lanes_wanted(self.most_lanes());
        let Some(group) = batches.groups.get_mut(settings).filter(|group| !group.pending.is_empty()) else { return };
        if group.lanes < width {
            (group.lanes, group.starting) = (group.lanes + 1, group.starting + 1);
            let (pool, settings) = (self.clone(), settings.clone());
            // Made inside its task, which a runtime that is closing drops at once, under our lock.
            tokio::spawn(async move { Lane { pool, settings, is_starting: true }.run().await });
        } else {
            batches.window.was_full = true;
        }
    }
}

/// Counted in its group for as long as it exists.
struct Lane {
    pool: Arc<Pool>,
    settings: Settings,
    is_starting: bool,
}

impl Lane {
    async fn run(mut self) {
        let (pool, mut batch) = (self.pool.clone(), Vec::new());
        let mut stall = pin!(sleep_until((Instant::now() + STALL).into()));
        loop {
            let leased = pool.claim_for(&BATCHED, Instant::now()).lease(&self.settings).await;
            let Some(mut runner) = (match leased {
                Ok(lease) => Runner::start(lease, &self.settings, MAX_REPLY).await,
                Err(_) => None,
            }) else {
                return self.disband();
            };
            runner.lease.has_been_lane = true;
            let (leased_at, mut finished) = (Instant::now(), None);
            loop {
                let sent = Instant::now();
                let is_slice_over = sent >= leased_at + SLICE;
                let goes_on = self.take_batch(finished, (!is_slice_over).then_some(&mut batch), sent);
                if !goes_on || is_slice_over {
                    runner.lease.meter.excuse();
                    runner.lease.release();
                    if goes_on { break } else { return }
                }
                let reads = batch.len();
                runner.send(&mut batch);
                match answered_in_time(&mut runner, stall.as_mut(), sent).await {
                    Ok(true) => runner.lease.meter.finish_many(reads as u64),
                    Ok(false) => return self.stalled(runner).await,
                    Err(_) => return,
                }
                pool.stats.batched(reads);
                if reads > 1 {
                    crate::net::note_batch();
                }
                if runner.has_met_migration() {
                    self.disband();
                    return runner.see_out().await;
                }
                finished = Some(Finished { reads, sent, round_trip: runner.lease.meter.round_trip() });
            }
        }
    }

    /// Accounts for the batch that has finished, and fills the next. Returns whether the lane is still needed.
    fn take_batch(&mut self, finished: Option<Finished>, batch: Option<&mut Vec<Pending>>, now: Instant) -> bool {
        let batches = &mut *self.pool.batches.0.lock();
        if let Some(finished) = finished {
            batches.record(finished, now, self.pool.most_lanes());
        }
        let depth = (SLICE.div_duration_f64(batches.per_read) as usize).clamp(1, MAX_DEPTH);
        let width = batches.lanes_wanted(self.pool.most_lanes());
        let Some(group) = batches.groups.get_mut(&self.settings) else { return false };
        group.starting -= usize::from(std::mem::take(&mut self.is_starting));
        group.served_at = now;
        let Some(batch) = batch.filter(|_| group.lanes <= width) else {
            return group.lanes <= width && !group.pending.is_empty();
        };
        while batch.len() < depth
            && let Some(pending) = group.pending.pop_front()
        {
            batch.extend((!pending.1.is_closed()).then_some(pending));
        }
        if !group.pending.is_empty() && group.starting == 0 {
            self.pool.add_lane(batches, &self.settings);
        }
        !batch.is_empty()
    }

    async fn stalled(self, mut runner: Runner) {
        runner.release_followers();
        self.pool.stats.stalls.increment(1);
        // Reads that were waiting for this lane have waited long enough too.
        self.disband();
        runner.see_out().await;
    }

    /// Sends the waiting reads through admission one by one, where each is served or refused on its own terms.
    fn disband(self) {
        let pending =
            self.pool.batches.0.lock().groups.get_mut(&self.settings).map(|group| std::mem::take(&mut group.pending));
        drop(pending);
    }
}

/// Waits for a batch, unless it stalls. The timer is moved only when it fires, which is far less often than once a batch.
async fn answered_in_time(runner: &mut Runner, mut timer: Pin<&mut Sleep>, sent: Instant) -> io::Result<bool> {
    poll_fn(|cx| {
        if runner.poll_replies(cx)?.is_ready() {
            return Poll::Ready(Ok(true));
        }
        while timer.as_mut().poll(cx).is_ready() {
            if sent.elapsed() >= STALL {
                return Poll::Ready(Ok(false));
            }
            timer.as_mut().reset((sent + STALL).into());
        }
        Poll::Pending
    })
    .await
}

impl Drop for Lane {
    fn drop(&mut self) {
        let batches = &mut *self.pool.batches.0.lock();
        let Some(group) = batches.groups.get_mut(&self.settings) else { return };
        group.lanes -= 1;
        group.starting -= usize::from(self.is_starting);
        if group.lanes == 0 && group.pending.is_empty() {
            batches.groups.remove(&self.settings);
        } else if group.starting == 0 && tokio::runtime::Handle::try_current().is_ok() {
            self.pool.add_lane(batches, &self.settings);
        }
    }
}

impl Inner {
    #[inline]
    fn lanes_wanted(&self, most: usize) -> usize {
        if self.is_distant { most } else { self.width.value().min(most) }
    }

    fn record(&mut self, Finished { reads, sent, round_trip }: Finished, now: Instant, most_lanes: usize) {
        let took = now.saturating_duration_since(sent);
        self.per_read = (self.per_read * 7 + took.saturating_sub(round_trip) / reads as u32) / 8;
        self.window.reads += reads;
        let elapsed = now.saturating_duration_since(self.window.opened);
        if elapsed >= WINDOW {
            let window = std::mem::replace(&mut self.window, Window::new(now));
            self.is_distant = round_trip >= DISTANT;
            if elapsed < 2 * WINDOW && !self.is_distant {
                let most = if window.was_full { most_lanes } else { self.width.value() };
                self.width.observe(window.reads as f64 / elapsed.as_secs_f64(), FEWEST_LANES..=most);
            }
        }
    }
}
