//! Encryption: of cookies under the client's key, and of whole records under the app's.

use bytes::Bytes;
use chacha20poly1305::{
    KeyInit, XChaCha20Poly1305,
    aead::{Aead, Payload},
};

#[cfg(feature = "encryption")]
use crate::identity::RecordId;
use crate::identity::{Digest, KeySecret};

/// A random nonce, and then the ciphertext with its tag.
fn encrypt(cipher: &XChaCha20Poly1305, plain: &[u8], aad: &[u8]) -> Vec<u8> {
    let nonce: [u8; 24] = rand::random();
    // This fails past 256 GiB only. What is stored then opens for nobody, which gives 503.
    let sealed = cipher.encrypt(&nonce.into(), Payload { msg: plain, aad }).unwrap_or_default();
    [&nonce[..], &sealed].concat()
}

fn decrypt(cipher: &XChaCha20Poly1305, sealed: &[u8], aad: &[u8]) -> Option<Bytes> {
    let (nonce, msg) = sealed.split_first_chunk::<24>()?;
    cipher.decrypt(nonce.into(), Payload { msg, aad }).ok().map(Bytes::from)
}

fn cookie_cipher(secret: KeySecret) -> XChaCha20Poly1305 {
    let mut key = Digest::new();
    key.part("cookies").part(secret.0);
    XChaCha20Poly1305::new(&key.whole().into())
}

pub(super) fn cookie(secret: KeySecret, value: &[u8]) -> Vec<u8> {
    encrypt(&cookie_cipher(secret), value, &[])
}

pub(super) fn open_cookie(secret: KeySecret, sealed: &[u8]) -> Option<Bytes> {
    decrypt(&cookie_cipher(secret), sealed, &[])
}

/// The keys that encrypt what Idem stores, with XChaCha20-Poly1305.
///
/// A sealed record is bound to its id. One that was altered, moved or sealed with a key that is
/// not in the ring gives 503, and its handler does not run again. Records from before encryption
/// was turned on still replay.
///
/// To rotate from `old` to `new` while instances overlap, deploy three times:
///
/// ```
/// # use idem_runtime::Keyring;
/// # let (old, new) = ([1; 32], [2; 32]);
/// Keyring::new(old).also_open(new); // every instance learns the new key
/// Keyring::new(new).also_open(old); // then seals with it
/// Keyring::new(new); // and drops the old one, once the longest `ttl` has passed
/// ```
///
/// With `Steps`, count that `ttl` from the end of the last operation that began under `old`. A
/// parked one needs that key for as long as it is kept, and history is found only while its key is
/// in the ring.
#[cfg(feature = "encryption")]
#[derive(Clone)]
pub struct Keyring {
    /// The first one seals.
    keys: Vec<Key>,
}

#[cfg(feature = "encryption")]
#[derive(Clone)]
struct Key {
    /// A hash, which its records carry.
    name: [u8; 16],
    cipher: XChaCha20Poly1305,
    tag_secret: [u8; 16],
}

#[cfg(feature = "encryption")]
impl Keyring {
    /// Seals new records with `key`: 32 random bytes, never a password.
    pub fn new(key: [u8; 32]) -> Self {
        Self { keys: Vec::new() }.also_open(key)
    }

    /// Opens records that were sealed with `key`, too.
    #[must_use]
    pub fn also_open(mut self, key: [u8; 32]) -> Self {
        let [name, tag_secret] = ["key name", "tags"].map(|purpose| {
            let mut digest = Digest::new();
            digest.part(purpose).part(key);
            digest.finish()
        });
        self.keys.push(Key { name, cipher: XChaCha20Poly1305::new(&key.into()), tag_secret });
        self
    }

    pub(super) fn seal(&self, id: RecordId, clear: &[u8], plain: &[u8]) -> Vec<u8> {
        let Key { name, cipher, .. } = &self.keys[0];
        [&name[..], &encrypt(cipher, plain, &[clear, id.as_bytes()].concat())].concat()
    }

    pub(super) fn tag_secrets(&self) -> impl Iterator<Item = [u8; 16]> {
        self.keys.iter().map(|key| key.tag_secret)
    }

    pub(super) fn open(&self, id: RecordId, clear: &[u8], sealed: &[u8]) -> Option<Bytes> {
        let (name, sealed) = sealed.split_at_checked(16)?;
        decrypt(self.cipher(name)?, sealed, &[clear, id.as_bytes()].concat())
    }

    /// Format 1 seals a whole record, behind two bytes, the key's name and two zeros.
    pub(super) fn open_version_1(&self, id: RecordId, record: &[u8]) -> Option<Bytes> {
        let (header, sealed) = record.split_at_checked(20)?;
        decrypt(self.cipher(&header[2..18])?, sealed, &[header, id.as_bytes()].concat())
    }

    fn cipher(&self, name: &[u8]) -> Option<&XChaCha20Poly1305> {
        self.keys.iter().find(|key| key.name == name).map(|key| &key.cipher)
    }
}

#[cfg(feature = "encryption")]
impl std::fmt::Debug for Keyring {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Keyring").finish_non_exhaustive()
    }
}
