//! Sagas that wait for a bank, and the subjects by which they are woken, cancelled and kept apart.

mod cancels;
mod careless;
mod checks;
mod mending;
mod parking;
mod pauses;
mod retention;
mod shop;
mod statuses;
mod subjects;

use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);
const HOUR: Duration = Duration::from_hours(1);
const DAY: Duration = Duration::from_hours(24);
/// A moment on the paused clock, in which all that is due gets done.
const SOON: Duration = Duration::from_millis(45);
