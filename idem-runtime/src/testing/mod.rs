//! For testing your own handlers and stores.
//!
//! Give the attribute `inner = name` to call a handler directly. [`Attempt::for_test`] and `TestTx`
//! make the arguments that only the attribute could otherwise supply.
//!
//! [`Attempt::for_test`]: crate::Attempt::for_test

mod arguments;
mod contract;
mod crash;
mod failure;
mod index_contract;
mod operations_contract;
mod standby_contract;
mod steps;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod transaction;
mod transaction_contract;

// For the tests of our own stores, which cannot build the arguments of `Operations` otherwise.
#[doc(hidden)]
pub use self::operations_contract::probe;
#[cfg(feature = "mysql")]
pub use self::transaction::MySqlTestTx;
#[cfg(feature = "sqlite")]
pub use self::transaction::SqliteTestTx;
#[cfg(feature = "postgres")]
pub use self::transaction::TestTx;
pub use self::{
    contract::check_store,
    crash::{Crash, crash_at_each_point},
    failure::{FailingStep, fail_each_step},
    standby_contract::check_standby,
    steps::{TestSteps, pass_deadline},
    transaction_contract::check_transactions,
};
