//! aide reads a handler's types, so the attribute's wrappers pass on what they wrap.

use aide::{
    OperationInput, OperationOutput,
    generate::GenContext,
    openapi::{Operation, ReferenceOr, Response, StatusCode},
    operation::add_parameters,
};

use crate::{
    engine::attempt::Attempt,
    web::{
        options::{declared::Declared, rules::Rules},
        request::extract::{First, Last},
        response::guarded::Reply,
    },
};

type Inferred = Vec<(Option<u16>, Response)>;

impl OperationInput for Attempt {}

impl<T: OperationInput> OperationInput for First<T> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        T::operation_input(context, operation);
    }

    fn inferred_early_responses(context: &mut GenContext, operation: &mut Operation) -> Inferred {
        T::inferred_early_responses(context, operation)
    }
}

impl<T: OperationInput, D: Declared> OperationInput for Last<T, D> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        T::operation_input(context, operation);
        add_parameters(context, operation, super::parameter(D::RULES).map(super::typed));
    }

    /// aide calls this last, when the handler's own responses are in the operation.
    fn inferred_early_responses(context: &mut GenContext, operation: &mut Operation) -> Inferred {
        let mut early = T::inferred_early_responses(context, operation);
        extend_responses(D::RULES, operation, &mut early);
        early
    }
}

impl<R: OperationOutput> OperationOutput for Reply<R> {
    type Inner = R::Inner;

    fn operation_response(context: &mut GenContext, operation: &mut Operation) -> Option<Response> {
        R::operation_response(context, operation)
    }

    fn inferred_responses(context: &mut GenContext, operation: &mut Operation) -> Inferred {
        R::inferred_responses(context, operation)
    }
}

fn extend_responses(rules: &Rules, operation: &mut Operation, early: &mut Inferred) {
    let responses = &mut operation.responses.get_or_insert_default().responses;
    let own: Vec<_> = responses.keys().map(StatusCode::to_string).collect();
    for (status, addition) in super::additions(rules, own.iter()) {
        let known = responses.iter_mut().find(|(known, _)| known.to_string() == status);
        let response = match known {
            Some((_, ReferenceOr::Item(response))) => response,
            // A reference is shared with other operations, so it is left alone.
            Some(_) => continue,
            None => {
                let code = status.parse().ok();
                let at = early.iter().position(|(known, _)| *known == code).unwrap_or_else(|| {
                    early.push((code, Response::default()));
                    early.len() - 1
                });
                &mut early[at].1
            }
        };
        addition.extend_description(&mut response.description);
        for (name, header) in addition.headers {
            response.headers.entry(name.to_owned()).or_insert_with(|| super::typed(header));
        }
        if let Some(problem) = addition.problem {
            let content = response.content.entry(super::PROBLEM.to_owned());
            content.or_insert_with(|| super::typed(problem));
        }
    }
}
