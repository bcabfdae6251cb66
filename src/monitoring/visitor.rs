//! Who has sent an HTTP request, and whether they may see clients' names or ask for records.
//!
//! The HTTP port may be reachable where no Kafka listener is: on another network, through a proxy,
//! or by any web page that a browser on this machine has open. So reaching it proves nothing.

use std::net::{IpAddr, SocketAddr};

use hyper::HeaderMap;
use hyper::header::{HOST, ORIGIN};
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
    /// The node's end of the connection.
    pub server: SocketAddr,
    pub headers: HeaderMap,
}

impl Visitor {
    /// For client ids, users and addresses. The error has the remedy.
    pub fn may_see_clients(&self, config: &NodeConfig) -> Result<(), &'static str> {
        self.check_host(config)?;
        let may = config.security.http_token.is_some() || self.is_on_this_machine();
        may.then_some(()).ok_or(
            "Clients' names, users and addresses are shown only on the node's own machine. Set \
             http.token to see them from elsewhere.",
        )
    }

    /// The checks that take no time. [`Self::may_ask_for_records`] has the last word.
    pub fn is_offered_records(&self, config: &NodeConfig) -> Result<(), &'static str> {
        match RecordsAudience::of(&config.settings) {
            RecordsAudience::None => Err("This node shows no records: http.records is none."),
            RecordsAudience::Local if !self.is_on_this_machine() => Err(
                "Records are shown only on the node's own machine. To show them to other visitors, \
                 set http.records=all.",
            ),
            _ => self.check_host(config),
        }
    }

    /// Blocks. A proxy or a tunnel need not announce itself, but it seldom runs as the node's user,
    /// who can read the logs' files anyway.
    pub fn may_ask_for_records(&self, config: &NodeConfig) -> Result<(), &'static str> {
        self.is_offered_records(config)?;
        if self.is_sent_by_another_site() {
            return Err("Another site's page may not ask for records.");
        }
        let me = rustix::process::geteuid().as_raw();
        let may = RecordsAudience::of(&config.settings) == RecordsAudience::All
            || socket_owner::find(self.address, self.server) == Some(me);
        may.then_some(()).ok_or(
            "Records are shown only to a browser that runs as the same user as the node. To show \
             them to other visitors, set http.records=all.",
        )
    }

    fn is_on_this_machine(&self) -> bool {
        self.address.ip().to_canonical().is_loopback()
            && !PROXY_HEADERS.iter().any(|name| self.headers.contains_key(*name))
    }

    /// By DNS rebinding, a web page can point its own host name at this port and read the replies.
    /// The browser then sends that name, and not the token that it keeps for the node's name.
    fn check_host(&self, config: &NodeConfig) -> Result<(), &'static str> {
        if config.security.http_token.is_some() {
            return Ok(());
        }
        let authority: Authority =
            self.header(HOST.as_str()).and_then(|it| it.parse().ok()).ok_or(UNKNOWN_HOST)?;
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
            (None, Some(origin)) => {
                origin.split_once("://").is_none_or(|it| Some(it.1) != self.header(HOST.as_str()))
            }
            (None, None) => false,
        }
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

    /// Whether it sees clients, and whether it may ask for records. No process owns its socket.
    fn rights(address: &str, host: &str, settings: &[(&str, &str)]) -> [bool; 2] {
        let config = NodeConfig::from_pairs(settings).unwrap();
        let visitor = Visitor {
            address: (address.parse::<IpAddr>().unwrap(), 0).into(),
            server: ([127, 0, 0, 1], 0).into(),
            headers: HeaderMap::from_iter([(HOST, host.parse().unwrap())]),
        };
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
            assert_eq!(rights("::1", host, &named), [true, true], "{host}");
        }
        for host in ["other.example", "localhost.example", "127.0.0.1.example", "", ":1", "a b"] {
            assert_eq!(rights("::1", host, &named), [false, false], "{host}");
            assert_eq!(rights("::1", host, &[ALL, ("http.listener", ":1")]), [false, false]);
            assert_eq!(rights("::1", host, &[ALL, TOKEN]), [true, true], "{host}");
        }
    }
}
