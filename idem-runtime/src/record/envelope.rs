//! What every record has around its body: a version, a kind, a caller, and encryption if it is on.

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use super::{Unreadable, take};
use crate::identity::{Caller, RecordId};

/// The version of every record that format 2 has too.
pub(super) const VERSION: u8 = 2;
/// The version of what format 3 has added. An earlier release answers 503 where it meets this.
pub(super) const VERSION_3: u8 = 3;
/// The length of a record's head: the version, the kind, the caller and one of the two marks below.
pub(super) const HEAD: usize = 11;
const PLAIN: u8 = b'p';
const SEALED: u8 = b's';

/// Writes and reads records with the app's keys, if it has any.
#[derive(Clone, Default)]
pub(crate) struct Codec {
    #[cfg(feature = "encryption")]
    pub(crate) keyring: Option<super::seal::Keyring>,
}

/// A record of any version, decrypted.
pub(crate) struct Envelope {
    pub(crate) is_version_1: bool,
    pub(crate) kind: u8,
    pub(super) caller: Caller,
    /// What follows the head unencrypted, so that a store can compare it.
    pub(super) clear: Bytes,
    pub(crate) body: Bytes,
}

#[cfg_attr(not(feature = "encryption"), expect(unused_mut, unused_variables))]
impl Codec {
    pub(crate) fn head(&self, kind: u8, caller: Caller) -> [u8; HEAD] {
        let mut head = [VERSION; HEAD];
        head[1] = kind;
        head[2..10].copy_from_slice(&caller.0);
        head[10] = if self.seals() { SEALED } else { PLAIN };
        head
    }

    pub(super) fn head_of_format_3(&self, kind: u8, caller: Caller) -> [u8; HEAD] {
        let mut head = self.head(kind, caller);
        head[0] = VERSION_3;
        head
    }

    /// What tags are keyed with, so that nobody who reads the store can test a guess at a label. New
    /// tags get the first, and a search tries them all.
    pub(crate) fn tag_secrets(&self) -> Vec<[u8; 16]> {
        let mut secrets = vec![[0; 16]];
        #[cfg(feature = "encryption")]
        secrets.splice(..0, self.keyring.iter().flat_map(super::seal::Keyring::tag_secrets));
        secrets
    }

    fn seals(&self) -> bool {
        #[cfg(feature = "encryption")]
        return self.keyring.is_some();
        #[cfg(not(feature = "encryption"))]
        false
    }

    /// `clear` starts with the record's [`head`](Self::head).
    #[inline(always)]
    pub(crate) fn wrap(&self, id: RecordId, clear: &[u8], body: &[&[u8]]) -> Arc<[u8]> {
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.keyring {
            return join(clear, &[&keyring.seal(id, clear, &body.concat())]);
        }
        join(clear, body)
    }

    /// `clear_bytes` says how much of a kind of record stays unencrypted after its head.
    pub(crate) fn unwrap(
        &self,
        id: RecordId,
        stored: Bytes,
        clear_bytes: impl Fn(u8) -> usize,
    ) -> Result<Envelope, Unreadable> {
        let (kind, caller, mark) = match *stored {
            [VERSION | VERSION_3, kind, a, b, c, d, e, f, g, h, mark, ..] => {
                (kind, Caller([a, b, c, d, e, f, g, h]), mark)
            }
            [1, SEALED, ..] => return version_1(self.unseal_version_1(id, &stored)?),
            [1, ..] => return version_1(stored),
            [] | [VERSION | VERSION_3, ..] => return Err(Unreadable::Damaged),
            [other, ..] => return Err(Unreadable::Version(other)),
        };
        let mut body = stored;
        let clear = take(&mut body, HEAD + clear_bytes(kind)).ok_or(Unreadable::Damaged)?;
        let body = match mark {
            PLAIN => body,
            SEALED => self.unseal(id, &clear, &body)?,
            _ => return Err(Unreadable::Damaged),
        };
        Ok(Envelope { is_version_1: false, kind, caller, clear: clear.slice(HEAD..), body })
    }

    fn unseal(&self, id: RecordId, clear: &[u8], sealed: &[u8]) -> Result<Bytes, Unreadable> {
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.keyring {
            return keyring.open(id, clear, sealed).ok_or(Unreadable::Sealed);
        }
        Err(Unreadable::Sealed)
    }

    fn unseal_version_1(&self, id: RecordId, stored: &[u8]) -> Result<Bytes, Unreadable> {
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.keyring {
            return keyring.open_version_1(id, stored).ok_or(Unreadable::Sealed);
        }
        Err(Unreadable::Sealed)
    }
}

fn version_1(mut body: Bytes) -> Result<Envelope, Unreadable> {
    let [_version, kind] = body.try_get_u16().map_err(|_| Unreadable::Damaged)?.to_be_bytes();
    Ok(Envelope { is_version_1: true, kind, caller: Caller::NOBODY, clear: Bytes::new(), body })
}

/// Makes the one allocation that the memory store keeps, and that its replays share.
///
/// Inlined, since most parts have a fixed length and then need no call to copy them.
#[inline(always)]
pub(super) fn join(first: &[u8], rest: &[&[u8]]) -> Arc<[u8]> {
    let length = first.len() + rest.iter().map(|part| part.len()).sum::<usize>();
    let mut record: Arc<[u8]> = std::iter::repeat_n(0, length).collect();
    let mut free = Arc::make_mut(&mut record);
    free.put_slice(first);
    for part in rest {
        free.put_slice(part);
    }
    record
}
