//! Every operation that has begun its steps is finished, undone or parked, and takes one branch.
//!
//! The tests in which hours pass run on the memory store, with the clock paused.

mod app;
mod backlogs;
mod branches;
mod continued;
mod deadlines;
mod deploys;
mod faulty;
mod leaks;
mod load;
mod mending;
mod moved_steps;
mod once;
mod owners;
mod released;
mod sagas;
mod scheduling;
pub mod spy;
mod store_calls;
mod undo;

use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);
const HOUR: Duration = Duration::from_hours(1);
const DAY: Duration = Duration::from_hours(24);
/// A time that a test on a real clock can wait for.
const SOON: Duration = Duration::from_millis(100);

macro_rules! on_sql_stores {
    ($($tests:tt)+) => { on_stores!([postgres: Postgres, mysql: MySql, sqlite: Sqlite] $($tests)+); };
}
use on_sql_stores;
