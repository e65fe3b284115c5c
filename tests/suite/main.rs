//! What a user can see.

#[macro_use]
mod harness;

mod contract;
mod encryption;
mod faults;
mod handlers;
mod keys;
mod neighbours;
mod once;
mod openapi;
mod operations;
mod postgres;
mod proxy;
mod redis_deployments;
mod redis_server;
mod responses;
mod router_layer;
mod stores;
mod timing;
mod transactions;
