//! Payments that are written in a hurry, and still lose no money unseen.
//!
//! The tests in which hours pass run on the memory store, with the clock paused.

#[macro_use]
mod shop;

mod answers;
mod bank;
mod crashes;
mod doubts;
mod failures;
mod faulty;
mod parked;
mod retracing;
mod reuse;
mod simple_form;
mod starting;
mod values;

use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);
const HOUR: Duration = Duration::from_hours(1);
const DAY: Duration = Duration::from_hours(24);
