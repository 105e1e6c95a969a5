//! A ROLLBACK that goes to the server with the next client's request shows to neither of them.

use crate::herd::{ADMITTED, PROTOCOLS, Protocol, await_blocked, lock, shop};
use crate::support::message::{Message, query};
use crate::support::{Client, Pooler, Replies, eventually};

const HANDOVERS: &str = "pgsluice_handovers_total";

/// Has `first` run statements in a transaction and roll back while `next` waits for the only backend.
fn roll_back_before(
    pooler: &Pooler,
    (first, statements, protocol): (&mut Client, &[&str], Protocol),
    (next, request): (&mut Client, &[Message]),
) -> Replies {
    let (rollback, admitted) = (protocol.request(first, "ROLLBACK", ""), pooler.metric(ADMITTED));
    statements.iter().for_each(|sql| _ = first.run(sql));
    next.send(request);
    eventually("the next client waits", || pooler.metric(ADMITTED) >= admitted + 2.0);
    first.exchange(&rollback)
}

/// Only a young transaction is handed over, so a busy machine may need a few tries.
fn until_handed_over(pooler: &Pooler, mut play: impl FnMut()) {
    let before = pooler.metric(HANDOVERS);
    eventually("a ROLLBACK is handed over", || {
        play();
        pooler.metric(HANDOVERS) > before
    });
}

#[test]
fn the_next_client_is_outside_the_transaction_whatever_it_sends() {
    let (database, pooler) = shop("pool: {size: 1, batch: always}");
    let (mut first, mut next, mut direct) = (pooler.connect(), pooler.connect(), database.direct());
    first.run("SET work_mem = '7MB'");
    let reading = ["BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", "SELECT label FROM items"];
    for protocol in PROTOCOLS {
        direct.run("BEGIN");
        let rollback = protocol.request(&mut direct, "ROLLBACK", "");
        let rolled_back = direct.exchange(&rollback);
        let question = "SELECT current_setting('transaction_isolation'), current_setting('work_mem')";
        for sql in ["UPDATE stock SET n = 1", question, "VACUUM stock", "SELECT 1 / 0"] {
            let (request, same) = (protocol.request(&mut next, sql, ""), protocol.request(&mut direct, sql, ""));
            let expected = direct.exchange(&same);
            until_handed_over(&pooler, || {
                assert_eq!(
                    roll_back_before(&pooler, (&mut first, &reading, protocol), (&mut next, &request)),
                    rolled_back
                );
                assert_eq!(next.until(b'Z'), expected, "{protocol:?}: {sql}");
            });
        }
    }
    database.await_processes(0, "state = 'idle in transaction'");
}

#[test]
fn the_first_client_is_answered_and_holds_no_lock_while_the_next_one_is_blocked() {
    let (database, pooler) = shop("pool: {size: 1}");
    let (mut first, mut next) = (pooler.connect(), pooler.connect());
    (0..20).for_each(|_| _ = next.run("SELECT n FROM stock"));
    until_handed_over(&pooler, || {
        next.run("BEGIN");
        let (locker, reading) = (lock(&database, "stock"), ["BEGIN", "SELECT label FROM items"]);
        let blocked = [query("SELECT n FROM stock")];
        let replies = roll_back_before(&pooler, (&mut first, &reading, Protocol::Simple), (&mut next, &blocked));
        assert_eq!(replies.status(), 'I');
        await_blocked(&database, 1);
        database.direct().run("BEGIN; LOCK items NOWAIT; COMMIT");
        drop(locker);
        assert_eq!(next.until(b'Z').status(), 'T');
        next.run("COMMIT");
    });
}

#[test]
fn a_transaction_that_has_done_more_than_read_ends_by_itself() {
    let (_database, pooler) = shop("pool: {size: 1}");
    let (mut first, mut next) = (pooler.connect(), pooler.connect());
    for sql in ["SET LOCAL timezone = 'Asia/Tokyo'", "UPDATE stock SET n = 2", "SELECT * FROM drawn"].repeat(2) {
        let request = [query("SELECT n FROM stock")];
        roll_back_before(&pooler, (&mut first, &["BEGIN", sql], Protocol::Simple), (&mut next, &request)).ok();
        assert_eq!(next.until(b'Z').value(), "1");
    }
    assert_eq!(pooler.metric(HANDOVERS), 0.0);
}
