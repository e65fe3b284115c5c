//! Finds the tenant behind an API key.

use axum::{extract::FromRequestParts, http::request::Parts};
use idem_runtime::TenantScope;
use serde::Serialize;
use utoipa::openapi::{
    OpenApi,
    security::{ApiKey, ApiKeyValue, SecurityScheme},
};

use crate::error::Error;

const HEADER: &str = "X-API-Key";

/// A real service looks up a hash of the key in its database.
const DEMO_KEYS: [(&str, &str); 3] =
    [("key_acme", "acme"), ("key_acme_rotated", "acme"), ("key_globex", "globex")];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tenant {
    pub id: &'static str,
}

/// The scope is the tenant and not its API key, so a retry is still a replay after a rotation.
impl TenantScope for Tenant {
    fn tenant_id(&self) -> impl Serialize {
        self.id
    }
}

impl<S: Sync> FromRequestParts<S> for Tenant {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Error> {
        let given = parts.headers.get(HEADER).ok_or(Error::Unauthorized)?;
        let (_, id) = DEMO_KEYS.iter().find(|(key, _)| given == key).ok_or(Error::Unauthorized)?;
        Ok(Self { id })
    }
}

/// Names the header in the OpenAPI document.
pub struct Scheme;

impl utoipa::Modify for Scheme {
    fn modify(&self, api: &mut OpenApi) {
        let scheme = SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new(HEADER)));
        api.components.get_or_insert_default().add_security_scheme("api_key", scheme);
    }
}
