//! SQLite, MySQL and Galera, and the batches, locks, round trips and overload of each database.
//!
//! SQLite and MySQL each have a copy of the modules `ledger` and `both`, on the types that it names.
#![expect(clippy::duplicate_mod)]

mod batches;
mod galera;
mod locked_rows;
mod mysql;
mod operations;
mod overload;
mod round_trips;
mod sqlite;
mod sqlite_files;
