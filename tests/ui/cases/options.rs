use idem_runtime::idempotent;

#[idempotent(tll = "1h")]
async fn case_1() {}

#[idempotent(colour = "red")]
async fn case_2() {}

#[idempotent(ttl = "1h", ttl = "2h")]
async fn case_3() {}

#[idempotent(ttl)]
async fn case_4() {}

#[idempotent("24h")]
async fn case_5() {}

#[idempotent(ttl = "1h" lease = "1s")]
async fn case_6() {}

#[idempotent(header = "Idempotency Key")]
async fn case_7() {}

#[idempotent(header = "")]
async fn case_8() {}

#[idempotent(inner = "name")]
async fn case_9() {}

#[idempotent(inner = case_10)]
async fn case_10() {}

#[idempotent(crate = "idem")]
async fn case_11() {}

#[idempotent(key = id().await)]
async fn case_12() {}

#[idempotent(path = "orders")]
async fn case_13() {}

#[idempotent(path = "/orders?page=1")]
async fn case_14() {}

#[idempotent(path = "/orders/{id}")]
async fn case_15() {}

#[idempotent(path = 7)]
async fn case_16() {}

fn main() {}
