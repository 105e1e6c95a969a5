//! Drives a server's breaker: samples statements, checks health while there is work, and probes while it is open.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use metrics::{counter, gauge};
use tokio::time::sleep;

use super::Server;
use crate::admission::BreakerState;

const TICK: Duration = Duration::from_millis(100);
const CHECK_EVERY: Duration = Duration::from_millis(500);
/// Checks stop this long after the last work, so that an unused database is left alone.
const QUIET_AFTER: Duration = Duration::from_secs(10);

pub async fn watch(server: Arc<Server>) {
    tokio::join!(drive_breaker(&server), check_health(&server));
}

async fn drive_breaker(server: &Server) {
    let address = &server.name;
    let labels = [("server", address.clone())];
    let (state_gauge, trips) =
        (gauge!("pgsluice_breaker_state", &labels), counter!("pgsluice_breaker_trips_total", &labels));
    let up = gauge!("pgsluice_server_up", &labels);
    up.set(1);
    let mut before = BreakerState::Closed;
    loop {
        sleep(TICK).await;
        let now = Instant::now();
        let mut breaker = server.breaker.lock();
        if let Some(is_slow) = server.calls.sample(now, breaker.evidence_from()) {
            breaker.sample(is_slow, now);
        }
        breaker.tick(now);
        up.set(u8::from(breaker.is_healthy()));
        let state = breaker.state();
        server.is_closed.store(state == BreakerState::Closed, Relaxed);
        if std::mem::replace(&mut before, state) == state {
            continue;
        }
        match state {
            BreakerState::Closed => {
                state_gauge.set(0);
                tracing::info!(server = %address, "breaker closed");
            }
            BreakerState::HalfOpen => {
                state_gauge.set(1);
                tracing::info!(server = %address, "breaker half-open: ramping up");
            }
            BreakerState::Open(trouble) => {
                state_gauge.set(2);
                trips.increment(1);
                tracing::warn!(server = %address, ?trouble, "breaker opened");
            }
        }
    }
}

async fn check_health(server: &Server) {
    let (mut last_work, mut failures) = (None, 0_u32);
    loop {
        sleep(failures.checked_sub(1).map_or(CHECK_EVERY, |attempt| server.backoff(attempt))).await;
        if server.is_busy.swap(false, Relaxed) {
            last_work = Some(Instant::now());
        }
        let is_wanted = !server.is_available() || last_work.is_some_and(|at| at.elapsed() < QUIET_AFTER);
        match server.checkers.latest() {
            Some((service, login)) if is_wanted => service.check_health(&login).await,
            // With nobody to probe as, only clients' work can show that the server is back.
            None if server.share(Instant::now()).is_err() => server.breaker.lock().check_passed(Instant::now()),
            _ => {}
        }
        failures = if server.is_available() { 0 } else { failures.saturating_add(1) };
    }
}
