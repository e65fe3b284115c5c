//! Calls at the same time must behave as if one came first.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{
    StreamExt,
    future::{join, join_all},
    stream,
};
use tokio::time::sleep;

use super::{
    probe::{FENCE, HOUR, Known, Probe, beginning, new_key, record, state},
    queues::{due, leased},
};
use crate::{
    store::{
        Store,
        operations::{
            Begin,
            Changed::{self, Conflict, Done, SubjectTaken},
            Save, State, Which,
        },
    },
    testing::contract::PAUSE,
};

const RACERS: u8 = 12;

pub(super) async fn check(probe: &Probe<impl Store>) {
    for _ in 0..3 {
        one_beginning_takes_a_key(probe).await;
        one_beginning_takes_a_subject(probe).await;
        one_save_or_append_wins(probe).await;
        sends_of_one_write_all_succeed(probe).await;
    }
    for round in 0..12 {
        let swap = round % 2 == 1;
        a_beginning_meets_a_write_of_its_key(probe, swap).await;
        an_append_meets_a_save(probe, swap).await;
        a_lease_meets_a_takeover_and_a_claim(probe, swap).await;
    }
    claims_take_different_operations(probe).await;
    a_read_sees_one_moment(probe).await;
}

/// Runs a call for each racer, each in a task of its own.
async fn race<S: Store, T: Send + 'static, F: Future<Output = T> + Send + 'static>(
    probe: &Probe<S>,
    call: impl Fn(Probe<S>, u8) -> F,
) -> Vec<T> {
    let tasks: Vec<_> = (0..RACERS).map(|racer| tokio::spawn(call(probe.clone(), racer))).collect();
    let results = join_all(tasks).await.into_iter();
    results
        .map(|it| it.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())))
        .collect()
}

/// Runs two calls at once. With `swap`, the second is sent first.
async fn duel<A: Future, B: Future>(swap: bool, a: A, b: B) -> (A::Output, B::Output) {
    if swap {
        let (b, a) = join(b, a).await;
        return (a, b);
    }
    join(a, b).await
}

/// The only racer that is done, when each of the others has got `refusal`.
fn winner(results: &[Changed], refusal: Changed, rule: &str) -> u8 {
    let refused = results.iter().filter(|result| **result == refusal).count();
    let winner = results.iter().position(|result| *result == Done);
    winner.filter(|_| refused + 1 == results.len()).unwrap_or_else(|| panic!("{rule}: {results:?}"))
        as u8
}

async fn begin_all(probe: &Probe<impl Store>, begins: &[Begin]) -> Vec<Changed> {
    race(probe, |probe, racer| {
        let begin = begins[usize::from(racer)].clone();
        async move { probe.begin(&begin).await }
    })
    .await
}

async fn one_beginning_takes_a_key(probe: &Probe<impl Store>) {
    let mut id = beginning(state()).id;
    // First for an absent record, then to replace the one that won.
    for round in 0..2 {
        let rival = |racer| Begin {
            id,
            replaces: (round == 1).then(|| Bytes::from_static(&[0])),
            record: record(&[round, racer]),
            subject: Some(new_key()),
            ..beginning(state())
        };
        let begins: Vec<_> = (0..RACERS).map(rival).collect();
        let rule = "of beginnings that race for a key, one must win, and the rest change nothing";
        let won = &begins[usize::from(winner(&begin_all(probe, &begins).await, Conflict, rule))];
        assert!(probe.key_has(id.key, &won.record).await, "{rule}");
        for begin in &begins {
            let loaded = probe.load(Which::Subject(begin.subject.expect("each has one"))).await;
            let expected = (begin.subject == won.subject).then_some(won.state.version);
            assert_eq!(loaded.map(|it| it.stored.version), expected, "{rule}");
        }
        id.number += 1;
    }
}

async fn one_beginning_takes_a_subject(probe: &Probe<impl Store>) {
    let subject = new_key();
    // First for a new subject, then for one that was freed.
    for _ in 0..2 {
        let rival = |_| Begin { subject: Some(subject), ..beginning(state()) };
        let begins: Vec<_> = (0..RACERS).map(rival).collect();
        let rule =
            "of beginnings that race for a subject, one must win, and the rest change nothing";
        let won =
            &begins[usize::from(winner(&begin_all(probe, &begins).await, SubjectTaken, rule))];
        assert_eq!(probe.id_of(Which::Subject(subject)).await, Some(won.id), "{rule}");
        for Begin { id, .. } in &begins {
            let left = (
                probe.load(Which::Id(*id)).await.is_some(),
                probe.read_key(id.key).await.is_some(),
            );
            assert_eq!(left, (*id == won.id, *id == won.id), "{rule}");
        }
        probe.change(Known::of(won).saving(State { holds_subject: false, ..state() })).await;
    }
}

async fn one_save_or_append_wins(probe: &Probe<impl Store>) {
    let known = probe.start(beginning(state())).await;
    let rule = "of appends that race, one must win, and the rest change nothing";
    let append = |probe: Probe<_>, racer| async move { probe.append(known, 0, &[racer]).await };
    let first = winner(&race(probe, append).await, Conflict, rule);
    assert_eq!(probe.loaded(known).await.checkpoints, [&[first][..]], "{rule}");

    let rule = "of saves that race, one must win, and the rest change nothing";
    let save = |probe: Probe<_>, racer: u8| async move {
        let state = State { version: racer.into(), ..state() };
        let save = if racer.is_multiple_of(2) {
            known.adding(1, &[&[racer]])
        } else {
            known.taking_over()
        };
        probe.save(&Save { state, ..save }).await
    };
    let second = winner(&race(probe, save).await, Conflict, rule);
    let loaded = probe.loaded(known).await;
    let expected = [[first], [second]];
    assert_eq!(loaded.stored.version, u64::from(second), "{rule}");
    assert!(
        loaded
            .checkpoints
            .iter()
            .eq(expected[..2 - usize::from(second % 2)].iter().map(|it| &it[..])),
        "{rule}"
    );

    let known = Known { version: second.into(), ..known };
    let rule = "of finishes that race, one must win, and the rest change nothing";
    let finish = |probe: Probe<_>, racer: u8| async move {
        probe.finish(&known.saving(state()), &record(&[racer])).await
    };
    let third = winner(&race(probe, finish).await, Conflict, rule);
    assert!(probe.key_has(known.id.key, &record(&[third])).await, "{rule}");
}

async fn sends_of_one_write_all_succeed(probe: &Probe<impl Store>) {
    let begin = Begin { subject: Some(new_key()), ..beginning(state()) };
    let known = Known::of(&begin);
    let (done, rule) = ((Done, Done), "two sends of one write at the same time must both be done");
    assert_eq!(join(probe.begin(&begin), probe.begin(&begin)).await, done, "{rule}");
    let appends = join(probe.append(known, 0, b"one"), probe.append(known, 0, b"one"));
    assert_eq!(appends.await, done, "{rule}");
    let save = known.adding(1, &[FENCE]);
    assert_eq!(join(probe.save(&save), probe.save(&save)).await, done, "{rule}");
    assert_eq!(probe.loaded(known).await.checkpoints, ["one", ""], "{rule}");
    let save = Known { version: save.state.version, ..known }.adding(2, &[FENCE]);
    let answer = record(b"answer");
    assert_eq!(
        join(probe.finish(&save, &answer), probe.finish(&save, &answer)).await,
        done,
        "{rule}"
    );
}

async fn a_beginning_meets_a_write_of_its_key(probe: &Probe<impl Store>, swap: bool) {
    let begin = Begin { replaces: Some(Bytes::from_static(b"claim")), ..beginning(state()) };
    let (key, other) = (begin.id.key, record(b"other"));
    probe.write_key(key, &record(b"claim"), b"").await;
    let (begun, is_written) =
        duel(swap, probe.begin(&begin), probe.write_key(key, &other, b"claim")).await;
    let rule = "`begin` must be atomic with its key's record";
    assert_eq!(begun, if is_written { Conflict } else { Done }, "{rule}");
    assert_eq!(probe.load(Which::Key(key)).await.is_none(), is_written, "{rule}");
    assert!(probe.key_has(key, if is_written { &other } else { &begin.record }).await, "{rule}");
}

async fn an_append_meets_a_save(probe: &Probe<impl Store>, swap: bool) {
    let rule = "an `append` and a `save` at the same time must behave as if one came first";
    let known = probe.start(beginning(state())).await;
    let fence = known.adding(0, &[FENCE]);
    let (appended, fenced) = duel(swap, probe.append(known, 0, b"one"), probe.save(&fence)).await;
    let body = ["one", ""][usize::from(winner(&[appended, fenced], Conflict, rule))];
    let loaded = probe.loaded(known).await;
    assert_eq!(loaded.checkpoints, [body], "{rule}");
    assert_eq!(loaded.stored.version == known.version, appended == Done, "{rule}");

    // Once the version has changed, no checkpoint of the old one may still arrive.
    let known = Known { version: loaded.stored.version, ..known };
    let save_and_load = async { probe.loaded(probe.change(known.saving(state())).await).await };
    let (appended, loaded) = duel(swap, probe.append(known, 1, b"two"), save_and_load).await;
    assert_eq!(loaded.checkpoints.len(), 1 + usize::from(appended == Done), "{rule}");
    assert_eq!(probe.loaded(known).await.checkpoints, loaded.checkpoints, "{rule}");

    let (known, free) =
        (Known { version: loaded.stored.version, ..known }, loaded.checkpoints.len());
    let _ =
        duel(swap, probe.append(known, free as u32, b"three"), probe.end(known.saving(state())))
            .await;
    let rule = "an `append` at the same time as `finish` must leave no value behind";
    assert!(probe.loaded(known).await.checkpoints.iter().all(Bytes::is_empty), "{rule}");
}

async fn a_lease_meets_a_takeover_and_a_claim(probe: &Probe<impl Store>, swap: bool) {
    let queue = rand::random();
    let known = probe.start(beginning(due(queue, Duration::ZERO))).await;
    let rule = "of a `renew` and a save that expects no lease, one must win";
    let takeover = known.taking_over();
    let (renewed, taken) = duel(swap, probe.renew(known, HOUR), probe.save(&takeover)).await;
    winner(&[renewed, taken], Conflict, rule);
    let stored = probe.loaded(known).await.stored;
    assert_eq!(stored.is_leased, renewed == Done, "{rule}");

    let rule = "a `claim` must not end a lease that began at the same time";
    let known = Known { version: stored.version, ..known };
    let known = probe.change(known.saving(due(queue, Duration::ZERO))).await;
    let _ = duel(swap, probe.claim(queue, 1, HOUR), probe.renew(known, HOUR)).await;
    assert!(probe.loaded(known).await.stored.is_leased, "{rule}");
    let known = probe.change(known.saving(due(queue, Duration::ZERO))).await;
    duel(swap, probe.claim(queue, 1, HOUR), probe.change(known.saving(leased(queue, HOUR)))).await;
    assert!(probe.loaded(known).await.stored.is_leased, "{rule}");
}

async fn claims_take_different_operations(probe: &Probe<impl Store>) {
    let queue = rand::random();
    let begins = stream::iter(0..50).map(|_| probe.start(beginning(due(queue, Duration::ZERO))));
    let mut all: Vec<_> = begins.buffered(16).map(|known| known.id).collect().await;
    sleep(PAUSE).await;
    let claims = race(probe, |probe, _| async move { probe.claim(queue, 3, HOUR).await }).await;
    assert!(claims.iter().all(|ids| ids.len() <= 3), "`claim` must keep to its limit");
    let mut claimed = [claims.concat(), probe.claim(queue, 1000, HOUR).await].concat();
    all.sort();
    claimed.sort();
    assert_eq!(claimed, all, "claims that race must take each operation once");
}

async fn a_read_sees_one_moment(probe: &Probe<impl Store>) {
    const SAVES: u32 = 20;
    let versioned = |version: u32| State { version: version.into(), ..state() };
    let first = probe.start(beginning(versioned(0))).await;
    let write = async {
        let mut known = first;
        for at in 0..SAVES {
            known = probe
                .change(Save { state: versioned(at + 1), ..known.adding(at, &[b"one"]) })
                .await;
        }
        probe.end(known.saving(versioned(SAVES + 1))).await;
    };
    let read = async {
        for _ in 0..2 * SAVES {
            let had_answer = probe.key_has(first.id.key, &record(b"answer")).await;
            let loaded = probe.loaded(first).await;
            let rule = "`load` must give a state and its checkpoints as they were at one moment";
            let expected = loaded.stored.version % u64::from(SAVES + 1);
            assert_eq!(loaded.checkpoints.len() as u64, expected, "{rule}");
            let rule = "`finish` must be atomic with its key's record";
            if loaded.stored.version > SAVES.into() {
                return assert!(probe.key_has(first.id.key, &record(b"answer")).await, "{rule}");
            }
            assert!(!had_answer, "{rule}");
        }
    };
    join(write, read).await;
}
