//! Requests and responses, the attribute and the router layer.

mod cookies;
mod corrections;
mod durations;
mod forms;
mod handlers;
mod heads;
mod keys;
mod neighbours;
mod openapi;
mod paths;
mod responses;
mod router_layer;
mod secrets;
mod streams;
mod uploads;
mod webhooks;
