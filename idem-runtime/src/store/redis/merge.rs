//! Turns the calls of `WRITE` in one batch into a single call. Starting a script costs the server
//! more than its work on one key does.

use redis::{Arg, Cmd, Value};

/// Where the parts of `EVALSHA hash 1 key kind prefix record lifetime` are.
const KEY_COUNT: usize = 2;
const KEY: usize = 3;

/// `None` if there are no calls.
pub(super) fn merge(mut calls: Vec<Cmd>) -> Option<Cmd> {
    if calls.len() < 2 {
        return calls.pop();
    }
    let bytes = calls.iter().flat_map(words).map(<[u8]>::len).sum();
    let mut merged = Cmd::with_capacity(KEY + 5 * calls.len(), bytes);
    words(&calls[0]).take(KEY_COUNT).for_each(|word| _ = merged.arg(word));
    merged.arg(calls.len());
    let keys = calls.iter().filter_map(|call| words(call).nth(KEY));
    let arguments = calls.iter().flat_map(|call| words(call).skip(KEY + 1));
    keys.chain(arguments).for_each(|word| _ = merged.arg(word));
    Some(merged)
}

fn words(call: &Cmd) -> impl Iterator<Item = &[u8]> {
    call.args_iter().filter_map(|word| if let Arg::Simple(word) = word { Some(word) } else { None })
}

/// The reply to each of `count` calls that were merged. A refusal of the script goes to them all.
pub(super) fn split(reply: Value, count: usize) -> Vec<Value> {
    match reply {
        Value::Array(replies) if count > 1 => replies,
        reply => vec![reply; count],
    }
}
