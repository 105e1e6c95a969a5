//! The relay's threads, each with an event loop of its own.
//!
//! Waking another thread costs more than relaying a request, so clients share as few threads as can carry them, and
//! spread out only when those are busy. Pools are shared by all.

use std::cell::Cell;
use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::{Builder, Handle, Runtime};

const MAX_THREADS: usize = 256;
const PERIOD: Duration = Duration::from_millis(250);
/// In cores for each thread in use.
const SPREAD_ABOVE: f64 = 0.8;
const GATHER_BELOW: f64 = 0.5;
/// A thread that is at work or waiting for a core for this share of its time counts as a whole core.
const STARVED_ABOVE: f64 = 0.97;

thread_local! {
    static CURRENT: Cell<u16> = const { Cell::new(0) };
    static HAS_BATCHED: Cell<bool> = const { Cell::new(false) };
}

pub fn current() -> u16 {
    CURRENT.get()
}

/// A thread that waits for a core makes larger batches, so that wait is no reason to spread its clients.
pub fn note_batch() {
    HAS_BATCHED.set(true);
}

/// For a task that every client depends on. If it panics, a restart serves them better than a process without it.
pub async fn vital(task: impl Future<Output = ()>) {
    if AssertUnwindSafe(task).catch_unwind().await.is_err() {
        std::process::abort();
    }
}

pub struct Threads {
    handles: Vec<Handle>,
    in_use: AtomicUsize,
    /// Each thread's share of a core in the last period, as the bits of a float.
    loads: Vec<AtomicU64>,
}

impl Threads {
    pub fn runtime() -> io::Result<Runtime> {
        // Blocking threads hash passwords and resolve names.
        Builder::new_current_thread().enable_all().max_blocking_threads(4).build()
    }

    /// The calling thread, which must be running a `runtime`, becomes the first of `count`, of which `fewest` are
    /// always in use.
    pub fn start(fewest: usize, count: usize) -> io::Result<Arc<Self>> {
        let count = count.min(MAX_THREADS);
        let fewest = fewest.min(count);
        let mut handles = vec![Handle::current()];
        for index in 1..count as u16 {
            let runtime = Self::runtime()?;
            handles.push(runtime.handle().clone());
            std::thread::Builder::new().name(format!("relay-{index}")).spawn(move || {
                CURRENT.set(index);
                runtime.block_on(std::future::pending::<()>());
            })?;
        }
        let threads = Arc::new(Self {
            handles,
            in_use: AtomicUsize::new(fewest),
            loads: (0..count).map(|_| AtomicU64::new(0)).collect(),
        });
        threads.handles.iter().for_each(|handle| drop(handle.spawn(threads.clone().balance(fewest))));
        Ok(threads)
    }

    /// The thread that the client with this number belongs on, unless it is this one.
    #[inline]
    pub fn better_home(&self, number: usize) -> Option<&Handle> {
        let home = match self.in_use.load(Relaxed) {
            1 => 0,
            in_use => number % in_use,
        };
        (home != usize::from(current())).then(|| &self.handles[home])
    }

    /// Each thread reports its own load, and the first decides for all.
    async fn balance(self: Arc<Self>, fewest: usize) {
        let (index, gauge) = (usize::from(current()), metrics::gauge!("pgsluice_threads_in_use"));
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let (runtime, mut was_starved) = (Handle::current().metrics(), false);
        loop {
            let (start, spent, awake) = (Instant::now(), cpu_time(), runtime.worker_total_busy_duration(0));
            tokio::time::sleep(PERIOD).await;
            let share = |time: Duration| time.div_duration_f64(start.elapsed());
            let is_starved =
                !HAS_BATCHED.take() && share(runtime.worker_total_busy_duration(0) - awake) > STARVED_ABOVE;
            let stays_starved = std::mem::replace(&mut was_starved, is_starved) && is_starved;
            let load = if stays_starved { 1.0 } else { share(cpu_time().saturating_sub(spent)) };
            self.loads[index].store(load.to_bits(), Relaxed);
            if index == 0 {
                let cores = self.loads.iter().map(|load| f64::from_bits(load.load(Relaxed))).sum();
                let in_use = threads_for(cores, self.in_use.load(Relaxed)).clamp(fewest, self.handles.len());
                self.in_use.store(in_use, Relaxed);
                gauge.set(in_use as f64);
            }
        }
    }
}

fn threads_for(cores: f64, in_use: usize) -> usize {
    if cores > SPREAD_ABOVE * in_use as f64 {
        in_use + in_use.div_ceil(2)
    } else if cores < GATHER_BELOW * (in_use - 1) as f64 {
        in_use - 1
    } else {
        in_use
    }
}

#[cfg(test)]
mod tests {
    use super::threads_for;

    #[test]
    fn threads_are_added_when_busy_and_given_up_well_below_that() {
        assert_eq!([0.0, 0.7, 0.9].map(|cores| threads_for(cores, 1)), [1, 1, 2]);
        assert_eq!([0.4, 0.9, 1.7].map(|cores| threads_for(cores, 2)), [1, 2, 3]);
    }
}
