//! Sockets, their buffers, their encryption, and the threads that serve them.

mod address;
mod listener;
mod origin;
mod stragglers;
mod stream;
mod threads;
pub mod tls;
mod wire;

pub use address::Address;
pub use listener::{Listener, bind_tcp, group_id};
pub use origin::Origin;
pub use stragglers::Stragglers;
pub use stream::Stream;
pub use threads::{Threads, note_batch, vital};
pub use wire::{Buffer, Received, Wire};
