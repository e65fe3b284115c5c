//! What a user can see.

#[macro_use]
mod harness;

mod contract;
mod endings;
mod engine;
mod layers;
mod operator;
mod postgres;
mod proxy;
mod recipes;
mod redis;
mod released;
mod sagas;
mod sql;
mod steps;
mod stores;
mod transactions;
mod waits;
mod web;
