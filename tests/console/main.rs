//! The console as a browser and a script see it, on the memory store.

mod api;
mod guards;
mod pages;
mod shop;
mod verbs;
