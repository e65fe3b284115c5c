//! What `begin`, `append`, `save` and `finish` store, and when they refuse.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::sleep;

use super::probe::{
    DECADES, FENCE, HOUR, Known, Probe, beginning, checkpoints, is_about, new_key, record, state,
};
use crate::{
    identity::RecordId,
    store::{
        Source, Store,
        operations::{
            Among, Begin,
            Changed::{Conflict, Done},
            Checkpoints, KeyRecord, Next, OperationId, Save, State, Which,
        },
    },
    testing::contract::{SHORT, answer},
};

pub(super) async fn check(probe: &Probe<impl Store>) {
    what_has_begun_is_loaded(probe).await;
    an_absent_operation_takes_no_write(probe).await;
    the_keys_record_guards_a_beginning(probe).await;
    numbers_rise_under_a_key(probe).await;
    a_position_is_appended_once(probe).await;
    a_save_replaces_the_state(probe).await;
    a_refused_save_changes_nothing(probe).await;
    a_finish_leaves_the_answer_and_the_fences(probe).await;
    a_resend_changes_nothing(probe).await;
    a_dropped_call_can_be_sent_again(probe).await;
    bodies_come_back_whole(probe).await;
    every_bit_of_a_version_counts(probe).await;
}

/// A state that shows in a queue, a list and a tag, which all have the number `place`.
fn showing_in(place: u64) -> State {
    let next = Next::Leased { queue: place, lease: HOUR };
    State { next, list: Some(place), tags: Some(vec![place]), ..state() }
}

async fn shows_in(probe: &Probe<impl Store>, place: u64) -> [bool; 4] {
    [
        probe.next_due(place).await.is_some(),
        probe.count(place).await > 0,
        !probe.ids_among(Among::List(place)).await.is_empty(),
        !probe.ids_among(Among::Tag(place)).await.is_empty(),
    ]
}

async fn what_has_begun_is_loaded(probe: &Probe<impl Store>) {
    for (age, lifetime) in [(Duration::ZERO, DECADES), (DECADES, HOUR)] {
        let begin = Begin {
            age,
            record: KeyRecord { lifetime, ..record(b"marker") },
            checkpoints: checkpoints(0, &[b"one", FENCE, b"two"]),
            ..beginning(state())
        };
        let known = probe.start(begin.clone()).await;
        let rule = "`begin` must write the key's record, with its lifetime";
        assert!(probe.key_has(known.id.key, &begin.record).await, "{rule}");
        for which in [Which::Id(known.id), Which::Key(known.id.key)] {
            for source in [Source::Primary, Source::Any] {
                let rule = "`load` must give what `begin` stored";
                let loaded = answer("load", || probe.operations().load(which, source)).await;
                let (stored, checkpoints) =
                    loaded.map(|it| (it.stored, it.checkpoints)).expect(rule);
                assert_eq!(
                    (stored.position.id, stored.version),
                    (known.id, known.version),
                    "{rule}"
                );
                assert_eq!(
                    (&*stored.body, stored.is_leased),
                    (&*begin.state.body, false),
                    "{rule}"
                );
                assert_eq!(checkpoints, ["one", "", "two"], "{rule}");
                assert!(is_about(stored.age, age), "an age must start at that of `begin`");
            }
        }
        let before = probe.loaded(known).await.stored;
        sleep(SHORT).await;
        let after = probe.loaded(probe.change(known.saving(state())).await).await.stored;
        assert!(after.age >= before.age + SHORT / 2, "an age must grow, through a save too");
        assert_eq!(after.position, before.position, "a position must never change");
        probe.remove_key(known.id.key).await;
    }
}

async fn an_absent_operation_takes_no_write(probe: &Probe<impl Store>) {
    let present = probe.start(beginning(state())).await;
    let before = probe.snapshot(present.id).await;
    let mut neighbour = *present.id.key.as_bytes();
    neighbour[15] ^= 1;
    let key = RecordId::from_bytes(neighbour);
    for id in [OperationId { key, ..present.id }, OperationId { number: 2, ..present.id }] {
        let absent = Known { id, ..present };
        let rule = "a write to an operation that is not there must be a conflict";
        assert_eq!(probe.append(absent, 0, b"one").await, Conflict, "{rule}");
        assert_eq!(probe.renew(absent, HOUR).await, Conflict, "{rule}");
        assert_eq!(probe.save(&absent.adding(0, &[FENCE])).await, Conflict, "{rule}");
        assert_eq!(probe.finish(&absent.saving(state()), &record(b"no")).await, Conflict, "{rule}");
        assert_eq!(probe.load(Which::Id(id)).await, None, "only `begin` may make an operation");
    }
    let rule = "a write that is refused must change nothing";
    assert_eq!(
        (probe.snapshot(present.id).await, probe.read_key(key).await),
        (before, None),
        "{rule}"
    );
    for which in [Which::Key(key), Which::Subject(new_key()), Which::Subject(present.id.key)] {
        assert_eq!(probe.load(which).await, None, "`load` must not find what never began");
    }
}

async fn the_keys_record_guards_a_beginning(probe: &Probe<impl Store>) {
    let (place, subject) = (rand::random(), new_key());
    let (subject, checkpoints) = (Some(subject), checkpoints(0, &[b"refused"]));
    let begin = Begin { subject, checkpoints, ..beginning(showing_in(place)) };
    let replacing = |prefix: Option<&[u8]>| Begin {
        replaces: prefix.map(Bytes::copy_from_slice),
        ..begin.clone()
    };
    let (key, claim) = (begin.id.key, record(b"a\0%c"));

    let rule = "`begin` must not replace a record that is absent or has expired";
    assert_eq!(probe.begin(&replacing(Some(b""))).await, Conflict, "{rule}");
    probe.write_key(key, &KeyRecord { lifetime: SHORT, ..claim.clone() }, b"").await;
    let expired = beginning(state());
    probe.write_key(expired.id.key, &KeyRecord { lifetime: SHORT, ..claim.clone() }, b"").await;
    sleep(SHORT * 2).await;
    assert_eq!(probe.begin(&replacing(Some(b"a"))).await, Conflict, "{rule}");
    assert_eq!(probe.read_key(key).await, None, "{rule}");
    assert_eq!(probe.begin(&expired).await, Done, "an expired record must not block `begin`");

    probe.write_key(key, &claim, b"").await;
    for wrong in [None, Some(&b"b"[..]), Some(b"a\0b"), Some(b"a\0%c!"), Some(b"%"), Some(b".")] {
        let rule = "`begin` must be a conflict if the key's record is not the expected one";
        assert_eq!(probe.begin(&replacing(wrong)).await, Conflict, "{rule}");
    }
    let rule = "a `begin` that is refused must change nothing";
    assert!(probe.key_has(key, &claim).await, "{rule}");
    assert_eq!(probe.load(Which::Key(key)).await, None, "{rule}");
    assert_eq!(shows_in(probe, place).await, [false; 4], "{rule}");
    probe.start(Begin { subject, ..beginning(state()) }).await;

    let (subject, checkpoints) = (None, Checkpoints::default());
    let known = probe.start(Begin { subject, checkpoints, ..replacing(Some(b"a\0")) }).await;
    assert!(probe.loaded(known).await.checkpoints.is_empty(), "{rule}");
    assert!(probe.key_has(key, &begin.record).await, "`begin` must replace the expected record");
    assert_eq!(shows_in(probe, place).await, [true; 4], "`begin` must queue, list and tag");
}

async fn numbers_rise_under_a_key(probe: &Probe<impl Store>) {
    let key = new_key();
    let numbered = |number: u32| Begin {
        id: OperationId { key, number },
        replaces: (number > 0).then(Bytes::new),
        record: record(&rand::random::<[u8; 8]>()),
        checkpoints: checkpoints(0, &[&number.to_le_bytes()]),
        ..beginning(state())
    };
    let mut all = Vec::new();
    for number in [0, 9, 10, 256, (1 << 31) - 1] {
        let known = probe.start(numbered(number)).await;
        let before = probe.snapshot(known.id).await;
        for number in [number, number.saturating_sub(1), number / 2] {
            let rule = "`begin` must be a conflict if the key has this number or a higher one";
            let again = Begin { replaces: Some(Bytes::new()), ..numbered(number) };
            assert_eq!(probe.begin(&again).await, Conflict, "{rule}");
        }
        assert_eq!(probe.snapshot(known.id).await, before, "a refused `begin` must change nothing");
        all.push(known);
    }
    probe.remove_key(key).await;
    let rule = "an operation must guard its number when the key's record is gone";
    assert_eq!(probe.begin(&Begin { replaces: None, ..numbered(11) }).await, Conflict, "{rule}");
    probe.end(all.remove(1).saving(state())).await;
    let rule = "`Which::Key` must load the highest number";
    assert_eq!(probe.id_of(Which::Key(key)).await, all.last().map(|it| it.id), "{rule}");
    for known in all {
        let (loaded, rule) = (probe.loaded(known).await, "operations of one key must stay apart");
        assert_eq!(loaded.stored.version, known.version, "{rule}");
        assert_eq!(loaded.checkpoints, [&known.id.number.to_le_bytes()[..]], "{rule}");
    }
}

async fn a_position_is_appended_once(probe: &Probe<impl Store>) {
    let begin = beginning(showing_in(rand::random()));
    let known = probe.start(begin.clone()).await;
    let rule = "`append` must be a conflict if the operation has another version";
    assert_eq!(probe.append(known.stale(), 0, b"stale").await, Conflict, "{rule}");
    assert_eq!(probe.append(known, 0, b"one").await, Done, "`append` must take a free position");
    assert_eq!(probe.append(known.stale(), 0, b"one").await, Conflict, "{rule}");
    assert_eq!(probe.append(known, 1, b"one").await, Done, "`append` must take a free position");
    assert_eq!(probe.append(known, 0, b"one").await, Done, "`append` must know its earlier send");
    for other in [&b"two"[..], b"on", b"one ", b"one\0", b"ONE"] {
        let rule = "`append` must be a conflict if the position has other bytes";
        assert_eq!(probe.append(known, 1, other).await, Conflict, "{rule}");
    }
    let loaded = probe.loaded(known).await;
    assert_eq!(loaded.checkpoints, ["one", "one"], "each position must be written once");
    let stored = (loaded.stored.version, &*loaded.stored.body, loaded.stored.is_leased);
    assert_eq!(stored, (known.version, &*begin.state.body, true), "`append` must leave the state");
    let known = probe.change(known.adding(2, &[FENCE])).await;
    assert_eq!(probe.append(known, 2, b"two").await, Conflict, "a fence must block `append`");
    assert_eq!(probe.append(known, 3, b"two").await, Done, "`append` must go on behind a fence");
}

async fn a_save_replaces_the_state(probe: &Probe<impl Store>) {
    let begin = beginning(state());
    let known = probe.start(begin.clone()).await;
    // So many that positions sort differently as text, and take two bytes.
    let mut bodies: Vec<_> = (0..300).map(|at| at.to_string()).collect();
    let slices: Vec<_> = bodies.iter().map(String::as_bytes).collect();
    let known = probe.change(known.adding(0, &slices)).await;
    let known = probe.change(known.adding(300, &[FENCE, b"last"])).await;
    bodies.extend(["".into(), "last".into()]);
    let last = state();
    let loaded = probe.loaded(probe.change(known.saving(last.clone())).await).await;
    let stored = (loaded.stored.version, &*loaded.stored.body);
    assert_eq!(stored, (last.version, &*last.body), "`save` must replace the state");
    assert_eq!(loaded.checkpoints, bodies, "`save` must add its checkpoints, and keep the others");
    assert!(probe.key_has(known.id.key, &begin.record).await, "`save` must leave the key's record");
}

async fn a_refused_save_changes_nothing(probe: &Probe<impl Store>) {
    let (old, new, subject) = (rand::random(), rand::random(), Some(new_key()));
    let checkpoints = checkpoints(0, &[FENCE, b"one"]);
    let known = probe.start(Begin { subject, checkpoints, ..beginning(showing_in(old)) }).await;
    let before = probe.snapshot(known.id).await;
    let free = known.adding(2, &[FENCE]);
    for (save, case) in [
        (known.stale().adding(2, &[FENCE]), "the operation has another version"),
        (known.stale().saving(state()), "the operation has another version"),
        (Save { checkpoints: free.checkpoints, ..known.taking_over() }, "a lease still holds"),
        (known.adding(1, &[FENCE, b"two"]), "a position is taken"),
        (known.adding(1, &[b"one"]), "a position is taken, even by the same bytes"),
        (known.adding(0, &[FENCE]), "a position is taken, even by a fence"),
    ] {
        let save = Save { state: State { holds_subject: false, ..showing_in(new) }, ..save };
        assert_eq!(probe.save(&save).await, Conflict, "`save` must be a conflict if {case}");
        let finished = probe.finish(&save, &record(b"answer")).await;
        assert_eq!(finished, Conflict, "`finish` must be a conflict if {case}");
        assert_eq!(probe.snapshot(known.id).await, before, "nothing must change if {case}");
    }
    let rule = "a `save` or `finish` that is refused must change nothing";
    let places = (shows_in(probe, old).await, shows_in(probe, new).await);
    assert_eq!(places, ([true; 4], [false; 4]), "{rule}");
    assert_ne!(probe.begin(&Begin { subject, ..beginning(state()) }).await, Done, "{rule}");
}

async fn a_finish_leaves_the_answer_and_the_fences(probe: &Probe<impl Store>) {
    for record_before in [Some(&b"marker"[..]), Some(b"another"), None] {
        let (old, new) = (rand::random(), rand::random());
        let checkpoints = checkpoints(0, &[b"one", FENCE, b"two"]);
        let known = probe.start(Begin { checkpoints, ..beginning(showing_in(old)) }).await;
        probe.remove_key(known.id.key).await;
        if let Some(bytes) = record_before {
            probe.write_key(known.id.key, &record(bytes), b"").await;
        }
        let mut state = State { next: Next::Deleted { after: DECADES }, ..showing_in(new) };
        (state.description.stage, state.description.ending) = ("ended", Some("finished"));
        let save = Save { state, ..known.adding(3, &[b"three", FENCE]) };
        let answer = KeyRecord { lifetime: HOUR, ..record(b"answer") };
        let rule = "`finish` must replace the key's record, whatever that is";
        assert_eq!(probe.finish(&save, &answer).await, Done, "{rule}");
        assert!(probe.key_has(known.id.key, &answer).await, "{rule}");

        let loaded = probe.loaded(known).await;
        let stored = (loaded.stored.version, &*loaded.stored.body);
        assert_eq!(stored, (save.state.version, &*save.state.body), "`finish` must save the state");
        let rule = "`finish` must delete each checkpoint that is not a fence, and keep each fence";
        assert_eq!(loaded.checkpoints, ["", ""], "{rule}");
        let rule = "`finish` must leave the queue, and be listed and tagged until it is deleted";
        let places = (shows_in(probe, old).await, shows_in(probe, new).await);
        assert_eq!(places, ([false; 4], [false, true, true, true]), "{rule}");
        let rule = "a finished operation must refuse its last owner's `append`";
        assert_eq!(probe.append(known, 0, b"one").await, Conflict, "{rule}");
        probe.remove_key(known.id.key).await;
    }
}

async fn a_resend_changes_nothing(probe: &Probe<impl Store>) {
    let queue = rand::random();
    let queued = || State { next: Next::Due { queue, after: Duration::ZERO }, ..state() };
    let (subject, checkpoints) = (Some(new_key()), checkpoints(0, &[b"one"]));
    let begin = Begin { subject, checkpoints, ..beginning(queued()) };
    let known = probe.start(begin.clone()).await;
    let save = Save {
        state: queued(),
        checkpoints: known.adding(2, &[FENCE]).checkpoints,
        ..known.taking_over()
    };
    let saved = Known { version: save.state.version, ..known };
    let finish = Save { state: queued(), ..saved.adding(4, &[FENCE]) };
    let finished = Known { version: finish.state.version, ..known };
    // What a second send would undo, if it took effect.
    let move_on = |known: Known| async move {
        assert_eq!(probe.renew(known, HOUR).await, Done, "`renew` must take the current version");
        probe.write_key(known.id.key, &record(&known.version.to_le_bytes()), b"").await;
        probe.snapshot(known.id).await
    };
    let rule = "a write that finds its own earlier send must be done, and change nothing";

    assert_eq!(probe.append(known, 1, b"two").await, Done, "`append` must take a free position");
    let before = move_on(known).await;
    assert_eq!(
        (probe.begin(&begin).await, probe.snapshot(known.id).await),
        (Done, before),
        "{rule}"
    );

    assert_eq!(probe.renew(known, SHORT).await, Done, "`renew` must take the current version");
    sleep(SHORT * 2).await;
    probe.change(save.clone()).await;
    assert_eq!(probe.append(saved, 3, b"three").await, Done, "`append` must take a free position");
    let before = move_on(saved).await;
    assert_eq!((probe.save(&save).await, probe.snapshot(known.id).await), (Done, before), "{rule}");

    probe.end(finish.clone()).await;
    let before = move_on(finished).await;
    assert_eq!(probe.finish(&finish, &record(b"answer")).await, Done, "{rule}");
    assert_eq!(probe.snapshot(known.id).await, before, "{rule}");

    let rule = "a send that comes after a later write must be a conflict";
    probe.remove_key(known.id.key).await;
    assert_eq!(
        (probe.begin(&begin).await, probe.save(&save).await),
        (Conflict, Conflict),
        "{rule}"
    );
}

async fn a_dropped_call_can_be_sent_again(probe: &Probe<impl Store>) {
    let rule = "a call that was dropped must leave the operation to its second send";
    let begin = Begin { subject: Some(new_key()), ..beginning(state()) };
    let (known, operations) = (Known::of(&begin), probe.operations());
    let _ = operations.begin(begin.clone()).now_or_never();
    assert_eq!(probe.begin(&begin).await, Done, "{rule}");
    let _ = operations.append(known.version, known.checkpoint(0, b"one")).now_or_never();
    assert_eq!(probe.append(known, 0, b"one").await, Done, "{rule}");
    let save = known.adding(1, &[FENCE]);
    let _ = operations.save(save.clone()).now_or_never();
    assert_eq!(probe.save(&save).await, Done, "{rule}");
    assert_eq!(probe.loaded(known).await.checkpoints, ["one", ""], "{rule}");
}

async fn bodies_come_back_whole(probe: &Probe<impl Store>) {
    let large: Vec<u8> = (0..=255).cycle().take(crate::engine::MAX_RESPONSE_BYTES + 1000).collect();
    let rule = "a body of any bytes, and of over 3 MiB, must come back unchanged";
    let known = probe.start(beginning(State { body: large[..].into(), ..state() })).await;
    for _ in 0..2 {
        assert_eq!(probe.append(known, 0, &large).await, Done, "{rule}");
    }
    assert_eq!(probe.append(known, 1, b"\0").await, Done, "{rule}");
    let loaded = probe.loaded(known).await;
    assert!(loaded.stored.body == large && loaded.checkpoints == [&large[..], b"\0"], "{rule}");

    let (save, answer) = (known.saving(State { body: [].into(), ..state() }), record(&large));
    assert_eq!(probe.finish(&save, &answer).await, Done, "{rule}");
    assert!(probe.key_has(known.id.key, &answer).await, "{rule}");
    let loaded = probe.loaded(known).await;
    assert!(loaded.stored.body.is_empty(), "an empty state must come back empty");
    assert!(loaded.checkpoints.is_empty(), "only an empty checkpoint is a fence");
    probe.remove_key(known.id.key).await;
}

async fn every_bit_of_a_version_counts(probe: &Probe<impl Store>) {
    let mut known = probe.start(beginning(State { version: 0, ..state() })).await;
    for version in [u64::MAX, u64::MAX - 1, (1 << 63) - 1, 1 << 63, 0, 1] {
        let rule = "every bit of a version must count";
        assert_eq!(probe.loaded(known).await.stored.version, known.version, "{rule}");
        for bit in [0, 63] {
            let other = Known { version: known.version ^ (1 << bit), ..known };
            assert_eq!(probe.save(&other.saving(state())).await, Conflict, "{rule}");
            assert_eq!(probe.append(other, 0, b"one").await, Conflict, "{rule}");
        }
        known = probe.change(known.saving(State { version, ..state() })).await;
    }
}
