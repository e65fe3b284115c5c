//! Stores and replays a response with its cookies, and renders a refusal.

pub(super) mod capture;
pub(crate) mod cookie_layer;
pub(super) mod early;
pub(crate) mod form;
pub(crate) mod guarded;
pub(super) mod jar;
pub(super) mod problem;
