use idem_runtime::idempotent;

#[idempotent(scope = "global")]
async fn wrong_return() -> String {
    let total = 7_u8;
    total
}

#[idempotent(scope = "global", key = bdy)]
async fn unknown_name(_body: String) {}

#[idempotent(scope = "global", ttl = seconds)]
async fn not_a_duration(seconds: u64) {}

#[idempotent(scope = "global", path = id)]
async fn not_a_path(id: u64) {}

fn main() {}
