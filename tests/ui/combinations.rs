use idem_runtime::idempotent;

#[idempotent(key = "derived", fingerprint = "none")]
async fn case_1() {}

#[idempotent(key = "derived", scope = "global")]
async fn case_2() {}

#[idempotent(window = "1m")]
async fn case_3() {}

#[idempotent(key = event.id, header = "webhook-id")]
async fn case_4() {}

fn main() {}
