use http::{
    HeaderMap,
    header::{CONTENT_TYPE, LINK, LOCATION, SET_COOKIE},
};
use proptest::{collection, prelude::*};

use super::{
    ending::{Cause, Ending},
    link::{Content, Inherited, Link, Note, Origin, Pointer, Step},
    listing::{FirstListing, Listing, RouteEntry},
    status::{Doubt, Phase, Stage},
    *,
};
use crate::{
    identity::{KeySecret, Masked, RecordId},
    seeded,
};

const ID: RecordId = RecordId::from_bytes([0x11; 16]);
const IDENTITY: Identity =
    Identity { id: ID, caller: Caller([0xCC; 8]), secret: KeySecret([0xDD; 16]) };
const PLAIN: Codec = Codec {
    #[cfg(feature = "encryption")]
    keyring: None,
};
const OWNER: Token = Token([0xAA; 16]);
const PRINT: Fingerprint = Fingerprint([0xBB; 16]);

fn headers(pairs: &[(HeaderName, &str)]) -> HeaderMap {
    let bytes = |value: &str| HeaderValue::from_bytes(value.as_bytes()).unwrap();
    pairs.iter().map(|(name, value)| (name.clone(), bytes(value))).collect()
}

fn writer(codec: &Codec) -> Writer<'_> {
    Writer { codec, identity: IDENTITY, fingerprint: PRINT, limit: 1 << 20, ended: None }
}

fn open(bytes: impl Into<Vec<u8>>) -> Result<Record, Unreadable> {
    Record::open(&PLAIN, IDENTITY, bytes.into().into())
}

fn unhex(text: &str) -> Bytes {
    hex::decode(text).unwrap().into()
}

/// Users have stored these bytes. They must be read the same way for good.
#[test]
fn a_key_s_records_are_pinned_in_both_formats() {
    let (owner, print, codec) = ("aa".repeat(16), "bb".repeat(16), PLAIN);
    let answer = |headers: &HeaderMap, body: &'static [u8]| Answer {
        status: StatusCode::CREATED,
        headers: headers.clone(),
        body: body.into(),
    };
    let json = headers(&[(CONTENT_TYPE, "application/json")]);
    let linked = headers(&[(LINK, "a"), (LINK, "b")]);
    let located = headers(&[(LOCATION, "/")]);
    let (ttl, writer) = (Duration::from_secs(1), writer(&codec));
    let vacant = |vacancy, kind| {
        let written = writer.vacant(vacancy, OWNER, &Progress::Plain);
        (written, kind, [&*owner; 2].map(String::from), "", State::Vacant { owner: OWNER, vacancy })
    };
    for (written, kind, [clear_1, clear_2], rest, state) in [
        (
            writer.running(&writer.prefix(OWNER, 0), ttl, 2, &Progress::Plain),
            "72",
            [owner.clone(), format!("{owner}00000000")],
            "00000000000003e800000002",
            State::Running { owner: OWNER, revision: 0, ttl },
        ),
        vacant(Vacancy::Released, "66"),
        vacant(Vacancy::Crashed, "63"),
        vacant(Vacancy::Open, "6f"),
        (
            writer.finished(StatusCode::CREATED, json.iter(), Some(b"{}")),
            "61",
            Default::default(),
            "04c97b7d",
            State::Answered(answer(&json, b"{}")),
        ),
        (
            writer.finished(StatusCode::CREATED, linked.iter(), Some(b"\0")),
            "61",
            Default::default(),
            "80c900046c696e6b000000016100046c696e6b0000000162000000",
            State::Answered(answer(&linked, b"\0")),
        ),
        (
            writer.finished(StatusCode::CREATED, located.iter(), None),
            "75",
            Default::default(),
            "80c900086c6f636174696f6e000000012f0000",
            State::Unstored(answer(&located, b"")),
        ),
    ] {
        let second = format!("02{kind}cccccccccccccccc70{clear_2}{print}{rest}");
        assert_eq!(hex::encode(written), second);
        let record = Record {
            caller: IDENTITY.caller,
            fingerprint: PRINT,
            state,
            progress: Progress::Plain,
            ended: None,
        };
        assert_eq!(open(unhex(&second)).as_ref(), Ok(&record));
        let first = format!("01{kind}{clear_1}{print}{rest}");
        assert_eq!(open(unhex(&first)), Ok(Record { caller: Caller::NOBODY, ..record }));
    }
}

#[test]
fn endings_are_pinned() {
    let (print, codec, no_headers) = ("bb".repeat(16), PLAIN, HeaderMap::new());
    let answer = |status, body: &'static str| Answer {
        status,
        headers: HeaderMap::new(),
        body: body.into(),
    };
    let seed = Masked { keyed: 2, masked: 3 };
    let endings = [(Ending::Finished, "66"), (Ending::Undone, "75"), (Ending::Closed, "63")];
    let causes = [
        (None, "2d"),
        (Some(Cause::Refused), "72"),
        (Some(Cause::Deadline), "64"),
        (Some(Cause::Operator), "6f"),
        (Some(Cause::Failure), "66"),
        (Some(Cause::LostKey), "6c"),
    ];
    for (how, how_letter) in endings {
        for (cause, cause_letter) in causes {
            let ended = Ended { how, cause };
            let writer = writer(&codec).ending(ended);
            for (written, kind, [fixed, variable], state) in [
                (
                    writer.finished(StatusCode::CREATED, no_headers.iter(), Some(b"7")),
                    "61",
                    ["00c9".into(), "37".into()],
                    State::Answered(answer(StatusCode::CREATED, "7")),
                ),
                (
                    writer.finished(StatusCode::GONE, no_headers.iter(), None),
                    "75",
                    ["019a".into(), String::new()],
                    State::Unstored(answer(StatusCode::GONE, "")),
                ),
                (
                    writer.unrendered(ended, seed, b"7"),
                    "6a",
                    [format!("{:032x}{:032x}", 2, 3), "37".into()],
                    State::Unrendered(Unrendered { ended, seed, json: "7".into() }),
                ),
            ] {
                let fixed =
                    format!("0265cccccccccccccccc70{how_letter}{cause_letter}{kind}{print}{fixed}");
                assert_eq!(hex::encode(&written), format!("{fixed}{variable}"));
                assert!(is_finished(&written));
                assert_eq!(caller_of(&written), Some(IDENTITY.caller));
                let record = Record {
                    caller: IDENTITY.caller,
                    fingerprint: PRINT,
                    state,
                    progress: Progress::Plain,
                    ended: Some(ended),
                };
                assert_eq!(open(&*written), Ok(record));
                for length in 0..fixed.len() / 2 {
                    assert_eq!(open(&written[..length]), Err(Unreadable::Damaged));
                }
            }
        }
    }
}

#[test]
fn a_sagas_answer_past_the_limit_leaves_a_note_of_its_ending() {
    let (codec, seed) = (PLAIN, Masked { keyed: 2, masked: 3 });
    for (how, status) in
        [(Ending::Finished, StatusCode::OK), (Ending::Undone, StatusCode::CONFLICT)]
    {
        let ended = Ended { how, cause: None };
        let written = Writer { limit: 1, ..writer(&codec) }.unrendered(ended, seed, b"77");
        let record = open(&*written).unwrap();
        let note = Answer { status, headers: HeaderMap::new(), body: Bytes::new() };
        assert_eq!((record.state, record.ended), (State::Unstored(note), Some(ended)));
    }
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

fn progress_of(json: &str) -> Progress {
    let released = writer(&PLAIN).vacant(Vacancy::Released, OWNER, &Progress::Plain);
    open([&released, json.as_bytes()].concat()).unwrap().progress
}

fn listing_bytes(json: &str) -> Bytes {
    [&unhex("0269000000000000000070"), json.as_bytes()].concat().into()
}

#[test]
fn a_status_and_its_listing_are_pinned() {
    let json = format!(r#"{{"operation":{STATUS}}}"#);
    let progress = progress_of(&json);
    assert_eq!(String::from_utf8(progress.encode()).unwrap(), json);
    let status = progress.status().unwrap().clone();
    assert_eq!((status.stage(), status.is_saga()), (Stage::Parked, true));

    let listing = Listing { id: ID, due: Duration::from_millis(12), status };
    let stored = listing_bytes(&format!(r#"{{"id":"{ID}","due":12,"operation":{STATUS}}}"#));
    assert_eq!(*listing.encode(&PLAIN), *stored);
    assert_eq!(Listing::open(&PLAIN, stored), Some(listing));
}

/// Also checks that a listing reads the same way.
#[track_caller]
fn earlier_status(json: &str) -> Status {
    let status = progress_of(&format!(r#"{{"begun":{json}}}"#)).status().unwrap().clone();
    let stored = listing_bytes(&format!(r#"{{"id":"{ID}","due":12,"status":{json}}}"#));
    let listing = Listing { id: ID, due: Duration::from_millis(12), status: status.clone() };
    assert_eq!(Listing::open(&PLAIN, stored), Some(listing));
    status
}

#[test]
fn an_undo_from_before_sagas_keeps_its_three_hours_and_its_step_names() {
    let ms = Duration::from_millis;
    let expected = Status {
        route: "POST /pay".into(),
        deadline: ms(7) + Duration::from_hours(3),
        shares_names: Some(Phase::Undoing),
        options: status::Options {
            ttl: ms(1),
            lease: ms(2),
            time_allowed: ms(3),
            key_recurs: true,
            settle_time: Duration::from_mins(2),
            has_alert: false,
        },
        failure: Some(status::FailedTry {
            step: Some("charge".into()),
            status: Some(502),
            at: ms(8),
            message: Some("no".into()),
        }),
        doubt: Doubt::default(),
        retry_at: Duration::ZERO,
        settles_at: Duration::ZERO,
        is_promised: false,
        has_strayed: false,
        cause: None,
        request: None,
        left_in_doubt: None,
        rolled_back: [].into(),
        renames: [].into(),
        ..serde_json::from_str(STATUS).unwrap()
    };
    assert_eq!(earlier_status(EARLIER_STATUS), expected);
}

#[test]
fn a_failure_from_before_sagas_leaves_a_call_in_doubt_going_forward() {
    let (json, at) = (EARLIER_STATUS.replace("undoing", "forward"), Duration::from_millis(8));
    let failed = earlier_status(&json);
    assert_eq!((failed.deadline.as_millis(), failed.shares_names), (7, None));
    assert_eq!(failed.doubt, Doubt { steps: ["charge".into()].into(), is_unnamed: false, at });
    let crashed = earlier_status(&json.replace(r#""charge""#, "null"));
    assert_eq!(crashed.doubt, Doubt { is_unnamed: true, at, ..Doubt::default() });
}

#[test]
fn a_cookie_opens_only_with_the_client_s_key() {
    let (sent, codec) = (headers(&[(SET_COOKIE, "session=secret"), (LINK, "a")]), PLAIN);
    let stored = Bytes::from_owner(writer(&codec).finished(StatusCode::OK, sent.iter(), Some(b"")));
    assert!(!stored.windows(6).any(|window| window == b"secret"));
    let headers_for = |identity| match Record::open(&codec, identity, stored.clone()).unwrap().state
    {
        State::Answered(answer) => answer.headers,
        other => panic!("{other:?}"),
    };
    assert_eq!(headers_for(IDENTITY), sent);
    assert_eq!(headers_for(Identity::keyless(ID, IDENTITY.caller)), headers(&[(LINK, "a")]));
}

/// Also checks that no truncation of the fixed part reads as something else.
#[track_caller]
fn assert_link(link: &Link, [fixed, variable]: [&str; 2]) {
    let bytes = unhex(&[fixed, variable].concat());
    assert_eq!(Link::open(&PLAIN, ID, bytes.clone()).as_ref(), Ok(link));
    for length in 0..fixed.len() / 2 {
        assert_eq!(Link::open(&PLAIN, ID, bytes.slice(..length)), Err(Unreadable::Damaged));
    }
}

fn step(at: u64, value: Option<&'static str>, origin: Origin) -> Content {
    let (at, value) = (Duration::from_millis(at), value.map(Bytes::from));
    Content::Step(Step { name: "a".into(), at, value, origin })
}

#[test]
fn links_are_pinned() {
    let note =
        Note { is_spent: false, at: 1, operator: "o".into(), verb: "v".into(), reason: "r".into() };
    let note_json = hex::encode(r#"{"at":1,"operator":"o","verb":"v","reason":"r"}"#);
    let spent_json =
        hex::encode(r#"{"is_spent":true,"at":1,"operator":"o","verb":"v","reason":"r"}"#);
    for (content, letter, rest, value) in [
        (Content::Fence, "6e", "", ""),
        (step(3, Some("7"), Origin::Ran), "6b", "00000000000000030161", "37"),
        (step(3, None, Origin::Ran), "6b", "00000000000000030161", ""),
        (step(3, Some("7"), Origin::Given), "76", "00000000000000030161", "37"),
        (step(3, None, Origin::Given), "76", "00000000000000030161", ""),
        (step(3, Some("7"), Origin::RolledBack), "71", "00000000000000030161", "37"),
        (Content::Saga("7".into()), "67", "", "37"),
        (Content::Response("7".into()), "77", "", "37"),
        (Content::Note(Note { is_spent: true, ..note.clone() }), "6d", &spent_json, ""),
        (Content::Note(note), "6d", &note_json, ""),
        (Content::Spent("a".into()), "78", "", "61"),
    ] {
        let link = Link { next: ID, ..Link::new(content) };
        let fixed = format!("02{letter}000000000000000070{ID}{rest}");
        assert_eq!(hex::encode(link.encode(&PLAIN, ID)), format!("{fixed}{value}"));
        assert_link(&link, [&fixed, value]);
    }
}

#[test]
fn the_links_and_the_entries_of_format_1_are_read() {
    let origin = "00000000000000020000000000000003";
    let begun = Inherited { began_at: Some(3), recoveries: 0 };
    for (content, inherited, letter, rest, value) in [
        (Content::Fence, Inherited { began_at: None, recoveries: 5 }, "6e", "00000005".into(), ""),
        (Content::Fence, begun, "62", origin.into(), ""),
        (step(0, Some("7"), Origin::Ran), begun, "6b", format!("{origin}0161"), "37"),
        (step(0, None, Origin::Ran), begun, "6b", format!("{origin}0161"), ""),
    ] {
        assert_link(
            &Link { next: ID, content, inherited },
            [&format!("01{letter}{ID}{rest}"), value],
        );
    }
    let [keyed, masked] = [0x22, 0x33].map(|byte| u128::from_be_bytes([byte; 16]));
    let entry = format!(
        "0169{ID}{keyed:x}{masked:x}{:016x}{origin}00000005{:016x}{:016x}{:016x}012f",
        4, 6, 7, 8
    );
    let listing = FirstListing {
        id: ID,
        fingerprint: Masked { keyed, masked },
        generation: Generation(4),
        key: 2,
        began_at: 3,
        recoveries: 5,
        ttl: Duration::from_millis(7),
        lease: Duration::from_millis(8),
        derived: true,
        route: "/".into(),
    };
    assert_eq!(FirstListing::decode(unhex(&entry)), Some(listing));
}

#[test]
fn pointers_and_the_ids_that_lead_to_a_log_are_pinned() {
    let log = Generation(4).first_link(ID);
    assert_eq!(log.to_string(), "2c7f3de1fec7fdded95ca5f6a59282ea");
    assert_eq!(Pointer::place(ID).to_string(), "95fbe58d0b9980b6a42a6a61e537628e");
    assert_eq!(FirstListing::list("shop"), 0x077fd80490cd9781);
    assert_eq!(Listing::list("shop", "POST /pay", Stage::Parked), 0xf852edc7a2b9e677);
    assert_eq!(RouteEntry::list("shop"), 0x6bedd9d0cf2f292b);
    let first = Pointer { log, epoch: 0, is_forgotten: false };
    assert_eq!(Pointer::decode(ID, unhex("01700000000000000004")), Some(first));
    let second = Pointer { log: ID, epoch: 2, is_forgotten: true };
    assert_eq!(hex::encode(second.encode()), format!("0270{ID}0000000201"));
    assert_eq!(Pointer::decode(ID, Bytes::from_owner(second.encode())), Some(second));
}

#[test]
fn the_common_types_keep_their_numbers() {
    for (word, name) in [
        ("08c8", "text/plain; charset=utf-8"),
        ("0cc8", "text/html; charset=utf-8"),
        ("10c8", "application/octet-stream"),
        ("14c8", "application/problem+json"),
    ] {
        let record = writer(&PLAIN).finished(
            StatusCode::OK,
            headers(&[(CONTENT_TYPE, name)]).iter(),
            Some(b""),
        );
        assert_eq!(hex::encode(&record[HEAD + 16..]), word);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_response_comes_back_whole(
        status in 100..1000_u16,
        pairs in collection::vec(("content-type|link|set-cookie|x-[a-z]{1,9}", "application/json|[ -~é]{0,9}"), 0..5),
        body: Vec<u8>,
    ) {
        let pairs: Vec<_> = pairs.iter().map(|(name, value)| (name.parse().unwrap(), &**value)).collect();
        let answer = Answer { status: status.try_into()?, headers: headers(&pairs), body: body.into() };
        let record = writer(&PLAIN).finished(answer.status, answer.headers.iter(), Some(&answer.body));
        prop_assert_eq!(open(record.to_vec())?.state, State::Answered(answer));
    }

    #[test]
    fn any_bytes_are_read_or_refused(
        version in 0..4_u8,
        kind in prop::sample::select(&b"rfcauejsx"[..]),
        rest in collection::vec(prop_oneof![Just(0), Just(0x80), Just(b'p'), any::<u8>()], 0..50),
    ) {
        let found = open([&[version, kind], &*rest].concat());
        prop_assert_eq!(found == Err(Unreadable::Version(version)), !(1..=2).contains(&version));
        prop_assert!(found.is_err() || !b"jsx".contains(&kind));
    }
}
