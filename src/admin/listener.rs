//! Bounds the number and the life of HTTP connections, which would otherwise take the descriptors kept for backends.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use tokio::io::{DuplexStream, copy_bidirectional, duplex};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::net::Stragglers;

const MAX_CONNECTIONS: usize = 16;
const LIFETIME: Duration = Duration::from_secs(10);
/// Silent connections must not keep a liveness probe waiting.
const LIFETIME_WHEN_FULL: Duration = Duration::from_millis(100);
const BUFFER: usize = 16 << 10;

pub struct Bounded {
    listener: TcpListener,
    places: Arc<Semaphore>,
    open: Arc<Stragglers>,
}

impl Bounded {
    pub fn new(listener: TcpListener) -> Self {
        let open = Arc::new(Stragglers::older_than(LIFETIME_WHEN_FULL));
        Self { listener, places: Arc::new(Semaphore::new(MAX_CONNECTIONS)), open }
    }
}

impl Listener for Bounded {
    type Io = DuplexStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (DuplexStream, SocketAddr) {
        let (mut socket, peer) = Listener::accept(&mut self.listener).await;
        let place = loop {
            if self.places.available_permits() == 0 {
                self.open.evict();
            }
            if let Ok(place) = timeout(LIFETIME_WHEN_FULL / 10, self.places.clone().acquire_owned()).await {
                break place;
            }
        };
        let open = self.open.clone();
        // axum has no deadlines, so the socket stays here, where it can be closed.
        let (mut near, far) = duplex(BUFFER);
        tokio::spawn(async move {
            open.watch(timeout(LIFETIME, copy_bidirectional(&mut socket, &mut near))).await;
            drop(place);
        });
        (far, peer)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}
