//! The shop's own tables.

use std::path::Path;

use serde::{Deserialize, Serialize};
use sqlx::{SqliteConnection, SqlitePool, sqlite::SqliteConnectOptions};

use super::{auth::User, crash, pay::Payment, provider::Charge};

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Item {
    Tea,
    Teapot,
}

#[derive(Deserialize)]
pub struct Cart {
    pub item: Item,
    /// The provider's token for a card. A card's number has no place in the store.
    pub card: String,
}

/// The first step's value. It fixes the price, so every try charges the same.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub id: i64,
    pub customer: String,
    pub item: String,
    pub cents: u32,
    pub card: String,
}

#[derive(Serialize, Deserialize)]
pub struct Sale {
    order: i64,
    charge: String,
}

#[derive(Serialize, Deserialize)]
pub struct SoldOut;

#[derive(Serialize)]
pub struct Row {
    id: i64,
    item: String,
    state: String,
    charge: Option<String>,
}

pub async fn open(file: &Path) -> sqlx::Result<SqlitePool> {
    let options = SqliteConnectOptions::new().filename(file).create_if_missing(true);
    let pool = SqlitePool::connect_with(options).await?;
    let create = "
        CREATE TABLE IF NOT EXISTS purchases (
            id INTEGER PRIMARY KEY, customer TEXT NOT NULL, item TEXT NOT NULL,
            state TEXT NOT NULL DEFAULT 'pending', charge TEXT
        );
        CREATE TABLE IF NOT EXISTS stock (item TEXT PRIMARY KEY, count INTEGER NOT NULL);
        INSERT OR IGNORE INTO stock VALUES ('tea', 1000), ('teapot', 0);";
    sqlx::raw_sql(create).execute(&pool).await?;
    Ok(pool)
}

pub async fn insert(db: &mut SqliteConnection, payment: &Payment) -> sqlx::Result<Order> {
    let (item, cents) = match payment.item {
        Item::Tea => ("tea", 450),
        Item::Teapot => ("teapot", 4200),
    };
    let insert = sqlx::query("INSERT INTO purchases (customer, item) VALUES (?, ?)");
    let (customer, card) = (payment.customer.clone(), payment.card.clone());
    let inserted = crash::around("order", insert.bind(&customer).bind(item).execute(db)).await?;
    Ok(Order { id: inserted.last_insert_rowid(), customer, item: item.into(), cents, card })
}

/// Marks the order as paid, and takes its item out of the stock. If there is none, `try_commit`
/// rolls the mark back.
pub async fn sell(
    db: &mut SqliteConnection,
    order: &Order,
    charge: Charge,
) -> sqlx::Result<Result<Sale, SoldOut>> {
    crash::around("sale", async {
        let mark = sqlx::query("UPDATE purchases SET state = 'paid', charge = ? WHERE id = ?");
        mark.bind(&charge.id).bind(order.id).execute(&mut *db).await?;
        let take = sqlx::query("UPDATE stock SET count = count - 1 WHERE item = ? AND count > 0");
        Ok(match take.bind(&order.item).execute(db).await?.rows_affected() {
            0 => Err(SoldOut),
            _ => Ok(Sale { order: order.id, charge: charge.id }),
        })
    })
    .await
}

/// An order may be undone after its sale, and its item then goes back.
pub async fn cancel(db: &mut SqliteConnection, order: &Order) -> sqlx::Result<()> {
    crash::around("cancel", async {
        let put_back = sqlx::query(
            "UPDATE stock SET count = count + 1
             WHERE item = (SELECT item FROM purchases WHERE id = ? AND state = 'paid')",
        );
        put_back.bind(order.id).execute(&mut *db).await?;
        let mark = sqlx::query("UPDATE purchases SET state = 'cancelled' WHERE id = ?");
        mark.bind(order.id).execute(db).await.map(drop)
    })
    .await
}

pub async fn of(pool: &SqlitePool, user: &User) -> sqlx::Result<Vec<Row>> {
    let select = "SELECT id, item, state, charge FROM purchases WHERE customer = ? ORDER BY id";
    let rows = sqlx::query_as(select).bind(&user.name).fetch_all(pool).await?;
    Ok(rows.into_iter().map(|(id, item, state, charge)| Row { id, item, state, charge }).collect())
}
