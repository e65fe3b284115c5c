//! One operation holds a subject at a time.

use bytes::Bytes;

use super::probe::{HOUR, Known, Probe, beginning, checkpoints, new_key, record, state};
use crate::store::{
    Store,
    operations::{
        Among, Begin,
        Changed::{Conflict, Done, SubjectTaken},
        Next, OperationId, State, Which,
    },
};

pub(super) async fn check(probe: &Probe<impl Store>) {
    a_held_subject_refuses_others(probe).await;
    a_freed_subject_is_taken_over(probe).await;
}

fn freed() -> State {
    State { holds_subject: false, ..state() }
}

async fn a_held_subject_refuses_others(probe: &Probe<impl Store>) {
    let (subject, place) = (new_key(), rand::random());
    let holder = probe.start(Begin { subject: Some(subject), ..beginning(state()) }).await;
    let next = Next::Due { queue: place, after: HOUR };
    let other = Begin {
        subject: Some(subject),
        replaces: Some(Bytes::from_static(b"claim")),
        checkpoints: checkpoints(0, &[b"one"]),
        ..beginning(State { next, list: Some(place), tags: Some(vec![place]), ..state() })
    };
    let rule = "a conflict must come before a subject that is taken";
    assert_eq!(probe.begin(&other).await, Conflict, "{rule}");
    let same_key = Begin { replaces: Some(Bytes::new()), id: holder.id, ..other.clone() };
    assert_eq!(probe.begin(&same_key).await, Conflict, "{rule}");

    let rule = "a subject must be taken for as long as its operation holds it";
    let id = OperationId { number: 2, ..holder.id };
    assert_eq!(probe.begin(&Begin { id, ..same_key }).await, SubjectTaken, "{rule}");
    probe.write_key(other.id.key, &record(b"claim"), b"").await;
    assert_eq!(probe.begin(&other).await, SubjectTaken, "{rule}");
    let holder = probe.change(holder.saving(state())).await;
    assert_eq!(probe.begin(&other).await, SubjectTaken, "{rule}");
    let history = State { next: Next::Deleted { after: HOUR }, ..state() };
    let holder = probe.end(holder.saving(history)).await;
    probe.remove_key(holder.id.key).await;
    assert_eq!(probe.begin(&other).await, SubjectTaken, "{rule}");
    assert_eq!(probe.id_of(Which::Subject(subject)).await, Some(holder.id), "{rule}");

    let rule = "a `begin` whose subject is taken must change nothing";
    assert!(probe.key_has(other.id.key, &record(b"claim")).await, "{rule}");
    assert_eq!(probe.load(Which::Key(other.id.key)).await, None, "{rule}");
    assert_eq!((probe.next_due(place).await, probe.count(place).await), (None, 0), "{rule}");
    assert_eq!(probe.ids_among(Among::Tag(place)).await, [], "{rule}");

    probe.change(holder.saving(freed())).await;
    assert_eq!(probe.begin(&other).await, Done, "the same `begin` must succeed once it is free");
    let loaded = probe.load(Which::Subject(subject)).await.map(|it| it.checkpoints);
    assert_eq!(loaded, Some(vec!["one".into()]), "`Which::Subject` must load the checkpoints");
}

async fn a_freed_subject_is_taken_over(probe: &Probe<impl Store>) {
    let subject = new_key();
    let about = |state| Begin { subject: Some(subject), ..beginning(state) };
    let last = "`Which::Subject` must load the last operation that began with it, held or not";
    let mut earlier: Vec<Known> = vec![probe.start(about(freed())).await];
    assert_eq!(probe.id_of(Which::Subject(subject)).await, Some(earlier[0].id), "{last}");
    for round in 0..3 {
        // Its age says nothing of the order in which the operations took the subject.
        let begin = Begin { age: HOUR * round, ..about(state()) };
        assert_eq!(probe.begin(&begin).await, Done, "a subject that is freed must be taken over");
        for known in &mut earlier {
            *known = probe.change(known.saving(freed())).await;
        }
        let rule = "an earlier holder's save must leave the subject to the new one";
        assert_eq!(probe.begin(&about(state())).await, SubjectTaken, "{rule}");
        let save = Known::of(&begin).saving(freed());
        earlier.push(if round == 1 { probe.end(save).await } else { probe.change(save).await });
        assert_eq!(probe.id_of(Which::Subject(subject)).await, Some(begin.id), "{last}");
    }
}
