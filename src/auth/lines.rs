//! A first-come, first-served line for each key, which takes memory only while someone is in it.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, OwnedMutexGuard};

pub type Turn = OwnedMutexGuard<()>;

#[derive(Default)]
pub struct Lines(parking_lot::Mutex<HashMap<u64, Weak<Mutex<()>>>>);

impl Lines {
    pub async fn enter(&self, key: impl Hash) -> Turn {
        self.line(key).lock_owned().await
    }

    fn line(&self, key: impl Hash) -> Arc<Mutex<()>> {
        let mut lines = self.0.lock();
        let key = lines.hasher().hash_one(key);
        lines.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            if lines.len() == lines.capacity() {
                lines.retain(|_, line| line.strong_count() > 0);
                let in_use = lines.len();
                lines.reserve(in_use);
            }
            let line = Arc::default();
            lines.insert(key, Arc::downgrade(&line));
            line
        })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn endless_keys_leave_nothing_behind_and_wait_for_no_other() {
        let lines = Lines::default();
        let _held = lines.enter("held").await;
        for key in 0..10_000 {
            lines.enter(key).await;
        }
        assert!(lines.0.lock().capacity() < 16);
        assert!(lines.enter("held").now_or_never().is_none());
    }
}
