//! What the status page is served. `integration/tests/test_status_page.py` has it in a browser.

use serde_json::Value;

use crate::support::{Pooler, eventually, setup};

fn runs_of(pooler: &Pooler, shape: &str) -> u64 {
    let listed: Vec<Value> = serde_json::from_str(&pooler.http("/status/shapes").1).unwrap();
    listed.iter().filter(|row| row["shape"] == shape).map(|row| row["runs"].as_u64().unwrap()).sum()
}

#[test]
fn each_run_counts_once_under_its_own_shape_whether_batched_or_not() {
    for (settings, is_batched) in [("pool: {batch: always}", true), ("pool: {batch: false}", false)] {
        let (_database, pooler) = setup(settings);
        let mut client = pooler.connect();
        for number in 0..20 {
            client.run(&format!("SELECT {number} + 1"));
        }
        eventually("every run is counted", || runs_of(&pooler, "select ? + ?") == 20);
        assert_eq!(pooler.metric("pgsluice_batched_reads_total") > 0.0, is_batched);
        assert_eq!(pooler.metric("pgsluice_admitted_total"), 20.0);
    }
}

#[test]
fn a_refused_transaction_has_arrived_but_is_not_admitted() {
    let (_database, pooler) = setup("pool: {size: 1}\nclasses: [{name: hasty, on_overload: refuse}]");
    let (mut holder, mut other) = (pooler.connect(), pooler.connect());
    holder.run("BEGIN; SELECT 1");
    assert_eq!(other.query("/* pgsluice: class=hasty */ SELECT txid_current()").sqlstate(), "55000");
    let counts = ["transactions", "admitted", "refused"].map(|name| pooler.metric(&format!("pgsluice_{name}_total")));
    assert_eq!(counts, [2.0, 1.0, 1.0]);
}
