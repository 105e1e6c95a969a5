//! Further chances for peers. pg_doorman 3.10 fails about one SCRAM login to the server in 400; were it out of a
//! workload for that, the ratios would be to a slower peer. pgsluice gets no such chance.

use anyhow::Result;
use tokio::time::error::Elapsed;

const RETRIES: usize = 2;

/// What has timed out is not tried again.
pub async fn if_peer<T>(peer: bool, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    for _ in 0..if peer { RETRIES } else { 0 } {
        match attempt().await {
            Err(error) if !error.is::<Elapsed>() => {}
            result => return result,
        }
    }
    attempt().await
}
