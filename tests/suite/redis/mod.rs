//! Redis and Valkey.

mod batches;
mod candidates;
mod deployments;
mod index;
mod large;
mod load;
mod refusals;
mod replicas;
pub mod server;
