//! Who may use the console. This sign-in believes anyone: a real shop checks a session here.

use axum::{
    Form, Router,
    extract::{OriginalUri, Query},
    http::{
        header::{COOKIE, SET_COOKIE},
        request::Parts,
    },
    response::{Html, IntoResponse, Redirect},
    routing::{get, post},
};
use idem_console::Access;
use serde::{Deserialize, Serialize};
use tower_sessions::cookie::Cookie;

const CONSOLE: &str = "/console";
const COOKIE_RULES: &str = "Path=/; HttpOnly; SameSite=Lax";

#[derive(Deserialize)]
#[serde(tag = "role", rename_all = "kebab-case")]
enum Role {
    OnCall,
    Support,
}

struct Staff {
    name: &'static str,
    is_on_call: bool,
}

const ON_CALL: Staff = Staff { name: "on-call", is_on_call: true };
const SUPPORT: Staff = Staff { name: "support", is_on_call: false };

/// The page that the visitor wanted. It stays in the address while they sign in.
#[derive(Serialize, Deserialize)]
struct Wanted {
    next: Option<String>,
}

pub fn sign_in() -> Router {
    Router::new()
        .route("/", get(Html(include_str!("sign_in.html"))).post(set_cookie))
        .route("/sign-out", post(clear_cookie))
}

async fn set_cookie(Query(wanted): Query<Wanted>, Form(role): Form<Role>) -> impl IntoResponse {
    let staff = match role {
        Role::OnCall => ON_CALL,
        Role::Support => SUPPORT,
    };
    // Anyone can write the link, so it must not be able to lead to another site.
    let is_ours = |it: &&str| it.starts_with(CONSOLE) && it.bytes().all(|it| it.is_ascii_graphic());
    let next = wanted.next.as_deref().filter(is_ours).unwrap_or(CONSOLE);
    ([(SET_COOKIE, format!("staff={}; {COOKIE_RULES}", staff.name))], Redirect::to(next))
}

async fn clear_cookie() -> impl IntoResponse {
    ([(SET_COOKIE, format!("staff=; Max-Age=0; {COOKIE_RULES}"))], Redirect::to("/staff"))
}

fn signed_in(request: &Parts) -> Option<Staff> {
    let mut cookies = Cookie::split_parse(request.headers.get(COOKIE)?.to_str().ok()?).flatten();
    let cookie = cookies.find(|cookie| cookie.name() == "staff")?;
    [ON_CALL, SUPPORT].into_iter().find(|staff| staff.name == cookie.value())
}

fn to_sign_in(request: &Parts) -> Redirect {
    // The request's own `uri` has lost the console's prefix.
    let whole = request.extensions.get::<OriginalUri>().and_then(|uri| uri.path_and_query());
    let query = serde_urlencoded::to_string(Wanted { next: whole.map(ToString::to_string) });
    Redirect::to(&format!("/staff?{}", query.unwrap_or_default()))
}

pub async fn authorize(request: Parts) -> Result<Access, Redirect> {
    let staff = signed_in(&request).ok_or_else(|| to_sign_in(&request))?;
    let access = Access::named(staff.name).sign_out_at("/staff/sign-out");
    Ok(access.read(true).see_values(staff.is_on_call).act(staff.is_on_call))
}
