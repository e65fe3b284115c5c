//! Groups, and one verb for many operations.

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::Duration,
};

use idem_runtime::{
    MemoryStore, StoreError,
    operations::Filter,
    store::{Entry, Index, Operations, Put, RecordId, Source, Write},
};
use idem_tests::eventually;
use serde_json::{Value, json};

use crate::{
    shop::{OUT_OF_STOCK, Reply, Shop},
    stores::{Kind, Store},
    verbs::WHY,
};

async fn outage(shop: &Shop, orders: u32) {
    for order in 1..=orders {
        shop.stuck(&order.to_string()).await;
    }
    shop.provider.is_up.store(true, SeqCst);
}

async fn all_end(shop: &Shop) {
    let filter = Filter::default();
    let have_ended =
        async || shop.idempotency.list(&filter).await.unwrap().operations.is_empty().then_some(());
    eventually("all have ended", have_ended).await;
}

/// The job's page, once it has this text.
async fn until(shop: &Shop, path: &str, text: &str) -> Reply {
    eventually(text, async || Some(shop.get(path).send().await).filter(|it| it.text.contains(text)))
        .await
}

async fn report(shop: &Shop, sent: Reply) -> Reply {
    until(shop, &shop.follow(sent).await.path, " 0 to go").await
}

async fn one_form_resumes_a_group_and_only_what_it_showed(shop: Shop) {
    shop.order("/pay", OUT_OF_STOCK).await.shows(424, &[]);
    outage(&shop, 120).await;
    let overview =
        shop.get("/console").send().await.shows(200, &["The stock is wrong", "1 parked"]);
    let list = shop.click(&overview, "120 operations").await.lacks("order 999");
    let form = shop.click(&list, "Resume all").await;
    let form =
        form.shows(200, &["Resume 120 operations", "order 120<", "None has a call in doubt"]);

    shop.finish("7").await;
    shop.provider.is_up.store(false, SeqCst);
    let unseen = shop.stuck("121").await;
    shop.provider.is_up.store(true, SeqCst);
    let other = shop.another(|it| it).await;
    let (first, second) =
        tokio::join!(shop.submit(&form, &[WHY]).send(), other.submit(&form, &[WHY]).send());
    assert_eq!(first.headers["location"], second.headers["location"]);
    let texts = ["119 resumed, 1 skipped", "order 7<", "has changed", "Ticket 7"];
    report(&other, first).await.shows(200, &texts).lacks("http-equiv");
    report(&shop, shop.submit(&form, &[WHY]).send().await).await.shows(200, &texts);
    for order in 1..=120 {
        shop.ended("/pay", &order.to_string()).await;
    }
    assert_eq!(shop.provider.charges.load(SeqCst), 120);
    assert_eq!(shop.examine("/pay", "121").await.unwrap().summary.seen, unseen.summary.seen);
}

async fn stale_calls_are_left_out_unless_they_are_included(shop: Shop) {
    shop.parked("1").await;
    shop.stuck("2").await;
    let form = async || {
        shop.click(&shop.get("/console/operations?stage=any").send().await, "Resume all").await
    };
    shop.provider.is_up.store(true, SeqCst);
    let both = form().await.shows(
        200,
        &["Resume 2 operations", "1 of them may have had an effect", "<li><code>charge<"],
    );
    shop.submit(&both, &[("reason", " ")]).send().await.shows(400, &["Give a reason"]);
    let page = report(&shop, shop.submit(&both, &[WHY]).send().await).await;
    page.shows(200, &["1 resumed, 1 skipped", "order 1<", "may have forgotten its key"]);
    assert_eq!(shop.examine("/rent", "1").await.unwrap().interventions, []);

    shop.ended("/pay", "2").await;
    let sent = shop.submit(&form().await, &[("include_stale_calls", "true"), WHY]).send().await;
    report(&shop, sent).await.shows(200, &["1 resumed, 0 skipped"]);
}

async fn one_form_undoes_those_of_a_list_that_have_an_undo(shop: Shop) {
    let no_saga = shop.parked("1042").await;
    outage(&shop, 3).await;
    let form =
        shop.click(&shop.get("/console/operations?stage=any").send().await, "Undo all").await;
    let form = form.shows(200, &["Undo 3 operations", "does not apply to 1 operation"]);
    report(&shop, shop.submit(&form, &[WHY]).send().await)
        .await
        .shows(200, &["3 set to be undone"]);
    for order in ["1", "2", "3"] {
        assert_eq!(shop.outcome("/pay", order).await.0, 410);
    }
    assert_eq!(shop.examine("/rent", "1042").await.unwrap().summary.seen, no_saga.summary.seen);
}

async fn a_script_that_resumes_each_page_reaches_all(shop: Shop) {
    outage(&shop, 120).await;
    let overview = shop.get("/console/api/overview").send().await.json();
    let [group] = &overview["groups"].as_array().unwrap()[..] else { panic!("{overview}") };
    assert_eq!([&group["count"], &group["parked"], &group["stale_calls"]], [120, 0, 0]);
    let (mut after, mut done) = (Some(String::new()), 0);
    while let Some(cursor) = after {
        let list = format!(
            "/console/api/operations?group={}&after={cursor}",
            group["id"].as_str().unwrap()
        );
        let page = shop.get(&list).send().await.json();
        let operations = page["operations"].as_array().unwrap();
        let seen: Value = operations.iter().map(|it| it["seen"].clone()).collect();
        let resume = || {
            shop.post_json("/console/api/many/resume", json!({ "seen": seen, "reason": "why" }))
                .send()
        };
        done += resume().await.json()["done"].as_u64().unwrap();
        for it in operations {
            shop.ended("/pay", it["labels"]["order"].as_str().unwrap()).await;
        }
        let again = resume().await.json();
        assert_eq!((&again["done"], &again["skipped"][0]["error"]), (&json!(0), &json!("changed")));
        after = page["next"].as_str().map(str::to_owned);
    }
    assert_eq!((done, shop.provider.charges.load(SeqCst)), (120, 120));
    for (seen, text) in [(json!(["7"]), "`seen`"), (json!(vec!["7"; 5001]), "5,000")] {
        let body = json!({ "seen": seen, "reason": "why" });
        shop.post_json("/console/api/many/undo", body).send().await.shows(400, &[text]);
    }
}

on_every_store!(
    one_form_resumes_a_group_and_only_what_it_showed,
    stale_calls_are_left_out_unless_they_are_included,
    one_form_undoes_those_of_a_list_that_have_an_undo,
    a_script_that_resumes_each_page_reaches_all,
);

/// It stops answering the writes of keys after so many.
struct Failing {
    store: MemoryStore,
    writes: AtomicU32,
}

impl idem_runtime::Store for Failing {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        match self.writes.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)) {
            Ok(_) => self.store.write(put).await,
            Err(_) => std::future::pending().await,
        }
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.store.read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.store.remove(id, prefix).await
    }

    fn index(&self) -> Option<&dyn Index> {
        self.store.index()
    }

    fn operations(&self) -> Option<&dyn Operations> {
        self.store.operations()
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_shows_its_progress_and_another_instance_can_go_on_with_it() {
    let shop = Shop::on(Kind::Memory).await;
    outage(&shop, 150).await;
    let Store::Memory(store) = &*shop.store else { unreachable!() };
    // That is two for the plan, one to read it, one for the work, and two for its first part.
    let failing =
        idem_runtime::Idempotency::new(Failing { store: store.clone(), writes: 6.into() });
    let mut dying = shop.another(|it| it).await;
    dying.router =
        axum::Router::new().nest("/console", idem_console::router(failing, crate::shop::authorize));
    let form = shop.get("/console/many/resume").send().await;
    let page = shop.follow(dying.submit(&form, &[WHY]).send().await).await;
    let page = page.shows(200, &["Running", "100 resumed, 0 skipped, 50 to go"]);
    assert!(page.text.contains("http-equiv"));

    tokio::time::sleep(Duration::from_mins(1)).await;
    let stopped = until(&shop, &page.path, "Nobody is working on it").await.lacks("http-equiv");
    report(&shop, shop.submit(&stopped, &[]).send().await)
        .await
        .shows(200, &["150 resumed, 0 skipped"]);
    all_end(&shop).await;
    assert_eq!(shop.provider.charges.load(SeqCst), 150);
}
