//! SQLite and MySQL, and the batches, round trips and overload of all three databases.
//!
//! The first two each have a copy of the modules `ledger` and `both`, on the types that it names.
#![expect(clippy::duplicate_mod)]

mod batches;
mod mysql;
mod overload;
mod round_trips;
mod sqlite;
