//! What the benchmark's own clients ask for.

use anyhow::Result;

use crate::client::{Address, Client};
use crate::postgres::ACCOUNTS;
use crate::setup::APP;

#[derive(Clone, Copy)]
pub enum Request {
    /// A simple query, in which `:aid` becomes a random account, as in a pgbench script.
    Query(&'static str),
    /// A prepared point read, one of this many distinct statements.
    Prepared(u32),
    /// COPY this many lines of 100 bytes to the server, which parses them and keeps none.
    CopyIn(usize),
    /// Log in anew, and send one query.
    Login,
}

impl Request {
    pub async fn send(self, client: &mut Client, address: &Address) -> Result<()> {
        let account = rand::random_range(1..=ACCOUNTS).to_string();
        match self {
            Self::Query(sql) => client.query(&sql.replace(":aid", &account)).await,
            Self::Prepared(distinct) => {
                let n = rand::random_range(0..distinct);
                let sql = format!("SELECT abalance AS balance{n} FROM pgbench_accounts WHERE aid = $1");
                client.execute(&format!("s{n}"), &sql, &account).await
            }
            Self::CopyIn(lines) => {
                const LINES_PER_MESSAGE: usize = 500;
                let chunk = format!("{account:>99}\n").repeat(LINES_PER_MESSAGE);
                client.copy_in("COPY sink FROM STDIN WHERE false", chunk.as_bytes(), lines / LINES_PER_MESSAGE).await
            }
            Self::Login => {
                std::mem::replace(client, Client::connect(address, APP).await?).close().await?;
                client.query(&format!("SELECT {account}")).await
            }
        }
    }
}
