//! What happens to the server and the pooler during the soak.

use std::time::Duration;

use rand::prelude::*;
use rustix::process::Signal;

use super::POOL_SIZE;
use crate::support::{Database, Pooler};

#[derive(Clone, Copy)]
enum Fault {
    Terminate,
    Lock,
    Migrate,
    Reload,
    Restart,
}

/// One round, in random order and with random pauses.
pub fn inflict_each(database: &Database, pooler: &Pooler, random: &mut StdRng) {
    use Fault::*;
    let mut faults = [Terminate, Terminate, Terminate, Lock, Migrate, Reload, Reload, Restart];
    faults.shuffle(random);
    for fault in faults {
        std::thread::sleep(Duration::from_millis(random.random_range(0..700)));
        let table = ["accounts", "secrets", "labels"].choose(random).unwrap();
        match fault {
            Terminate => {
                let some = format!("FROM pg_stat_activity WHERE usename = '{}' AND random() < 0.3", database.name);
                database.superuser().run(&format!("SELECT pg_terminate_backend(pid) {some}"));
            }
            Lock => _ = database.superuser().run(&format!("BEGIN; LOCK {table}; SELECT pg_sleep(0.1); COMMIT")),
            Migrate => _ = database.superuser().run(&format!("ALTER TABLE {table} SET (fillfactor = 50)")),
            Reload => reload(pooler, random),
            Restart => {
                database.server.stop(["fast", "immediate"].choose(random).unwrap());
                database.server.start_again();
            }
        }
    }
}

/// Now and then with a mistake in the file.
fn reload(pooler: &Pooler, random: &mut StdRng) {
    let file = pooler.folder.path().join("pgsluice.yaml");
    let settings = std::fs::read_to_string(&file).unwrap();
    let (size, rate) = (random.random_range(0..=POOL_SIZE), ["unlimited", "100000"].choose(random).unwrap());
    let kept = settings.split_once("pool:").unwrap().0;
    std::fs::write(&file, format!("{kept}pool: {{size: {size}}}\nadmission: {{transactions: {{rate: {rate}}}}}"))
        .unwrap();
    pooler.signal(Signal::HUP);
}
