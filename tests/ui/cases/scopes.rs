use idem_runtime::{UserScope, idempotent};

struct Claims;

impl UserScope for Claims {
    fn user_id(&self) -> impl serde::Serialize {
        1
    }
}

#[idempotent]
async fn no_user(_body: String) {}

#[idempotent(scope = "tenant")]
async fn no_tenant(_claims: Claims) {}

#[idempotent(scope = "user")]
async fn two_users(_claims: Claims, _other: Claims) {}

fn main() {}
