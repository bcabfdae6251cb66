//! Who has sent an HTTP request, and whether they may see clients' names or ask for records.
//!
//! The HTTP port may be reachable where no Kafka listener is: on another network, through a proxy,
//! or by any web page that a browser on this machine has open. So reaching it proves nothing.

use std::net::{IpAddr, SocketAddr};

use hyper::HeaderMap;
use hyper::header::{CONNECTION, HOST, ORIGIN, REFERER};
use hyper::http::uri::Authority;

use super::socket_owner;
use crate::config::{NodeConfig, RecordsAudience};

const PROXY_HEADERS: [&str; 5] =
    ["forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip"];

const UNKNOWN_HOST: &str = "This node does not know the host name in the page's address. Use its \
    IP address or localhost, or set http.token.";

/// Any token has been checked before.
#[derive(Clone)]
pub(super) struct Visitor {
    pub address: SocketAddr,
    headers: HeaderMap,
    /// Whether it is a browser of the node's own user, connected directly over loopback.
    is_local: bool,
}

impl Visitor {
    /// One who is not taken for local.
    pub fn new(address: SocketAddr, headers: HeaderMap) -> Self {
        Self { address, headers, is_local: false }
    }

    /// Finds out whether it is local. `server` is the node's end of the connection. A proxy may
    /// leave no trace in a request, but it seldom runs as the node's user, who can read the logs'
    /// files anyway.
    pub async fn identify(&mut self, server: SocketAddr) {
        if self.is_direct(server) {
            let address = self.address;
            let owner = tokio::task::spawn_blocking(move || socket_owner::find(address, server));
            self.is_local = owner.await.ok().flatten() == Some(rustix::process::geteuid().as_raw());
        }
    }

    /// For client ids, users and addresses. The error has the remedy.
    pub fn may_see_clients(&self, config: &NodeConfig) -> Result<(), &'static str> {
        (config.security.http_token.is_some() || self.is_local).then_some(()).ok_or(
            "Clients' names, users and addresses are shown only to a browser that runs as the \
             node's user and connects directly over loopback. Set http.token to see them from \
             elsewhere.",
        )
    }

    /// Whether it gets the form.
    pub fn is_offered_records(&self, config: &NodeConfig) -> Result<(), &'static str> {
        match RecordsAudience::of(&config.settings) {
            RecordsAudience::None => Err("This node shows no records: http.records is none."),
            RecordsAudience::Local if !self.is_local => Err(
                "Records are shown only to a browser that runs as the node's user and connects \
                 directly over loopback. To show them to other visitors, set http.records=all.",
            ),
            _ => self.check_host(config),
        }
    }

    pub fn may_ask_for_records(&self, config: &NodeConfig) -> Result<(), &'static str> {
        self.is_offered_records(config)?;
        let is_own = !self.is_sent_by_another_site();
        is_own.then_some(()).ok_or("Another site's page may not ask for records.")
    }

    /// A proxy need not announce itself. But one that keeps `Host` shows its own address there, and
    /// one that rewrites it leaves that address in `Origin` and `Referer`. Most also drop the
    /// `Connection: keep-alive` that browsers send, as it applies to one hop.
    fn is_direct(&self, server: SocketAddr) -> bool {
        let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
        let names_server = |authority: Authority| {
            let host = authority.host().trim_matches(['[', ']']);
            (host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_loopback))
                && authority.port_u16().unwrap_or(80) == server.port()
        };
        let is_kept_alive = |value: &str| value.eq_ignore_ascii_case("keep-alive");
        let sources = [ORIGIN, REFERER].map(|name| self.header(name.as_str()));
        is_loopback(self.address.ip())
            && !PROXY_HEADERS.iter().any(|name| self.headers.contains_key(*name))
            && self.header(CONNECTION.as_str()).is_some_and(is_kept_alive)
            && self.authority().is_some_and(names_server)
            && sources.into_iter().flatten().all(|url| self.is_on_same_host(url))
    }

    /// By DNS rebinding, a web page can point its own host name at this port and read the replies.
    /// The browser then sends that name, and not the token that it keeps for the node's name.
    fn check_host(&self, config: &NodeConfig) -> Result<(), &'static str> {
        if config.security.http_token.is_some() {
            return Ok(());
        }
        let authority = self.authority().ok_or(UNKNOWN_HOST)?;
        let host = authority.host().trim_matches(['[', ']']);
        let advertised = config.listeners.iter().map(|listener| &*listener.advertised_host);
        let bound = config.http_listener.iter().map(|listener| &*listener.host);
        let mut names = advertised.chain(bound).chain(["localhost"]);
        let is_named = !host.is_empty() && names.any(|name| name.eq_ignore_ascii_case(host));
        let is_own = is_named || host.parse::<IpAddr>().is_ok();
        is_own.then_some(()).ok_or(UNKNOWN_HOST)
    }

    /// Such a page could not read the reply, but it could load the node or lock out a user.
    fn is_sent_by_another_site(&self) -> bool {
        match (self.header("sec-fetch-site"), self.header(ORIGIN.as_str())) {
            (Some(site), _) => site != "same-origin",
            (None, Some(origin)) => !self.is_on_same_host(origin),
            (None, None) => false,
        }
    }

    fn is_on_same_host(&self, url: &str) -> bool {
        url.split_once("://").is_some_and(|it| it.1.split('/').next() == self.header(HOST.as_str()))
    }

    fn authority(&self) -> Option<Authority> {
        self.header(HOST.as_str())?.parse().ok()
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN: (&str, &str) = ("http.token", "0123456789abcdef");
    const ALL: (&str, &str) = ("http.records", "all");

    /// Whether it sees clients, and whether it may ask for records. It is not local.
    fn rights(address: &str, host: &str, settings: &[(&str, &str)]) -> [bool; 2] {
        let config = NodeConfig::from_pairs(settings).unwrap();
        let headers = HeaderMap::from_iter([(HOST, host.parse().unwrap())]);
        let visitor = Visitor::new((address.parse::<IpAddr>().unwrap(), 0).into(), headers);
        [visitor.may_see_clients(&config), visitor.may_ask_for_records(&config)]
            .map(|it| it.is_ok())
    }

    #[test]
    fn another_machine_needs_the_token_for_clients_and_the_setting_for_records() {
        let rights = |settings| rights("192.0.2.7", "192.0.2.1:9641", settings);
        assert_eq!(rights(&[]), [false, false]);
        assert_eq!(rights(&[TOKEN]), [true, false]);
        assert_eq!(rights(&[ALL]), [false, true]);
    }

    #[test]
    fn loopback_alone_gives_no_records() {
        assert_eq!(rights("::ffff:127.0.0.1", "localhost", &[TOKEN]), [true, false]);
    }

    #[test]
    fn a_host_name_must_be_the_nodes_own_unless_there_is_a_token() {
        let named = [ALL, ("http.listener", "node.example:9641")];
        for host in ["127.0.0.1:9641", "[::1]:80", "LocalHost", "node.example:1"] {
            assert_eq!(rights("::1", host, &named), [false, true], "{host}");
        }
        for host in ["other.example", "localhost.example", "127.0.0.1.example", "", ":1", "a b"] {
            assert_eq!(rights("::1", host, &named), [false, false], "{host}");
            assert_eq!(rights("::1", host, &[ALL, ("http.listener", ":1")]), [false, false]);
            assert_eq!(rights("::1", host, &[ALL, TOKEN]), [true, true], "{host}");
        }
    }
}
