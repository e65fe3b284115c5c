//! What an operator sees of unfinished operations and does to them, and the erasure of a user.

mod app;
mod desk;
mod erasure;
mod history;
mod mending;
mod seeing;
mod verbs;
