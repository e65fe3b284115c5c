//! `Tx` as an extractor.

use std::any::Any;

use axum::{extract::FromRequestParts, response::Response};
use http::request::Parts;

use crate::{
    engine::transaction::slot::{TransactionSlot, TxOf},
    telemetry,
    web::exchange::Exchange,
};

impl<S: Sync, H: Any> FromRequestParts<S> for TxOf<H> {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Response> {
        let tx = Exchange::for_extractor(parts, "Tx").and_then(|exchange| {
            exchange.transaction.get_or_init(TransactionSlot::new::<H>).lend().ok_or_else(|| {
                telemetry::misconfigured("`Tx` was extracted twice: take one, and lend it out")
            })
        });
        tx.map_err(|refusal| Exchange::reject(parts, &refusal))
    }
}

#[cfg(feature = "aide")]
impl<H> aide::OperationInput for TxOf<H> {}
