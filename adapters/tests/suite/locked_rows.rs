//! Another session locks rows of the store's table. That holds up only their own keys.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::{
    bank::{Bank, Gate},
    drivers::Pool,
};

/// Only a call that waits for a lock takes this long.
const HANG: Duration = Duration::from_secs(20);

pub async fn unrelated_keys_are_served_while_running_ones_are_locked<P: Pool>(bank: Bank) {
    let (app, gate) = (bank.app::<P>(), Gate::new());
    let start = |path, key| app.post(path).key(key).held_by(&gate).spawn();
    // Either kind could take every connection that is open to it.
    let plain: Vec<_> = (0..8).map(|key| start("/brief", key)).collect();
    let in_tx = [8, 9].map(|key| start("/charges", key));
    gate.holds(10).await;
    let locker = bank.lock_records().await;

    // First the renewals meet the locks, and then the responses do too.
    for key in ["L", "M"] {
        sleep(Duration::from_millis(1500)).await;
        timeout(HANG, app.post("/available").key(key).into_future()).await.unwrap().ran(201);
        gate.open();
    }
    for reply in timeout(HANG, join_all(in_tx)).await.unwrap() {
        assert_eq!(reply.unwrap().status, 503);
    }
    app.post("/orders").await.ran(201);
    assert_eq!(bank.entries().await, 1);

    locker.rollback().await.unwrap();
    for (key, reply) in join_all(plain).await.into_iter().enumerate() {
        app.post("/brief").key(key).until_answered().await.replays(&reply.unwrap().ran(201));
    }
}
