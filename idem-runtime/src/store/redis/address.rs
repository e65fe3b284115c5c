//! Reads a Redis URL. No message quotes it, since any part of a mistyped one may be the password.

use percent_encoding::percent_decode_str;

use super::{connection::Connection, options::RedisOptions};

pub(super) struct Address {
    pub(super) topology: Topology,
    /// The server, the sentinels, or some of the cluster's nodes.
    pub(super) nodes: Vec<Endpoint>,
    pub(super) login: Login,
    pub(super) database: u32,
    pub(super) tls: Option<Tls>,
    pub(super) options: RedisOptions,
    /// The app's own connection, which stands in for `nodes`. It routes and reconnects by itself.
    pub(super) lent: Option<Connection>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Topology {
    Single,
    Sentinel { service: String, login: Login },
    Cluster,
}

/// A host and a port.
pub(super) type Endpoint = (String, u16);

#[derive(Debug, Default, PartialEq)]
pub(super) struct Login {
    pub(super) username: Option<String>,
    pub(super) password: Option<String>,
}

#[derive(Default)]
pub(super) struct Tls {
    /// The server's certificate is not verified.
    pub(super) insecure: bool,
    // These are the paths of PEM files.
    pub(super) cacert: Option<String>,
    pub(super) cert: Option<String>,
    pub(super) key: Option<String>,
}

impl Address {
    pub(super) fn parse(url: &str) -> Result<Self, &'static str> {
        const SCHEMES: &str = "the URL must start with redis://, redis+sentinel:// or \
                               redis+cluster://, or with rediss in place of redis for TLS";
        let (scheme, rest) = url.trim().split_once("://").ok_or(SCHEMES)?;
        let scheme = scheme.to_ascii_lowercase();
        let (transport, topology) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let mut tls = match transport {
            "redis" | "valkey" => None,
            "rediss" | "valkeys" if cfg!(any(feature = "tls", feature = "tls-ring")) => {
                Some(Tls::default())
            }
            "rediss" | "valkeys" => {
                return Err("TLS needs idem-runtime's `tls` or `tls-ring` feature");
            }
            _ => return Err(SCHEMES),
        };

        // Any other # may be part of a password.
        let rest = match (rest.rsplit_once('#'), &mut tls) {
            (Some((rest, fragment)), Some(tls)) if fragment.eq_ignore_ascii_case("insecure") => {
                tls.insecure = true;
                rest
            }
            _ => rest,
        };
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (username, password) = login.split_once(':').unwrap_or((login, ""));
        let login = Login { username: decoded(username)?, password: decoded(password)? };
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        if hosts.contains('#') || (topology != "sentinel" && path.contains('#')) {
            return Err("the URL's only fragment is #insecure, at the end of a rediss URL");
        }
        let mut path = path.split('/').filter(|segment| !segment.is_empty());

        let topology = match topology {
            "" => Topology::Single,
            "cluster" => Topology::Cluster,
            "sentinel" => Topology::Sentinel {
                service: decoded(path.next().unwrap_or_default())?
                    .ok_or("the URL must name the service, as in redis+sentinel://host/mymaster")?,
                login: Login::default(),
            },
            _ => return Err(SCHEMES),
        };
        let database = match (path.next().map(str::parse), path.next()) {
            (None, _) => 0,
            (Some(Ok(number)), None) => number,
            _ => return Err("the URL's path must end in a database number, such as /0"),
        };

        let default_port = if let Topology::Sentinel { .. } = topology { 26379 } else { 6379 };
        let (nodes, options) = Default::default();
        let mut address = Self { topology, nodes, login, database, tls, options, lent: None };
        // A ? in a password spoils the hosts too, and the query's error says what to do about it.
        address.read_query(query)?;

        for host in hosts.split(',') {
            address.nodes.push(endpoint(host.trim(), default_port)?);
        }
        if address.topology == Topology::Single && address.nodes.len() > 1 {
            return Err("several hosts need redis+sentinel:// or redis+cluster://");
        }
        Ok(address)
    }

    pub(super) fn of_connection(connection: Connection, options: RedisOptions) -> Self {
        Self {
            topology: Topology::Single,
            nodes: vec![Endpoint::default()],
            login: Login::default(),
            database: 0,
            tls: None,
            options,
            lent: Some(connection),
        }
    }

    /// How the app gives the number of replicas, for a message.
    pub(super) fn replicas_setting(&self, count: &str) -> String {
        match self.lent {
            None => format!("replicas={count} in the URL's query"),
            Some(_) => format!("`RedisOptions::replicas({count})`"),
        }
    }

    fn read_query(&mut self, query: &str) -> Result<(), &'static str> {
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let setting = match (&*name.to_ascii_lowercase(), &mut self.topology, &mut self.tls) {
                ("sentinel_username", Topology::Sentinel { login, .. }, _) => &mut login.username,
                ("sentinel_password", Topology::Sentinel { login, .. }, _) => &mut login.password,
                ("cacert", _, Some(tls)) => &mut tls.cacert,
                ("cert", _, Some(tls)) => &mut tls.cert,
                ("key", _, Some(tls)) => &mut tls.key,
                ("replicas", ..) => {
                    let count = value.trim().parse().map(Some);
                    self.options.replicas =
                        count.map_err(|_| "replicas must be a number, such as 1")?;
                    continue;
                }
                ("allow_eviction", ..) => {
                    let allows = value.trim().to_ascii_lowercase().parse();
                    self.options.allows_eviction =
                        allows.map_err(|_| "allow_eviction must be true or false")?;
                    continue;
                }
                // An app may share its URL with redis-rs. Either protocol serves this store.
                ("protocol", ..) => continue,
                _ => {
                    return Err("the URL's query takes only replicas and allow_eviction, cacert, \
                                cert and key with TLS, and sentinel_username and sentinel_password \
                                with Sentinel; write a ? in a password as %3F");
                }
            };
            *setting = decoded(value)?;
        }
        match &self.tls {
            Some(tls) if tls.cert.is_some() != tls.key.is_some() => {
                Err("a client certificate needs both cert and key")
            }
            _ => Ok(()),
        }
    }
}

fn endpoint(text: &str, default_port: u16) -> Result<Endpoint, &'static str> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => {
            (host, port.parse().map_err(|_| "the URL's port is not a number up to 65535")?)
        }
        _ => (text, default_port),
    };
    match host.trim_matches(['[', ']']) {
        "" => Err("the URL has no host"),
        host => Ok((host.to_owned(), port)),
    }
}

fn decoded(text: &str) -> Result<Option<String>, &'static str> {
    let text = percent_decode_str(text).decode_utf8().map_err(|_| "the URL is not UTF-8")?;
    Ok((!text.is_empty()).then(|| text.into_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sentinel_url_gives_each_part() {
        let url =
            " Redis+Sentinel://app:p%40ss/w@rd@a:1, [::1],[::2]:3/shop/2?sentinel_password=s\n";
        let address = Address::parse(url).unwrap();
        let login = Login { username: None, password: Some("s".into()) };
        assert_eq!(address.topology, Topology::Sentinel { service: "shop".into(), login });
        assert_eq!(address.nodes, [("a".into(), 1), ("::1".into(), 26379), ("::2".into(), 3)]);
        assert_eq!(address.login.username.as_deref(), Some("app"));
        assert_eq!(address.login.password.as_deref(), Some("p@ss/w@rd"));
        assert_eq!(address.database, 2);
    }

    #[test]
    fn every_form_of_url_takes_replicas() {
        for url in ["redis://a", "redis+sentinel://a,b/shop/1", "redis+cluster://a,b"] {
            let replicas =
                |query| Address::parse(&format!("{url}{query}")).map(|it| it.options.replicas);
            assert_eq!((replicas(""), replicas("?Replicas=2")), (Ok(None), Ok(Some(2))));
            for wrong in ["?replicas", "?replicas=-1", "?replicas=all"] {
                assert!(replicas(wrong).unwrap_err().contains("replicas must be a number"));
            }
        }
    }

    #[test]
    fn a_hash_sign_in_a_password_is_no_fragment() {
        let address = Address::parse("redis://:a#insecure@host").unwrap();
        assert_eq!(address.login.password.as_deref(), Some("a#insecure"));
    }
}
