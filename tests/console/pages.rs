//! What the pages show, and how one leads to the next.

use std::sync::atomic::Ordering::SeqCst;

use axum::{Router, http::Response};
use idem_runtime::{
    Idempotency, MemoryStore, Scope, Store, StoreError,
    store::{Entry, Index, Operations, Put, RecordId, Source, Write},
};

use crate::shop::{CARD, Shop, authorize, page_of};
use crate::stores::Kind;

async fn the_first_page_says_whether_anything_is_wrong(shop: Shop) {
    let first = async || shop.get("/console").send().await;
    first().await.shows(200, &["The store is ready", "Nothing is unfinished"]);
    shop.stuck("1041").await;
    first().await.shows(200, &["1 operation is unfinished, and none is parked", "order 1041"]);
    shop.parked("1042").await;
    let page = first().await.shows(200, &["1 operation is parked", "No answer on 1042"]);
    assert!(page.text.find("POST /rent").unwrap() < page.text.find("saga sale").unwrap());
    shop.click(&page, "In need of a person").await.shows(200, &["order 1042"]).lacks("order 1041");
}

/// It serves reads and refuses writes, as a standby does.
struct Standby(MemoryStore);

impl Store for Standby {
    async fn write(&self, _: Put<'_>) -> Result<Write, StoreError> {
        Err(StoreError::ReadOnly("it is a standby".into()))
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.0.read(id, source).await
    }

    async fn remove(&self, _: RecordId, _: &[u8]) -> Result<bool, StoreError> {
        Err(StoreError::ReadOnly("it is a standby".into()))
    }

    fn index(&self) -> Option<&dyn Index> {
        self.0.index()
    }

    fn operations(&self) -> Option<&dyn Operations> {
        self.0.operations()
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_not_ready_is_reported_with_its_cause() {
    let mut shop = Shop::on(Kind::Memory).await;
    shop.router = idem_console::router(Idempotency::new(Standby(MemoryStore::new())), authorize);
    let page = shop.get("/").send().await;
    page.shows(200, &["The store is not ready", "it is a standby"]).lacks("Nothing is unfinished");
    assert_eq!(shop.get("/api/overview").send().await.json()["is_ready"], false);
}

async fn an_operation_shows_its_steps_its_failure_and_the_verbs_that_apply(shop: Shop) {
    let (stuck, parked) = (shop.stuck("1041").await, shop.parked("1042").await);
    let texts = ["order 1041", CARD, "charge</code> failed<", "No answer on 1041", "/undo"];
    let page = shop.get(&page_of(&stuck)).send().await.shows(200, &texts);
    let page = page.shows(200, &["The saga started", "&quot;card&quot;:", "The next try is"]);
    page.lacks("The deadline passed").lacks("First cause").lacks("/withdraw");
    let page = shop.get(&page_of(&parked)).send().await;
    page.shows(200, &["Parked", "failed with 502", "The deadline passed", "/resume", "/close"])
        .lacks("/undo");
}

async fn an_undo_that_fails_shows_its_first_cause_beside_its_failure(shop: Shop) {
    let stuck = shop.stuck("1042").await;
    shop.provider.disputes.store(true, SeqCst);
    shop.run_out("1042").await;
    let texts = ["It ran out of time", "undo/refund</code> failed", "The charge is disputed"];
    shop.get("/console/operations").send().await.shows(200, &texts);
    let page = shop.get(&page_of(&stuck)).send().await.shows(200, &texts);
    page.shows(200, &["Its undo could not finish"]).lacks("/undo\"");
}

async fn finished_undone_and_closed_look_different(shop: Shop) {
    let (finished, undone, closed) =
        (shop.stuck("1").await, shop.stuck("2").await, shop.stuck("3").await);
    let response = Response::new("settled");
    shop.idempotency.operator("ada", "why").close(closed.summary.seen, response).await.unwrap();
    shop.run_out("2").await;
    shop.finish("1").await;
    for (operation, texts) in [
        (finished, [r#"good">Finished<"#, "It has finished. A retry gets its answer."]),
        (undone, [r#"warning">Undone<"#, "It was undone. A retry gets 410."]),
        (closed, [r#"neutral">Closed<"#, "closed it. A retry gets its response, 200 OK."]),
    ] {
        shop.get(&page_of(&operation)).send().await.shows(200, &texts);
    }
}

async fn the_search_takes_a_label_or_an_id(shop: Shop) {
    let uuid = "0b7f3c52-6f0e-4a53-9d0c-2f1f6f5f8a11";
    let stuck = shop.stuck("1042").await;
    shop.stuck(uuid).await;
    let search = async |query: &str| shop.get(&format!("/console/operations?{query}")).send().await;
    for query in [
        "q=1042",
        "q=%231042",
        "q=order+%231042",
        "q=Cart-1042",
        "q=+ORDER%3D1042+&route=&stage=",
        "q=1042&route=saga+sale&stage=forward",
    ] {
        search(query).await.shows(200, &["order 1042"]).lacks(uuid);
    }
    search(&format!("q={uuid}")).await.shows(200, &[&format!("order {uuid}")]);
    shop.follow(search(&format!("q={}", stuck.summary.id)).await)
        .await
        .shows(200, &["<h1>order 1042"]);
    for query in ["q=104", "q=1042&stage=parked", "route=POST+/rent"] {
        search(query).await.shows(200, &["No operation matches"]);
    }
}

async fn the_next_page_keeps_the_filter(shop: Shop) {
    shop.parked("1040").await;
    for order in ["1041", "1042", "1043"] {
        shop.stuck(order).await;
    }
    let first = shop.get("/console/operations?stage=forward&limit=2").send().await;
    let first = first.shows(200, &["order 1041", "order 1042"]).lacks("order 1043");
    let second = shop.click(&first, "Next page").await.shows(200, &["order 1043"]);
    let second = second.lacks("order 1042").lacks("Next page");
    shop.click(&second, "First page").await.shows(200, &["order 1041"]).lacks("order 1040");
}

async fn a_key_finds_its_operation_even_after_the_end(shop: Shop) {
    shop.stuck("1042").await;
    let form = shop.get("/console/find").send().await;
    let find = async |scope, caller, route, key| {
        let fields = [("scope", scope), ("caller", caller), ("route", route), ("key", key)];
        shop.submit(&form, &fields).send().await
    };
    shop.follow(find("global", "", "post /pay", " 1042 ").await).await.shows(200, &["order 1042"]);
    shop.finish("1042").await;
    let ended = shop.follow(find("global", "", "POST /pay", "1042").await).await;
    ended.shows(200, &["It has finished", "charge"]).lacks(CARD);

    let mail = shop.idempotency.once("mail", 7).scope(Scope::user(42));
    mail.run(async { Ok::<_, ()>(()) }).await.unwrap();
    shop.follow(find("user", "42", "once mail", "7").await)
        .await
        .shows(200, &["It has ended", "200 OK"]);

    find("user", "43", "once mail", "null").await.shows(404, &["no record", r#"value="43""#]);
    find("user", "", "once mail", "7").await.shows(400, &["Give the caller"]);
    find("user", "42", "/pay", "7").await.shows(400, &["Give a method and a path"]);
    find("global", "", "POST /pay", " ").await.shows(400, &["Give the key"]);
}

async fn a_bad_address_gets_a_page_that_leads_on(shop: Shop) {
    let stuck = shop.stuck("1042").await;
    let cases = [
        ("/console/operations/7".into(), 404, "32 hexadecimal digits"),
        ("/console/operations/%FF".into(), 400, "not valid"),
        (format!("/console/operations/{:032}", 7), 404, "may have expired"),
        (format!("{}/delete", page_of(&stuck)), 404, "The verbs are"),
        ("/console/operations?stage=lost".into(), 400, "A stage is"),
        ("/console/operations?after=1".into(), 400, "damaged"),
        ("/console/operations?group=x".into(), 400, "damaged"),
        ("/console/many/close".into(), 404, "The verbs for many"),
        ("/console/jobs/7".into(), 404, "no such job"),
        ("/console/operations?limit=-1".into(), 400, "limit"),
    ];
    for (path, status, text) in cases {
        let page = shop.get(&path).send().await.shows(status, &[text]);
        shop.click(&page, "Go to the overview").await.shows(200, &["order 1042"]);
    }
}

async fn it_works_under_any_path(mut shop: Shop) {
    let app = shop.router.clone();
    type Mount = fn(Router) -> Router;
    let mounts: [(&str, Mount); 7] = [
        ("/", |console| Router::new().fallback("the app's own").merge(console)),
        ("/a/b/c", |console| Router::new().nest("/a", Router::new().nest("/b/c", console))),
        ("/ops/", |console| Router::new().nest("/ops/", console)),
        ("/api/", |console| Router::new().nest_service("/api", console)),
        ("/api", |console| Router::new().nest_service("/api", console)),
        ("/t/7/ops", |console| Router::new().nest("/t/{id}/ops", console)),
        ("/a:b%20c", |console| Router::new().nest("/{tenant}", console)),
    ];
    for (order, (path, mount)) in mounts.into_iter().enumerate() {
        shop.router = app.clone();
        shop.stuck(&order.to_string()).await;
        shop.router = mount(idem_console::router(shop.idempotency.clone(), authorize));
        let list = shop.click(&shop.get(path).send().await, "Operations").await;
        let form = shop.click(&shop.click(&list, &format!("order {order}")).await, "Close").await;
        let closed = shop.submit(&form, &[("status", "200"), ("reason", "why")]).send().await;
        let page = shop.follow(closed).await.shows(200, &["An operator has closed it"]);
        assert_eq!(shop.click(&page, "JSON").await.json()["state"], "done");
        let first = shop.click(&page, "Overview").await.shows(200, &["The store is ready"]);
        assert_eq!(first.path, format!("{}/overview", path.trim_end_matches('/')));
    }
}

async fn the_console_opens_with_a_slash_at_its_end(shop: Shop) {
    let first = shop.get("/console/").send().await.shows(200, &["Overview"]);
    assert_eq!(shop.click(&first, "Operations").await.path, "/console/operations");
}

async fn a_pages_title_can_be_searched_for(shop: Shop) {
    let key = idem_runtime::Operation::once(Scope::global(), "mail", 7);
    shop.idempotency.once("mail", 7).run(async { Ok::<_, ()>(()) }).await.unwrap();
    let id = shop.idempotency.record_id(&key).unwrap();
    let page = shop.get(&format!("/console/operations/{id}")).send().await;
    let title = page.text.split_once("<h1>").unwrap().1.split_once("</h1>").unwrap().0;
    for text in [title, title.rsplit(' ').next().unwrap()] {
        let search = format!("/console/operations?q={}", text.replace(' ', "+"));
        assert_eq!(shop.follow(shop.get(&search).send().await).await.path, page.path);
    }
}

async fn a_failing_undo_shows_both_failures_and_when_it_gives_up(shop: Shop) {
    let stuck = shop.stuck("1042").await;
    shop.provider.fails_refunds.store(true, SeqCst);
    shop.run_out("1042").await;
    let texts =
        ["No answer on 1042", "No answer on the refund", "The undo gives up</dt><dd>In 2 h 5"];
    shop.get(&page_of(&stuck)).send().await.shows(200, &texts).lacks("deadline passed");
}

on_every_store!(
    the_first_page_says_whether_anything_is_wrong,
    an_operation_shows_its_steps_its_failure_and_the_verbs_that_apply,
    an_undo_that_fails_shows_its_first_cause_beside_its_failure,
    finished_undone_and_closed_look_different,
    the_search_takes_a_label_or_an_id,
    the_next_page_keeps_the_filter,
    a_key_finds_its_operation_even_after_the_end,
    a_bad_address_gets_a_page_that_leads_on,
    it_works_under_any_path,
    the_console_opens_with_a_slash_at_its_end,
    a_pages_title_can_be_searched_for,
    a_failing_undo_shows_both_failures_and_when_it_gives_up,
);
