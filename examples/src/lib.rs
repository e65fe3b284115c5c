//! What the example servers share: their settings, a shutdown that loses no response, and a
//! stand-in for a payment provider.

pub mod stand_in;

use std::{
    env::{self, VarError},
    net::Ipv4Addr,
    num::NonZeroU16,
    time::Duration,
};

use anyhow::{Context, Result};
use axum::Router;
use futures_util::future::BoxFuture;
use idem_runtime::Idempotency;
use tokio::net::TcpListener;

/// The environment variable `name`, unless it is unset or blank.
pub fn setting(name: &str) -> Result<Option<String>> {
    match env::var(name) {
        Ok(value) => Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty())),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => anyhow::bail!("{name} is not UTF-8"),
    }
}

/// The URL in `IDEM_STORE`, or that of a store in memory.
pub fn store_url() -> Result<String> {
    Ok(setting("IDEM_STORE")?.unwrap_or_else(|| "memory://".into()))
}

/// How long one call of the store may take: the seconds in `STORE_TIMEOUT`, or Idem's usual two.
pub fn store_timeout() -> Result<Duration> {
    let text = setting("STORE_TIMEOUT")?.unwrap_or_else(|| "2".into());
    let seconds: NonZeroU16 = text
        .parse()
        .with_context(|| format!("STORE_TIMEOUT is from 1 to 65535 seconds, unlike {text:?}"))?;
    Ok(Duration::from_secs(seconds.get().into()))
}

/// A port on 127.0.0.1 that is ready to serve.
pub struct Server {
    /// Where it listens, such as `http://127.0.0.1:3000`.
    pub url: String,
    listener: TcpListener,
    stop: BoxFuture<'static, ()>,
}

impl Server {
    /// Starts the log unless the example has, and listens on `PORT` or else on `default_port`.
    pub async fn bind(default_port: u16) -> Result<Self> {
        let _ = tracing_subscriber::fmt().with_writer(std::io::stderr).try_init();
        let port = match setting("PORT")? {
            Some(text) => text.parse().with_context(|| format!("PORT is no port: {text:?}"))?,
            None => default_port,
        };
        let stop = stop_signal()?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .await
            .with_context(|| format!("cannot listen on port {port}; choose another with PORT"))?;
        Ok(Self { url: format!("http://{}", listener.local_addr()?), listener, stop })
    }

    /// Serves `router` until Ctrl-C or SIGTERM, and then lets every handler finish.
    pub async fn run(self, router: Router, idempotency: &Idempotency) -> Result<()> {
        axum::serve(self.listener, router).with_graceful_shutdown(self.stop).await?;
        // axum has waited only for the handlers whose clients are still connected.
        idempotency.drain().await;
        Ok(())
    }
}

#[cfg(unix)]
fn stop_signal() -> Result<BoxFuture<'static, ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(Box::pin(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }))
}

#[cfg(windows)]
fn stop_signal() -> Result<BoxFuture<'static, ()>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(Box::pin(async move {
        interrupt.recv().await;
    }))
}
