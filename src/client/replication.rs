//! A replication connection: a backend of its own for as long as it lasts, and bytes passed unread.
//!
//! It holds a slot of the pool, so that the cap stays real.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Instant;

use super::{Client, Exit, HIGH_WATER};
use crate::backend::Backend;
use crate::net::Wire;
use crate::pool::PinReason;
use crate::protocol::startup::Replication;
use crate::session::Signals;

pub(super) async fn serve(mut client: Box<Client>, kind: Replication, settings: &[(String, Vec<u8>)]) {
    let (pool, arrival) = (client.pool.clone(), Instant::now());
    let parameters: Vec<_> = settings.iter().map(|(name, value)| (&**name, &**value)).collect();
    let opening = async {
        let mut pin = pool.reserve_pin(arrival).await?;
        let mut slot =
            pool.claim(None, &Default::default(), arrival).lease(&Default::default()).await?.into_slot().await;
        pool.site.server.pace(&slot.1, 0).await;
        let parameters = [&parameters[..], &[("replication", kind.parameter())]].concat();
        let backend = pool
            .site
            .server
            .connect(&mut slot.1, &pool.login, &parameters)
            .await
            .map_err(|failure| failure.into_fatal())?;
        pin.confirm(PinReason::Replication);
        Ok((pin, slot, backend))
    };
    let (_pin, _slot, mut backend) = match client.wait_for(opening).await {
        Ok(Ok(opened)) => opened,
        Ok(Err(error)) => return client.leave(Exit::Fatal(error.into_fatal())).await,
        Err(exit) => return client.leave(exit).await,
    };
    client.session.report(&backend.reported, &mut Vec::new());
    let mut client = client.greeted();
    poll_fn(|cx| poll_pipe(&mut client, &mut backend, cx)).await;
    client.leave(Exit::Terminated).await;
    backend.close(false).await;
}

fn poll_pipe(client: &mut Client, backend: &mut Backend, cx: &mut Context) -> Poll<()> {
    let signals = client.mailbox.poll(cx);
    if signals.contains(Signals::CANCEL) {
        client.mailbox.lower(Signals::CANCEL);
        tokio::spawn(backend.canceller.clone().cancel());
    }
    let is_over = signals.intersects(Signals::TERMINATE | Signals::DRAIN)
        || poll_copy(&mut client.wire, &mut backend.wire, cx).is_ready()
        || poll_copy(&mut backend.wire, &mut client.wire, cx).is_ready();
    if is_over { Poll::Ready(()) } else { Poll::Pending }
}

/// Ready when either end has closed.
fn poll_copy(from: &mut Wire, to: &mut Wire, cx: &mut Context) -> Poll<std::io::Result<()>> {
    loop {
        from.input.pass(from.input.len(), &mut to.output);
        if to.poll_flush(cx)?.is_pending() && to.output.len() >= HIGH_WATER {
            return Poll::Pending;
        }
        std::task::ready!(from.poll_fill(cx))?;
    }
}
