//! The samples that `docs/drivers.md` shows or links to. `scripts/check-packages` also builds each
//! as an app of its own.

mod with_diesel;
mod with_sea_orm;
mod with_sqlx08;
mod with_tokio_postgres;

use axum::Router;

use crate::{
    bank::{Bank, Database},
    drivers::{
        Pool, diesel::Diesel, sea_orm::SeaOrm, sqlx::v08::Sqlx, tokio_postgres::TokioPostgres,
    },
};

async fn deposits_once<P: Pool>(database: Database, routes: impl AsyncFnOnce(P) -> Router) {
    let bank = Bank::open::<P>(database).await;
    let routes = routes(P::open(&bank.url, 3, None)).await;
    let call = bank.app::<P>().post("/deposits").to(routes);
    let first = call.clone().until_answered().await;
    assert_eq!(first.status, 201);
    call.until_answered().await.replays(&first);
    assert_eq!(bank.entries().await, 1);
}

#[tokio::test]
async fn on_diesel() {
    let routes = async |Diesel(pool)| with_diesel::routes(pool).await.unwrap();
    deposits_once(Database::Postgres, routes).await;
}

#[tokio::test]
async fn on_sea_orm() {
    for database in [Database::MySql, Database::Postgres, Database::Sqlite] {
        deposits_once(database, async |SeaOrm(db)| with_sea_orm::routes(db).await.unwrap()).await;
    }
}

#[tokio::test]
async fn on_sqlx08() {
    let routes = async |Sqlx(pool)| with_sqlx08::routes(pool).await.unwrap();
    deposits_once(Database::Postgres, routes).await;
}

#[tokio::test]
async fn on_tokio_postgres() {
    let routes = async |TokioPostgres(pool)| with_tokio_postgres::routes(pool).await.unwrap();
    deposits_once(Database::Postgres, routes).await;
}
