//! Bounds the number and the life of HTTP connections, which would otherwise take the descriptors kept for backends.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use tokio::io::{DuplexStream, copy_bidirectional, duplex};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

const MAX_CONNECTIONS: usize = 16;
const LIFETIME: Duration = Duration::from_secs(10);
const BUFFER: usize = 16 << 10;

pub struct Bounded {
    listener: TcpListener,
    places: Arc<Semaphore>,
}

impl Bounded {
    pub fn new(listener: TcpListener) -> Self {
        Self { listener, places: Arc::new(Semaphore::new(MAX_CONNECTIONS)) }
    }
}

impl Listener for Bounded {
    type Io = DuplexStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (DuplexStream, SocketAddr) {
        let place = self.places.clone().acquire_owned().await;
        let (mut socket, peer) = Listener::accept(&mut self.listener).await;
        // axum has no deadlines, so the socket stays here, where it can be closed.
        let (mut near, far) = duplex(BUFFER);
        tokio::spawn(async move {
            _ = tokio::time::timeout(LIFETIME, copy_bidirectional(&mut socket, &mut near)).await;
            drop(place);
        });
        (far, peer)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}
