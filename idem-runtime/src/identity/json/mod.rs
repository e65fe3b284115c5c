//! Canonical JSON: RFC 8785, except that a number keeps its exact value.
//!
//! serde_json cannot do this job. It rounds numbers through `f64` and hides repeated members, and
//! how it does both depends on features that any other crate in the build can turn on. Here the
//! text is rewritten in one pass, and no tree is built. Most of a document is canonical as it
//! stands, so it is copied in runs that end only where something has to change.

mod number;
mod string;

use std::{cell::Cell, cmp::Ordering, ops::Range};

use self::{
    number::Number,
    string::{Name, plain_length},
};

const DEEPEST: usize = 128;
/// A thread keeps the buffers of a document up to this size for its next one.
const REUSED_BYTES: usize = 4096;

/// A copy of what [`with_canonical`] lends.
#[cfg(any(test, feature = "client"))]
pub(crate) fn canonical(json: &[u8]) -> Option<Vec<u8>> {
    with_canonical(json, <[u8]>::to_vec)
}

/// Lends `read` the canonical form of `json`. `None` if it is malformed, too deep or repeats a member.
pub(crate) fn with_canonical<T>(json: &[u8], read: impl FnOnce(&[u8]) -> T) -> Option<T> {
    thread_local!(static BUFFERS: Cell<(Vec<u8>, Vec<Member>)> = Cell::default());
    let is_ascii = json.is_ascii();
    if !is_ascii {
        str::from_utf8(json).ok()?;
    }
    // The app may hash a key while its thread is ending, when the buffers are gone.
    let (mut out, mut members) = BUFFERS.try_with(Cell::take).unwrap_or_default();
    out.clear();
    members.clear();
    // The spare half is where an object's members are put in order.
    out.reserve(2 * json.len());
    let mut rewriter = Rewriter { rest: json, uncopied: json, is_ascii, out, members };
    let result = rewriter.document().map(|()| read(&rewriter.out));
    if json.len() <= REUSED_BYTES {
        let _ = BUFFERS.try_with(|buffers| buffers.set((rewriter.out, rewriter.members)));
    }
    result
}

struct Rewriter<'a> {
    rest: &'a [u8],
    /// The input from the first byte that is not in `out` yet. Up to `rest`, it is canonical.
    uncopied: &'a [u8],
    is_ascii: bool,
    out: Vec<u8>,
    /// The members of every object that is still open, outermost first.
    members: Vec<Member>,
}

/// Where `"name":value` stands in the output.
struct Member {
    name: Name,
    text: Range<usize>,
}

impl<'a> Rewriter<'a> {
    fn document(&mut self) -> Option<()> {
        self.value(0)?;
        self.skip_space();
        self.copy_run();
        self.rest.is_empty().then_some(())
    }

    /// How long the output is, with what has yet to be copied.
    fn position(&self) -> usize {
        self.out.len() + self.uncopied.len() - self.rest.len()
    }

    fn copy_run(&mut self) {
        self.out.extend_from_slice(&self.uncopied[..self.uncopied.len() - self.rest.len()]);
        self.uncopied = self.rest;
    }

    /// Ends the run, and goes on at `rest`.
    fn skip_to(&mut self, rest: &'a [u8]) {
        self.copy_run();
        (self.rest, self.uncopied) = (rest, rest);
    }

    /// Unlike `trim_ascii_start`, this leaves a form feed, which JSON does not allow.
    fn skip_space(&mut self) {
        let mut rest = self.rest;
        while let [b' ' | b'\n' | b'\r' | b'\t', after @ ..] = rest {
            rest = after;
        }
        self.skip_to(rest);
    }

    /// The next byte that is not white space.
    #[inline(always)]
    fn peek(&mut self) -> Option<u8> {
        let next = *self.rest.first()?;
        if next > b' ' {
            return Some(next);
        }
        self.skip_space();
        self.rest.first().copied()
    }

    /// Passes `byte` if it comes next.
    #[inline(always)]
    fn punctuation(&mut self, byte: u8) -> Option<()> {
        (self.peek()? == byte).then(|| self.rest = &self.rest[1..])
    }

    #[inline(always)]
    fn value(&mut self, depth: usize) -> Option<()> {
        match self.peek()? {
            b'"' => self.string().map(drop),
            b'{' | b'[' if depth == DEEPEST => None,
            b'{' => self.object(depth + 1),
            b'[' => self.array(depth + 1),
            _ => self.literal(),
        }
    }

    fn literal(&mut self) -> Option<()> {
        self.rest = match self.rest {
            [b't', b'r', b'u', b'e', rest @ ..]
            | [b'f', b'a', b'l', b's', b'e', rest @ ..]
            | [b'n', b'u', b'l', b'l', rest @ ..] => rest,
            text => {
                let (number, rest) = Number::parse(text)?;
                if !number.is_canonical() {
                    self.skip_to(rest);
                    number.lay_out(&mut self.out)?;
                }
                rest
            }
        };
        Some(())
    }

    /// Passes the string that comes next, and says whether it has no escapes.
    #[inline(always)]
    fn string(&mut self) -> Option<bool> {
        let text = &self.rest[1..];
        if let [b'"', rest @ ..] = &text[plain_length(text)..] {
            self.rest = rest;
            return Some(true);
        }
        self.copy_run();
        self.rest = string::rewrite(text, &mut self.out)?;
        self.uncopied = self.rest;
        Some(false)
    }

    #[inline(always)]
    fn list(&mut self, close: u8, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.rest = &self.rest[1..];
        if self.punctuation(close).is_some() {
            return Some(());
        }
        loop {
            item(self)?;
            if self.punctuation(b',').is_none() {
                return self.punctuation(close);
            }
        }
    }

    fn array(&mut self, depth: usize) -> Option<()> {
        self.list(b']', |this| this.value(depth))
    }

    fn object(&mut self, depth: usize) -> Option<()> {
        let first = self.members.len();
        self.list(b'}', |this| {
            this.peek().filter(|next| *next == b'"')?;
            let (start, input) = (this.position(), this.rest);
            let is_plain = this.string()?;
            let length = input.len() - this.rest.len();
            let name = match is_plain {
                true if this.is_ascii => Name::plain(&input[1..], length - 2),
                true => Name::new(&input[..length]),
                false => Name::new(&this.out[start..]),
            };
            this.punctuation(b':')?;
            this.value(depth)?;
            this.members.push(Member { name, text: start..this.position() });
            Some(())
        })?;
        if self.members.len() > first + 1 {
            self.copy_run();
            sort_members(&mut self.members[first..], &mut self.out)?;
        }
        self.members.truncate(first);
        Some(())
    }
}

/// Reorders the object that ends `out`. `None` if two members have one name.
///
/// A byte moves once for each unsorted object around it, so `DEEPEST` times at most.
fn sort_members(members: &mut [Member], out: &mut Vec<u8>) -> Option<()> {
    let order = |a: &Member, b: &Member| -> Ordering {
        a.name.compare(&b.name, || [a, b].map(|member| &out[member.text.start..]))
    };
    let ascending = |members: &[Member]| members.is_sorted_by(|a, b| order(a, b).is_lt());
    if ascending(members) {
        return Some(());
    }
    let start = members.first()?.text.start;
    members.sort_unstable_by(order);
    if !ascending(members) {
        return None;
    }
    let end = out.len();
    for member in members {
        out.extend_from_within(member.text.clone());
        out.push(b',');
    }
    // The copy is as long as the original, with a last comma where that has its closing brace.
    out.copy_within(end..2 * end - start - 1, start);
    out.truncate(end);
    Some(())
}
