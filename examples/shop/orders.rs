//! The shop's own tables.
//!
//! Idem's store can be anywhere, so these writes are `run` steps, which may run twice or land late.
//! Each is therefore one statement, on the row that the sale's key names.

use idem_runtime::Failure;
use serde::{Deserialize, Serialize};
use sqlx::SqlitePool;
use uuid::Uuid;

const CENTS: u32 = 4200;

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub id: i64,
    pub customer: String,
    pub cents: u32,
}

#[derive(Clone)]
pub struct Orders {
    pool: SqlitePool,
    seats: u32,
}

impl Orders {
    /// The orders of a hall with so many seats.
    pub async fn open(pool: SqlitePool, seats: u32) -> sqlx::Result<Self> {
        // The index keeps an order from being paid again once Idem has forgotten its sale.
        let create = "
            CREATE TABLE IF NOT EXISTS orders (
                id INTEGER PRIMARY KEY, customer TEXT NOT NULL, cents INTEGER NOT NULL
            );
            CREATE TABLE IF NOT EXISTS seats (
                key TEXT PRIMARY KEY, order_id INTEGER NOT NULL, state TEXT NOT NULL
            );
            CREATE UNIQUE INDEX IF NOT EXISTS taken ON seats (order_id) WHERE state != 'released';";
        sqlx::raw_sql(create).execute(&pool).await?;
        Ok(Self { pool, seats })
    }

    pub async fn create(&self, customer: &str) -> sqlx::Result<Order> {
        let insert = sqlx::query("INSERT INTO orders (customer, cents) VALUES (?, ?)");
        let id = insert.bind(customer).bind(CENTS).execute(&self.pool).await?.last_insert_rowid();
        Ok(Order { id, customer: customer.into(), cents: CENTS })
    }

    /// The order, if it is this customer's.
    pub async fn find(&self, id: i64, customer: &str) -> sqlx::Result<Option<Order>> {
        let select = sqlx::query_scalar("SELECT cents FROM orders WHERE id = ? AND customer = ?");
        let cents = select.bind(id).bind(customer).fetch_optional(&self.pool).await?;
        Ok(cents.map(|cents| Order { id, customer: customer.into(), cents }))
    }

    /// `held` or `sold`, if the order has a seat.
    pub async fn seat_of(&self, order: &Order) -> sqlx::Result<Option<String>> {
        let select = "SELECT state FROM seats WHERE order_id = ? AND state != 'released'";
        sqlx::query_scalar(select).bind(order.id).fetch_optional(&self.pool).await
    }

    /// Says whether the seat is held. It is not if the hall is full, or the order has one already.
    pub async fn hold(&self, seat: Uuid, order: &Order) -> sqlx::Result<bool> {
        let insert = sqlx::query(
            "INSERT OR IGNORE INTO seats SELECT ?, ?, 'held'
             WHERE (SELECT count(*) FROM seats WHERE state != 'released') < ?",
        );
        insert.bind(seat.to_string()).bind(order.id).bind(self.seats).execute(&self.pool).await?;
        let select = sqlx::query("SELECT 1 FROM seats WHERE key = ? AND state != 'released'");
        Ok(select.bind(seat.to_string()).fetch_optional(&self.pool).await?.is_some())
    }

    pub async fn sell(&self, seat: Uuid) -> Result<(), Failure> {
        let sell =
            sqlx::query("UPDATE seats SET state = 'sold' WHERE key = ? AND state != 'released'");
        match sell.bind(seat.to_string()).execute(&self.pool).await?.rows_affected() {
            0 => Err(Failure::park("The order is paid, but its seat is no longer held.")),
            _ => Ok(()),
        }
    }

    /// The row stays, so that a `hold` which lands late takes no seat.
    pub async fn release(&self, seat: Uuid, order: &Order) -> sqlx::Result<()> {
        let release = sqlx::query("INSERT OR REPLACE INTO seats VALUES (?, ?, 'released')");
        release.bind(seat.to_string()).bind(order.id).execute(&self.pool).await.map(drop)
    }
}
