//! Leases, and work that falls due.

use std::time::Duration;

use tokio::time::sleep;

use super::probe::{DECADES, HOUR, Probe, beginning, is_about, state};
use crate::{
    store::{
        Store,
        operations::{
            Changed::{Conflict, Done},
            Next, OperationId, State,
        },
    },
    testing::contract::{PAUSE, SHORT},
};

pub(super) async fn check(probe: &Probe<impl Store>) {
    a_lease_holds_until_it_ends(probe).await;
    a_save_says_what_is_next(probe).await;
    the_longest_due_is_claimed_first(probe).await;
    a_claim_only_puts_off(probe).await;
}

pub(super) fn leased(queue: u64, lease: Duration) -> State {
    State { next: Next::Leased { queue, lease }, ..state() }
}

pub(super) fn due(queue: u64, after: Duration) -> State {
    State { next: Next::Due { queue, after }, ..state() }
}

async fn is_due_in(probe: &Probe<impl Store>, queue: u64, expected: Duration) -> bool {
    probe.next_due(queue).await.is_some_and(|due| is_about(due.after, expected))
}

async fn a_lease_holds_until_it_ends(probe: &Probe<impl Store>) {
    let queue = rand::random();
    let begin = beginning(leased(queue, HOUR));
    let known = probe.start(begin.clone()).await;
    let rule = "a lease must hold, and keep its operation from `claim` and `Expects::Unleased`";
    assert!(probe.loaded(known).await.stored.is_leased, "{rule}");
    assert_eq!(probe.claim(queue, 9, HOUR).await, [], "{rule}");
    assert_eq!(probe.save(&known.taking_over()).await, Conflict, "{rule}");
    assert!(is_due_in(probe, queue, HOUR).await, "an operation must be due when its lease ends");

    let rule = "`renew` must be a conflict, and change nothing, if the version is another";
    assert_eq!(probe.renew(known.stale(), DECADES).await, Conflict, "{rule}");
    assert!(is_due_in(probe, queue, HOUR).await, "{rule}");
    let rule = "`renew` must make the lease last as long as it says, from now";
    for lease in [DECADES, HOUR, HOUR] {
        assert_eq!(probe.renew(known, lease).await, Done, "{rule}");
        assert!(is_due_in(probe, queue, lease).await, "{rule}");
    }
    assert_eq!(probe.renew(known, SHORT).await, Done, "{rule}");
    sleep(SHORT * 2).await;
    assert!(!probe.loaded(known).await.stored.is_leased, "a lease must end");

    let rule = "`renew` must lease an operation again, whose lease has ended or which was claimed";
    assert_eq!(probe.renew(known, SHORT).await, Done, "{rule}");
    sleep(SHORT * 2).await;
    assert_eq!(probe.claim(queue, 9, HOUR).await, [known.id], "a lease that ends must be due");
    assert!(!probe.loaded(known).await.stored.is_leased, "a claim must not be a lease");
    assert_eq!(probe.renew(known, HOUR).await, Done, "{rule}");
    let stored = probe.loaded(known).await.stored;
    assert!(stored.is_leased, "{rule}");
    let rule = "`renew` and `claim` must leave the state and its version";
    assert_eq!((stored.version, &*stored.body), (known.version, &*begin.state.body), "{rule}");

    let known = probe.change(known.saving(leased(queue, SHORT))).await;
    sleep(SHORT * 2).await;
    let rule = "`Expects::Unleased` must check the version";
    assert_eq!(probe.save(&known.stale().taking_over()).await, Conflict, "{rule}");
    let rule = "`Expects::Unleased` must be met once the lease has ended";
    assert_eq!(probe.save(&known.taking_over()).await, Done, "{rule}");
}

async fn a_save_says_what_is_next(probe: &Probe<impl Store>) {
    let one: u64 = rand::random();
    let queues = [one, one ^ 1, one ^ (1 << 63)];
    let mut known = probe.start(beginning(state())).await;
    for next in [
        Next::Due { queue: queues[0], after: DECADES },
        Next::Leased { queue: queues[1], lease: HOUR },
        Next::Due { queue: queues[1], after: 2 * HOUR },
        Next::Leased { queue: queues[2], lease: DECADES },
        Next::Idle,
        Next::Leased { queue: queues[0], lease: HOUR },
        Next::Deleted { after: HOUR },
        Next::Due { queue: queues[2], after: HOUR },
    ] {
        known = probe.change(known.saving(State { next, ..state() })).await;
        for queue in queues {
            let is_right = match next {
                Next::Due { queue: its, after } | Next::Leased { queue: its, lease: after }
                    if its == queue =>
                {
                    is_due_in(probe, queue, after).await
                }
                _ => probe.next_due(queue).await.is_none(),
            };
            assert!(is_right, "an operation must be due only where and when it says: {next:?}");
        }
        let is_leased = matches!(next, Next::Leased { .. });
        let rule = "only `Next::Leased` must be a lease";
        assert_eq!(probe.loaded(known).await.stored.is_leased, is_leased, "{rule}");
        let mut save = known.taking_over();
        save.state.next = next;
        assert_eq!(probe.save(&save).await, if is_leased { Conflict } else { Done }, "{rule}");
        known.version = if is_leased { known.version } else { save.state.version };
    }
    for queue in [0, u64::MAX] {
        known = probe.change(known.saving(due(queue, HOUR))).await;
        assert!(probe.next_due(queue).await.is_some(), "a queue may have any number");
    }

    let kept = probe.change(probe.start(beginning(leased(one, SHORT))).await.saving(state())).await;
    sleep(SHORT * 2).await;
    assert_eq!(probe.claim(one, 9, HOUR).await, [], "an idle operation must never be due");
    assert_eq!(
        probe.loaded(kept).await.stored.version,
        kept.version,
        "an idle operation must stay"
    );
}

async fn the_longest_due_is_claimed_first(probe: &Probe<impl Store>) {
    let queue = rand::random();
    let rule = "an empty queue must have nothing due";
    assert_eq!(
        (probe.next_due(queue).await, probe.claim(queue, 9, HOUR).await),
        (None, vec![]),
        "{rule}"
    );
    probe.start(beginning(due(queue ^ 1, Duration::ZERO))).await;
    let mut waiting = Vec::new();
    for _ in 0..7 {
        waiting.push(probe.start(beginning(due(queue, HOUR))).await);
    }
    let later = probe.next_due(queue).await.expect("`next_due` must find an operation that waits");
    // They fall due in another order than they began in, and one of them stays.
    let mut order: Vec<OperationId> = Vec::new();
    for known in waiting.into_iter().skip(1).rev() {
        order.push(probe.change(known.saving(due(queue, Duration::ZERO))).await.id);
        sleep(PAUSE).await;
    }
    let first = probe.next_due(queue).await.expect("`next_due` must find an operation that is due");
    let rule = "`next_due` must give the first operation's time, and zero once that has come";
    assert!(first.after.is_zero() && first.at < later.at, "{rule}");
    sleep(PAUSE).await;
    assert_eq!(probe.next_due(queue).await, Some(first), "{rule}");

    for (limit, range) in [(0, 0..0), (1, 0..1), (3, 1..4), (1000, 4..6), (1, 6..6)] {
        order[range.clone()].sort();
        let rule = "`claim` must take what is due in its queue, the longest first, up to its limit";
        assert_eq!(probe.claim(queue, limit, 2 * HOUR).await, order[range], "{rule}");
    }
    assert_eq!(probe.next_due(queue).await.map(|due| due.at), Some(later.at), "{rule}");
}

async fn a_claim_only_puts_off(probe: &Probe<impl Store>) {
    let queue = rand::random();
    let known = probe.start(beginning(due(queue, SHORT))).await;
    let rule = "what was claimed must be due in the same queue after the hold";
    for hold in [SHORT, HOUR] {
        sleep(SHORT * 2).await;
        assert_eq!(probe.claim(queue, 1, hold).await, [known.id], "{rule}");
    }
    assert!(is_due_in(probe, queue, HOUR).await, "{rule}");
    let rule = "what was claimed must keep its version, and have no lease";
    assert_eq!(probe.save(&known.taking_over()).await, Done, "{rule}");
}
