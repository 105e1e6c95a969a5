//! Clients on several threads, sharing one pool.

use crate::support::message::*;
use crate::support::setup;

#[test]
fn clients_on_every_thread_share_the_capped_pool_and_get_their_own_answers() {
    let (database, pooler) = setup("min_threads: 4\npool: {size: 3}");
    database.direct().run("CREATE TABLE t (id serial, owner int)");
    std::thread::scope(|scope| {
        for number in 0..24 {
            let mut client = pooler.connect();
            scope.spawn(move || {
                client.run(&format!("SET app.number = {number}"));
                for round in 0..40 {
                    let id = client.value(&format!("INSERT INTO t (owner) VALUES ({number}) RETURNING id"));
                    assert_eq!(client.value("SELECT lastval()"), id);
                    assert_eq!(client.value("SELECT current_setting('app.number')"), number.to_string());
                    assert_eq!(client.value(&format!("SELECT {number} + {round}")), (number + round).to_string());
                }
            });
        }
    });
    pooler.await_metric("pgsluice_threads_in_use", 4);
    assert!(pooler.metric("pgsluice_backends") <= 3.0);
    assert_eq!(database.direct().value("SELECT count(*) FROM t"), "960");
}

#[test]
fn a_cancel_reaches_a_client_on_another_thread() {
    let (database, pooler) = setup("min_threads: 4\npool: {size: 1}");
    for _ in 0..8 {
        let mut client = pooler.connect();
        client.send(&[query("SELECT pg_sleep(60)")]);
        database.await_processes(1, "wait_event = 'PgSleep'");
        client.cancel();
        assert_eq!(client.until(b'Z').sqlstate(), "57014");
    }
}
