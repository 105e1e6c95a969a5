//! The logins with which a server's health can be checked.
//!
//! All are kept, so that checks go on when one database is dropped or one user is revoked.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Service;
use crate::backend::Login;

/// The latest is last.
#[derive(Default)]
pub struct Checkers(Mutex<Vec<(Weak<Service>, Arc<Login>)>>);

impl Checkers {
    pub fn add(&self, service: &Arc<Service>, login: &Arc<Login>) {
        let mut checkers = self.0.lock();
        checkers.retain(|(service, known)| service.strong_count() > 0 && !Arc::ptr_eq(known, login));
        checkers.push((Arc::downgrade(service), login.clone()));
    }

    pub fn remove_login(&self, login: &Arc<Login>) {
        self.0.lock().retain(|(_, known)| !Arc::ptr_eq(known, login));
    }

    pub fn remove_service(&self, service: &Service) {
        self.0.lock().retain(|(known, _)| !std::ptr::eq(known.as_ptr(), service));
    }

    pub fn latest(&self) -> Option<(Arc<Service>, Arc<Login>)> {
        self.0.lock().iter().rev().find_map(|(service, login)| Some((service.upgrade()?, login.clone())))
    }
}
