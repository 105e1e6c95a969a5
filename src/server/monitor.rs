//! Keeps asking each of a server's hosts how it is and what it is, each in a task of its own, so that one that is
//! silent delays no other. The tasks end with the server.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::choice::Report;
use super::link::Link;
use super::{Identity, Server, Service, questions};
use crate::backend::{Failure, Login};
use crate::net::vital;

const TICK: Duration = Duration::from_millis(100);
const CHECK_EVERY: Duration = Duration::from_millis(500);
/// Where roles or shares depend on the answer, and where clients are being held for it.
const ASK_EVERY: Duration = Duration::from_millis(250);
const SEARCH_EVERY: Duration = Duration::from_millis(100);
/// Checks stop this long after the last work, so that an unused database is left alone.
const QUIET_AFTER: Duration = Duration::from_secs(10);
/// A standby is watched for a promotion for as long as its greetings are kept.
const STANDBY_QUIET_AFTER: Duration = Duration::from_secs(60);
/// Statements on a host that says nothing are ended after `trip_after`, but only once a new connection has had its try.
const LEAST_MUTE: Duration = CHECK_TIMEOUT.saturating_add(Duration::from_secs(2));
/// With no other host to go to, they are given longer.
const MUTE_ALONE: Duration = Duration::from_secs(60);
const MOST_REST: Duration = Duration::from_secs(1);
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
/// A probe whose packets were lost may never be answered, though the next one would be.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
const RESOLVE_EVERY: Duration = Duration::from_secs(1);

pub fn start(server: &Arc<Server>) {
    tokio::spawn(vital(every(TICK, Arc::downgrade(server), tick)));
    for (host, link) in server.links.iter().enumerate() {
        tokio::spawn(vital(Checks { host, ..Checks::default() }.run(Arc::downgrade(server))));
        let name = &link.host.config.host.name;
        if name.parse::<IpAddr>().is_err() && !name.starts_with('/') {
            tokio::spawn(follow_name(Arc::downgrade(server), host));
        }
    }
}

/// Until the owner is dropped.
pub async fn every<T>(period: Duration, owner: Weak<T>, tick: impl Fn(&T, Instant)) {
    while owner.upgrade().map(|owner| tick(&owner, Instant::now())).is_some() {
        sleep(period).await;
    }
}

fn tick(server: &Server, now: Instant) {
    server.steering.iter().for_each(|steering| steering.tick(&server.links, now));
    for link in &server.links {
        let least = if server.steering.is_some() { LEAST_MUTE } else { MUTE_ALONE };
        if link.host.health.mute_for(now) >= link.host.config.breaker.trip_after.max(least)
            && let cut @ 1.. = link.tethers.cut("its host has stopped answering")
        {
            tracing::warn!(server = %link.host.name, cut, "gave up the connections to a host that says nothing");
        }
        link.tethers.expire_ghosts(now);
    }
}

async fn follow_name(server: Weak<Server>, host: usize) {
    while let Some(server) = server.upgrade() {
        let link = &server.links[host];
        if !link.tethers.is_empty()
            && let Ok(addresses) = link.host.address.resolve().await
            && !addresses.is_empty()
            // What is under way may finish, unless the old address has fallen silent.
            && let moved @ 1.. = link.tethers.keep_only(&addresses, link.host.health.is_absent())
        {
            tracing::info!(server = %link.host.name, ?addresses, moved, "the host's name has new addresses");
            link.note_change();
        }
        drop(server);
        sleep(RESOLVE_EVERY).await;
    }
}

#[derive(Default)]
struct Checks {
    host: usize,
    last_work: Option<Instant>,
    failures: u32,
    has_told_history: bool,
    has_complained: bool,
}

impl Checks {
    async fn run(mut self, server: Weak<Server>) {
        while let Some(server) = server.upgrade() {
            let link = &server.links[self.host];
            let start = Instant::now();
            let has_passed = self.check(&server, link).await;
            if has_passed && self.failures > 0 {
                link.note_change();
                // It may be the way to them that has healed.
                let others = server.links.iter().filter(|other| !std::ptr::eq(*other, link));
                others.for_each(|other| other.wake.notify_one());
            }
            self.failures = if has_passed { 0 } else { self.failures.saturating_add(1) };
            let pause = match self.failures.checked_sub(1) {
                Some(attempt) => link.host.backoff(attempt),
                None if server.lead().is_none() && link.checkers.latest(true).is_some() => SEARCH_EVERY,
                None if server.is_always_asked(link) => ASK_EVERY.mul_f64(0.8 + 0.2 * rand::random::<f64>()),
                None => CHECK_EVERY,
            };
            // A fleet's questions must not be what keeps a slow server slow.
            let pause = if has_passed { pause.max(start.elapsed().min(MOST_REST)) } else { pause };
            let wake = link.wake.clone();
            drop(server);
            _ = timeout(pause, wake.notified()).await;
        }
    }

    /// False if the next check is a retry.
    async fn check(&mut self, server: &Server, link: &Link) -> bool {
        if server.is_busy.swap(false, Relaxed) {
            self.last_work = Some(Instant::now());
        }
        if !link.host.fleet.is_on() {
            link.host.fleet.leave().await;
        }
        let quiet_after = if link.is_standby() { STANDBY_QUIET_AFTER } else { QUIET_AFTER };
        let is_always_asked = server.is_always_asked(link);
        let is_wanted = is_always_asked
            || !link.host.health.is_available()
            || self.last_work.is_some_and(|at| at.elapsed() < quiet_after);
        match link.checkers.latest(is_always_asked) {
            Some((service, login)) if is_wanted => {
                link.host.fleet.await_start().await;
                let patience = if link.host.health.is_absent() { PROBE_TIMEOUT } else { CHECK_TIMEOUT };
                let asked = timeout(patience, self.ask(&service, link, &login)).await.map_err(Failure::from).flatten();
                if let Some(steering) = &server.steering {
                    steering.heard(&server.links, self.host, asked.as_ref().ok().copied().flatten());
                }
                if is_always_asked {
                    let failure = asked.as_ref().err().filter(|failure| !failure.is_outage());
                    if let Some(failure) = failure.filter(|_| !self.has_complained) {
                        tracing::warn!(server = %link.host.name, user = ?login.user, %failure, "cannot ask a host");
                    }
                    self.has_complained = failure.is_some();
                    return asked.is_ok();
                }
            }
            // With nobody to probe as, only clients' work can show that the server is back.
            None if link.host.health.is_tripped() => {
                link.host.health.change_breaker(|breaker| breaker.check_passed(Instant::now()))
            }
            _ => {}
        }
        link.host.health.is_available()
    }

    async fn ask(
        &mut self,
        service: &Arc<Service>,
        link: &Link,
        login: &Arc<Login>,
    ) -> Result<Option<Report>, Failure> {
        let is_member = link.host.fleet.is_on();
        let errand = match is_member {
            true => link.host.fleet.attend(link, &service.anyone(link, login)).await?,
            false => Some(service.errand_at(self.host, login, Identity::Anyone).await?),
        };
        let Some(mut errand) = errand else { return Ok(None) };
        let has_asked = questions::ask_lock_waits(&mut errand, link).await? || is_member;
        // A refusal to end a process says nothing of the host.
        if let Err(failure @ Failure::Io(_)) = questions::ask_after_ghosts(&mut errand, link).await {
            return Err(failure);
        }
        if service.server.steering.is_some() {
            return questions::ask_role(&mut errand, &mut self.has_told_history).await;
        }
        if !has_asked {
            // Another pooler answers a ping itself, however long its queue.
            errand.run(if link.host.is_pooler() { ";" } else { "SELECT 1" }).await?;
        }
        Ok(None)
    }
}
