//! The logins with which a host can be checked.
//!
//! All are kept, so that checks go on when one database is dropped or one user is revoked.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Service;
use crate::backend::Login;
use crate::protocol::PgError;

/// How long a database that is being dropped or copied is left alone.
const VACATE_FOR: Duration = Duration::from_secs(10);

struct Checker {
    service: Weak<Service>,
    login: Weak<Login>,
    refusal: Option<PgError>,
    vacated_until: Option<Instant>,
}

/// The latest is last, and those that have been refused are first.
#[derive(Default)]
pub struct Checkers(Mutex<Vec<Checker>>);

impl Checker {
    fn is_of(&self, login: &Arc<Login>) -> bool {
        std::ptr::eq(self.login.as_ptr(), &**login)
    }
}

impl Checkers {
    /// Returns whether there was none that worked.
    pub fn add(&self, service: &Arc<Service>, login: &Arc<Login>) -> bool {
        let mut checkers = self.0.lock();
        checkers.retain(|known| known.service.strong_count() > 0 && known.login.strong_count() > 0);
        let is_first = checkers.iter().all(|known| known.refusal.is_some() || known.vacated_until.is_some());
        checkers.retain(|known| !known.is_of(login));
        let (service, login) = (Arc::downgrade(service), Arc::downgrade(login));
        checkers.push(Checker { service, login, refusal: None, vacated_until: None });
        is_first
    }

    pub fn refused(&self, login: &Arc<Login>, refusal: &PgError) {
        let mut checkers = self.0.lock();
        if let Some(index) = checkers.iter().position(|known| known.is_of(login)) {
            checkers[index].refusal = Some(refusal.clone());
            checkers[..=index].rotate_right(1);
        }
    }

    pub fn refusal_of(&self, login: &Arc<Login>) -> Option<PgError> {
        self.0.lock().iter().find(|known| known.is_of(login))?.refusal.clone()
    }

    pub fn vacate(&self, service: &Service) {
        for known in self.0.lock().iter_mut().filter(|known| std::ptr::eq(known.service.as_ptr(), service)) {
            known.vacated_until = Some(Instant::now() + VACATE_FOR);
        }
    }

    /// A host that must be asked whatever happens is `insistent`: logins that failed or made way are tried again.
    pub fn latest(&self, is_insistent: bool) -> Option<(Arc<Service>, Arc<Login>)> {
        let is_usable = |known: &&Checker| match known.vacated_until {
            Some(until) => is_insistent && Instant::now() >= until,
            None => is_insistent || known.refusal.is_none(),
        };
        let checkers = self.0.lock();
        let mut usable = checkers.iter().rev().filter(is_usable);
        usable.find_map(|known| Some((known.service.upgrade()?, known.login.upgrade()?)))
    }
}
