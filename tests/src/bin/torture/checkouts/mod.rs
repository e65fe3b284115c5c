//! Payments that wait for their customers. Each order is a subject that several tabs try to pay, each
//! with a key of its own.

pub mod audit;
pub mod bank;
pub mod customers;
pub mod shop;

use serde::{Deserialize, Serialize};

/// One key that tries to pay an order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tab {
    pub order: u32,
    pub number: u8,
}

/// The steps that are transactions on a SQL store.
#[derive(Clone, Copy)]
enum Commit {
    Reserve,
    Sell,
    Release,
}

/// So many bits of a transaction's mark are random. The others say whose step it is.
const RANDOM_BITS: u32 = 24;

impl Commit {
    fn prefix(self, tab: Tab) -> i64 {
        i64::from(tab.order) << 10 | i64::from(tab.number) << 2 | self as i64
    }

    fn new_mark(self, tab: Tab) -> i64 {
        self.prefix(tab) << RANDOM_BITS | rand::random_range(0..1 << RANDOM_BITS)
    }
}
