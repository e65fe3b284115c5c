use idem_runtime::idempotent;

#[idempotent(scope = user, key = "derived", fingerprint = "none")]
async fn case_1(user: String) {}

#[idempotent(key = "derived", scope = "global")]
async fn case_2() {}

#[idempotent(scope = "global", window = "1m")]
async fn case_3() {}

#[idempotent(scope = "global", key = event, header = "webhook-id")]
async fn case_4<T>(event: String, _: T) {}

#[idempotent(scope = "global", on_missing_key = "run")]
async fn case_5() {}

#[idempotent(scope = "global", correction = "allow", keep = "all")]
async fn case_6() {}

#[idempotent(scope = "global", correction = "allow", fingerprint = "none")]
async fn case_7() {}

#[idempotent(preset = "webhook", header = "webhook-id")]
async fn case_8() {}

#[idempotent(preset = "webhook", scope = ("sender", 1), key = "derived")]
async fn case_9() {}

#[idempotent(preset = "form", scope = "global")]
async fn case_10() {}

fn main() {}
