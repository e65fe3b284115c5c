//! The store goes on, whatever the app does with its pool.

use std::time::Duration;

use futures_util::future::join_all;

use crate::{
    bank::{App, Bank, Gate},
    drivers::Pool,
};

pub async fn handlers_that_also_query_the_pool_do_not_deadlock<P: Pool>(bank: Bank) {
    let app = bank.app::<P>();
    let calls = (0..10).map(|key| app.post("/orders").key(key).querying(&app).until_answered());
    assert!(join_all(calls).await.iter().all(|reply| reply.status == 201));
    assert_eq!(bank.entries().await, 10);
}

pub async fn replays_go_on_while_transactions_are_at_their_cap<P: Pool>(bank: Bank) {
    let app = App::on(P::open(&bank.url, 5, None), |store| store.max_transactions(1));
    let (first, gate) = (app.post("/orders").await.ran(201), Gate::new());
    let holder = app.post("/orders").key("L").held_by(&gate).spawn();
    gate.holds(1).await;
    let waiting = app.post("/orders").key("M").spawn();
    app.post("/orders").until_answered().await.replays(&first);
    tokio::time::sleep(Duration::from_millis(300)).await;
    assert!(!waiting.is_finished());
    gate.open();
    holder.await.unwrap().ran(201);
    waiting.await.unwrap().ran(201);
}

pub async fn replays_and_renewals_go_on_while_the_pool_is_taken<P: Pool>(bank: Bank) {
    outlast_a_taken_pool(|| App::on(P::open(&bank.url, 1, None), |store| store)).await;
}

pub async fn outlast_a_taken_pool(open: impl Fn() -> App) {
    let (app, other, gate) = (open(), open(), Gate::new());
    let first = app.post("/orders").await.ran(201);
    let slow = app.post("/plain").held_by(&gate).spawn();
    gate.holds(1).await;
    let holder = tokio::spawn(app.post("/orders").key("L").held_by(&gate).until_answered());
    gate.holds(2).await;

    app.post("/orders").until_answered().await.replays(&first);
    // Longer than the slow handler's lease.
    tokio::time::sleep(Duration::from_millis(9500)).await;
    other.post("/plain").await.refused(409, "in_progress");
    gate.open();
    slow.await.unwrap().ran(201);
    holder.await.unwrap().ran(201);
}
