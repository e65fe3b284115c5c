//! The `payments` example: in this process under the `testing` feature, and as one that is killed.

#[path = "../../../payments/app.rs"]
mod app;
#[path = "../../../checkout/auth.rs"]
pub mod auth;
#[path = "../../../payments/crash.rs"]
#[expect(dead_code, reason = "only the example's own process is ever told to die")]
mod crash;
#[path = "../../../payments/orders.rs"]
mod orders;
#[path = "../../../payments/pay.rs"]
mod pay;
#[path = "../../../payments/provider.rs"]
mod provider;
#[path = "../../../payments/staff.rs"]
mod staff;

#[cfg(feature = "servers")]
mod console;
mod in_process;
#[cfg(feature = "servers")]
mod kills;
mod provider_answers;
mod shop;
mod takeover;

use serde_json::{Value, json};

fn cart(item: &str, card: &str) -> Value {
    json!({ "item": item, "card": card })
}

fn one(id: &str, status: &str) -> Value {
    json!([{ "id": id, "order": 1, "status": status }])
}

fn nothing() -> Value {
    json!({ "orders": [], "charges": [], "refunds": [], "receipts": [] })
}

// These are the books after one order.

fn paid() -> Value {
    json!({
        "orders": [{ "id": 1, "item": "tea", "state": "paid", "charge": "ch_1" }],
        "charges": one("ch_1", "succeeded"),
        "refunds": [],
        "receipts": one("rc_1", "succeeded"),
    })
}

fn cancelled(item: &str) -> Value {
    json!({
        "orders": [{ "id": 1, "item": item, "state": "cancelled", "charge": null }],
        "charges": [],
        "refunds": [],
        "receipts": [],
    })
}

fn refunded(item: &str) -> Value {
    let mut books = cancelled(item);
    (books["charges"], books["refunds"]) = (one("ch_1", "succeeded"), one("re_1", "succeeded"));
    books
}

fn declined() -> Value {
    let mut books = cancelled("tea");
    books["charges"] = one("ch_1", "failed");
    books
}
