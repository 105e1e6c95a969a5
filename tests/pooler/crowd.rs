//! Many clients at once, who cancel and vanish at random moments, each see only their own session.

use rand::prelude::*;

use crate::support::message::*;
use crate::support::{Client, Pooler, Replies, setup};

const PROBE: &str = "SELECT current_setting('app.tenant'), current_setting('work_mem'), current_user, $1::text";

fn join(pooler: &Pooler, tenant: u64, role: &str) -> Client {
    let mut client = pooler.endpoint().with("work_mem", &format!("{tenant}MB")).connect();
    client.run(&format!("SET app.tenant = '{tenant}'; SET ROLE {role}; LISTEN c{tenant}"));
    client.exchange(&[parse("probe", PROBE), sync()]).ok();
    client
}

fn chore(random: &mut StdRng, tenant: u64) -> Message {
    let chores = [
        "INSERT INTO t DEFAULT VALUES".into(),
        "SELECT pg_sleep(0.001)".into(),
        "SELECT count(*) FROM t".into(),
        format!("DO 'BEGIN PERFORM pg_sleep(0.001); NOTIFY c{tenant}; END'"),
        "BEGIN; SET app.tenant = 'undone'; RESET ROLE; SELECT pg_sleep(0.001)".into(),
    ];
    query(chores.choose(random).unwrap())
}

fn was_cancelled(replies: &Replies) -> bool {
    replies.tagged(b'E').inspect(|error| assert_eq!(error.field('C'), "57014", "{error:?}")).count() > 0
}

#[test]
fn each_client_in_a_restless_crowd_sees_only_its_own_session() {
    // On a busy machine so many cancels would pass for impatience, and be answered by shedding.
    let (database, pooler) = setup("pool: {size: 2}\nadmission: {adaptive: false}");
    let roles = [database.role("a"), database.role("b")];
    pooler.connect().run("CREATE TABLE t (id serial); GRANT ALL ON t, t_id_seq TO PUBLIC");
    let member = |tenant: u64| {
        let (mut random, role) = (StdRng::seed_from_u64(tenant), &roles[tenant as usize % 2]);
        let mut client = join(&pooler, tenant, role);
        for round in (0..150).map(|round| round.to_string()) {
            client.send(&[chore(&mut random, tenant)]);
            match random.random_range(0..10) {
                0 => {
                    drop(client);
                    client = join(&pooler, tenant, role);
                }
                choice => {
                    (choice < 4).then(|| client.cancel());
                    let replies = client.until(b'Z');
                    assert!(!was_cancelled(&replies) || choice < 4);
                    // As in PostgreSQL, a late cancel may hit this too.
                    while was_cancelled(&client.query("ROLLBACK")) {}
                }
            }
            let seen = client.exchange(&[run("probe", &[&round]), sync()]).value();
            assert_eq!(seen, format!("{tenant}|{tenant}MB|{role}|{round}"));
            assert!(client.notifications.drain(..).all(|seen| seen.starts_with(&format!("c{tenant}:"))));
        }
    };
    std::thread::scope(|scope| (1..=8).for_each(|tenant| _ = scope.spawn(move || member(tenant))));
    database.await_processes(0, "state <> 'idle'");
}
