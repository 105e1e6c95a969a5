//! The ways in: sockets, protocol versions and kinds of connection.

use crate::support::{Endpoint, setup};

#[test]
fn a_client_is_served_over_a_unix_socket() {
    let (database, pooler) = setup("");
    let mut client = Endpoint::unix(pooler.folder.path(), pooler.port, &database.name, &database.name).connect();
    assert_eq!(client.value("SELECT current_user"), database.name);
    pooler.await_metric("pgsluice_logins_total", 1);
}

#[tokio::test]
async fn a_driver_prepares_and_runs_a_statement() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let client = pooler.endpoint().driver().await.unwrap();
    assert_eq!(client.query_one("SELECT $1::int + 1", &[&41]).await.unwrap().get::<_, i32>(0), 42);
}
