//! A link that delays each request to a store by a millisecond, as a network does.
//!
//! It runs on threads, since tokio's timers are no finer than that.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

const DELAY: Duration = Duration::from_millis(1);

/// A URL that leads to the same server, for as long as the process runs.
pub fn delayed(url: &str) -> String {
    let mut url = reqwest::Url::parse(url).unwrap();
    let port = url.port().expect("`--delay` is for a store that has a server");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || relay(&client, &TcpStream::connect(("127.0.0.1", port))?));
        }
    });
    url.into()
}

fn relay(mut client: &TcpStream, mut server: &TcpStream) -> io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (send, on_the_way) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::scope(|scope| {
        scope.spawn(move || {
            let _ = io::copy(&mut server, &mut client);
            client.shutdown(Shutdown::Both)
        });
        scope.spawn(move || {
            let _ = on_the_way.iter().try_for_each(|(arrival, bytes)| {
                thread::sleep(arrival.saturating_duration_since(Instant::now()));
                server.write_all(&bytes)
            });
            server.shutdown(Shutdown::Both)
        });
        let mut buffer = [0; 16 << 10];
        while let Ok(length @ 1..) = client.read(&mut buffer)
            && send.send((Instant::now() + DELAY, buffer[..length].to_vec())).is_ok()
        {}
        drop(send);
    });
    Ok(())
}
