//! Verbs for many, the dry run, and the link to a request's trace.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex, atomic::Ordering::SeqCst},
    task::Poll,
    time::Duration,
};

use idem_runtime::{
    Idempotency,
    operations::{Filter, MendError, Stage},
};
use idem_tests::Link;
use serde_json::json;

use super::desk::{Desk, key};
use crate::harness::{Backend, Logs};

async fn resuming_each_page_of_a_search_reaches_all(backend: Backend) {
    let desk = Desk::with(backend.idempotency().await);
    for order in 0..120 {
        desk.parked(&order.to_string()).await;
    }
    let groups = desk.idempotency.groups().await.unwrap();
    let [group] = &groups.groups[..] else { panic!("{groups:?}") };
    assert_eq!((group.count, group.parked, groups.is_complete), (120, 120, true));

    desk.is_up.store(true, SeqCst);
    let operator = desk.idempotency.operator("grace", "It is back.");
    let (mut filter, mut resumed) = (Filter::default().label("north").stage(Stage::Parked), 0);
    loop {
        let page = desk.idempotency.list(&filter).await.unwrap();
        let outcomes =
            operator.many(page.operations.iter().map(|it| it.seen)).resume().await.unwrap();
        resumed += outcomes.iter().filter(|(_, outcome)| outcome.is_ok()).count();
        for it in &page.operations {
            desk.history(&it.labels["order"]).await;
        }
        let Some(next) = page.next else { break };
        filter = filter.after(next);
    }
    assert_eq!(resumed, 120);
}

async fn a_verb_that_is_cut_off_leaves_its_note_only_with_its_effect(backend: Backend) {
    let desk = Desk::with(backend.idempotency().await);
    let operator = desk.idempotency.operator("grace", "Ticket 7");
    for polls in 1.. {
        let order = polls.to_string();
        let seen = desk.parked(&order).await;
        let is_whole = {
            let (mut undo, mut left) = (pin!(operator.undo(seen)), polls);
            poll_fn(|context| {
                left -= 1;
                match undo.as_mut().poll(context) {
                    Poll::Pending if left > 0 => Poll::Pending,
                    outcome => Poll::Ready(outcome.is_ready()),
                }
            })
            .await
        };
        if let Some(it) = desk.idempotency.examine(&key(&order)).await.unwrap() {
            assert_eq!(it.interventions.len() == 1, it.summary.resumes_as == Stage::Undoing);
        }
        if is_whole {
            return assert_eq!(desk.history(&order).await.events.len(), 2);
        }
    }
}

/// The manual's loop.
async fn resume_all_that_are_parked(idempotency: &Idempotency) -> Result<usize, MendError> {
    let (operator, mut outcomes) = (idempotency.operator("grace", "It is back."), Vec::new());
    let mut filter = Filter::default().stage(Stage::Parked);
    loop {
        let page = idempotency.list(&filter).await?;
        let seen = page.operations.iter().map(|payment| payment.seen);
        outcomes.extend(operator.many(seen).resume().await?);
        let Some(next) = page.next else { break };
        filter = filter.after(next);
    }
    Ok(outcomes.iter().filter(|(_, outcome)| outcome.is_ok()).count())
}

async fn the_manuals_loop_reaches_all(backend: Backend) {
    let desk = Desk::with(backend.idempotency().await);
    for order in 0..120 {
        desk.parked(&order.to_string()).await;
    }
    desk.is_up.store(true, SeqCst);
    assert_eq!(resume_all_that_are_parked(&desk.idempotency).await, Ok(120));
}

async fn a_verb_for_many_outlasts_a_stall(backend: Backend) {
    let desk = Desk::with(backend.idempotency().await);
    let seen = [desk.parked("1").await, desk.parked("2").await];
    let (idempotency, proxy) = backend.behind_proxy().await;
    let operator = idempotency.store_timeout(Duration::from_secs(1)).operator("grace", "Ticket 7");
    proxy.set(Link::Stalled);
    let mend_link = async {
        tokio::time::sleep(Duration::from_millis(1500)).await;
        proxy.set(Link::Open);
    };
    let (outcomes, ()) = tokio::join!(operator.many(seen).undo(), mend_link);
    assert_eq!(outcomes.unwrap(), seen.map(|seen| (seen, Ok(()))));
}

on_remote_stores!(a_verb_for_many_outlasts_a_stall);

on_every_store!(
    the_manuals_loop_reaches_all,
    resuming_each_page_of_a_search_reaches_all,
    a_verb_that_is_cut_off_leaves_its_note_only_with_its_effect,
);

#[tokio::test(start_paused = true)]
async fn a_call_that_has_gone_stale_since_it_was_seen_is_left_out() {
    let desk = Desk::with(Idempotency::default());
    let seen = desk.parked("7").await;
    tokio::time::sleep(Duration::from_hours(4)).await;
    let operator = desk.idempotency.operator("grace", "It is back.");
    assert_eq!(operator.many([seen]).resume().await.unwrap(), [(seen, Err(MendError::StaleCall))]);
    assert_eq!(operator.many([seen]).undo().await.unwrap(), [(seen, Err(MendError::StaleCall))]);
    let included = operator.many([seen]).include_stale_calls(true);
    assert_eq!(included.resume().await.unwrap(), [(seen, Ok(()))]);
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_gives_the_shape_of_the_next_steps_value_and_checks_one() {
    let desk = Desk::with(Idempotency::default());
    let seen = desk.parked("7").await;
    let next = desk.idempotency.next_step(seen).await.unwrap().unwrap();
    let origin = r#""Shop" or {"Partner": {"fee": number}} or {"Other": …}"#;
    let charge = format!(
        r#"{{"client": text, "cents": integer or null, "tags": [text, …], "card": [integer, …], "origin": {origin}}}"#
    );
    assert_eq!(
        [next.name, next.shape],
        ["charge".into(), format!(r#"{{"Ok": {charge}}} or {{"Err": null}}"#)]
    );

    let operator = desk.idempotency.operator("grace", "Ticket 7");
    let refused = operator.resolve(seen, "charge", "ch_1").await;
    assert!(matches!(refused, Err(MendError::DoesNotFit(_))), "{refused:?}");
    operator.resolve(seen, "charge", &json!({ "Err": null })).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_recovery_links_to_the_trace_that_began_it() {
    const TRACE: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    let (logs, links) = (Logs::capture(), Arc::new(Mutex::new(Vec::new())));
    let linked = Arc::clone(&links);
    let desk = Desk::with(Idempotency::default().link_traces(move |span, traceparent| {
        linked.lock().unwrap().push(format!("{} {traceparent}", span.metadata().unwrap().name()));
    }));
    let faulty = [
        TRACE.to_uppercase(),
        TRACE.replace("00f067aa0ba902b7", &"0".repeat(16)),
        format!("{TRACE}-x"),
        "00".into(),
    ];
    let headers: Vec<_> = faulty.iter().map(String::as_str).chain([TRACE]).collect();
    for (order, header) in headers.iter().enumerate() {
        assert_eq!(desk.send(&order.to_string(), &[("traceparent", header)]).await, 424);
    }
    desk.is_up.store(true, SeqCst);
    let seen = desk.search("north").await.into_iter().map(|it| it.seen);
    desk.idempotency.operator("grace", "It is back.").many(seen).resume().await.unwrap();
    for order in 0..headers.len() {
        desk.history(&order.to_string()).await;
    }
    assert_eq!(*links.lock().unwrap(), [format!("idempotency {TRACE}")]);
    logs.have(&["traceparent", TRACE, "a saga's try without a client has succeeded"]);
}
