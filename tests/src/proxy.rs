use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
    task::JoinSet,
};

/// What a [`Proxy`] does with traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// Passes it on.
    Open,
    /// Passes it on this much later, in both directions.
    Slow(Duration),
    /// Keeps it until the link changes, and delivers it even if its sender has left by then.
    Stalled,
    /// Passes requests on, and closes the connection in place of each reply.
    LosingReplies,
    /// Closes every connection.
    Cut,
}

/// A loopback TCP proxy that injects faults.
pub struct Proxy {
    /// Where it listens.
    pub port: u16,
    target: u16,
    shared: Arc<Shared>,
    _listener: JoinSet<()>,
}

struct Shared {
    link: watch::Sender<Link>,
    lose_reply_to: Mutex<Option<&'static [u8]>>,
    requests: AtomicUsize,
    lost_replies: AtomicUsize,
}

impl Proxy {
    /// Starts an open proxy to the loopback port `target`.
    pub async fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let shared = Arc::new(Shared {
            link: watch::Sender::new(Link::Open),
            lose_reply_to: None.into(),
            requests: 0.into(),
            lost_replies: 0.into(),
        });
        let mut task = JoinSet::new();
        let for_connections = Arc::clone(&shared);
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, target, Arc::clone(&for_connections)));
                while connections.try_join_next().is_some() {}
            }
        });
        Self { port, target, shared, _listener: task }
    }

    /// `url`, leading through this proxy.
    pub fn reroute(&self, url: &str) -> String {
        url.replace(&format!(":{}", self.target), &format!(":{}", self.port))
    }

    /// Changes the link, for connections that are open too.
    pub fn set(&self, link: Link) {
        self.shared.link.send_replace(link);
    }

    /// Delivers the next request that contains `marker`, and closes in place of its reply.
    pub fn lose_reply_to(&self, marker: &'static [u8]) {
        *self.shared.lose_reply_to.lock().unwrap() = Some(marker);
    }

    /// How many times a client has sent something: with one client at a time, its round trips.
    pub fn requests(&self) -> usize {
        self.shared.requests.load(SeqCst)
    }

    /// How many replies it has lost on purpose.
    pub fn lost_replies(&self) -> usize {
        self.shared.lost_replies.load(SeqCst)
    }
}

async fn relay(mut client: TcpStream, target: u16, shared: Arc<Shared>) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let doomed = AtomicBool::new(false);

    let requests = pump(from_client, to_server, &shared, |request, _| {
        shared.requests.fetch_add(1, SeqCst);
        let found = |marker: &mut &[u8]| request.windows(marker.len()).any(|at| at == *marker);
        doomed.fetch_or(shared.lose_reply_to.lock().unwrap().take_if(found).is_some(), SeqCst);
        true
    });
    let replies = pump(from_server, to_client, &shared, |_, link| {
        let lose = link == Link::LosingReplies || doomed.load(SeqCst);
        shared.lost_replies.fetch_add(lose.into(), SeqCst);
        !lose
    });
    let mut link = shared.link.subscribe();
    tokio::select! {
        biased;
        _ = link.wait_for(|link| *link == Link::Cut) => Ok(()),
        ended = requests => ended,
        ended = replies => ended,
    }
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    shared: &Shared,
    passes: impl Fn(&[u8], Link) -> bool,
) -> io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    let mut link = shared.link.subscribe();
    loop {
        let length = from.read(&mut buffer).await?;
        let now = *link.wait_for(|link| *link != Link::Stalled).await.map_err(io::Error::other)?;
        if let Link::Slow(delay) = now {
            tokio::time::sleep(delay).await;
        }
        if length == 0 || !passes(&buffer[..length], now) {
            return Ok(());
        }
        to.write_all(&buffer[..length]).await?;
    }
}
