use http::{
    HeaderMap,
    header::{CONTENT_TYPE, LINK, LOCATION, SET_COOKIE},
};
use proptest::{collection, prelude::*};

use super::{
    checkpoint::{Entry, Note, Step, ValueSource},
    ending::{Cause, Ending},
    lists::RouteEntry,
    stage::Stage,
    status::Status,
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
    Writer { limit: 1 << 20, ..Writer::new(codec, IDENTITY, PRINT) }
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
            saga_answer: None,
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
        (Some(Cause::WaitLimit), "77"),
        (Some(Cause::Cancelled), "63"),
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
                    saga_answer: None,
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

#[test]
fn the_key_of_an_operation_and_a_sagas_own_answer_are_pinned() {
    let (print, codec, no_headers) = ("bb".repeat(16), PLAIN, HeaderMap::new());
    let marker = writer(&codec).operation(7);
    assert_eq!(hex::encode(&marker), format!("034fcccccccccccccccc70{print}00000007"));
    assert_eq!(open(&*marker).unwrap().state, State::Operation(7));
    assert_eq!((is_finished(&marker), caller_of(&marker)), (false, Some(IDENTITY.caller)));

    let finished = Ended { how: Ending::Finished, cause: None };
    let writer = Writer { saga_answer: Some(b"12"), ..writer(&codec).ending(finished) };
    let answered = writer.finished(StatusCode::CREATED, no_headers.iter(), Some(b"7"));
    assert_eq!(
        hex::encode(&answered),
        format!("0345cccccccccccccccc70662d00000002313261{print}00c937")
    );
    assert_eq!((is_finished(&answered), caller_of(&answered)), (true, Some(IDENTITY.caller)));
    let undone = Ended { how: Ending::Undone, cause: Some(Cause::Operator) };
    let changed = writer.with_ending(Bytes::copy_from_slice(&answered), undone).unwrap();
    assert_eq!(open(&*changed), Ok(Record { ended: Some(undone), ..open(&*answered).unwrap() }));
    assert_eq!(open(&*changed).unwrap().saga_answer.as_deref(), Some(&b"12"[..]));
}

const UNFINISHED: &str = concat!(
    r#"{"route":"saga sale","origin":{"caller":0,"fingerprint":13,"#,
    r#""seed":{"keyed":2,"masked":340282366920938463463374607431768211455},"epoch":4,"#,
    r#""generation":3,"is_inherited":true,"began_at":5,"subject":"7"},"#,
    r#""options":{"ttl":1,"lease":2,"time_allowed":3,"settle_time":4,"history":5,"key_recurs":true,"#,
    r#""has_on_parked":true,"has_on_ended":true},"labels":{"order":"7"},"#,
    r#""standing":{"parked":{"at":9,"why":"wait_limit","alert":{"due_at":10}}},"phase":"undoing","#,
    r#""in_phase":{"deadline":7,"tries":6,"retry_at":10,"#,
    r#""doubt":{"steps":["undo/refund"],"is_unnamed":true,"at":8},"rolled_back":["undo/free"],"#,
    r#""has_strayed":true,"wait":{"step":"undo/paid","since":1,"asked_at":2,"gives_up_at":3,"#,
    r#""is_over":true,"answer":"1"}},"owner":{"holding":1},"requests":{"undo":"cancelled","wake":true},"#,
    r#""told":"response","left_in_doubt":{"steps":["charge"],"is_unnamed":false,"at":6},"#,
    r#""cause":"deadline","failure":{"step":"undo/refund","status":503,"at":8,"message":"no"},"#,
    r#""failure_before_undo":{"step":null,"status":null,"at":7,"message":null},"#,
    r#""naming":{"renames":{"charge":"pay"},"shared_with_run":"continuing","needs_saga":true},"#,
    r#""revision":{"decisions":1,"tries":2}}"#,
);

const ENDED_STATUS: &str = concat!(
    r#"{"route":"POST /pay","origin":{"caller":0,"fingerprint":13,"began_at":5},"#,
    r#""options":{"ttl":1,"lease":2,"time_allowed":3,"settle_time":4,"history":5,"key_recurs":false},"#,
    r#""standing":{"ended":{"end":"closed","at":1,"answer_until":2,"kept_until":3,"#,
    r#""events":[["charge",1],{"at":1,"age":2,"operator":"o","verb":"v","reason":"r"}],"#,
    r#""holds_subject":true}},"owner":{"left":1},"revision":{"decisions":1,"tries":2}}"#,
);

#[test]
fn statuses_are_pinned() {
    let active = ENDED_STATUS.split(r#""standing""#).next().unwrap().to_owned()
        + r#""standing":{"active":{"due_at":1,"is_asked_for":true}},"owner":{"left":1},"#
        + r#""revision":{"decisions":1,"tries":2}}"#;
    for (letter, json, stage) in [
        ("53", UNFINISHED.to_owned(), Stage::Parked),
        ("53", active, Stage::Forward),
        ("48", ENDED_STATUS.to_owned(), Stage::Ended),
        ("48", ENDED_STATUS.replace("closed", "discarded"), Stage::Ended),
    ] {
        let stored = Bytes::from(
            [&unhex(&format!("03{letter}000000000000000070")), json.as_bytes()].concat(),
        );
        let status = Status::open(&PLAIN, ID, stored.clone()).unwrap();
        assert_eq!((status.stage(), status::is_history(&stored)), (stage, stage == Stage::Ended));
        assert_eq!(Bytes::from_owner(status.encode(&PLAIN, ID)), stored);
    }
}

#[test]
fn checkpoints_and_the_list_of_routes_are_pinned() {
    let step = |value: Option<&'static str>, source| {
        let (at, value) = (Duration::from_millis(3), value.map(Bytes::from));
        Entry::Step(Step { name: "a".into(), at, value, source })
    };
    let age = Duration::from_millis(2);
    let note =
        Note { id: None, at: 1, age, operator: "o".into(), verb: "v".into(), reason: "r".into() };
    let note_json = hex::encode(r#"{"at":1,"age":2,"operator":"o","verb":"v","reason":"r"}"#);
    for (entry, letter, rest) in [
        (step(Some("7"), ValueSource::Ran), "4b", "0000000000000003016137"),
        (step(None, ValueSource::Ran), "4b", "00000000000000030161"),
        (step(Some("7"), ValueSource::Given), "56", "0000000000000003016137"),
        (step(Some("7"), ValueSource::RolledBack), "51", "0000000000000003016137"),
        (Entry::Saga("7".into()), "47", "37"),
        (Entry::Response("7".into()), "57", "37"),
        (Entry::Note(note), "4d", &note_json),
    ] {
        let stored = format!("03{letter}000000000000000070{rest}");
        assert_eq!(hex::encode(entry.encode(&PLAIN, ID)), stored);
        assert_eq!(Entry::open(&PLAIN, ID, unhex(&stored)), Ok(entry));
    }
    assert!(Entry::Fence.encode(&PLAIN, ID).is_empty());
    assert_eq!(Entry::open(&PLAIN, ID, Bytes::new()), Ok(Entry::Fence));
    assert_eq!(RouteEntry::list("shop"), 0xa5c4bb7730ca531f);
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
        version in 0..5_u8,
        kind in prop::sample::select(&b"rfcauejsxEO"[..]),
        rest in collection::vec(prop_oneof![Just(0), Just(0x80), Just(b'p'), any::<u8>()], 0..50),
    ) {
        let found = open([&[version, kind], &*rest].concat());
        prop_assert_eq!(found == Err(Unreadable::Version(version)), !(1..=3).contains(&version));
        prop_assert!(found.is_err() || !b"jsx".contains(&kind));
    }
}
