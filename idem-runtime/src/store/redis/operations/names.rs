//! The names of keys, and which slots they are in. The scripts build the same names.
//!
//! No name has the length of a record's, so a scan of the records sees none of them.

use std::{collections::HashMap, fmt, sync::LazyLock};

use redis::cluster_routing::Slot;

use crate::{
    identity::RecordId,
    store::{
        operations::{Among, OperationId},
        redis::key,
    },
};

const SLOTS: u16 = 16_384;
const PARTS: u16 = 16;
const SLOTS_IN_PART: u16 = SLOTS / PARTS;
/// The length of what [`encode`] returns.
pub(super) const ID_BYTES: usize = 24;

/// What a key has in braces to be in a given slot.
#[derive(Clone, Copy, Default)]
struct HashTag([u8; 4]);

/// Each slot's number and hash tag.
static HASH_TAGS: LazyLock<HashMap<Slot, (u16, HashTag)>> = LazyLock::new(|| {
    // Four hexadecimal digits, written with `@` to `O`. The first 16,384 have a slot each.
    let tag = |n: u16| HashTag([12, 8, 4, 0].map(|shift| b'@' + (n >> shift & 15) as u8));
    let tags: HashMap<_, _> = (0..SLOTS).map(tag).map(|it| (Slot::for_key(it.0), it)).collect();
    let entry = |number| Slot::new(number).and_then(|it| Some((it, (number, *tags.get(&it)?))));
    (0..SLOTS).filter_map(entry).collect()
});

fn slot_of(id: RecordId) -> (u16, HashTag) {
    HASH_TAGS.get(&Slot::for_key(key(id))).copied().unwrap_or_default()
}

impl fmt::Display for HashTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.0))
    }
}

/// The hash that has the operations of a key.
pub(super) fn operations(key: RecordId) -> String {
    format!("idempotency:ops:{{{}}}{key}", slot_of(key).1)
}

/// An id as the scripts and the index have it. These sort as ids do.
pub(super) fn encode(id: OperationId) -> Vec<u8> {
    [&id.key.as_bytes()[..], &id.number.to_be_bytes(), &slot_of(id.key).1.0].concat()
}

/// The id at the start of `bytes`, and what follows it.
pub(super) fn decode(bytes: &[u8]) -> Option<(OperationId, &[u8])> {
    let (key, rest) = bytes.split_first_chunk()?;
    let (number, rest) = rest.split_first_chunk()?;
    let id = OperationId { key: RecordId::from_bytes(*key), number: u32::from_be_bytes(*number) };
    Some((id, rest.get(size_of::<HashTag>()..)?))
}

/// One part of the index. It has the operations of a range of slots, and is in the middle slot of
/// that range. So it is mostly on their own shard, and one that dies takes little else with it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Part(u16);

impl Part {
    pub(super) fn all() -> Vec<Self> {
        (0..PARTS).map(Self).collect()
    }

    pub(super) fn of(id: RecordId) -> Self {
        Self(slot_of(id).0 / SLOTS_IN_PART)
    }

    fn hash_tag(self) -> HashTag {
        let slot = Slot::new(self.0 * SLOTS_IN_PART + SLOTS_IN_PART / 2);
        slot.and_then(|slot| HASH_TAGS.get(&slot)).map(|(_, tag)| *tag).unwrap_or_default()
    }

    pub(super) fn key(self, name: impl fmt::Display) -> String {
        format!("idempotency:index:{{{}}}:{name}", self.hash_tag())
    }

    /// Two keys that only a server with every slot takes in one script.
    pub(super) fn keys_in_two_slots() -> [String; 2] {
        [Self(0), Self(PARTS - 1)].map(|part| part.key("places"))
    }
}

/// A sorted set in each part of the index: a queue, the deletions, a list or a tag.
#[derive(Clone, PartialEq)]
pub(super) struct Place(String);

impl Place {
    pub(super) fn queue(queue: u64) -> Self {
        Self(format!("q{queue:016x}"))
    }

    pub(super) fn deletions() -> Self {
        Self("deletions".into())
    }

    pub(super) fn listing(among: Among) -> Self {
        Self(match among {
            Among::List(list) => format!("l{list:016x}"),
            Among::Tag(tag) => format!("t{tag:016x}"),
        })
    }

    /// The places among these words.
    pub(super) fn split(words: &str) -> impl Iterator<Item = Self> {
        let places = words.split_whitespace().filter(|word| Subject::parse(word).is_none());
        places.map(|word| Self(word.into()))
    }

    pub(super) fn join(places: &[Self]) -> String {
        places.iter().map(|place| &*place.0).collect::<Vec<_>>().join(" ")
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A subject, which one part of the index keeps for the operations of all.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Subject(pub(super) RecordId);

impl Subject {
    pub(super) fn parse(word: &str) -> Option<Self> {
        word.strip_prefix('s')?.get(size_of::<HashTag>()..)?.parse().ok().map(Self)
    }

    pub(super) fn keys(self) -> [String; 2] {
        ["subjects", "reservations"].map(|name| Part::of(self.0).key(name))
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s{}{}", Part::of(self.0).hash_tag(), self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operations_are_in_the_slot_of_their_record_whatever_braces_its_id_has() {
        assert_eq!(HASH_TAGS.len(), usize::from(SLOTS));
        for id in
            [b"0123456789abcdef", b"0{2}456789abcdef", b"{}23{56}89abcdef", b"}12345678{abcdef"]
        {
            let id = RecordId::from_bytes(*id);
            assert_eq!(Slot::for_key(operations(id)), Slot::for_key(key(id)));
        }
    }
}
