//! `pg_cancel_backend` and `pg_terminate_backend` of a pid that the pooler gave out.

use std::sync::Arc;

use super::Client;
use crate::backend::Failure;
use crate::pool::Pool;
use crate::protocol::frontend::Bind;
use crate::protocol::startup::FIRST_PID;
use crate::protocol::{PgError, code};
use crate::server::Identity;
use crate::session::{Mailbox, Signals};
use crate::sql::{Lone, Operand, Sql, quote};

/// A call that is aimed at one of our clients.
pub struct SignalCall {
    pub terminate: bool,
    target: Arc<Mailbox>,
    target_pool: Arc<Pool>,
}

impl SignalCall {
    pub fn function(&self) -> &'static str {
        if self.terminate { "pg_terminate_backend" } else { "pg_cancel_backend" }
    }
}

impl Client {
    pub(super) fn signal_call(&self, sql: &Sql, bind: Option<&Bind>) -> Option<SignalCall> {
        let [Lone::Signal { terminate, pid }] = sql.lone() else { return None };
        let parse = |text: &[u8]| str::from_utf8(text).ok()?.trim().parse().ok();
        let pid: i32 = match pid {
            Operand::Literal(text) => parse(text)?,
            Operand::Parameter(number) => match bind?.parameter(*number)? {
                parameter if parameter.binary => i32::from_be_bytes(*parameter.value.last_chunk()?),
                parameter => parse(parameter.value)?,
            },
        };
        let found = self.seat.frontend.find(pid).filter(|_| pid >= FIRST_PID)?;
        let (target, target_pool) = (found.visitor.mailbox, found.pool);
        let is_same_server = target_pool.site.server.shares_a_host_with(&self.pool.site.server);
        is_same_server.then_some(SignalCall { terminate: *terminate, target, target_pool })
    }

    /// Sends the signal if PostgreSQL would allow it.
    pub(super) async fn signal(&self, call: &SignalCall) -> Result<(), PgError> {
        let settings = &self.session.settings;
        let role = settings.get("role").or(settings.get("session_authorization"));
        let (caller, owner) = (role.unwrap_or(self.pool.login.user.as_bytes()), call.target_pool.login.user.as_bytes());
        let unsure = |failure| PgError::error(code::REFUSED, format_args!("cannot check the permission: {failure}"));
        if caller != owner && !self.may_signal(caller, owner).await.map_err(unsure)? {
            let action = if call.terminate { "terminate process" } else { "cancel query" };
            return Err(PgError::verbatim(code::INSUFFICIENT_PRIVILEGE, format_args!("permission denied to {action}")));
        }
        call.target.raise(if call.terminate { Signals::TERMINATE } else { Signals::CANCEL });
        Ok(())
    }

    async fn may_signal(&self, caller: &[u8], owner: &[u8]) -> Result<bool, Failure> {
        let (caller, owner) = (quote::literal(caller), quote::literal(owner));
        let question = format!(
            "SET LOCAL search_path = pg_catalog; SELECT FROM pg_roles c, pg_roles o WHERE c.rolname = {caller} \
             AND o.rolname = {owner} AND (c.rolsuper OR NOT o.rolsuper \
             AND (pg_has_role(c.oid, o.oid, 'USAGE') OR pg_has_role(c.oid, 'pg_signal_backend', 'USAGE')))"
        );
        let mut errand = self.pool.site.service.errand(&self.pool.login, Identity::Anyone).await?;
        Ok(!errand.run(&question).await?.succeeded()?.rows.is_empty())
    }
}
