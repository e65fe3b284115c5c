//! Two Galera nodes that both take writes, with an instance on each.

use futures_util::future::join_all;
use idem_tests::Galera;

use crate::{bank::App, drivers::Pool};

pub async fn keys_run_once_and_transactions_are_refused<P: Pool>() {
    let cluster = Galera::start().await;
    let apps = cluster.urls().map(|url| App::on(P::open(&url, 3, None), |store| store));
    for app in &apps {
        app.store.migrate().await.unwrap();
        app.post("/orders").await.refused(503, "store_unavailable");
    }
    let client = async |first: usize| {
        for key in (first..1500).step_by(8) {
            let calls = apps.iter().map(|app| app.post("/available").key(key).until_answered());
            let mut replies = join_all(calls).await;
            replies.sort_by_key(|reply| reply.is_replay);
            let first = replies.remove(0).ran(201);
            replies.remove(0).replays(&first);
        }
    };
    join_all((0..8).map(client)).await;
}
