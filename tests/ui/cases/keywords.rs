use idem_runtime::idempotent;

#[idempotent(scope = "usr")]
async fn case_1() {}

#[idempotent(scope = "User")]
async fn case_2() {}

#[idempotent(scope = user)]
async fn case_3() {}

#[idempotent(scope = 1)]
async fn case_4() {}

#[idempotent(key = "optinal")]
async fn case_5() {}

#[idempotent(fingerprint = "body")]
async fn case_6() {}

#[idempotent(keep = "succes")]
async fn case_7() {}

#[idempotent(keep = all)]
async fn case_8() {}

#[idempotent(on_crash = "refues")]
async fn case_9() {}

#[idempotent(on_store_error = "retry")]
async fn case_10() {}

#[idempotent(on_missing_key = "skip")]
async fn case_11() {}

#[idempotent(correction = "alow")]
async fn case_12() {}

#[idempotent(cookies = "keep")]
async fn case_13() {}

#[idempotent(preset = "webhooks")]
async fn case_14() {}

fn main() {}
