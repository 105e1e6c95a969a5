//! Sockets, their buffers, and the threads that serve them.

mod listener;
mod stream;
mod threads;
mod wire;

pub use listener::Listener;
pub use stream::{Address, Stream};
pub use threads::Threads;
pub use wire::{Buffer, Received, Wire};
