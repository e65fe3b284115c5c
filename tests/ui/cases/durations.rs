use idem_runtime::idempotent;

#[idempotent(ttl = "24x")]
async fn case_1() {}

#[idempotent(ttl = "24")]
async fn case_2() {}

#[idempotent(ttl = "")]
async fn case_3() {}

#[idempotent(ttl = 24)]
async fn case_4() {}

#[idempotent(ttl = "0s")]
async fn case_5() {}

#[idempotent(ttl = "99999999999999999999h")]
async fn case_6() {}

#[idempotent(ttl = "4000d")]
async fn case_7() {}

#[idempotent(ttl = "-1h")]
async fn case_8() {}

#[idempotent(lease = "0ms")]
async fn case_9() {}

#[idempotent(lease = "10us")]
async fn case_10() {}

#[idempotent(wait = "soon")]
async fn case_11() {}

#[idempotent(key = "derived", window = "0s")]
async fn case_12() {}

#[idempotent(stream = "0s")]
async fn case_13() {}

#[idempotent(stream = true)]
async fn case_14() {}

fn main() {}
