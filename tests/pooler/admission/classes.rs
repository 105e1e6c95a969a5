//! The operator's classes.

use super::*;
use crate::support::{Postgres, setup};

fn hinted(class: &str, sql: &str) -> String {
    format!("{sql} /* pgsluice: class={class} */")
}

fn named(pooler: &Pooler, application: &str) -> Client {
    pooler.endpoint().with("application_name", application).connect()
}

#[test]
fn a_request_takes_its_hinted_class_or_else_the_first_that_matches() {
    let database = Postgres::shared().database();
    let name = &database.name;
    let settings = format!(
        "classes:
  - {{name: by_user, match: {{user: {name}_other}}}}
  - {{name: by_database, match: {{database: b}}}}
  - {{name: by_application, match: {{application_name: 'work*'}}}}
  - {{name: by_statement, match: {{statement: FROM pg_am}}}}
  - {{name: by_hint}}"
    );
    let (pooler, other) = two_of_each(&database, "", "", &settings);
    let plain = at(&pooler, "a", name);
    plain.connect().run("SELECT '/* pgsluice: class=by_hint */ FROM pg_am'");
    plain.connect().run(&hinted("by_user", WORK));
    assert_eq!(pooler.metric("pgsluice_class_requests_total"), 0.0);
    for (class, endpoint, sql) in [
        ("by_user", at(&pooler, "b", &other), WORK),
        ("by_database", at(&pooler, "b", name), WORK),
        ("by_application", plain.clone().with("application_name", "worker 1"), WORK),
        ("by_statement", plain.clone(), "select count(*) from  \"pg_am\""),
        ("by_hint", at(&pooler, "b", name), &hinted("by_hint", WORK)),
    ] {
        endpoint.connect().run(sql);
        assert_eq!(pooler.metric(&format!("pgsluice_class_requests_total {class}")), 1.0, "{class}");
    }
    assert_eq!(pooler.metric("pgsluice_class_requests_total"), 5.0);
}

#[test]
fn a_class_has_its_own_rate_deadline_and_sqlstate() {
    let class = format!("{{name: c, match: {{application_name: c}}, {ONE_TOKEN}, max_wait: 2s, sqlstate: 40001}}");
    let (_database, pooler) = setup(&format!("admission: {{queue: {{max_wait: 1h}}}}\nclasses: [{class}]"));
    let mut client = named(&pooler, "c");
    pooler.connect().run(WORK);
    client.run(WORK);
    let refusal = client.query(WORK);
    assert_eq!(refusal.sqlstate(), "40001");
    assert_eq!(refusal.error().field('M'), "pgsluice: waited too long in the queue for the class's rate (class c)");
    pooler.connect().run(WORK);
    assert_eq!(pooler.metric("pgsluice_class_refused_total"), 1.0);
    assert!(["held a request", "class=\"c\""].iter().all(|text| pooler.log().contains(text)));
}

#[test]
fn max_concurrency_holds_its_class_in_a_bounded_queue_and_nobody_else() {
    let class = "{name: c, match: {application_name: c}, max_concurrency: 1}";
    let (database, pooler) = setup(&format!("admission: {{queue: {{max_length: 1}}}}\nclasses: [{class}]"));
    let barrier = Barrier::raise(&database);
    let _holder = barrier.block(named(&pooler, "c"));
    let mut waiter = sending(named(&pooler, "c"), WORK);
    pooler.await_metric("pgsluice_bucket_waiting max_concurrency", 1);
    assert_refused(&named(&pooler, "c").query(WORK), "max_concurrency is full");
    pooler.connect().run(WORK);
    barrier.lift();
    waiter.until(b'Z').ok();
}

#[test]
fn a_class_that_refuses_does_not_queue_for_a_backend_or_a_pin() {
    let (database, pooler) = setup("pool: {size: 2}\nclasses: [{name: c, on_overload: refuse}]");
    let (barrier, mut client, mut pinned) = (Barrier::raise(&database), pooler.connect(), pooler.connect());
    pinned.run("SELECT pg_advisory_lock(2)");
    assert_refused(&client.query(&hinted("c", "SELECT pg_advisory_lock(3)")), "no room under the limit on pinned");
    let mut holder = barrier.block(pooler.connect());
    assert_refused(&client.query(&hinted("c", WORK)), "no room under pool.size (class c)");
    barrier.lift();
    holder.until(b'Z').ok();
    pooler.await_metric("pgsluice_backends_idle", 1);
    client.run(&hinted("c", WORK));
}

#[test]
fn a_class_that_waits_outlasts_the_queues_deadline() {
    let settings = "pool: {size: 1}\nadmission: {queue: {max_wait: 3s}}\nclasses: [{name: c, on_overload: wait}]";
    let (database, pooler) = setup(settings);
    let barrier = Barrier::raise(&database);
    let _holder = barrier.block(pooler.connect());
    let mut job = sending(pooler.connect(), &hinted("c", WORK));
    pooler.await_metric("pgsluice_queue_length", 1);
    assert_refused(&pooler.connect().query(WORK), "waited too long");
    barrier.lift();
    job.until(b'Z').ok();
}

#[test]
fn a_class_that_only_reports_counts_each_request_once_and_holds_none() {
    let (_database, pooler) = setup(&format!("classes: [{{name: c, match: {{}}, {ONE_TOKEN}, report_only: true}}]"));
    let mut client = pooler.connect();
    (0..3).for_each(|_| _ = client.run(&hinted("c", WORK)));
    assert_eq!(pooler.metric("pgsluice_class_would_hold_total"), 2.0);
    assert!(pooler.log().contains("would have held a request"));
}

#[test]
fn a_heavier_class_gets_more_of_a_contended_backend() {
    let (database, pooler) = setup("pool: {size: 1}\nclasses: [{name: light}, {name: heavy, weight: 20}]");
    database.direct().run("CREATE TABLE served (turn serial, class text)");
    let barrier = Barrier::raise(&database);
    let _holder = barrier.block(pooler.connect());
    let request = |class| {
        sending(
            pooler.connect(),
            &hinted(class, &format!("INSERT INTO served (class) SELECT '{class}' FROM pg_sleep(0.02)")),
        )
    };
    let clients: Vec<_> = [["light"; 12], ["heavy"; 12]].concat().into_iter().map(request).collect();
    pooler.await_metric("pgsluice_queue_length", 24);
    barrier.lift();
    clients.into_iter().for_each(|mut client| _ = client.until(b'Z').ok());
    let heavy = database.direct().value("SELECT count(*) FROM served WHERE turn <= 12 AND class = 'heavy'");
    assert!(heavy.parse::<u32>().unwrap() >= 8, "{heavy} of the first 12");
}
