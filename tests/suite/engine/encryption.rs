//! Sealed records.

use idem_runtime::{KeyState, Keyring};

use crate::{
    engine::operations::operation,
    harness::{Backend, Server},
};

const OLD: [u8; 32] = [1; 32];
const NEW: [u8; 32] = [2; 32];

on_every_store! {
    a_stored_response_is_unreadable_and_survives_rotation,
    a_record_that_was_altered_or_moved_gives_503,
}

async fn sealing(backend: &Backend, keyring: Keyring) -> Server {
    backend.shop.serve(backend.idempotency().await.encryption(keyring)).await
}

async fn a_stored_response_is_unreadable_and_survives_rotation(backend: Backend) {
    let (plain, support) = (backend.serve().await, backend.idempotency().await);
    let before = plain.post("/refunds").await.ran(201);
    let old = sealing(&backend, Keyring::new(OLD)).await;
    old.post("/refunds").await.replays(&before);
    let first = old.post("/orders").await.ran(201);
    for (path, readable) in [("/refunds", true), ("/orders", false)] {
        let record = backend.raw(support.record_id(&operation(path)).unwrap(), None).await.unwrap();
        let text = String::from_utf8_lossy(&record);
        assert_eq!([text.contains("\"ada\""), text.contains("/orders/")], [readable; 2]);
    }

    let rotating = sealing(&backend, Keyring::new(NEW).also_open(OLD)).await;
    rotating.post("/orders").await.replays(&first);
    let second = rotating.post("/all").await.ran(201);
    let new = sealing(&backend, Keyring::new(NEW)).await;
    new.post("/all").await.replays(&second);
    for without_the_key in [new, plain] {
        without_the_key.post("/orders").await.refused(503, "store_unavailable");
    }
    let seen = support.inspect(&operation("/orders")).await.unwrap().unwrap();
    assert_eq!((seen.state, backend.shop.runs()), (KeyState::Sealed, 3));
}

async fn a_record_that_was_altered_or_moved_gives_503(backend: Backend) {
    let (server, support) =
        (sealing(&backend, Keyring::new(OLD)).await, backend.idempotency().await);
    let id = |path| support.record_id(&operation(path)).unwrap();
    let first = server.post("/available").await.ran(201);
    let sealed = backend.raw(id("/available"), None).await.unwrap();
    let flipped = [0, 1, 2, 10, 19, 28, 52, sealed.len() - 1].map(|at| {
        let mut altered = sealed.clone();
        altered[at] ^= 1;
        altered
    });
    let relabelled = b"rfcou".map(|kind| [&[2, kind], &sealed[2..]].concat());
    for altered in flipped.iter().chain(&relabelled).chain([&sealed[..50].to_vec()]) {
        backend.raw(id("/available"), Some(altered)).await;
        server.post("/available").await.refused(503, "store_unavailable");
    }
    backend.raw(id("/orders"), Some(&sealed)).await;
    server.post("/orders").await.refused(503, "store_unavailable");
    backend.raw(id("/available"), Some(&sealed)).await;
    server.post("/available").await.replays(&first);
    assert_eq!(backend.shop.runs(), 1);
}
