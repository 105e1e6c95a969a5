//! What a user logs in to a server with, and the keys derived from it.
//!
//! A secret never changes: rotation makes a new one, and retires the old.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use md5::{Digest, Md5};
use tokio::sync::Mutex;

use crate::config::Password;
use crate::protocol::scram::{Keys, Salt};

/// One for our own salt, and one for each server.
const MAX_SALTS: usize = 64;

/// The form in which a server took a password.
pub(super) enum Proof {
    Cleartext,
    Md5,
    Scram(Keys),
}

/// By default it has no password, for a server that trusts us or our certificate.
#[derive(Default)]
pub struct Secret {
    pub password: Option<Password>,
    /// From a plain password. Held while hashing, so that a flood of logins hashes once.
    derived: Mutex<Vec<Keys>>,
    /// For a verifier, by a client that knew the password.
    revealed: OnceLock<Keys>,
    /// The first that a server asked for and accepted.
    proof: OnceLock<Proof>,
    is_refused: AtomicBool,
    is_retired: AtomicBool,
}

impl Secret {
    pub fn new(password: Password) -> Self {
        Self { password: Some(password), ..Self::default() }
    }

    /// `None` without a plain password, unless a client has revealed keys for this salt.
    pub async fn keys(&self, salt: Salt) -> Option<Keys> {
        let Some(Password::Plain(password)) = &self.password else {
            return self.revealed.get().filter(|keys| keys.verifier.salt == salt).cloned();
        };
        let mut known = self.derived.lock().await;
        if let Some(keys) = known.iter().find(|keys| keys.verifier.salt == salt) {
            return Some(keys.clone());
        }
        let password = password.clone();
        let keys = tokio::task::spawn_blocking(move || Keys::derive(&password, salt)).await.ok()?;
        known.truncate(MAX_SALTS - 1);
        known.insert(0, keys.clone());
        Some(keys)
    }

    /// Keeps the keys that a client revealed, with which we can log in as it did.
    pub fn pass_through(&self, keys: Keys) {
        _ = self.revealed.set(keys);
    }

    /// The digits of the md5 verifier, which are enough to log in by md5.
    pub fn md5(&self, user: &str) -> Option<String> {
        match self.password.as_ref()? {
            Password::Plain(password) => Some(md5_hex(password, user.as_bytes())),
            Password::Md5(digits) => Some(digits.clone()),
            Password::Scram(_) => None,
        }
    }

    /// The right answer to an md5 challenge.
    pub fn md5_answer(&self, user: &str, salt: [u8; 4]) -> Option<String> {
        Some(format!("md5{}", md5_hex(&self.md5(user)?, &salt)))
    }

    /// The least that logs in where this did. `None` unless a server has asked for the password and accepted it.
    pub fn reduced(&self, user: &str) -> Option<Self> {
        Some(match self.proof.get()? {
            Proof::Cleartext => Self::new(self.password.clone()?),
            Proof::Md5 => Self::new(Password::Md5(self.md5(user)?)),
            Proof::Scram(keys) => {
                Self { revealed: keys.clone().into(), ..Self::new(Password::Scram(keys.verifier.clone())) }
            }
        })
    }

    pub(super) fn note_accepted(&self, proof: Proof) {
        _ = self.proof.set(proof);
    }

    pub(super) fn note_refusal(&self, is_refused: bool) {
        self.is_refused.store(is_refused, Relaxed);
    }

    /// The last login with it was turned down, so where it came from is worth asking again.
    pub fn is_refused(&self) -> bool {
        self.is_refused.load(Relaxed)
    }

    pub fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }

    /// Whether a pool that has `old` should take this instead.
    pub fn supersedes(&self, old: &Self) -> bool {
        let is_usable = match self.password {
            Some(Password::Scram(_)) => self.revealed.get().is_some(),
            ref password => password.is_some(),
        };
        is_usable && !self.is_retired.load(Relaxed) && !std::ptr::eq(self, old)
    }
}

fn md5_hex(text: &str, salt: &[u8]) -> String {
    hex::encode(Md5::new().chain_update(text).chain_update(salt).finalize())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys() -> Keys {
        Keys::derive("secret", Salt { bytes: b"salt".to_vec(), iterations: 1 })
    }

    #[test]
    fn only_a_current_secret_that_can_log_in_replaces_another() {
        let (old, verifier) =
            (Secret::new(Password::Plain("old".into())), Secret::new(Password::Scram(keys().verifier)));
        assert!(!Secret::default().supersedes(&old) && !verifier.supersedes(&old) && !old.supersedes(&old));
        verifier.pass_through(keys());
        assert!(verifier.supersedes(&old));
        old.retire();
        assert!(!old.supersedes(&verifier));
    }

    #[tokio::test]
    async fn an_accepted_password_is_kept_only_in_the_form_that_the_server_asked_for() {
        let reduced = |proof| {
            let secret = Secret::new(Password::Plain("secret".into()));
            assert!(secret.reduced("u").is_none());
            secret.note_accepted(proof);
            secret.reduced("u").unwrap()
        };
        let (scram, md5) = (reduced(Proof::Scram(keys())), reduced(Proof::Md5));
        assert!(matches!((&scram.password, &md5.password), (Some(Password::Scram(_)), Some(Password::Md5(_)))));
        assert!(scram.keys(keys().verifier.salt).await == Some(keys()));
        let expected = postgres_protocol::authentication::md5_hash(b"u", b"secret", *b"salt");
        assert_eq!(md5.md5_answer("u", *b"salt"), Some(expected));
    }
}
