//! A relay on loopback that can stand for a partition: connections stay open, and their bytes vanish.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::spawn;

pub struct Relay {
    pub port: u16,
    is_cut: Arc<AtomicBool>,
}

impl Relay {
    pub fn to(port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), is_cut: Arc::default() };
        let is_cut = Arc::downgrade(&relay.is_cut);
        spawn(move || {
            for near in listener.incoming().flatten() {
                let Some(is_cut) = is_cut.upgrade() else { return };
                let Ok(far) = TcpStream::connect(("127.0.0.1", port)) else { continue };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (from, to, is_cut) = (from.try_clone().unwrap(), to.try_clone().unwrap(), is_cut.clone());
                    spawn(move || pass(from, to, &is_cut));
                }
            }
        });
        relay
    }

    pub fn cut(&self, is_cut: bool) {
        self.is_cut.store(is_cut, SeqCst);
    }
}

/// A connection that has lost anything never works again, and neither end learns that the other has closed.
fn pass(mut from: TcpStream, mut to: TcpStream, is_cut: &AtomicBool) {
    let (mut buffer, mut has_lost) = ([0; 8192], false);
    _ = to.set_nodelay(true);
    while let Ok(read @ 1..) = from.read(&mut buffer) {
        has_lost |= is_cut.load(SeqCst);
        if !has_lost && to.write_all(&buffer[..read]).is_err() {
            break;
        }
    }
    if !has_lost && !is_cut.load(SeqCst) {
        _ = to.shutdown(Shutdown::Write);
    }
}
