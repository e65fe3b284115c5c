//! What `find` and `count` give.

use std::{collections::BTreeSet, time::Duration};

use futures_util::{StreamExt, stream};

use super::probe::{DECADES, HOUR, Known, Probe, beginning, is_about, state};
use crate::{
    identity::RecordId,
    store::{
        Store,
        operations::{Among, Begin, Next, OperationId, Position, State, Stored},
    },
};

pub(super) async fn check(probe: &Probe<impl Store>) {
    pages_are_full_and_in_order(probe).await;
    a_write_moves_lists_and_tags(probe).await;
}

fn positions(found: &[Stored]) -> Vec<Position> {
    found.iter().map(|stored| stored.position).collect()
}

async fn pages_are_full_and_in_order(probe: &Probe<impl Store>) {
    let place = rand::random();
    let placed = || State { list: Some(place), tags: Some(vec![place]), ..state() };
    let ages = [Duration::ZERO, DECADES, HOUR].into_iter().cycle().take(60);
    let begins: Vec<_> = ages.map(|age| Begin { age, ..beginning(placed()) }).collect();
    let begun: Vec<Known> =
        stream::iter(begins.clone()).map(|begin| probe.start(begin)).buffered(16).collect().await;
    // A store that finds these first, and then leaves them out, would give short pages.
    let (left, kept) = (&begun[..20], &begins[20..]);
    for known in left {
        probe.change(known.saving(State { tags: Some(vec![]), ..state() })).await;
    }
    assert_eq!(probe.count(place).await, 40, "`count` must count each operation of its list");

    for among in [Among::List(place), Among::Tag(place)] {
        let found = probe.find(among, None, 1000).await;
        let all = positions(&found);
        let ids: BTreeSet<_> = all.iter().map(|position| position.id).collect();
        let is_whole = all.len() == 40 && ids == kept.iter().map(|begin| begin.id).collect();
        assert!(is_whole, "`find` must give each operation once, and no other");
        assert!(all.is_sorted(), "`find` must give operations in the order of their positions");
        for begin in kept {
            let is_there = found.iter().any(|it| {
                (it.position.id, it.version, &*it.body, it.is_leased)
                    == (begin.id, begin.state.version, &*begin.state.body, false)
                    && is_about(it.age, begin.age)
            });
            assert!(is_there, "`find` must give each operation's state and age");
        }
        let by_age = found.is_sorted_by(|one, next| one.age + HOUR / 2 > next.age);
        assert!(by_age, "the oldest operation must have the first position");

        let rule = "a page must start past its position, and be full unless there are no more";
        assert_eq!(probe.find(among, None, 0).await, [], "{rule}");
        let mut after = None;
        for page in all.chunks(7) {
            assert_eq!(positions(&probe.find(among, after, 7).await), page, "{rule}");
            after = page.last().copied();
        }
        assert_eq!(probe.find(among, after, 7).await, [], "{rule}");
        // Positions that no operation has, in the same millisecond as one that is there.
        for Position { began_at, id } in [all[0], all[20]] {
            for id in [
                OperationId { number: 0, ..id },
                OperationId { number: 256, ..id },
                OperationId { key: RecordId::from_bytes([0; 16]), number: 2 },
                OperationId { key: RecordId::from_bytes([255; 16]), number: 0 },
            ] {
                let after = Position { began_at, id };
                let page: Vec<_> = all.iter().copied().filter(|it| *it > after).take(3).collect();
                assert_eq!(positions(&probe.find(among, Some(after), 3).await), page, "{rule}");
            }
        }
    }
}

async fn a_write_moves_lists_and_tags(probe: &Probe<impl Store>) {
    let a: u64 = rand::random();
    let (b, c) = (a ^ 1, a ^ (1 << 63));
    let mut known = probe.start(beginning(state())).await;
    let position = probe.loaded(known).await.stored.position;
    let mut has_tags = Vec::new();
    for (finishes, list, tags) in [
        (false, Some(a), Some(vec![b, c])),
        (false, Some(b), None),
        (false, Some(b), Some(vec![c, a])),
        (false, None, Some(vec![])),
        (false, Some(c), Some(vec![a])),
        (true, Some(a), None),
        (false, None, Some(vec![b])),
    ] {
        has_tags = tags.clone().unwrap_or(has_tags);
        let next = Next::Leased { queue: a, lease: HOUR };
        let save = known.saving(State { list, tags, next, ..state() });
        let body = save.state.body.to_vec();
        known = if finishes { probe.end(save).await } else { probe.change(save).await };
        for place in [a, b, c] {
            let is_listed = list == Some(place);
            for (among, is_there, rule) in [
                (
                    Among::List(place),
                    is_listed,
                    "an operation must be in the list of its last write",
                ),
                (
                    Among::Tag(place),
                    has_tags.contains(&place),
                    "tags must stay until they are replaced",
                ),
            ] {
                let found = probe.find(among, None, 9).await;
                let found =
                    found.iter().map(|it| (it.position, it.version, &*it.body, it.is_leased));
                assert!(
                    found.eq(is_there.then_some((position, known.version, &*body, true))),
                    "{rule}"
                );
            }
            assert_eq!(
                probe.count(place).await,
                u64::from(is_listed),
                "`count` must follow a write"
            );
        }
    }
    for place in [0, u64::MAX] {
        let tags = Some((0..100).map(|tag| a ^ tag).chain([place]).collect());
        known = probe.change(known.saving(State { list: Some(place), tags, ..state() })).await;
        for among in [Among::List(place), Among::Tag(place), Among::Tag(a ^ 99)] {
            let rule = "a list or a tag may have any number, and tags may be many";
            assert!(probe.ids_among(among).await.contains(&known.id), "{rule}");
        }
    }
}
