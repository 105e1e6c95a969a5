//! sqlx. Runs the scenario named on the command line, and prints "passed" if it does.

use std::path::Path;

use sqlx::migrate::Migrator;
use sqlx::postgres::{PgConnectOptions, PgListener, PgPool, PgPoolOptions};
use sqlx::{Acquire, AssertSqlSafe, Result, Row, query, query_scalar};
use tokio::task::{JoinSet, LocalSet};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let clients: i32 = std::env::var("CLIENTS").ok().and_then(|count| count.parse().ok()).expect("CLIENTS");
    let scenario = std::env::args().nth(1).expect("a scenario");
    let pool = PgPoolOptions::new().max_connections(2 * clients as u32).connect_with(PgConnectOptions::new()).await?;
    if scenario != "migrations" {
        migrations(&pool).await?;
    }
    let (local, mut tasks) = (LocalSet::new(), JoinSet::new());
    for client in 0..clients {
        let (pool, scenario) = (pool.clone(), scenario.clone());
        let work = async move {
            match &*scenario {
                "migrations" => migrations(&pool).await,
                "transactions" => transactions(&pool, client).await,
                "statement_cache" => statement_cache(&pool, client).await,
                "listeners" => listeners(&pool, client).await,
                _ => panic!("no scenario {scenario}"),
            }
        };
        tasks.spawn_local_on(work, &local);
    }
    local.run_until(tasks.join_all()).await.into_iter().collect::<Result<()>>()?;
    pool.close().await;
    println!("passed");
    Ok(())
}

/// When all clients start at once, only the advisory lock keeps a migration from running twice.
async fn migrations(pool: &PgPool) -> Result<()> {
    Migrator::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("migrations")).await?.run(pool).await?;
    assert_eq!(query_scalar::<_, i64>("SELECT count(*) FROM items").fetch_one(pool).await?, 1);
    Ok(())
}

async fn transactions(pool: &PgPool, client: i32) -> Result<()> {
    let insert = |n: i32| query("INSERT INTO items (client, n) VALUES ($1, $2) RETURNING n, mood").bind(client).bind(n);
    for n in 0..10 {
        let mut transaction = pool.begin().await?;
        assert_eq!(insert(n).fetch_one(&mut *transaction).await?.get::<i32, _>("n"), n);
        let mut savepoint = transaction.begin().await?;
        let error = insert(-1).execute(&mut *savepoint).await.expect_err("a negative number");
        assert!(error.as_database_error().is_some_and(|error| error.is_check_violation()), "{error}");
        savepoint.rollback().await?;
        // The others are dropped, which queues a rollback ahead of the connection's next use.
        if n % 2 == 0 {
            transaction.commit().await?;
        }
    }
    let own = query_scalar::<_, i32>("SELECT n FROM items WHERE client = $1 ORDER BY n").bind(client);
    assert_eq!(own.fetch_all(pool).await?, [0, 2, 4, 6, 8]);
    Ok(())
}

/// More statements than the driver keeps for a connection.
async fn statement_cache(pool: &PgPool, client: i32) -> Result<()> {
    let mut connection = pool.acquire().await?;
    for n in (0..120).chain(0..10) {
        let sum = query_scalar::<_, i32>(AssertSqlSafe(format!("SELECT {n} + $1"))).bind(client);
        assert_eq!(sum.fetch_one(&mut *connection).await?, n + client);
    }
    Ok(())
}

async fn listeners(pool: &PgPool, client: i32) -> Result<()> {
    let channels = [format!("first{client}"), format!("second{client}")];
    let mut listener = PgListener::connect_with(pool).await?;
    listener.listen_all(channels.iter().map(String::as_str)).await?;
    for channel in &channels {
        query("SELECT pg_notify($1, 'hello')").bind(channel).execute(pool).await?;
        let heard = listener.recv().await?;
        assert_eq!((heard.channel(), heard.payload()), (&**channel, "hello"));
    }
    Ok(())
}
