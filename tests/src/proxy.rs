use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst},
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
    time::{Instant, sleep, sleep_until},
};

/// What a [`Proxy`] does with traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// Passes it on.
    Open,
    /// Passes it on this much later, in both directions.
    Slow(Duration),
    /// Passes on this many bytes a second in each direction, for all connections together.
    Narrow(u32),
    /// Keeps it until the link changes, and delivers it even if its sender has left by then.
    Stalled,
    /// Passes requests on, and closes the connection in place of each reply.
    LosingReplies,
    /// Closes every connection, and lets no new one reach the server.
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

/// What happens to the next request that contains a marker.
#[derive(Clone, Copy, PartialEq)]
enum Trap {
    LoseReply,
    StallRequest,
    StallReply,
}

struct Shared {
    link: watch::Sender<Link>,
    /// Where new connections go.
    target: AtomicU16,
    trap: Mutex<Option<(&'static [u8], Trap)>>,
    requests: AtomicUsize,
    request_bytes: AtomicUsize,
    /// When a narrow link will have carried what it was given, towards the server and back.
    busy_until: [Mutex<Instant>; 2],
    lost_replies: AtomicUsize,
}

impl Proxy {
    /// Starts an open proxy to the loopback port `target`.
    pub async fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let shared = Arc::new(Shared {
            link: watch::Sender::new(Link::Open),
            target: target.into(),
            trap: None.into(),
            requests: 0.into(),
            request_bytes: 0.into(),
            busy_until: [Instant::now(); 2].map(Mutex::new),
            lost_replies: 0.into(),
        });
        let mut task = JoinSet::new();
        let for_connections = Arc::clone(&shared);
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, Arc::clone(&for_connections)));
                while connections.try_join_next().is_some() {}
            }
        });
        Self { port, target, shared, _listener: task }
    }

    /// `url`, leading through this proxy.
    pub fn reroute(&self, url: &str) -> String {
        url.replace(&format!(":{}", self.target), &format!(":{}", self.port))
    }

    /// Leads new connections to another port, as when a host name moves. Open ones stay.
    pub fn retarget(&self, port: u16) {
        self.shared.target.store(port, SeqCst);
    }

    /// Changes the link, for connections that are open too.
    pub fn set(&self, link: Link) {
        self.shared.link.send_replace(link);
    }

    /// Delivers the next request that contains `marker`, and closes in place of its reply.
    pub fn lose_reply_to(&self, marker: &'static [u8]) {
        *self.shared.trap.lock().unwrap() = Some((marker, Trap::LoseReply));
    }

    /// Stalls the link with the next request that contains `marker` still on its way.
    pub fn stall_before(&self, marker: &'static [u8]) {
        *self.shared.trap.lock().unwrap() = Some((marker, Trap::StallRequest));
    }

    /// Delivers the next request that contains `marker`, and stalls the link ahead of its reply.
    pub fn stall_after(&self, marker: &'static [u8]) {
        *self.shared.trap.lock().unwrap() = Some((marker, Trap::StallReply));
    }

    /// How many times a client has sent something: with one client at a time, its round trips.
    pub fn requests(&self) -> usize {
        self.shared.requests.load(SeqCst)
    }

    /// How many bytes clients have sent.
    pub fn request_bytes(&self) -> usize {
        self.shared.request_bytes.load(SeqCst)
    }

    /// How many replies it has lost on purpose.
    pub fn lost_replies(&self) -> usize {
        self.shared.lost_replies.load(SeqCst)
    }
}

async fn relay(mut client: TcpStream, shared: Arc<Shared>) -> io::Result<()> {
    // PostgreSQL forks for each connection, and would still be catching up after the cut.
    if *shared.link.borrow() == Link::Cut {
        return Ok(());
    }
    let mut server = TcpStream::connect(("127.0.0.1", shared.target.load(SeqCst))).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let sprung = Mutex::new(None);

    let requests = pump(from_client, to_server, &shared, &shared.busy_until[0], |request| {
        shared.request_bytes.fetch_add(request.len(), SeqCst);
        shared.requests.fetch_add(1, SeqCst);
        let found =
            |(marker, _): &mut (&[u8], _)| request.windows(marker.len()).any(|w| w == *marker);
        match shared.trap.lock().unwrap().take_if(found) {
            Some((_, Trap::StallRequest)) => _ = shared.link.send_replace(Link::Stalled),
            Some((_, trap)) => *sprung.lock().unwrap() = Some(trap),
            None => {}
        }
        true
    });
    let replies = pump(from_server, to_client, &shared, &shared.busy_until[1], |_| {
        let trap = sprung.lock().unwrap().take();
        if trap == Some(Trap::StallReply) {
            shared.link.send_replace(Link::Stalled);
        }
        let lose = trap == Some(Trap::LoseReply) || *shared.link.borrow() == Link::LosingReplies;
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
    busy_until: &Mutex<Instant>,
    passes: impl Fn(&[u8]) -> bool,
) -> io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    let mut link = shared.link.subscribe();
    let mut overslept = Duration::ZERO;
    loop {
        let length = from.read(&mut buffer).await?;
        let goes_on = length > 0 && passes(&buffer[..length]);
        let now = *link.wait_for(|link| *link != Link::Stalled).await.map_err(io::Error::other)?;
        match now {
            Link::Slow(delay) => sleep(delay).await,
            Link::Narrow(rate) => {
                let end = reserve(busy_until, length, rate, overslept);
                sleep_until(end).await;
                overslept = end.elapsed();
            }
            _ => {}
        }
        if !goes_on {
            return Ok(());
        }
        to.write_all(&buffer[..length]).await?;
    }
}

/// Books the next turn on a narrow link, and returns when it ends.
fn reserve(busy_until: &Mutex<Instant>, bytes: usize, rate: u32, overslept: Duration) -> Instant {
    let mut busy_until = busy_until.lock().unwrap();
    // A sender that woke late catches up, or a busy machine would make the link narrower.
    let start = (*busy_until).max(Instant::now() - overslept - Duration::from_millis(20));
    *busy_until = start + Duration::from_secs(bytes as u64) / rate;
    *busy_until
}
