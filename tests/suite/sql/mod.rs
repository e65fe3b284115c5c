//! SQLite and MySQL, the batches of SQLite and PostgreSQL, and all three under overload.
//!
//! The first two each have a copy of the modules `ledger` and `both`, on the types that it names.
#![expect(clippy::duplicate_mod)]

mod batches;
mod mysql;
mod overload;
mod sqlite;
