//! Invoices and signature requests. They are kept in memory, so that they need no service.

use std::{collections::HashMap, num::NonZeroU32, sync::Arc};

use axum::{Json, extract::State, http::StatusCode};
use idem_runtime::idempotent;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::{auth::Tenant, error::Error};

#[derive(Clone, Default)]
pub struct Books {
    invoices: Arc<Mutex<HashMap<Tenant, Vec<Invoice>>>>,
    signatures: Arc<Mutex<HashMap<Tenant, Vec<Signature>>>>,
}

#[derive(Deserialize, ToSchema)]
pub struct NewInvoice {
    /// In cents.
    #[schema(value_type = u32, minimum = 1)]
    amount: NonZeroU32,
    /// Three letters, such as EUR.
    currency: String,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct Invoice {
    id: String,
    amount: u32,
    currency: String,
}

#[derive(Deserialize, ToSchema)]
pub struct NewSignature {
    document_id: String,
    /// An e-mail address.
    signer: String,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct Signature {
    id: String,
    document_id: String,
    signer: String,
}

/// Issue an invoice
#[idempotent(ttl = "24h", scope = "tenant", key = "derived", window = "5m")]
#[utoipa::path(post, path = "/invoices", request_body = NewInvoice, responses(
    (status = 201, description = "The invoice.", body = Invoice),
    (status = 401, description = "The API key is missing or unknown."),
    (status = 422, description = "The amount or the currency is invalid."),
))]
pub async fn create_invoice(
    State(books): State<Books>,
    tenant: Tenant,
    Json(new): Json<NewInvoice>,
) -> Result<(StatusCode, Json<Invoice>), Error> {
    let currency = new.currency.trim().to_ascii_uppercase();
    if currency.len() != 3 || !currency.bytes().all(|byte| byte.is_ascii_uppercase()) {
        return Err(Error::Invalid("The currency must be three letters, such as EUR."));
    }
    let invoice = Invoice { id: new_id("inv"), amount: new.amount.get(), currency };
    books.invoices.lock().entry(tenant).or_default().push(invoice.clone());
    Ok((StatusCode::CREATED, Json(invoice)))
}

/// List invoices
#[utoipa::path(get, path = "/invoices", responses(
    (status = 200, description = "The tenant's invoices.", body = [Invoice]),
))]
pub async fn list_invoices(State(books): State<Books>, tenant: Tenant) -> Json<Vec<Invoice>> {
    Json(books.invoices.lock().get(&tenant).cloned().unwrap_or_default())
}

/// Ask for a signature
#[idempotent(ttl = "24h", scope = "tenant", key = "derived", window = "5m")]
#[utoipa::path(post, path = "/signatures", request_body = NewSignature, responses(
    (status = 201, description = "The request for a signature.", body = Signature),
    (status = 401, description = "The API key is missing or unknown."),
    (status = 422, description = "The document or the signer is invalid."),
))]
pub async fn request_signature(
    State(books): State<Books>,
    tenant: Tenant,
    Json(NewSignature { document_id, signer }): Json<NewSignature>,
) -> Result<(StatusCode, Json<Signature>), Error> {
    if document_id.trim().is_empty() || !signer.contains('@') {
        return Err(Error::Invalid("Give a document_id, and an e-mail address as the signer."));
    }
    let signature = Signature { id: new_id("sig"), document_id, signer: signer.trim().into() };
    books.signatures.lock().entry(tenant).or_default().push(signature.clone());
    Ok((StatusCode::CREATED, Json(signature)))
}

/// List requests for signatures
#[utoipa::path(get, path = "/signatures", responses(
    (status = 200, description = "The tenant's requests.", body = [Signature]),
))]
pub async fn list_signatures(State(books): State<Books>, tenant: Tenant) -> Json<Vec<Signature>> {
    Json(books.signatures.lock().get(&tenant).cloned().unwrap_or_default())
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}_{}", Uuid::new_v4().simple())
}
