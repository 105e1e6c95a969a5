//! The console: PgBouncer's commands and our own, for clients of the database `pgsluice` or `pgbouncer`.
//!
//! It uses no backend, token or place under `max_clients`, so it answers whatever state the pools are in.

pub mod command;
mod connections;
mod control;
mod inventory;
mod session;
mod stats;
mod table;
mod topics;

use std::sync::Arc;

pub use command::Shutdown;
use tokio::sync::{mpsc, oneshot};

use crate::client::Frontend;

/// Its name in its own listings, which monitoring knows to leave out.
const CONSOLE: &str = "pgbouncer";

pub enum Change {
    Reload,
    Set { key: String, value: String },
}

/// It is answered with a warning, if there is one, or with why the running settings stay.
pub type ChangeRequest = (Change, oneshot::Sender<Result<Option<String>, String>>);

pub struct Console {
    frontend: Arc<Frontend>,
    changes: mpsc::Sender<ChangeRequest>,
    shutdowns: mpsc::Sender<Shutdown>,
    history: stats::History,
}

pub fn start(frontend: Arc<Frontend>, changes: mpsc::Sender<ChangeRequest>, shutdowns: mpsc::Sender<Shutdown>) {
    let (door, mut operators) = mpsc::channel(1);
    _ = frontend.console.set(door);
    let console = Arc::new(Console { frontend, changes, shutdowns, history: stats::History::default() });
    tokio::spawn(stats::keep_history(console.clone()));
    tokio::spawn(async move {
        while let Some(operator) = operators.recv().await {
            tokio::spawn(session::serve(console.clone(), operator));
        }
    });
}
