//! Where a node serves HTTP, and to whom it shows records there.

use super::listeners::parse_address;
use super::{Result, Settings, quoted, refuse};
use crate::ids::NodeId;

const FIRST_PORT: u16 = 9640;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpListener {
    /// Empty for every interface.
    pub host: String,
    pub port: u16,
    /// The user did not choose the port, so the node may pick another if it is taken.
    pub is_default: bool,
}

impl HttpListener {
    pub(super) fn of(settings: &Settings, node: NodeId) -> Result<Option<Self>> {
        let Some(text) = settings.explicit("http.listener") else {
            let port = FIRST_PORT + node.0.rem_euclid(100) as u16;
            return Ok(Some(Self { host: "127.0.0.1".into(), port, is_default: true }));
        };
        if text.eq_ignore_ascii_case("none") {
            return Ok(None);
        }
        let address = text.strip_prefix("http://").unwrap_or(text).trim_end_matches('/');
        match parse_address(address) {
            Some((host, port)) => Ok(Some(Self { host, port, is_default: false })),
            None => refuse!(
                "http.listener is {}, expected host:port, such as 127.0.0.1:9641, or none",
                quoted(text)
            ),
        }
    }
}

/// The values of `http.records`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordsAudience {
    None,
    Local,
    All,
}

impl RecordsAudience {
    pub fn of(settings: &Settings) -> Self {
        match settings.text("http.records") {
            Some("all") => Self::All,
            Some("local") => Self::Local,
            _ => Self::None,
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::config::NodeConfig;

    fn address(key: &str, value: &str) -> Result<Option<(String, u16)>, String> {
        let config = NodeConfig::from_pairs(&[(key, value)]).map_err(|error| error.to_string())?;
        Ok(config.http_listener.map(|listener| (listener.host, listener.port)))
    }

    #[test]
    fn each_node_has_a_port_of_its_own_unless_one_is_set() {
        assert_eq!(address("node.id", "1003"), Ok(Some(("127.0.0.1".into(), 9643))));
        for (value, host) in [("[::1]:80", "::1"), (":80", ""), ("http://a.b:80/", "a.b")] {
            assert_eq!(address("http.listener", value), Ok(Some((host.into(), 80))));
        }
        assert_eq!(address("http.listener", "None"), Ok(None));
        for bad in ["80", "a:", "a:99999", "::1:80", "[a]:80", "https://a:80", "a:1,b:2"] {
            assert!(address("http.listener", bad).unwrap_err().contains("host:port"), "{bad}");
        }
    }
}
