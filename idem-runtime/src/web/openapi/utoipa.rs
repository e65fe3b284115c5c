//! The entries that the attribute adds to the lists of a `#[utoipa::path]` below it.

use std::{collections::BTreeMap, marker::PhantomData};

use utoipa::{
    IntoParams, IntoResponses, Path,
    openapi::{
        RefOr, Response,
        path::{Parameter, ParameterIn},
    },
};

use crate::web::options::declared::Declared;

/// The key's header.
pub struct KeyParameter<D>(PhantomData<D>);

impl<D: Declared> IntoParams for KeyParameter<D> {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        super::parameter(D::RULES).into_iter().map(super::typed).collect()
    }
}

/// The responses of the operation `Own`, extended.
pub struct WithRefusals<D, Own>(PhantomData<(D, Own)>);

impl<D: Declared, Own: Path> IntoResponses for WithRefusals<D, Own> {
    fn responses() -> BTreeMap<String, RefOr<Response>> {
        let mut responses = Own::operation().responses.responses;
        for (status, addition) in super::additions(D::RULES, responses.keys()) {
            let place = responses.entry(status).or_insert_with(|| Response::new("").into());
            // A reference is shared with other operations, so it is left alone.
            let RefOr::T(response) = place else { continue };
            addition.extend_description(&mut response.description);
            for (name, header) in addition.headers {
                response.headers.entry(name.to_owned()).or_insert_with(|| super::typed(header));
            }
            if let Some(problem) = addition.problem {
                let content = response.content.entry(super::PROBLEM.to_owned());
                content.or_insert_with(|| super::typed(problem));
            }
        }
        responses
    }
}
