use idem_runtime::idempotent;

#[idempotent(scope = "global")]
async fn wrong_return() -> String {
    let total = 7_u8;
    total
}

#[idempotent(scope = "global", key = bdy)]
async fn unknown_name(_body: String) {}

fn main() {}
