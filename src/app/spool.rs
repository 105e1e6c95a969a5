//! Writes the log from a thread of its own, so that a full pipe or a stuck disk does not stop the clients.
//!
//! A line is normally written before its caller goes on, so none is lost to a crash or an exit.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

/// Past this many unwritten lines, new ones are dropped.
const MAX_LINES: usize = 4096;
const PATIENCE: Duration = Duration::from_millis(20);

pub struct Spool {
    lines: SyncSender<(Vec<u8>, SyncSender<()>)>,
    /// Nobody waits for the writer until it has caught up.
    is_behind: Arc<AtomicBool>,
}

impl Spool {
    pub fn start(mut destination: impl Write + Send + 'static) -> io::Result<Arc<Self>> {
        let (lines, queue) = sync_channel::<(Vec<u8>, SyncSender<()>)>(MAX_LINES);
        let is_behind = Arc::new(AtomicBool::new(false));
        let spool = Arc::new(Self { lines, is_behind: is_behind.clone() });
        std::thread::Builder::new().name("log".into()).spawn(move || {
            while let Ok(first) = queue.recv() {
                for (line, _caller) in std::iter::once(first).chain(queue.try_iter()) {
                    _ = destination.write_all(&line);
                }
                is_behind.store(false, Relaxed);
            }
        })?;
        Ok(spool)
    }
}

impl Write for &Spool {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let (caller, written) = sync_channel(0);
        if self.lines.try_send((line.into(), caller)).is_err() {
            metrics::counter!("pgsluice_log_lines_dropped_total").increment(1);
        } else if !self.is_behind.load(Relaxed) && written.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            self.is_behind.store(true, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_reader_that_stalls_blocks_nobody_and_later_gets_whole_lines() {
        let (mut reader, writer) = io::pipe().unwrap();
        let (spool, line) = (Spool::start(writer).unwrap(), [b'x'; 100]);
        (0..3 * MAX_LINES).for_each(|_| (&*spool).write_all(&line).unwrap());
        drop(spool);
        let read = reader.read_to_end(&mut Vec::new()).unwrap();
        assert!(read % line.len() == 0 && (MAX_LINES..3 * MAX_LINES).contains(&(read / line.len())), "{read}");
    }
}
