//! The page, and the bad network behind its switch. A real shop leaves this out.

use std::{io, time::Duration};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::Request,
    http::header::CONTENT_TYPE,
    middleware::{self, Next},
    response::Response,
    routing::{MethodRouter, get},
};

pub fn add_to(api: Router) -> Router {
    api.layer(middleware::from_fn(lose_response))
        .route("/", file("text/html", include_str!("page/index.html")))
        .route("/style.css", file("text/css", include_str!("page/style.css")))
        .route("/page.js", file("text/javascript", include_str!("page/page.js")))
        .route("/retry.js", file("text/javascript", include_str!("page/retry.js")))
}

fn file(media_type: &str, text: &'static str) -> MethodRouter {
    get(([(CONTENT_TYPE, format!("{media_type}; charset=utf-8"))], text))
}

/// Runs the request to its end, and then breaks the connection in place of the answer.
async fn lose_response(request: Request, next: Next) -> Response {
    let lose = request.headers().contains_key("demo-lose-response");
    let response = next.run(request).await;
    if !lose {
        return response;
    }
    // A browser quietly resends a request whose reused connection closes without a byte. The pause
    // lets a head get out first, so that the page sees the loss and the retry is its own.
    Response::new(Body::from_stream(futures_util::stream::once(async {
        tokio::time::sleep(Duration::from_millis(50)).await;
        Err::<Bytes, _>(io::Error::other("lost on purpose"))
    })))
}
