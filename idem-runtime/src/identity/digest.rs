use sha2::{Digest as _, Sha256};

/// SHA-256 over parts that each follow their length, so that no two lists of parts collide.
pub(crate) struct Digest(Sha256);

impl Digest {
    pub(crate) fn new() -> Self {
        Self(Sha256::new())
    }

    /// Adds a number in LEB128, which keeps a usual record id within two blocks of the hash.
    #[inline(always)]
    pub(crate) fn count(&mut self, count: usize) -> &mut Self {
        let last = if count < 0x80 { count as u8 } else { self.low_digits(count) };
        self.0.update([last]);
        self
    }

    /// Adds all but the last digit of `count`, and returns that.
    #[inline(never)]
    fn low_digits(&mut self, mut count: usize) -> u8 {
        while count >= 0x80 {
            self.0.update([count as u8 | 0x80]);
            count >>= 7;
        }
        count as u8
    }

    /// Inlined, so that a part of a known length costs only a few stores.
    #[inline(always)]
    pub(crate) fn part(&mut self, part: impl AsRef<[u8]>) -> &mut Self {
        let part = part.as_ref();
        self.count(part.len()).0.update(part);
        self
    }

    /// The first 128 bits of the hash.
    pub(crate) fn finish(self) -> [u8; 16] {
        self.halves()[0]
    }

    /// The first 64 bits of the hash.
    pub(crate) fn short(self) -> u64 {
        (u128::from_be_bytes(self.finish()) >> 64) as u64
    }

    pub(crate) fn halves(self) -> [[u8; 16]; 2] {
        let mut halves = [[0; 16]; 2];
        halves.as_flattened_mut().copy_from_slice(&self.whole());
        halves
    }

    pub(crate) fn whole(self) -> [u8; 32] {
        self.0.finalize().into()
    }
}
