//! Pages on which an operator finds a stuck operation, and resumes, undoes, resolves or closes it.
//!
//! ```
//! use axum::{Router, http::request::Parts};
//! use idem_console::{Access, NotSignedIn};
//! use idem_runtime::Idempotency;
//!
//! /// Your own middleware has put this into the request.
//! #[derive(Clone)]
//! struct Staff {
//!     email: String,
//!     is_on_call: bool,
//! }
//!
//! async fn authorize(request: Parts) -> Result<Access, NotSignedIn> {
//!     let staff = request.extensions.get::<Staff>().ok_or(NotSignedIn)?;
//!     Ok(Access::named(&staff.email).read(true).see_values(staff.is_on_call).act(staff.is_on_call))
//! }
//!
//! let idempotency = Idempotency::default();
//! let app: Router = Router::new().nest_service("/console", idem_console::router(idempotency, authorize));
//! ```
//!
//! The pages need no JavaScript and load nothing from elsewhere. Scripts get the same data and
//! verbs as JSON:
//!
//! | Request | Gives |
//! |---|---|
//! | `GET api/overview` | The store's readiness, counts by route and stage, and groups of what is stuck |
//! | `GET api/operations?q=&route=&stage=&group=&limit=&after=` | One page of operations |
//! | `GET api/operations/{id}` | One operation, with its steps |
//! | `GET api/operations/{id}/next_step` | The step at which its saga stands |
//! | `POST api/find` | One operation, for a `scope`, `caller`, `route` and `key` |
//! | `POST api/operations/{id}/{verb}` | 204, once it has done `resume`, `undo`, `resolve`, `withdraw` or `close` |
//! | `POST api/many/{verb}` | The outcome of `resume` or `undo` for each of a list |

mod access;
mod api;
mod guard;
mod links;
mod lookup;
mod many;
mod pages;
mod problem;
mod verb;

use std::sync::Arc;

use axum::{
    Router,
    extract::Request,
    http::request::Parts,
    middleware::{self, Next},
    response::IntoResponse,
};
use idem_runtime::Idempotency;
use tower_http::csrf::CsrfLayer;

pub use crate::access::{Access, NotSignedIn};
use crate::problem::Problem;

/// The console of one namespace, to nest under any path. With `nest_service`, unlike `nest`, that
/// path also works with a slash at its end.
///
/// Give it a clone of the app's [`Idempotency`], once that has all its settings and sagas.
///
/// `authorize` is called for every request. It names the operator and says what they may do. Its
/// error is sent in place of the page: [`NotSignedIn`], or a redirect to your own sign-in.
pub fn router<S, F, E>(
    idempotency: Idempotency,
    authorize: impl Fn(Parts) -> F + Send + Sync + 'static,
) -> Router<S>
where
    S: Clone + Send + Sync + 'static,
    F: Future<Output = Result<Access, E>> + Send + 'static,
    E: IntoResponse,
{
    let authorize = Arc::new(authorize);
    let guard = move |request: Request, next: Next| {
        let (head, body) = request.into_parts();
        let access = authorize(head.clone());
        async move {
            let access = access.await.map_err(E::into_response);
            guard::serve(access, Request::from_parts(head, body), next).await
        }
    };
    pages::routes()
        .merge(api::routes())
        .route_layer(
            CsrfLayer::new().with_rejection_response(|_| Problem::cross_site().into_response()),
        )
        .route_layer(middleware::from_fn(guard))
        .with_state(idempotency)
}
