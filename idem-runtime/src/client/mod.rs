//! The caller's half: one key for each operation, repeated on every try.
//!
//! - [`Key`] makes a key.
//! - [`RetryMiddleware`] repeats it across the tries of one reqwest call.
//! - A [`Journal`] keeps it across a restart of the caller.
//!
//! The middleware fits reqwest 0.13 and reqwest-middleware 0.5. Depend on both, and turn on the
//! features that you need there, such as TLS and `json`.
//!
//! ```no_run
//! use idem_runtime::client::{FileJournal, Journal, Key, RetryMiddleware};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let journal = FileJournal::open("/var/lib/shop/journal").await?;
//! let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
//!     .with(RetryMiddleware::new())
//!     .build();
//!
//! let key = journal.key("refund order 1042").await?;
//! let request = client.post("https://api.example.com/orders/1042/refund");
//! request.header(Key::HEADER, key).send().await?.error_for_status()?;
//! // Record that the refund is made, and only then:
//! journal.settle("refund order 1042").await?;
//! # Ok(()) }
//! ```

mod journal;
mod key;
mod middleware;

pub use self::{
    journal::{FileJournal, Journal, JournalError},
    key::{Key, KeyError},
    middleware::RetryMiddleware,
};
