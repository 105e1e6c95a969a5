//! A TCP relay that puts the server further away. It uses threads, as tokio's timers round up to a millisecond.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

pub struct Relay {
    pub port: u16,
    /// The listener stops once this is gone.
    alive: Option<Arc<()>>,
}

impl Relay {
    pub fn start(server_port: u16, delay: Duration) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let port = listener.local_addr()?.port();
        let alive = Arc::new(());
        let watch = Arc::downgrade(&alive);
        thread::spawn(move || {
            for client in listener.incoming().take_while(|_| watch.strong_count() > 0).flatten() {
                thread::spawn(move || relay(&client, server_port, delay));
            }
        });
        Ok(Self { port, alive: Some(alive) })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.alive = None;
        // Wakes the listener.
        _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

/// Requests bear the whole round trip. Reading goes on while they wait, so a pipeline pays once, as on a network.
fn relay(mut client: &TcpStream, server_port: u16, delay: Duration) -> io::Result<()> {
    let mut server = &TcpStream::connect((Ipv4Addr::LOCALHOST, server_port))?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (depart, in_flight) = mpsc::sync_channel::<(Instant, Vec<u8>)>(1024);
    thread::scope(|scope| {
        scope.spawn(move || {
            _ = io::copy(&mut server, &mut client);
            _ = client.shutdown(Shutdown::Both);
        });
        scope.spawn(move || {
            _ = in_flight.into_iter().try_for_each(|(due, bytes)| {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                server.write_all(&bytes)
            });
            _ = server.shutdown(Shutdown::Both);
        });
        let mut buffer = [0; 16 * 1024];
        while let Ok(length @ 1..) = client.read(&mut buffer)
            && depart.send((Instant::now() + delay, buffer[..length].to_vec())).is_ok()
        {}
        drop(depart);
    });
    Ok(())
}
