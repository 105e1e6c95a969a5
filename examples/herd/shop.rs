//! The application: a small shop. Parameters are drawn at random, so requests can rarely share an answer.

use rand::{Rng, RngExt};
use tokio_postgres::{Client, Error};

const PRODUCTS: i32 = 20_000;
const CATEGORIES: i32 = 200;
const CUSTOMERS: i32 = 5_000;
const HIGHEST_PRICE: i32 = 10_000;

const PRODUCT: &str = "SELECT name, cents, demand FROM herd.products WHERE id = $1";
const SEARCH: &str =
    "SELECT id, name, cents FROM herd.products WHERE category = $1 AND cents <= $2 ORDER BY cents DESC LIMIT 20";
const CART: &str = "SELECT name, quantity, quantity * cents::bigint
    FROM herd.carts JOIN herd.products ON id = product WHERE customer = $1 ORDER BY slot";
const COUNT_DEMAND: &str = "UPDATE herd.products SET demand = demand + $2 WHERE id = $1";
const PUT: &str = "INSERT INTO herd.carts VALUES ($1, $2, $3, $4)
    ON CONFLICT (customer, slot) DO UPDATE SET product = excluded.product, quantity = excluded.quantity";

/// Workers start together, so the lock lets one create the tables while the others wait.
pub async fn create(client: &Client) -> Result<(), Error> {
    let script = format!(
        "DO $$ BEGIN
            PERFORM pg_advisory_xact_lock(hashtext('herd'));
            IF EXISTS (SELECT FROM pg_namespace WHERE nspname = 'herd') THEN RETURN; END IF;
            CREATE SCHEMA herd;
            CREATE TABLE herd.products (id int PRIMARY KEY, category int, name text, cents int, demand int);
            CREATE TABLE herd.carts (customer int, slot int, product int, quantity int, PRIMARY KEY (customer, slot));
            INSERT INTO herd.products SELECT n, n % {CATEGORIES}, 'Product ' || n, 1 + n * 7919 % {HIGHEST_PRICE}, 0
                FROM generate_series(0, {PRODUCTS} - 1) n;
            INSERT INTO herd.carts SELECT n / 3, n % 3, n * 31 % {PRODUCTS}, 1
                FROM generate_series(0, 3 * {CUSTOMERS} - 1) n;
            CREATE INDEX ON herd.products (category, cents);
            ANALYZE herd.products, herd.carts;
        END $$"
    );
    client.batch_execute(&script).await
}

pub enum Request {
    ViewProduct { product: i32 },
    Search { category: i32, most_cents: i32 },
    ViewCart { customer: i32 },
    AddToCart { customer: i32, slot: i32, product: i32, quantity: i32 },
}

impl Request {
    pub fn draw(random: &mut impl Rng) -> Self {
        let mut below = |limit: i32| random.random_range(0..limit);
        match below(10) {
            0..4 => Self::ViewProduct { product: below(PRODUCTS) },
            4..6 => Self::Search { category: below(CATEGORIES), most_cents: below(HIGHEST_PRICE) },
            6..8 => Self::ViewCart { customer: below(CUSTOMERS) },
            // A cart has few slots, so a herd that is left running does not fill the disk.
            _ => Self::AddToCart {
                customer: below(CUSTOMERS),
                slot: below(8),
                product: below(PRODUCTS),
                quantity: 1 + below(3),
            },
        }
    }

    pub async fn run(self, client: &mut deadpool_postgres::Client) -> Result<(), Error> {
        match self {
            Self::ViewProduct { product } => {
                client.query_one(&client.prepare_cached(PRODUCT).await?, &[&product]).await?;
            }
            Self::Search { category, most_cents } => {
                client.query(&client.prepare_cached(SEARCH).await?, &[&category, &most_cents]).await?;
            }
            Self::ViewCart { customer } => {
                client.query(&client.prepare_cached(CART).await?, &[&customer]).await?;
            }
            Self::AddToCart { customer, slot, product, quantity } => {
                let (count, put) = (client.prepare_cached(COUNT_DEMAND).await?, client.prepare_cached(PUT).await?);
                let transaction = client.transaction().await?;
                transaction.execute(&count, &[&product, &quantity]).await?;
                transaction.execute(&put, &[&customer, &slot, &product, &quantity]).await?;
                transaction.commit().await?;
            }
        }
        Ok(())
    }
}
