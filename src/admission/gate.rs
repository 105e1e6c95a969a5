//! A token bucket with an ordered, bounded queue in front of it.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::OptionFuture;
use metrics::{Counter, counter};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use super::{Bucket, Rate, Refusal, WaitingRoom};

const TIMER_SLACK: Duration = Duration::from_millis(4);

pub struct Gate {
    /// The setting that it enforces.
    rule: &'static str,
    limits: (Rate, usize),
    /// With the number of instances that share the rate.
    bucket: ArcSwap<(Bucket, usize)>,
    /// Fair, so it is the queue. Only its holder asks the bucket: governor's own wait is an unordered retry loop.
    head: Mutex<()>,
    room: WaitingRoom,
    passed: Counter,
}

impl Gate {
    /// `scope` is the database, user or server that the bucket is for, if it is not for all.
    pub fn new(rule: &'static str, scope: &str, rate: Rate, max_waiting: usize) -> Self {
        let labels = [("bucket", rule.to_string()), ("scope", scope.to_string())];
        Self {
            rule,
            limits: (rate, max_waiting),
            bucket: ArcSwap::from_pointee((Bucket::new(rate, Instant::now().into_std()), 1)),
            head: Mutex::new(()),
            room: WaitingRoom::new(rule, scope, max_waiting),
            passed: counter!("pgsluice_bucket_passed_total", &labels),
        }
    }

    /// The `old` gate, with its tokens and its queue, if it has these limits; otherwise a new one.
    pub fn renew(
        old: Option<&Arc<Self>>,
        rule: &'static str,
        scope: &str,
        rate: Rate,
        max_waiting: usize,
    ) -> Arc<Self> {
        let same = old.filter(|old| old.limits == (rate, max_waiting));
        same.cloned().unwrap_or_else(|| Arc::new(Self::new(rule, scope, rate, max_waiting)))
    }

    /// Lets through only this instance's part of the rate and the burst.
    pub fn share_among(&self, instances: usize) {
        let (whole, instances) = (self.limits.0, instances.max(1));
        if self.bucket.load().1 != instances {
            let burst = NonZeroU32::new(whole.burst.get() / instances as u32).unwrap_or(NonZeroU32::MIN);
            let part = Rate { per_second: whole.per_second / instances as f64, burst };
            self.bucket.store(Arc::new((Bucket::new(part, Instant::now().into_std()), instances)));
        }
    }

    fn take(&self, at: Instant) -> Result<(), Duration> {
        self.bucket.load().0.take(at.into_std())
    }

    /// Takes a token if there is one and nobody is ahead.
    pub fn try_pass(&self) -> bool {
        let passes = self.room.is_empty() && self.take(Instant::now()).is_ok();
        self.passed.increment(passes.into());
        passes
    }

    pub fn pass_or_refuse(&self) -> Result<(), Refusal> {
        if self.try_pass() { Ok(()) } else { Err(Refusal::NoRoom(self.rule)) }
    }

    /// Waits in line for a token. A caller that stops waiting uses none.
    pub async fn pass(&self, deadline: std::time::Instant) -> Result<(), Refusal> {
        self.pass_in_turn(None, deadline).await
    }

    /// Callers that share a `line` wait in it first, so that the lines take turns at the bucket.
    pub async fn pass_in_turn(&self, line: Option<&Mutex<()>>, deadline: std::time::Instant) -> Result<(), Refusal> {
        if self.try_pass() {
            return Ok(());
        }
        let turn = async {
            let _line = OptionFuture::from(line.map(Mutex::lock)).await;
            let _head = self.head.lock().await;
            // Timers fire late, so a token is taken as of when it fell due. A small burst would not hold the difference.
            let mut due = Instant::now() - TIMER_SLACK;
            while let Err(wait) = self.take(due) {
                due += wait;
                if due > Instant::now() {
                    sleep_until(due).await;
                }
            }
            self.passed.increment(1);
        };
        self.room.wait(turn, deadline).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When each of `callers` that arrive together is answered, in milliseconds.
    async fn herd(callers: usize, max_waiting: usize, max_wait: Duration) -> Vec<Result<u128, Refusal>> {
        let rate = Rate { per_second: 10.0, burst: 2.try_into().unwrap() };
        let (gate, start) = (Arc::new(Gate::new("rule", "", rate, max_waiting)), Instant::now());
        let call = |gate: Arc<Gate>| async move {
            gate.pass((start + max_wait).into_std()).await.map(|()| start.elapsed().as_millis())
        };
        let tasks: Vec<_> = (0..callers).map(|_| tokio::spawn(call(gate.clone()))).collect();
        let mut answers = Vec::new();
        for task in tasks {
            answers.push(task.await.unwrap());
        }
        answers
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_paced_in_order() {
        assert_eq!(herd(5, 100, Duration::from_secs(1)).await, [Ok(0), Ok(0), Ok(100), Ok(200), Ok(300)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_rate_holds_when_its_tokens_fall_due_faster_than_timers_fire() {
        let gate = Gate::new("rule", "", Rate { per_second: 4000.0, burst: 1.try_into().unwrap() }, 1000);
        let start = Instant::now();
        futures_util::future::join_all((0..401).map(|_| gate.pass((start + Duration::from_secs(9)).into_std()))).await;
        assert!((100..=102).contains(&start.elapsed().as_millis()), "{:?}", start.elapsed());
    }

    #[tokio::test(start_paused = true)]
    async fn lines_take_turns() {
        let gate = Gate::new("rule", "", Rate { per_second: 10.0, burst: 1.try_into().unwrap() }, 100);
        let (crowded, empty, start) = (Mutex::new(()), Mutex::new(()), Instant::now());
        let pass = |line| gate.pass_in_turn(Some(line), (start + Duration::from_secs(9)).into_std());
        let latecomer = async { pass(&empty).await.map(|()| start.elapsed().as_millis()) };
        let crowd = futures_util::future::join_all([&crowded; 20].map(pass));
        assert_eq!(tokio::join!(biased; crowd, latecomer).1, Ok(200));
    }

    #[tokio::test(start_paused = true)]
    async fn the_queue_has_a_length_and_a_deadline() {
        let answers = herd(5, 2, Duration::from_millis(150)).await;
        assert_eq!(answers[2..], [Ok(100), Err(Refusal::WaitedTooLong("rule")), Err(Refusal::QueueFull("rule"))]);
    }
}
