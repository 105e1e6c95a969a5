//! Bounds the number and the life of HTTP connections, which would otherwise take the descriptors kept for backends.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use futures_util::FutureExt;
use tokio::io::{DuplexStream, copy_bidirectional, duplex};
use tokio::net::TcpListener;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};

const MAX_CONNECTIONS: usize = 16;
const LIFETIME: Duration = Duration::from_secs(10);
/// Silent connections must not keep a liveness probe waiting.
const LIFETIME_WHEN_FULL: Duration = Duration::from_millis(400);
const BUFFER: usize = 16 << 10;

pub struct Bounded {
    listener: TcpListener,
    places: Arc<Semaphore>,
    is_full: Arc<Notify>,
}

impl Bounded {
    pub fn new(listener: TcpListener) -> Self {
        Self { listener, places: Arc::new(Semaphore::new(MAX_CONNECTIONS)), is_full: Arc::default() }
    }
}

impl Listener for Bounded {
    type Io = DuplexStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (DuplexStream, SocketAddr) {
        let (mut socket, peer) = Listener::accept(&mut self.listener).await;
        let place = loop {
            match timeout(LIFETIME_WHEN_FULL / 2, self.places.clone().acquire_owned()).await {
                Ok(place) => break place,
                Err(_) => self.is_full.notify_waiters(),
            }
        };
        let is_full = self.is_full.clone();
        // axum has no deadlines, so the socket stays here, where it can be closed.
        let (mut near, far) = duplex(BUFFER);
        tokio::spawn(async move {
            tokio::select! {
                _ = timeout(LIFETIME, copy_bidirectional(&mut socket, &mut near)) => {}
                () = sleep(LIFETIME_WHEN_FULL).then(|()| is_full.notified()) => {}
            }
            drop(place);
        });
        (far, peer)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}
