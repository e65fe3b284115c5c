use idem_runtime::idempotent;

#[idempotent(scope = "global")]
fn not_async() {}

#[idempotent]
struct NotAFunction;

impl NotAFunction {
    #[idempotent(scope = "global")]
    async fn method(&self) {}
}

#[idempotent(scope = "global")]
async fn conditional(#[cfg(test)] _body: String) {}

fn main() {}
