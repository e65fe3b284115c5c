//! Opens connections, and finds the primary where sentinels know it.

use std::time::Duration;

use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, ErrorKind, IntoConnectionInfo,
    RedisConnectionInfo, RedisError, RedisResult, Value, aio::MultiplexedConnection,
    cluster::ClusterClient, cluster_async::ClusterConnection, io::tcp::TcpSettings,
};
use tokio::time::{sleep, timeout};

use super::address::{Address, Login, Node, Topology};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const SENTINEL_TIMEOUT: Duration = Duration::from_secs(1);
const SENTINEL_POLL: Duration = Duration::from_millis(250);

/// Finds and connects to the one server that takes writes.
pub(super) struct Dialer {
    address: Address,
    /// The sentinel that answered last, which is asked first.
    sentinel: Option<MultiplexedConnection>,
    primary: Option<Node>,
}

impl Dialer {
    pub(super) fn new(address: Address) -> Self {
        Self { address, sentinel: None, primary: None }
    }

    pub(super) async fn connect(&mut self) -> RedisResult<MultiplexedConnection> {
        let primary = self.locate().await?;
        let Address { login, database, .. } = &self.address;
        open(&self.address, self.primary.insert(primary), login, *database).await
    }

    /// Returns once the sentinels name another primary. The old one can go on taking writes for
    /// seconds after a failover, and all of them would be lost.
    pub(super) async fn primary_moved(&mut self) {
        if self.address.topology == Topology::Single {
            return std::future::pending().await;
        }
        loop {
            sleep(SENTINEL_POLL).await;
            if self.locate().await.is_ok_and(|now| Some(now) != self.primary) {
                return;
            }
        }
    }

    async fn locate(&mut self) -> RedisResult<Node> {
        let Self { address, sentinel, .. } = self;
        let Topology::Sentinel { service, login } = &address.topology else {
            return Ok(address.nodes[0].clone());
        };
        if let Some(mut known) = sentinel.take()
            && let Ok(primary) = ask(&mut known, service).await
        {
            *sentinel = Some(known);
            return Ok(primary);
        }
        let candidates = address.nodes.iter().map(|node| {
            Box::pin(async {
                let mut connection = open(address, node, login, 0).await?;
                RedisResult::Ok((ask(&mut connection, service).await?, connection))
            })
        });
        let ((primary, connection), _) = futures_util::future::select_ok(candidates).await?;
        *sentinel = Some(connection);
        Ok(primary)
    }
}

async fn ask(sentinel: &mut MultiplexedConnection, service: &str) -> RedisResult<Node> {
    let question = redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(service).take();
    let reply = timeout(SENTINEL_TIMEOUT, question.query_async(sentinel)).await;
    match reply.map_err(std::io::Error::from)?? {
        Value::Nil => Err(RedisError::from((
            ErrorKind::MasterNameNotFoundBySentinel,
            "the sentinels know no service of that name",
        ))),
        node => Ok(redis::from_redis_value(node)?),
    }
}

async fn open(
    address: &Address,
    node: &Node,
    login: &Login,
    database: u32,
) -> RedisResult<MultiplexedConnection> {
    let info = connection_info(address, node, login, database)?;
    let client = match &address.tls {
        #[cfg(feature = "tls")]
        Some(tls) => Client::build_with_tls(info, certificates(tls)?)?,
        _ => Client::open(info)?,
    };
    // The engine has the one deadline for a call.
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECT_TIMEOUT))
        .set_response_timeout(None);
    client.get_multiplexed_async_connection_with_config(&config).await
}

pub(super) async fn cluster(address: &Address) -> RedisResult<ClusterConnection> {
    let Address { nodes, login, database, .. } = address;
    let nodes = nodes.iter().map(|node| connection_info(address, node, login, *database));
    // The client's own pauses run to seconds, and the engine resends anyway.
    let builder = ClusterClient::builder(nodes.collect::<RedisResult<Vec<_>>>()?)
        .tcp_settings(tcp_settings())
        .connection_timeout(CONNECT_TIMEOUT)
        .response_timeout(CONNECT_TIMEOUT)
        .retries(4)
        .min_retry_wait(5)
        .max_retry_wait(100);
    let builder = match &address.tls {
        #[cfg(feature = "tls")]
        Some(tls) => builder.certs(certificates(tls)?),
        _ => builder,
    };
    builder.build()?.get_async_connection().await
}

fn connection_info(
    address: &Address,
    node: &Node,
    login: &Login,
    database: u32,
) -> RedisResult<ConnectionInfo> {
    let (host, port) = node.clone();
    let socket = match address.tls {
        Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
        None => ConnectionAddr::Tcp(host, port),
    };
    let mut settings = RedisConnectionInfo::default().set_db(database.into());
    if let Some(username) = &login.username {
        settings = settings.set_username(username);
    }
    if let Some(password) = &login.password {
        settings = settings.set_password(password);
    }
    Ok(socket.into_connection_info()?.set_redis_settings(settings).set_tcp_settings(tcp_settings()))
}

fn tcp_settings() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

/// Read on each connect, so that renewed certificates are picked up.
#[cfg(feature = "tls")]
fn certificates(tls: &super::address::Tls) -> RedisResult<redis::TlsCertificates> {
    // redis-rs uses the process's default provider, and panics if rustls cannot choose one. An
    // error here means that the app has chosen already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();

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
