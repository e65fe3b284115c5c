use std::time::Duration;

use futures_util::future::join_all;
use idem_tests::eventually;
use reqwest::{Client, RequestBuilder};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{cancelled, cart, declined, nothing, paid, refunded};
use crate::support::{Running, example, output};

/// Many shops are polled at once, so each is asked seldom.
const PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
struct Purchase {
    item: &'static str,
    card: &'static str,
    /// The provider takes the charge and never answers, and the deadline is near.
    hangs: bool,
    status: u16,
}

const TEA: Purchase = Purchase { item: "tea", card: "tok_visa", hangs: false, status: 201 };

fn client() -> Client {
    Client::builder().no_proxy().build().unwrap()
}

async fn books(client: &Client, shop: &Running) -> Option<Value> {
    let request = client.get(format!("{}/books", shop.url)).bearer_auth("alice");
    request.send().await.ok()?.json().await.ok()
}

impl Purchase {
    fn request(self, client: &Client, shop: &Running) -> RequestBuilder {
        let request = client.post(format!("{}/payments", shop.url)).bearer_auth("alice");
        request.header("idempotency-key", "k1").json(&cart(self.item, self.card))
    }

    /// Kills the shop before and after each step is recorded, and between its response and the
    /// step that follows. Its client retries, or stays away until the books are right.
    async fn kill_around(self, steps: &[&str], expected: impl Fn(&str) -> Value) {
        let mut kills = Vec::new();
        for step in steps {
            let mut points =
                vec![format!("before-{step}-is-recorded"), format!("after-{step}-is-recorded")];
            if ["receipt", "refund"].contains(step) {
                points.push(format!("before-{step}-starts"));
            }
            for point in points {
                kills.push(self.kill_at(point.clone(), false, expected(&point)));
                // After the response, a retry is a replay.
                if ["order", "charge", "sale"].contains(step) {
                    kills.push(self.kill_at(point.clone(), true, expected(&point)));
                }
            }
        }
        join_all(kills).await;
    }

    async fn kill_at(self, point: String, retries: bool, expected: Value) {
        let deadline = match self.hangs {
            true if point.contains("order") => "5",
            // An undo has the same time, and must outlast the lease of the process that is killed.
            true => "20",
            false => "3600",
        };
        let (client, shop) =
            (client(), Running::start("payments", &[("DEADLINE", deadline)]).await);
        if self.hangs {
            assert_eq!(shop.post("/provider/charges", &[], "hang").await.status, 200);
        }
        // The shop may die before it answers, or after.
        let _ = self.request(&client, &shop).header("x-crash", &point).send().await;
        let has_died = async || {
            sleep(PAUSE).await;
            client.get(&shop.url).send().await.err()
        };
        eventually(&format!("the shop dies {point}"), has_died).await;
        let shop = shop.crash_and_restart().await;

        let settle = async || {
            let is_settled = async || {
                sleep(PAUSE).await;
                books(&client, &shop).await.filter(|books| *books == expected)
            };
            eventually(&format!("the books are right after a kill {point}"), is_settled).await;
        };
        if !retries {
            settle().await;
        }
        let retry = async || {
            sleep(PAUSE).await;
            let status = self.request(&client, &shop).send().await.unwrap().status().as_u16();
            (![409, 503].contains(&status)).then_some(status)
        };
        assert_eq!(eventually("the retry is answered", retry).await, self.status, "{point}");
        settle().await;
    }
}

#[tokio::test]
async fn a_kill_at_any_point_ends_with_one_charge_and_one_receipt() {
    TEA.kill_around(&["order", "charge", "sale", "receipt"], |_| paid()).await;
}

#[tokio::test]
async fn a_sold_out_item_ends_in_one_refund_after_a_kill_at_any_point() {
    let steps = ["order", "charge", "sale", "refund", "cancel"];
    let teapot = Purchase { item: "teapot", status: 410, ..TEA };
    teapot.kill_around(&steps, |_| refunded("teapot")).await;
}

#[tokio::test]
async fn a_declined_card_cancels_the_order_even_after_a_kill() {
    let purchase = Purchase { card: "tok_declined", status: 402, ..TEA };
    purchase.kill_around(&["charge", "cancel"], |_| declined()).await;
}

#[tokio::test]
async fn a_provider_that_never_answers_ends_at_the_deadline_after_a_kill_at_any_point() {
    let expected = |point: &str| match point {
        // The deadline has passed by the time that the lease has, so no charge is ever sent.
        "before-order-is-recorded" => nothing(),
        "after-order-is-recorded" => cancelled("tea"),
        _ => refunded("tea"),
    };
    let steps = ["order", "charge", "lookup", "refund", "cancel"];
    Purchase { hangs: true, status: 410, ..TEA }.kill_around(&steps, expected).await;
}

#[tokio::test]
async fn the_printed_lines_do_what_they_say() {
    let shop = Running::start("payments", &[("DEADLINE", "8")]).await;
    let replies = shop.try_printed_lines().await;
    let statuses: Vec<_> = replies.iter().map(|reply| reply.status).collect();
    assert_eq!(statuses, [201, 200, 410, 200, 503, 200, 200, 200, 201, 200]);
    assert_eq!(replies[1].json()["orders"], paid()["orders"]);
    let both_are_refunded = async || {
        let books = shop.get("/books", "Authorization: Bearer alice").await;
        (books["refunds"].as_array().unwrap().len() == 2).then_some(())
    };
    eventually("the teapot and the tea that hung are refunded", both_are_refunded).await;
}

#[tokio::test]
async fn the_provider_refuses_changed_parameters_and_forgets_its_keys() {
    let charge = async |shop: &Running, card| {
        let printed = shop.printed();
        let url =
            printed.lines().find_map(|line| line.strip_prefix("The stand-in provider is at "));
        let request = client().post(format!("{}/charges", url.unwrap().trim_end_matches('.')));
        let request = request.header("idempotency-key", "k").json(&json!({ "card": card }));
        let response = request.send().await.unwrap().error_for_status().ok()?;
        Some(response.json::<Value>().await.unwrap()["id"].clone())
    };
    let shop = Running::start("payments", &[("DEADLINE", "3600")]).await;
    for (card, id) in [("tok_visa", Some("ch_1")), ("tok_visa", Some("ch_1")), ("tok_other", None)]
    {
        assert_eq!(charge(&shop, card).await, id.map(Value::from));
    }
    let shop = Running::start("payments", &[("DEADLINE", "1")]).await;
    let charges_again = async || {
        sleep(PAUSE).await;
        charge(&shop, "tok_visa").await.filter(|id| id == "ch_2")
    };
    eventually("the key is forgotten", charges_again).await;
}

#[tokio::test]
async fn a_wrong_setting_point_or_mood_is_explained() {
    let mut command = example("payments");
    command.env("DEADLINE", "soon");
    assert!(String::from_utf8_lossy(&output(command).await.stderr).contains("DEADLINE is from 1"));
    let shop = Running::start("payments", &[]).await;
    let reply = shop.post("/payments", &["X-Crash: during-charge-is-recorded"], "{}").await;
    assert!(reply.status == 400 && reply.body.contains("receipt, lookup"), "{reply:?}");
    let reply = shop.post("/provider/charges", &[], "sleep").await;
    assert!(reply.status == 400 && reply.body.contains("break-late"), "{reply:?}");
}
