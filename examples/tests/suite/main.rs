//! The client and the examples, as their users meet them.

#[cfg(feature = "servers")]
mod billing;
#[cfg(feature = "servers")]
mod billing_client;
#[cfg(feature = "servers")]
mod checkout;
#[cfg(feature = "servers")]
mod docs;
#[cfg(feature = "servers")]
mod forms;
mod journal;
mod key;
mod middleware;
mod payments;
#[cfg(feature = "servers")]
mod redis_failovers;
mod shop;
#[cfg(feature = "servers")]
mod stripe;
#[cfg_attr(not(feature = "servers"), expect(dead_code))]
mod support;
#[cfg(feature = "servers")]
mod webhooks;
