//! The setting that turns the request log on for some clients.

use super::Overrides;
use super::key::items;

pub const REQUEST_LOG_KEY: &str = "request.log.client.ids";

pub fn logged_client_ids(broker: &Overrides) -> Option<Vec<String>> {
    Some(items(broker.get(REQUEST_LOG_KEY)?).map(str::to_owned).collect())
}
