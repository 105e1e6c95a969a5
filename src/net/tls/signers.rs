//! The threads that do the arithmetic of clients' handshakes, so that a storm of them holds up no established client.
//!
//! They are not tokio's blocking threads, where name lookups and password hashing would wait behind the storm.
//! The queue holds at most one job for each connection.

use std::collections::VecDeque;
use std::io;
use std::sync::LazyLock;

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

const MAX_THREADS: usize = 8;

type Job = Box<dyn FnOnce() + Send>;

static QUEUE: Mutex<VecDeque<Job>> = Mutex::new(VecDeque::new());
static HAS_WORK: Condvar = Condvar::new();
/// How many were started. A core is left for relaying.
static THREADS: LazyLock<usize> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let start = |_: &usize| std::thread::Builder::new().name("handshakes".into()).spawn(work).is_ok();
    (0..(cores - 1).clamp(1, MAX_THREADS)).filter(start).count()
});

/// A job whose caller has stopped waiting is skipped. One that is `urgent` goes to the head of the queue.
pub async fn run<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static, urgent: bool) -> io::Result<T> {
    if *THREADS == 0 {
        return Ok(job());
    }
    let (sender, outcome) = oneshot::channel();
    let job = Box::new(move || {
        if !sender.is_closed() {
            _ = sender.send(job());
        }
    });
    if urgent {
        QUEUE.lock().push_front(job);
    } else {
        QUEUE.lock().push_back(job);
    }
    HAS_WORK.notify_one();
    outcome.await.map_err(io::Error::other)
}

/// Takes the oldest and the newest in turn. A cancel cannot be told from a login before its handshake, and this way
/// it need not wait for the backlog that was there when it came.
fn work() {
    for takes_newest in [false, true].into_iter().cycle() {
        let mut queue = QUEUE.lock();
        HAS_WORK.wait_while(&mut queue, |queue| queue.is_empty());
        let job = if takes_newest { queue.pop_back() } else { queue.pop_front() };
        drop(queue);
        // As on any other thread, a panic ends only its own connection.
        _ = job.map(|job| std::panic::catch_unwind(std::panic::AssertUnwindSafe(job)));
    }
}
