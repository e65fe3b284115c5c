use axum::{Router, routing::post};
use idem_runtime::idempotent;

#[idempotent(ttl = "24x", scope = "global")]
async fn pay() {}

fn main() {
    let _: Router = Router::new().route("/", post(pay));
}
