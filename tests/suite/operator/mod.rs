//! What an operator sees of unfinished operations and does to them, and the erasure of a user.

mod app;
mod erasure;
mod seeing;
mod verbs;
