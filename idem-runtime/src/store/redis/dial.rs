//! Opens connections.

use std::{io, time::Duration};

use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo,
    RedisResult, Value,
    aio::{ConnectionLike, MultiplexedConnection},
    io::tcp::TcpSettings,
};
use tokio::time::timeout;

use super::address::{Address, Endpoint, Login};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const QUESTION_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) async fn open(
    address: &Address,
    endpoint: &Endpoint,
    login: &Login,
    database: u32,
) -> RedisResult<MultiplexedConnection> {
    let (host, port) = endpoint.clone();
    let socket = match &address.tls {
        Some(tls) => {
            ConnectionAddr::TcpTls { host, port, insecure: tls.insecure, tls_params: None }
        }
        None => ConnectionAddr::Tcp(host, port),
    };
    // redis-rs would ignore the reply to the library's name, which may be a refusal of the session.
    let mut settings =
        RedisConnectionInfo::default().set_skip_set_lib_name().set_db(database.into());
    if let Some(username) = &login.username {
        settings = settings.set_username(username);
    }
    if let Some(password) = &login.password {
        settings = settings.set_password(password);
    }
    let info = socket
        .into_connection_info()?
        .set_redis_settings(settings)
        .set_tcp_settings(TcpSettings::default().set_nodelay(true));
    let client = match &address.tls {
        #[cfg(any(feature = "tls", feature = "tls-ring"))]
        Some(tls) => {
            ensure_crypto_provider();
            Client::build_with_tls(info, certificates(tls)?)?
        }
        _ => Client::open(info)?,
    };
    // The engine has the deadline for a call, and a link decides when its connection is dead.
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECT_TIMEOUT))
        .set_response_timeout(None);
    let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
    // A server that refuses the session says so only in reply to a command. Other errors, as from
    // an ACL without `PING`, do not concern the session.
    if login.password.is_none() {
        let ping = redis::cmd("PING");
        let reply = timeout(CONNECT_TIMEOUT, connection.req_packed_command(&ping)).await;
        if let Value::ServerError(refusal) = reply.map_err(io::Error::from)??
            && (matches!(refusal.code(), "NOAUTH" | "DENIED")
                || refusal.details().is_some_and(|text| text.contains("max number of clients")))
        {
            return Err(refusal.into());
        }
    }
    Ok(connection)
}

/// Bounds a question about the topology, which a frozen server would never answer.
pub(super) async fn promptly<T>(question: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    timeout(QUESTION_TIMEOUT, question).await.map_err(io::Error::from)?
}

/// redis-rs uses the process's default provider, and panics if rustls cannot choose one.
#[cfg(any(feature = "tls", feature = "tls-ring"))]
#[allow(deprecated, reason = "rustls advises against ring, which the app has chosen")]
fn ensure_crypto_provider() {
    #[cfg(feature = "tls")]
    use rustls::crypto::aws_lc_rs::default_provider;
    #[cfg(not(feature = "tls"))]
    use rustls::crypto::ring::default_provider;

    // This fails, and changes nothing, if the app has installed a provider.
    let _ = default_provider().install_default();
}

/// Read on each connect, so that renewed certificates are picked up.
#[cfg(any(feature = "tls", feature = "tls-ring"))]
fn certificates(tls: &super::address::Tls) -> RedisResult<redis::TlsCertificates> {
    use redis::{ErrorKind, RedisError};

    let read = |path: &Option<String>, problem: &'static str| {
        path.as_ref().map(std::fs::read).transpose().map_err(|error| {
            RedisError::from((ErrorKind::InvalidClientConfig, problem, error.to_string()))
        })
    };
    let client = read(&tls.cert, "cannot read cert")?.zip(read(&tls.key, "cannot read key")?);
    Ok(redis::TlsCertificates {
        client_tls: client
            .map(|(client_cert, client_key)| redis::ClientTlsConfig { client_cert, client_key }),
        root_cert: read(&tls.cacert, "cannot read cacert")?,
    })
}
