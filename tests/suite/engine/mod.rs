//! Claims, leases and background work, on real stores.

mod encryption;
mod faults;
mod hang_ups;
mod leases;
mod leaving;
mod once;
pub mod operations;
mod pending_writes;
mod queue;
mod readiness;
mod refusing_stores;
mod resends;
pub mod scripted;
mod timing;
mod waiters;
