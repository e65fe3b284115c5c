//! Redis and Valkey.

mod batches;
mod candidates;
mod deployments;
mod erasure;
mod index;
mod large;
mod load;
mod operations;
mod refusals;
pub mod replicas;
pub mod server;
