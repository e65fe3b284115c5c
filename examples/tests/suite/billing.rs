use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use futures_util::future::join_all;
use idem_tests::{Postgres, Proxy, eventually};

use crate::support::{Running, USUAL_TIMEOUT, count, node};

pub const ACME: &str = "X-API-Key: key_acme";
const GLOBEX: &str = "X-API-Key: key_globex";
const KEY: &str = "Idempotency-Key: k1";
const INVOICE: &str = r#"{"amount":1200,"currency":"EUR"}"#;

#[tokio::test]
async fn without_a_key_only_an_identical_request_is_a_duplicate() {
    let billing = Running::start("billing", &[]).await;
    let first = billing.post("/invoices", &[ACME], INVOICE).await;
    let same = billing.post("/invoices", &[ACME], r#"{ "currency": "EUR", "amount": 1200 }"#).await;
    assert_eq!((same.status, same.replayed, same.body), (201, true, first.body));

    billing.post("/invoices", &[ACME], r#"{"amount":1300,"currency":"eur"}"#).await;
    let invoices = billing.get("/invoices", ACME).await;
    assert_eq!((count(&invoices), invoices[1]["currency"].as_str()), (2, Some("EUR")));
}

#[tokio::test]
async fn a_clients_own_keys_keep_identical_requests_apart() {
    let billing = Running::start("billing", &[]).await;
    let signature = r#"{"document_id":"doc_1","signer":"ada@example.com"}"#;
    for (path, body) in [("/invoices", INVOICE), ("/signatures", signature)] {
        for (key, replayed) in [(KEY, false), ("Idempotency-Key: k2", false), (KEY, true)] {
            let reply = billing.post(path, &[ACME, key], body).await;
            assert_eq!((reply.status, reply.replayed), (201, replayed));
        }
        assert_eq!(count(&billing.get(path, ACME).await), 2);
    }
}

#[tokio::test]
async fn a_key_belongs_to_the_tenant_whichever_api_key_it_uses() {
    let billing = Running::start("billing", &[]).await;
    for (api_key, status, replayed) in [
        (ACME, 201, false),
        ("x-api-key: key_acme_rotated", 201, true),
        (GLOBEX, 201, false),
        ("X-API-Key: unknown", 401, false),
    ] {
        let reply = billing.post("/invoices", &[api_key, KEY], INVOICE).await;
        assert_eq!((reply.status, reply.replayed), (status, replayed), "{api_key}");
    }
    assert_eq!(count(&billing.get("/invoices", GLOBEX).await), 1);
}

#[tokio::test]
async fn without_postgresql_the_reload_says_how_to_start_one() {
    let replies = Running::start("billing", &[]).await.try_printed_lines().await;
    assert_eq!(replies.iter().map(|reply| reply.status).collect::<Vec<_>>(), [201, 201, 501]);
    assert!(replies[2].body.contains("IDEM_STORE=postgres://"));
}

#[tokio::test]
async fn a_reload_commits_once_across_two_instances_and_a_kill() {
    let postgres = Postgres::start().await;
    let start = async || Running::start("billing", &[("IDEM_STORE", &postgres.url())]).await;
    let reload = async |billing: &Running| {
        billing.post("/balance/reload", &[ACME, KEY], r#"{"amount":700}"#).await
    };
    let instances = join_all([start(), start()]).await;
    let replies = join_all(instances.iter().cycle().take(20).map(reload)).await;
    let ran = replies.iter().filter(|reply| reply.status == 200 && !reply.replayed);
    assert_eq!(ran.count(), 1, "{replies:?}");
    drop(instances);

    let billing = start().await;
    let retry = reload(&billing).await;
    assert_eq!((retry.replayed, retry.body.as_str()), (true, r#"{"balance":700}"#));
    assert_eq!(billing.try_printed_lines().await[2].json()["balance"], 5700);
    assert!(billing.try_printed_lines().await.iter().all(|reply| reply.replayed));
    assert_eq!(billing.get("/balance", ACME).await["balance"], 5700);
    assert_eq!(billing.get("/balance", GLOBEX).await["balance"], 0);
}

#[tokio::test]
async fn the_openapi_document_is_valid_and_describes_the_key() {
    let billing = Running::start("billing", &[]).await;
    node("openapi.test.js", &[("SERVER_URL", &billing.url)]).await;
}

#[tokio::test]
async fn reloads_count_once_through_a_switchover() {
    let mut old = Postgres::start().await;
    let (new, name) = (old.standby().await, Proxy::to(old.port).await);
    let url = name.reroute(&old.url());
    let billing = Running::start("billing", &[("IDEM_STORE", url.as_str()), USUAL_TIMEOUT]).await;
    let (reloads, last) = (AtomicU32::new(0), AtomicU32::new(u32::MAX));
    let client = async |client: u32| {
        for number in (0..).take_while(|_| reloads.load(SeqCst) < last.load(SeqCst)) {
            let key = format!("Idempotency-Key: {client}-{number}");
            let reload = async || {
                let reply = billing.post("/balance/reload", &[ACME, &key], r#"{"amount":1}"#).await;
                (reply.status == 200).then_some(())
            };
            eventually("the reload is answered", reload).await;
            reloads.fetch_add(1, SeqCst);
        }
    };
    let switch_over = async {
        eventually("reloads flow", async || (reloads.load(SeqCst) > 8).then_some(())).await;
        old.switch_over_to(&new).await;
        let on_standby = billing.post("/balance/reload", &[ACME, KEY], r#"{"amount":1}"#).await;
        assert_eq!(on_standby.status, 503);
        name.retarget(new.port);
        last.store(reloads.load(SeqCst) + 20, SeqCst);
    };
    tokio::join!(join_all((0..4).map(client)), switch_over);
    let balance = async || {
        let balance = billing.get("/balance", ACME).await;
        (balance["balance"] == reloads.load(SeqCst)).then_some(())
    };
    eventually("the balance has each reload once", balance).await;
}
