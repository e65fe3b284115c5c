//! Keeps whoever reads the store from testing guesses at a request.
//!
//! A stored fingerprint is salted with the client's key. Where that key can be guessed, the app's
//! own secret does the same job.

use serde::{Deserialize, Serialize};

use super::{Digest, Fingerprint, Identity, RecordId};

#[derive(Clone, Default)]
pub(crate) struct Secrets {
    /// Keys new fingerprints.
    pub(crate) current: Option<[u8; 32]>,
    /// Only recognised, while they are being rolled in or out.
    pub(crate) others: Vec<[u8; 32]>,
}

/// A hash of a request that recovery needs back, hidden from all who lack the app's secret.
/// Without a secret, both parts are the value itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Masked {
    /// The value, keyed. It tells which secret is the right one.
    pub(crate) keyed: u128,
    pub(crate) masked: u128,
}

impl Secrets {
    /// What a new record holds for a request with the fingerprint `plain`.
    pub(crate) fn stored(&self, identity: Identity, plain: Fingerprint) -> Fingerprint {
        let salted = salted(identity, plain);
        self.current.as_ref().map_or(salted, |secret| keyed(secret, identity.id, salted))
    }

    /// Whether `found` stands for `plain` in a record of format 1, or under another secret.
    pub(crate) fn is_other_form(
        &self,
        identity: Identity,
        plain: Fingerprint,
        found: Fingerprint,
    ) -> bool {
        [salted(identity, plain), plain].into_iter().any(|unkeyed| {
            found == unkeyed
                || self.all().any(|secret| keyed(secret, identity.id, unkeyed) == found)
        })
    }

    pub(crate) fn mask(&self, id: RecordId, value: [u8; 16]) -> Masked {
        let plain = u128::from_be_bytes(value);
        let Some(secret) = &self.current else { return Masked { keyed: plain, masked: plain } };
        let keyed = u128::from_be_bytes(keyed(secret, id, Fingerprint(value)).0);
        Masked { keyed, masked: plain ^ pad(secret, keyed) }
    }

    /// `None` if the value was masked with a secret that is not known here.
    pub(crate) fn unmask(&self, id: RecordId, hidden: Masked) -> Option<[u8; 16]> {
        if hidden.masked == hidden.keyed || hidden.keyed == 0 {
            return Some(hidden.keyed.to_be_bytes());
        }
        self.all().find_map(|secret| {
            let value = (hidden.masked ^ pad(secret, hidden.keyed)).to_be_bytes();
            (keyed(secret, id, Fingerprint(value)).0 == hidden.keyed.to_be_bytes()).then_some(value)
        })
    }

    fn all(&self) -> impl Iterator<Item = &[u8; 32]> {
        self.current.iter().chain(&self.others)
    }
}

fn salted(identity: Identity, plain: Fingerprint) -> Fingerprint {
    if plain == Fingerprint::NONE {
        return plain;
    }
    let mut digest = Digest::new();
    digest.part("salted").part(identity.secret.0).part(plain.0);
    Fingerprint(digest.finish())
}

/// The input has a fixed length and the hash is truncated, so a secret prefix is a sound MAC. With
/// the id in it, two users who send the same password do not look alike.
fn keyed(secret: &[u8; 32], id: RecordId, unkeyed: Fingerprint) -> Fingerprint {
    if unkeyed == Fingerprint::NONE {
        return unkeyed;
    }
    let mut digest = Digest::new();
    digest.part("keyed").part(secret).part(id.as_bytes()).part(unkeyed.0);
    Fingerprint(digest.finish())
}

/// A pad that is unique to one keyed value.
fn pad(secret: &[u8; 32], keyed: u128) -> u128 {
    let mut digest = Digest::new();
    digest.part("mask").part(secret).part(keyed.to_be_bytes());
    u128::from_be_bytes(digest.finish())
}
