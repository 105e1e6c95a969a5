//! Reaching a server for a login, with the second try that `allow` and `prefer` call for.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Failure;
use crate::net::tls::TlsError;
use crate::net::{Address, Wire};
use crate::protocol::{PgError, code};

/// `log_in` is given the connection, and the address at which its cancels will be heard. Once it `was_asked` for
/// a password there is no second try, least of all without encryption.
pub(super) async fn dial<T, F>(
    address: &Address,
    log_in: impl Fn(Wire, Address) -> F,
    was_asked: &AtomicBool,
) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    let attempts = async {
        let (wire, reached) = address.connect().await?;
        let (was_encrypted, fallback) = (wire.tls().is_some(), address.fallback(&reached));
        let (first, fallback) = match (log_in(wire, reached).await, fallback) {
            (Err(failure), Some(fallback)) if is_turned_away(&failure) && !was_asked.load(Relaxed) => {
                (failure, fallback)
            }
            (outcome, _) => return outcome,
        };
        let Ok((wire, reached)) = fallback.connect().await else { return Err(first) };
        // When both ways are barred, the encrypted one has the more telling reason.
        log_in(wire, reached)
            .await
            .map_err(|second| if was_encrypted && is_turned_away(&second) { first } else { second })
    };
    Box::pin(attempts).await.map_err(explain)
}

/// By pg_hba.conf or by TLS.
fn is_turned_away(failure: &Failure) -> bool {
    match failure {
        Failure::Server(error) => error.is(code::INVALID_AUTHORIZATION),
        Failure::Io(error) => TlsError::within(error).is_some(),
    }
}

/// A disagreement over TLS is a refusal, which clients are told of at once, and not an outage to be waited out.
fn explain(failure: Failure) -> Failure {
    let Failure::Io(error) = &failure else { return failure };
    let Some(cause) = TlsError::within(error) else { return failure };
    PgError::fatal(code::CONNECTION_FAILURE, format_args!("cannot use TLS with the database server: {cause}"))
        .with_hint("See `server_tls` in the pooler's settings.")
        .into()
}
