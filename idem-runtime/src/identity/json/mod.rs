//! Canonical JSON: RFC 8785, except that a number keeps its exact value.
//!
//! serde_json cannot do this job. It rounds numbers through `f64` and hides repeated members, and
//! how it does both depends on features that any other crate in the build can turn on. Here the
//! text is rewritten in one pass, and no tree is built.

mod number;
mod string;

use std::{cmp::Ordering, ops::Range};

const DEEPEST: usize = 128;

/// The canonical form of `json`. `None` if it is malformed, too deep or repeats a member.
pub(crate) fn canonical(json: &[u8]) -> Option<Vec<u8>> {
    str::from_utf8(json).ok()?;
    let mut rewriter = Rewriter {
        rest: json,
        // The spare half is where an object's members are put in order.
        out: Vec::with_capacity(2 * json.len()),
        members: Vec::with_capacity(16),
    };
    rewriter.value(0)?;
    rewriter.rest.trim_json_space().is_empty().then_some(rewriter.out)
}

struct Rewriter<'a> {
    rest: &'a [u8],
    out: Vec<u8>,
    /// The members of every object that is still open, outermost first.
    members: Vec<Member>,
}

/// Where `"name":value` stands in the output.
struct Member {
    name: string::Name,
    text: Range<usize>,
}

impl Rewriter<'_> {
    fn value(&mut self, depth: usize) -> Option<()> {
        self.rest = self.rest.trim_json_space();
        self.rest = match self.rest {
            [b'"', rest @ ..] => string::rewrite(rest, &mut self.out)?,
            [b'{' | b'[', ..] if depth == DEEPEST => return None,
            [b'{', ..] => return self.object(depth + 1),
            [b'[', ..] => return self.list(b'[', b']', |this| this.value(depth + 1)),
            [b't', ..] => self.word(b"true")?,
            [b'f', ..] => self.word(b"false")?,
            [b'n', ..] => self.word(b"null")?,
            rest => number::rewrite(rest, &mut self.out)?,
        };
        Some(())
    }

    /// Copies `byte` if it comes next, after any white space.
    fn punctuation(&mut self, byte: u8) -> Option<()> {
        self.rest = self.rest.trim_json_space().strip_prefix(&[byte])?;
        self.out.push(byte);
        Some(())
    }

    fn list(
        &mut self,
        open: u8,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Option<()>,
    ) -> Option<()> {
        self.punctuation(open)?;
        if self.punctuation(close).is_some() {
            return Some(());
        }
        item(self)?;
        while self.punctuation(b',').is_some() {
            item(self)?;
        }
        self.punctuation(close)
    }

    fn object(&mut self, depth: usize) -> Option<()> {
        let first = self.members.len();
        self.list(b'{', b'}', |this| {
            let start = this.out.len();
            let name = this.rest.trim_json_space().strip_prefix(b"\"")?;
            this.rest = string::rewrite(name, &mut this.out)?;
            let name = string::Name::new(&this.out[start..]);
            this.punctuation(b':')?;
            this.value(depth)?;
            this.members.push(Member { name, text: start..this.out.len() });
            Some(())
        })?;
        sort_members(&mut self.members[first..], &mut self.out)?;
        self.members.truncate(first);
        Some(())
    }
}

impl<'a> Rewriter<'a> {
    fn word(&mut self, word: &[u8]) -> Option<&'a [u8]> {
        self.out.extend_from_slice(word);
        self.rest.strip_prefix(word)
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

trait TrimJsonSpace {
    /// Unlike `trim_ascii_start`, this leaves a form feed, which JSON does not allow.
    fn trim_json_space(&self) -> &Self;
}

impl TrimJsonSpace for [u8] {
    fn trim_json_space(&self) -> &Self {
        let mut text = self;
        while let [b' ' | b'\n' | b'\r' | b'\t', rest @ ..] = text {
            text = rest;
        }
        text
    }
}
