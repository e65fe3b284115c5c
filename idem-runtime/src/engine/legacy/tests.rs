//! Users have stored these bytes. They must be read the same way for good.

use std::time::Duration;

use bytes::Bytes;

use super::{
    entries::{self, FirstEntry},
    link::{Content, Link, first_link},
    pointer::Pointer,
    status::Stored,
};
use crate::{
    engine::operations::{log::Log, setup::Setup},
    identity::{Masked, RecordId},
    record::{
        Generation, Unreadable,
        checkpoint::{Entry, Note, Step, ValueSource},
        ending::Cause,
        envelope::Codec,
        status::{Hook, Phase, Standing, Status, Told},
    },
};

const ID: RecordId = RecordId::from_bytes([0x11; 16]);

fn unhex(text: &str) -> Bytes {
    hex::decode(text).unwrap().into()
}

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

const STATUS: &str = concat!(
    r#"{"route":"saga sale","phase":"undoing","parked":{"at":9,"is_alerted":true},"#,
    r#""log":"11111111111111111111111111111111","entry":1,"response":null,"#,
    r#""seed":{"keyed":2,"masked":340282366920938463463374607431768211455},"generation":3,"#,
    r#""is_inherited":false,"epoch":4,"began_at":5,"span":6,"deadline":7,"touched":8,"#,
    r#""options":{"ttl":1,"lease":2,"time_allowed":3,"key_recurs":true,"settle_time":4,"#,
    r#""has_alert":false},"changes":5,"tries":6,"has_called":true,"#,
    r#""is_recovering":false,"is_urgent":false,"labels":{"order":"7"},"#,
    r#""failure":{"step":"undo/refund","status":503,"at":8,"message":"no"},"#,
    r#""doubt":{"steps":["undo/refund"],"is_unnamed":true,"at":8},"#,
    r#""left_in_doubt":{"steps":["charge"],"is_unnamed":false,"at":6},"rolled_back":["undo/free"],"#,
    r#""retry_at":10,"settles_at":11,"#,
    r#""is_promised":true,"has_strayed":true,"cause":"deadline","shares_names":"continuing","#,
    r#""renames":{"charge":"pay"},"request":{"caller":12,"fingerprint":13}}"#,
);

/// A status as the last release before sagas wrote it.
const EARLIER_STATUS: &str = concat!(
    r#"{"route":"POST /pay","phase":"undoing","parked":{"at":9,"is_alerted":true},"#,
    r#""log":"11111111111111111111111111111111","entry":1,"response":null,"#,
    r#""seed":{"keyed":2,"masked":340282366920938463463374607431768211455},"generation":3,"#,
    r#""is_inherited":false,"epoch":4,"began_at":5,"span":6,"deadline":7,"touched":8,"#,
    r#""options":{"ttl":1,"lease":2,"time_allowed":3,"key_recurs":true,"after":4,"#,
    r#""has_undo":true,"has_alert":false},"changes":5,"tries":6,"has_called":true,"#,
    r#""is_recovering":false,"awaits_client":false,"is_urgent":false,"labels":{"order":"7"},"#,
    r#""failure":{"step":"charge","status":502,"at":8,"message":"no"}}"#,
);

/// Also checks that an entry of the index, which has the status under `listed_as`, reads the same way.
#[track_caller]
fn upgraded([stored_as, listed_as]: [&str; 2], json: &str) -> Status {
    let log: Log = [Ok(Entry::Saga("1".into()))].into_iter().collect();
    let (_, stored) = Stored::parse(format!(r#"{{"{stored_as}":{json}}}"#).as_bytes()).unwrap();
    let entry = format!(r#"{{"id":"{ID}","due":12,"{listed_as}":{json}}}"#);
    let entry = [&unhex("0269000000000000000070"), entry.as_bytes()].concat();
    let (id, listed) = entries::open(&Codec::default(), entry.into()).unwrap();
    assert_eq!((id, listed.log, listed.entry, listed.span), (ID, ID, 1, ms(6)));
    let status = stored.upgraded(&Setup::default(), ms(20), &log);
    assert_eq!(listed.upgraded(&Setup::default(), ms(20), &log), status);
    status
}

#[test]
fn a_status_of_format_2_keeps_all_that_it_says() {
    let status = upgraded(["operation"; 2], STATUS);
    let expected = concat!(
        r#"{"route":"saga sale","origin":{"caller":12,"fingerprint":13,"#,
        r#""seed":{"keyed":2,"masked":340282366920938463463374607431768211455},"epoch":4,"#,
        r#""generation":3,"began_at":5},"options":{"ttl":1,"lease":2,"time_allowed":3,"#,
        r#""settle_time":4,"history":604800000,"key_recurs":true},"labels":{"order":"7"},"#,
        r#""standing":{"parked":{"at":9,"why":"deadline","alert":"done"}},"phase":"undoing","#,
        r#""in_phase":{"deadline":7,"tries":6,"retry_at":10,"#,
        r#""doubt":{"steps":["undo/refund"],"is_unnamed":true,"at":8},"rolled_back":["undo/free"],"#,
        r#""has_strayed":true},"told":"promise","#,
        r#""left_in_doubt":{"steps":["charge"],"is_unnamed":false,"at":6},"cause":"deadline","#,
        r#""failure":{"step":"undo/refund","status":503,"at":8,"message":"no"},"#,
        r#""naming":{"renames":{"charge":"pay"},"shared_with_run":"continuing","needs_saga":false}}"#,
    );
    assert_eq!(status, serde_json::from_str(expected).unwrap());
}

const BEFORE_SAGAS: [&str; 2] = ["begun", "status"];

#[test]
fn an_undo_from_before_sagas_keeps_its_three_hours_and_its_step_names() {
    let status = upgraded(BEFORE_SAGAS, EARLIER_STATUS);
    assert_eq!(status.in_phase.deadline, ms(7) + Duration::from_hours(3));
    assert_eq!(status.naming.shared_with_run, Some(Phase::Undoing));
    assert_eq!(
        status.standing,
        Standing::Parked { at: ms(9), why: Cause::Deadline, alert: Hook::Done }
    );
    assert_eq!((status.options.settle_time, status.told), (Duration::from_mins(2), Told::Nothing));
    assert_eq!(status.failure.unwrap().step.as_deref(), Some("charge"));
}

#[test]
fn a_failure_from_before_sagas_leaves_a_call_in_doubt_going_forward() {
    let (json, at) = (EARLIER_STATUS.replace("undoing", "forward"), ms(8));
    let failed = upgraded(BEFORE_SAGAS, &json);
    assert_eq!((failed.in_phase.deadline, failed.naming.shared_with_run), (ms(7), None));
    let doubt = |status: Status| {
        let doubt = status.in_phase.doubt;
        (Vec::from_iter(doubt.steps().clone()), doubt.is_unnamed(), doubt.ended_at())
    };
    assert_eq!(doubt(failed), (vec!["charge".into()], false, at));
    let crashed = upgraded(BEFORE_SAGAS, &json.replace(r#""charge""#, "null"));
    assert_eq!(doubt(crashed), (vec![], true, at));
}

#[test]
fn a_first_call_without_a_checkpoint_is_in_doubt_even_if_no_failure_names_it() {
    let json =
        EARLIER_STATUS.replace(r#"{"step":"charge","status":502,"at":8,"message":"no"}"#, "null");
    for json in [json.replace("undoing", "forward"), json] {
        assert!(upgraded(BEFORE_SAGAS, &json).has_doubt());
        let no_call = json.replace(r#""has_called":true"#, r#""has_called":false"#);
        assert!(!upgraded(BEFORE_SAGAS, &no_call).has_doubt());
    }
}

/// Also checks that no truncation of the fixed part reads as something else.
#[track_caller]
fn assert_link(link: &Link, [fixed, variable]: [&str; 2]) {
    let (bytes, codec) = (unhex(&[fixed, variable].concat()), Codec::default());
    assert_eq!(Link::open(&codec, ID, bytes.clone()).as_ref(), Ok(link));
    for length in 0..fixed.len() / 2 {
        assert_eq!(Link::open(&codec, ID, bytes.slice(..length)), Err(Unreadable::Damaged));
    }
}

fn step(at: u64, value: Option<&'static str>, source: ValueSource) -> Content {
    let step = Step { name: "a".into(), at: ms(at), value: value.map(Bytes::from), source };
    Content::Entry(Entry::Step(step))
}

#[test]
fn the_links_of_format_2_are_read() {
    let note = Note {
        id: None,
        at: 1,
        age: ms(0),
        operator: "o".into(),
        verb: "v".into(),
        reason: "r".into(),
    };
    let note = Content::Entry(Entry::Note(note));
    let note_json = hex::encode(r#"{"at":1,"operator":"o","verb":"v","reason":"r"}"#);
    let spent_json =
        hex::encode(r#"{"is_spent":true,"at":1,"operator":"o","verb":"v","reason":"r"}"#);
    for (content, letter, rest, value) in [
        (Content::Entry(Entry::Fence), "6e", "", ""),
        (step(3, Some("7"), ValueSource::Ran), "6b", "00000000000000030161", "37"),
        (step(3, None, ValueSource::Ran), "6b", "00000000000000030161", ""),
        (step(3, Some("7"), ValueSource::Given), "76", "00000000000000030161", "37"),
        (step(3, None, ValueSource::Given), "76", "00000000000000030161", ""),
        (step(3, Some("7"), ValueSource::RolledBack), "71", "00000000000000030161", "37"),
        (Content::Entry(Entry::Saga("7".into())), "67", "", "37"),
        (Content::Entry(Entry::Response("7".into())), "77", "", "37"),
        (note.clone(), "6d", &spent_json, ""),
        (note, "6d", &note_json, ""),
        (Content::Spent("a".into()), "78", "", "61"),
    ] {
        let link = Link { next: ID, content, began_at: None, recoveries: 0 };
        assert_link(&link, [&format!("02{letter}000000000000000070{ID}{rest}"), value]);
    }
}

#[test]
fn the_links_and_the_entries_of_format_1_are_read() {
    let (origin, fence) = ("00000000000000020000000000000003", Content::Entry(Entry::Fence));
    for (content, (began_at, recoveries), letter, rest, value) in [
        (fence.clone(), (None, 5), "6e", "00000005".into(), ""),
        (fence, (Some(3), 0), "62", origin.into(), ""),
        (step(0, Some("7"), ValueSource::Ran), (Some(3), 0), "6b", format!("{origin}0161"), "37"),
        (step(0, None, ValueSource::Ran), (Some(3), 0), "6b", format!("{origin}0161"), ""),
    ] {
        let link = Link { next: ID, content, began_at, recoveries };
        assert_link(&link, [&format!("01{letter}{ID}{rest}"), value]);
    }
    let [keyed, masked] = [0x22, 0x33].map(|byte| u128::from_be_bytes([byte; 16]));
    let stored = format!(
        "0169{ID}{keyed:x}{masked:x}{:016x}{origin}00000005{:016x}{:016x}{:016x}012f",
        4, 6, 7, 8
    );
    let entry = FirstEntry {
        id: ID,
        fingerprint: Masked { keyed, masked },
        generation: Generation(4),
        key: 2,
        ttl: ms(7),
        lease: ms(8),
        derived: true,
        route: "/".into(),
    };
    assert_eq!(FirstEntry::decode(unhex(&stored)), Some(entry));
}

#[test]
fn pointers_and_the_ids_that_lead_to_a_list_are_pinned() {
    let log = first_link(ID, Generation(4));
    assert_eq!(log.to_string(), "2c7f3de1fec7fdded95ca5f6a59282ea");
    assert_eq!(Pointer::place(ID).to_string(), "95fbe58d0b9980b6a42a6a61e537628e");
    assert_eq!(FirstEntry::list("shop"), 0x077fd80490cd9781);
    assert_eq!(entries::lists("shop", "POST /pay")[3], 0xf852edc7a2b9e677);
    assert_eq!(entries::list_of_routes("shop"), 0x6bedd9d0cf2f292b);
    let first = Pointer { log, epoch: 0, is_forgotten: false };
    assert_eq!(Pointer::decode(ID, unhex("01700000000000000004")), Some(first));
    let second = Pointer { log: ID, epoch: 2, is_forgotten: true };
    assert_eq!(hex::encode(second.encode()), format!("0270{ID}0000000201"));
    assert_eq!(Pointer::decode(ID, Bytes::from_owner(second.encode())), Some(second));
}
