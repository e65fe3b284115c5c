use std::{
    net::TcpListener,
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
};

/// A loopback port that is free now. It is below the range of outgoing connections, and in a block
/// that no other test process uses, so it is still free when a server that was killed comes back.
pub fn free_port() -> u16 {
    const BLOCK: u16 = 1000;
    /// A process owns a block for as long as it listens on the block's first port.
    static OWNED: LazyLock<(u16, TcpListener)> = LazyLock::new(|| {
        let own = |first: u16| Some((first, TcpListener::bind(("127.0.0.1", first)).ok()?));
        (10_000..30_000).step_by(BLOCK.into()).find_map(own).expect("no block of ports is free")
    });
    static NEXT: AtomicU16 = AtomicU16::new(0);
    std::iter::repeat_with(|| OWNED.0 + NEXT.fetch_add(1, Relaxed) % BLOCK)
        .take(BLOCK.into())
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .expect("no loopback port is free")
}
