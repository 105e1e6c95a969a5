//! The sections of the settings file, with their defaults.
//!
//! Each section has a twin in which every key is optional, so that a database can override single keys.

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use serde::Deserialize;

use super::value::{Auto, Batching, Given, LogFormat, Mode, PerSecond, Value, above_zero};
use crate::admission::{Backoff, Rate};

pub trait Setting: Sized {
    type Patch: Clone;

    fn apply(&mut self, patch: Self::Patch);

    fn patched(mut self, patch: &Option<Self::Patch>) -> Self {
        patch.iter().cloned().for_each(|patch| self.apply(patch));
        self
    }
}

impl<T: Value> Setting for T {
    type Patch = Given<T>;

    fn apply(&mut self, patch: Given<T>) {
        *self = patch.0;
    }
}

macro_rules! sections {
    ($($name:ident, $patch:ident { $($(#[$check:meta])* $key:ident: $kind:ty $(= $default:literal)?,)* })*) => {$(
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name { $(pub $key: $kind,)* }

        #[derive(Clone, Default, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $patch { $($(#[$check])* pub(super) $key: Option<<$kind as Setting>::Patch>,)* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: sections!(@default $($default)?),)* }
            }
        }

        impl Setting for $name {
            type Patch = $patch;

            fn apply(&mut self, patch: $patch) {
                $(patch.$key.into_iter().for_each(|patch| self.$key.apply(patch));)*
            }
        }
    )*};
    (@default) => { Default::default() };
    (@default $text:literal) => { Value::parse($text).expect("defaults are valid") };
}

sections! {
    PoolConfig, PoolPatch {
        mode: Mode = "transaction",
        size: NonZeroUsize = "20",
        min: usize = "0",
        #[serde(default, deserialize_with = "above_zero")]
        max_lifetime: Duration = "1h",
        #[serde(default, deserialize_with = "above_zero")]
        idle_timeout: Duration = "10m",
        batch: Batching = "true",
        merge: bool = "true",
        statement_timeout: Option<Duration> = "off",
        transaction_timeout: Option<Duration> = "off",
        idle_in_transaction_timeout: Option<Duration> = "off",
        client_idle_timeout: Option<Duration> = "off",
    }
    AdmissionConfig, AdmissionPatch {
        transactions: TransactionsConfig,
        logins: LoginsConfig,
        connects: ConnectsConfig,
        queue: QueueConfig,
        backoff: BackoffConfig,
        retry_budget: f64 = "0.1",
        adaptive: bool = "true",
        server_budget: Auto<NonZeroUsize> = "auto",
    }
    UserAdmissionConfig, UserAdmissionPatch {
        transactions: TransactionsConfig,
    }
    TransactionsConfig, TransactionsPatch {
        rate: Option<PerSecond> = "unlimited",
        burst: Auto<NonZeroU32> = "auto",
    }
    LoginsConfig, LoginsPatch {
        rate: Option<PerSecond> = "2000",
        burst: Auto<NonZeroU32> = "200",
        jitter: Duration = "250ms",
    }
    ConnectsConfig, ConnectsPatch {
        rate: Option<PerSecond> = "50",
        burst: Auto<NonZeroU32> = "5",
    }
    QueueConfig, QueuePatch {
        #[serde(default, deserialize_with = "above_zero")]
        max_wait: Duration = "15s",
        max_length: usize = "20000",
    }
    BackoffConfig, BackoffPatch {
        #[serde(default, deserialize_with = "above_zero")]
        base: Duration = "50ms",
        #[serde(default, deserialize_with = "above_zero")]
        cap: Duration = "1s",
    }
    BreakerConfig, BreakerPatch {
        enabled: bool = "true",
        #[serde(default, deserialize_with = "above_zero")]
        trip_after: Duration = "5s",
        #[serde(default, deserialize_with = "above_zero")]
        slow_call: Auto<Duration> = "auto",
        answer_select_1: bool = "false",
    }
    NotifyConfig, NotifyPatch {
        jitter: Duration = "0s",
    }
    HttpConfig, HttpPatch {
        listen: Option<SocketAddr> = "off",
    }
    LogConfig, LogPatch {
        format: LogFormat = "text",
        level: tracing::Level = "info",
    }
}

macro_rules! buckets {
    ($($name:ident),*) => {$(
        impl $name {
            /// `None` if it is unlimited. An automatic burst is a tenth of a second's worth.
            pub fn bucket(&self) -> Option<Rate> {
                let PerSecond(per_second) = self.rate?;
                let automatic = NonZeroU32::new((per_second / 10.0) as u32).unwrap_or(NonZeroU32::MIN);
                Some(Rate { per_second, burst: self.burst.0.unwrap_or(automatic) })
            }
        }
    )*};
}

buckets!(TransactionsConfig, LoginsConfig, ConnectsConfig);

impl From<&BackoffConfig> for Backoff {
    fn from(config: &BackoffConfig) -> Self {
        Self { base: config.base, cap: config.cap }
    }
}
