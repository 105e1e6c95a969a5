//! A user's password, and the SCRAM keys derived from it.

use tokio::sync::Mutex;

use crate::config::Password;
use crate::protocol::scram::{Keys, Salt};

/// One for our own salt, and one for each server.
const MAX_SALTS: usize = 64;

pub struct Secret {
    pub password: Password,
    /// Held while hashing, so that a flood of logins hashes once.
    keys: Mutex<Vec<Keys>>,
}

impl Secret {
    pub fn new(password: Password) -> Self {
        Self { password, keys: Mutex::default() }
    }

    /// `None` if we hold only a verifier, and no client has revealed keys for this salt.
    pub async fn keys(&self, salt: Salt) -> Option<Keys> {
        let mut known = self.keys.lock().await;
        if let Some(keys) = known.iter().find(|keys| keys.verifier.salt == salt) {
            return Some(keys.clone());
        }
        let Password::Plain(password) = self.password.clone() else { return None };
        let keys = tokio::task::spawn_blocking(move || Keys::derive(&password, salt)).await.ok()?;
        known.truncate(MAX_SALTS - 1);
        known.insert(0, keys.clone());
        Some(keys)
    }

    /// Keeps the keys that a client revealed, with which we can log in as it did.
    pub async fn pass_through(&self, keys: Keys) {
        if let Password::Scram(_) = self.password {
            *self.keys.lock().await = vec![keys];
        }
    }
}
