//! Drives the real scheduler, votes and breaker against a model of a database, on virtual time.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::sql::{Dialect, Shape, Shapes};

const STEP: f64 = 0.001;
const POOL: usize = 20;
const CORES: f64 = 2.0;
const SEEDS: Range<u64> = 0..3;

#[derive(Clone, Copy)]
enum Cost {
    /// Seconds of one core, shared with all else that is running.
    Cpu(f64),
    /// Seconds of waiting.
    Sleep(f64),
}

#[derive(Clone, Copy)]
enum Arrivals {
    PerSecond(f64),
    Looping(usize),
}

#[derive(Clone)]
struct Source {
    cost: Cost,
    arrivals: Arrivals,
    during: Range<f64>,
    patience: Option<f64>,
    /// How many times a request that fails is sent again at once.
    retries: u32,
    application: u64,
    class: (usize, f64, OnOverload),
    /// Its table is locked during this time.
    locked: Range<f64>,
}

fn source(cost: Cost, arrivals: Arrivals) -> Source {
    let class = (0, 1.0, OnOverload::Auto);
    Source { cost, arrivals, during: 0.0..1e9, patience: None, retries: 0, application: 0, class, locked: 0.0..0.0 }
}

struct Request {
    source: usize,
    sent: f64,
    retries: u32,
    is_over: Cell<bool>,
}

impl Waiter for Rc<Request> {
    fn has_left(&self) -> bool {
        self.is_over.get()
    }
}

struct Work {
    request: Rc<Request>,
    ticket: Ticket,
    started: f64,
    left: f64,
    slow_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Answered,
    Refused,
    GivenUp,
}

struct World {
    rng: StdRng,
    origin: Instant,
    time: f64,
    sources: Vec<(Source, Arc<Shape>)>,
    /// The database is this many times slower during this time.
    brownout: (f64, Range<f64>),
    scheduler: Scheduler<Rc<Request>>,
    breaker: Breaker,
    votes: Votes,
    tally: Tally,
    impatient: Vec<Rc<Request>>,
    work: Vec<Work>,
    to_send: Vec<(usize, u32)>,
    /// Source, when it was sent, how long it took, and how it ended.
    fates: Vec<(usize, f64, f64, Fate)>,
    open_at: Vec<f64>,
}

impl World {
    fn new(seed: u64, sources: &[Source]) -> Self {
        let (origin, shapes) = (Instant::now(), Shapes::default());
        let shape = |index| shapes.analyse(format!("select s{index}").as_bytes(), Dialect::default()).shape;
        Self {
            rng: StdRng::seed_from_u64(seed),
            origin,
            time: 0.0,
            sources: sources.iter().cloned().zip((0..).map(shape)).collect(),
            brownout: (1.0, 0.0..0.0),
            scheduler: Scheduler::new(POOL, true, origin),
            breaker: Breaker::new(Some(Duration::from_secs(5)), origin),
            votes: Votes::new(true, origin),
            tally: Tally::default(),
            impatient: Vec::new(),
            work: Vec::new(),
            to_send: Vec::new(),
            fates: Vec::new(),
            open_at: Vec::new(),
        }
    }

    fn now(&self) -> Instant {
        self.origin + Duration::from_secs_f64(self.time)
    }

    fn outage(&self) -> Option<Refusal> {
        let BreakerState::Open(trouble) = self.breaker.state() else { return None };
        Some(Refusal::BreakerOpen(trouble))
    }

    fn free(&self) -> usize {
        let allowed = ((POOL as f64 * self.breaker.share(self.now())) as usize).max(self.outage().is_none().into());
        allowed.saturating_sub(self.work.len())
    }

    fn run(mut self, seconds: u32) -> Self {
        for step in 0..seconds * 1000 {
            self.time = f64::from(step) * STEP;
            self.advance_database();
            self.give_up();
            self.send();
            if step % 10 == 0 {
                let (mut refused, now, outage) = (Vec::new(), self.now(), self.outage());
                self.scheduler.tick(now, |_| true, outage, |request, _| refused.push(request));
                refused.iter().for_each(|request| self.end(request, Fate::Refused));
            }
            if step % 100 == 0 {
                self.drive_breaker(step % 500 == 0);
            }
            while let Some((ticket, request)) = self.scheduler.next(self.free(), self.now()) {
                self.start(ticket, request);
            }
            assert!(self.work.len() <= POOL);
        }
        self
    }

    fn is_locked(&self, work: &Work) -> bool {
        self.sources[work.request.source].0.locked.contains(&self.time)
    }

    fn advance_database(&mut self) {
        let computes =
            |work: &&Work| matches!(self.sources[work.request.source].0.cost, Cost::Cpu(_)) && !self.is_locked(work);
        let share = (CORES / self.work.iter().filter(computes).count() as f64).min(1.0);
        let speed = if self.brownout.1.contains(&self.time) { 1.0 / self.brownout.0 } else { 1.0 };
        for mut work in std::mem::take(&mut self.work) {
            work.left -= match self.sources[work.request.source].0.cost {
                _ if self.is_locked(&work) => 0.0,
                Cost::Cpu(_) => STEP * speed * share,
                Cost::Sleep(_) => STEP * speed,
            };
            let busy = Duration::from_secs_f64(self.time - work.started);
            if work.request.is_over.get() {
                self.scheduler.finish(work.ticket, Ending::GivenUp, self.now());
                self.tally.finished_slow += u64::from(work.slow_after.is_some_and(|limit| busy > limit));
            } else if work.left <= 0.0 {
                self.scheduler.finish(work.ticket, Ending::Answered(busy), self.now());
                self.tally.finished_slow += u64::from(work.slow_after.is_some_and(|limit| busy > limit));
                self.tally.finished_fast += u64::from(work.slow_after.is_some_and(|limit| busy <= limit));
                self.end(&work.request, Fate::Answered);
            } else {
                self.work.push(work);
            }
        }
    }

    fn give_up(&mut self) {
        for request in std::mem::take(&mut self.impatient) {
            match self.sources[request.source].0.patience {
                _ if request.is_over.get() => {}
                Some(patience) if self.time >= request.sent + patience => self.end(&request, Fate::GivenUp),
                _ => self.impatient.push(request),
            }
        }
    }

    fn end(&mut self, request: &Request, fate: Fate) {
        request.is_over.set(true);
        self.fates.push((request.source, request.sent, self.time - request.sent, fate));
        let source = &self.sources[request.source].0;
        if fate != Fate::Answered && request.retries > 0 {
            self.to_send.push((request.source, request.retries - 1));
        } else if matches!(source.arrivals, Arrivals::Looping(_)) && source.during.contains(&self.time) {
            self.to_send.push((request.source, source.retries));
        }
    }

    fn send(&mut self) {
        for (index, (source, _)) in
            self.sources.iter().enumerate().filter(|(_, (source, _))| source.during.contains(&self.time))
        {
            let count = match source.arrivals {
                Arrivals::PerSecond(rate) => (rate * STEP + self.rng.random::<f64>()) as usize,
                Arrivals::Looping(clients) if self.time < source.during.start + STEP / 2.0 => clients,
                Arrivals::Looping(_) => 0,
            };
            self.to_send.extend(std::iter::repeat_n((index, source.retries), count));
        }
        for (index, retries) in std::mem::take(&mut self.to_send) {
            let ((source, shape), arrival) = (self.sources[index].clone(), self.now());
            let request = Rc::new(Request { source: index, sent: self.time, retries, is_over: Cell::new(false) });
            let (class, weight, on_overload) = source.class;
            if self.outage().is_some() && on_overload != OnOverload::Wait {
                self.end(&request, Fate::Refused);
                continue;
            }
            self.impatient.extend(source.patience.map(|_| request.clone()));
            let deadline = arrival + Duration::from_secs(if on_overload == OnOverload::Wait { 3600 } else { 15 });
            let demand = Demand {
                shape,
                class,
                weight,
                on_overload,
                application: source.application,
                arrival,
                deadline,
                patience: None,
            };
            if let Some(ticket) = self.scheduler.arrive(demand, self.free(), true, || request.clone(), arrival) {
                self.start(ticket, request);
            }
        }
    }

    fn start(&mut self, ticket: Ticket, request: Rc<Request>) {
        let (Cost::Cpu(seconds) | Cost::Sleep(seconds)) = self.sources[request.source].0.cost;
        let (left, slow_after) =
            (seconds * self.rng.random_range(0.7..1.3), self.scheduler.slow_after(ticket, self.work.len()));
        self.work.push(Work { request, ticket, started: self.time, left, slow_after });
    }

    fn drive_breaker(&mut self, checks_health: bool) {
        let (now, from) = (self.now(), (self.breaker.evidence_from() - self.origin).as_secs_f64());
        let mut tally = std::mem::take(&mut self.tally);
        for work in self.work.iter().filter(|work| work.started >= from) {
            tally.running += 1;
            tally.overdue +=
                u64::from(work.slow_after.is_some_and(|limit| self.time - work.started > limit.as_secs_f64()));
        }
        if let Some(is_slow) = self.votes.count(tally, now) {
            self.breaker.sample(is_slow, now);
        }
        if checks_health {
            self.breaker.check_passed(now);
            if self.work.iter().any(|work| self.is_locked(work)) {
                self.votes.saw_lock_waits(now);
            }
        }
        self.breaker.tick(now);
        self.open_at.extend(self.outage().map(|_| self.time));
    }

    fn times(&self, source: usize, sent: Range<f64>, fate: Fate) -> Vec<f64> {
        let matching =
            self.fates.iter().filter(|found| found.0 == source && sent.contains(&found.1) && found.3 == fate);
        let mut times: Vec<_> = matching.map(|found| found.2).collect();
        times.sort_unstable_by(f64::total_cmp);
        times
    }

    /// Answers a second, by when they were given.
    fn goodput(&self, source: usize, during: Range<f64>) -> f64 {
        let answered = self.fates.iter().filter(|found| found.0 == source && found.3 == Fate::Answered);
        answered.filter(|found| during.contains(&(found.1 + found.2))).count() as f64 / (during.end - during.start)
    }

    fn p99(&self, source: usize, sent: Range<f64>) -> f64 {
        let times = self.times(source, sent, Fate::Answered);
        times[times.len() * 99 / 100]
    }

    fn failures(&self, source: usize) -> usize {
        self.fates.iter().filter(|found| found.0 == source && found.3 != Fate::Answered).count()
    }
}

/// 20 ms of CPU, so the database can do 100 a second.
const HEAVY: Cost = Cost::Cpu(0.02);
const POINT: Cost = Cost::Cpu(0.0002);

fn warm_up(seed: u64, sources: &[Source]) -> World {
    // The same shape as the first source, at a rate that shows its usual time.
    let gentle = Source { arrivals: Arrivals::Looping(1), during: 0.0..1.0, ..sources[0].clone() };
    let later = sources
        .iter()
        .map(|source| Source { during: source.during.start.max(1.0)..source.during.end, ..source.clone() });
    let mut world = World::new(seed, &later.chain([gentle]).collect::<Vec<_>>());
    world.sources[sources.len()].1 = world.sources[0].1.clone();
    world
}

#[test]
fn goodput_holds_at_any_overload_and_patience_with_no_trip() {
    for (times, patience) in [(1.5, 1.0), (3.0, 1.0), (6.0, 1.0), (3.0, 0.15), (3.0, 3.0)] {
        for seed in SEEDS {
            let herd = Source { patience: Some(patience), ..source(HEAVY, Arrivals::PerSecond(100.0 * times)) };
            let world = warm_up(seed, &[herd]).run(20);
            let goodput = world.goodput(0, 7.0..20.0);
            assert!(goodput > 88.0 && world.open_at.is_empty(), "{times}× with {patience} s, seed {seed}: {goodput}");
        }
    }
}

#[test]
fn a_burst_that_is_waited_out_is_served_in_order_with_no_refusal() {
    let burst = Source { during: 1.0..1.1, ..source(HEAVY, Arrivals::PerSecond(10_000.0)) };
    let world = warm_up(0, &[burst]).run(14);
    let (early, late) = (world.times(0, 1.0..1.03, Fate::Answered), world.times(0, 1.07..1.1, Fate::Answered));
    assert_eq!(world.failures(0), 0);
    assert!(early.len() > 250 && early[early.len() - 1] < late[0]);
}

#[test]
fn patient_clients_see_no_error_when_others_of_their_kind_are_killed() {
    for seed in SEEDS {
        let killed = Source { during: 4.0..4.1, patience: Some(0.5), ..source(HEAVY, Arrivals::Looping(300)) };
        let world = warm_up(seed, &[source(HEAVY, Arrivals::Looping(300)), killed]).run(20);
        assert!(world.failures(1) > 100);
        assert_eq!(world.failures(0), 0);
        assert!(world.p99(0, 1.0..20.0) < 5.0);
    }
}

#[test]
fn a_retry_storm_ends_soon_after_its_trigger() {
    for seed in SEEDS {
        let retrying = Source { patience: Some(1.0), retries: 5, ..source(HEAVY, Arrivals::PerSecond(70.0)) };
        let mut world = warm_up(seed, &[retrying]);
        world.brownout = (4.0, 3.0..8.0);
        let world = world.run(25);
        assert!(world.goodput(0, 9.0..12.0) > 65.0, "seed {seed}");
        assert!(world.times(0, 18.0..25.0, Fate::Refused).len() + world.times(0, 18.0..25.0, Fate::GivenUp).len() < 5);
    }
}

#[test]
fn slow_work_leaves_room_for_quick_work_and_takes_it_all_when_alone() {
    let hogs = source(Cost::Sleep(0.5), Arrivals::Looping(100));
    let shared = warm_up(0, &[source(POINT, Arrivals::PerSecond(100.0)), hogs.clone()]).run(12);
    assert!(shared.p99(0, 2.0..12.0) < 0.01 && shared.goodput(1, 2.0..12.0) > 0.75 * 40.0);
    assert!(warm_up(0, &[hogs]).run(60).goodput(0, 2.0..60.0) > 0.97 * 40.0);
}

#[test]
fn a_lock_convoy_stops_only_its_own_shapes_and_does_not_trip_the_breaker() {
    for seed in SEEDS {
        let blocked = Source { locked: 3.0..13.0, ..source(Cost::Cpu(0.001), Arrivals::PerSecond(300.0)) };
        let world =
            warm_up(seed, &[source(POINT, Arrivals::PerSecond(20.0)), blocked.clone(), blocked.clone()]).run(20);
        assert!(world.p99(0, 3.0..13.0) < 0.025 && world.failures(0) == 0, "seed {seed}");
        assert!(world.open_at.is_empty() && warm_up(seed, &[blocked]).run(16).open_at.is_empty());
    }
}

#[test]
fn applications_share_equally_and_classes_by_weight() {
    let crowd = |clients, application, class| Source {
        application,
        class,
        ..source(Cost::Sleep(0.05), Arrivals::Looping(clients))
    };
    let plain = (0, 1.0, OnOverload::Auto);
    let world =
        warm_up(0, &[crowd(400, 1, plain), crowd(30, 2, plain), crowd(60, 1, (1, 2.0, OnOverload::Auto))]).run(12);
    let shares = [0, 1, 2].map(|source| world.goodput(source, 2.0..12.0) / 400.0);
    assert!(
        shares.iter().zip([1.0 / 6.0, 1.0 / 6.0, 2.0 / 3.0]).all(|(share, fair)| (share - fair).abs() < 0.04),
        "{shares:?}"
    );
}

#[test]
fn a_class_that_waits_is_never_refused_beside_one_that_gives_up() {
    let web = Source { patience: Some(0.5), ..source(HEAVY, Arrivals::PerSecond(400.0)) };
    let jobs = Source { class: (1, 1.0, OnOverload::Wait), ..source(HEAVY, Arrivals::Looping(200)) };
    let world = warm_up(0, &[web, jobs]).run(15);
    assert!(world.failures(1) == 0 && world.goodput(1, 4.0..15.0) > 40.0 && world.goodput(0, 4.0..15.0) > 40.0);
}

#[test]
fn concurrency_falls_when_it_only_adds_latency_and_rises_when_it_adds_throughput() {
    for seed in SEEDS {
        let computing = Source { during: 1.0..10.0, ..source(HEAVY, Arrivals::Looping(50)) };
        let sleeping = Source { during: 10.0..30.0, ..source(Cost::Sleep(0.02), Arrivals::Looping(50)) };
        let world = warm_up(seed, std::slice::from_ref(&computing)).run(9);
        assert!(world.scheduler.limit() <= 8 && world.goodput(0, 2.0..9.0) > 94.0, "{}", world.scheduler.limit());
        assert!(warm_up(seed, &[computing, sleeping]).run(20).goodput(1, 14.0..20.0) > 900.0);
    }
}

#[test]
fn a_brownout_opens_the_breaker_and_the_herd_does_not_reopen_it() {
    for (cost, rate) in [(HEAVY, 50.0), (Cost::Sleep(0.01), 50.0), (Cost::Sleep(0.01), 500.0)] {
        for seed in SEEDS {
            let mut world =
                warm_up(seed, &[Source { patience: Some(2.0), retries: 3, ..source(cost, Arrivals::PerSecond(rate)) }]);
            world.brownout = (20.0, 5.0..25.0);
            let world = world.run(40);
            let (first, last) = (world.open_at.first().copied(), world.open_at.last().copied());
            assert!(
                first.is_some_and(|at| (10.0..17.0).contains(&at)) && last < Some(28.0),
                "{rate}/s, seed {seed}: {first:?} to {last:?}"
            );
            assert!(world.goodput(0, 32.0..40.0) > 0.9 * rate);
        }
    }
}

#[test]
fn a_new_mix_or_a_long_report_does_not_trip_the_breaker() {
    let before = Source { during: 0.0..4.0, ..source(POINT, Arrivals::PerSecond(500.0)) };
    let after = Source { during: 4.0..30.0, ..source(Cost::Cpu(0.3), Arrivals::Looping(30)) };
    assert!(warm_up(0, &[before.clone(), after]).run(30).open_at.is_empty());
    let mut report =
        warm_up(0, &[before, Source { during: 5.0..5.5, ..source(Cost::Cpu(20.0), Arrivals::Looping(1)) }]);
    report.sources[1].1 = report.sources[0].1.clone();
    assert!(report.run(25).open_at.is_empty());
}

#[test]
fn transactions_that_wait_for_each_other_get_the_whole_pool_in_the_end() {
    let (start, shapes) = (Instant::now(), Shapes::default());
    let mut scheduler = Scheduler::new(POOL, true, start);
    let request = |source| Rc::new(Request { source, sent: 0.0, retries: 0, is_over: Cell::new(false) });
    let demand = |text: &[u8], arrival| Demand {
        shape: shapes.analyse(text, Dialect::default()).shape,
        class: 0,
        weight: 1.0,
        on_overload: OnOverload::Auto,
        application: 0,
        arrival,
        deadline: arrival + Duration::from_secs(15),
        patience: None,
    };
    let mut held = Vec::new();
    for step in 0..700 {
        let now = start + Duration::from_millis(10) * step;
        let quick = scheduler.arrive(demand(b"select quick", now), POOL - held.len(), true, || request(0), now);
        quick
            .into_iter()
            .for_each(|ticket| scheduler.finish(ticket, Ending::Answered(Duration::from_micros(100)), now));
        if step < POOL as u32 {
            held.extend(scheduler.arrive(demand(b"select nested", now), POOL - held.len(), true, || request(1), now));
        }
        scheduler.tick(now, |_| false, None, |_, refusal| panic!("{refusal:?}"));
        while let Some((ticket, request)) = scheduler.next(POOL - held.len(), now) {
            match request.source {
                0 => scheduler.finish(ticket, Ending::Answered(Duration::from_micros(100)), now),
                _ => held.push(ticket),
            }
        }
        assert!(step != 40 || held.len() < POOL - 2, "room is kept at first");
    }
    assert_eq!(held.len(), POOL);
}
