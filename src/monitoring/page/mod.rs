//! The live page. It is rendered on the server and works without a script. `page.js` only fetches
//! the same address again, and changes what differs in place.
//!
//! All routes are at one depth and all links are relative, so a proxy may add a prefix.

mod chart;
mod frame;
mod groups;
mod overview;
mod query;
mod records;
mod table;
mod text;
mod topics;
mod traffic;

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::{OptionFuture, join3};
use hyper::StatusCode;
use maud::{Markup, html};

pub(super) use self::query::Query;
use super::health::Health;
use super::node::State;
use super::survey::Findings;
use super::visitor::Visitor;
use super::{Monitor, Phase};
use crate::config::NodeConfig;
use crate::metadata::Image;
use crate::shard::Shard;
use crate::wire::traffic::Measure;

pub(super) const STYLE: &str = include_str!("page.css");
pub(super) const SCRIPT: &str = include_str!("page.js");

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    Overview,
    Topics,
    Topic,
    Groups,
    Group,
    Traffic,
}

impl Route {
    pub fn of(path: &str) -> Option<Self> {
        Some(match path {
            "/" => Self::Overview,
            "/topics" => Self::Topics,
            "/topic" => Self::Topic,
            "/groups" => Self::Groups,
            "/group" => Self::Group,
            "/traffic" => Self::Traffic,
            _ => return None,
        })
    }
}

/// What every page is made from.
struct Context {
    config: Arc<NodeConfig>,
    visitor: Visitor,
    query: Query,
    phase: Phase,
    image: Arc<Image>,
    health: Health,
    findings: Arc<Findings>,
}

/// What one page puts into the frame.
struct Content {
    status: StatusCode,
    /// The entry of the menu that it belongs to.
    menu: &'static str,
    title: String,
    body: Markup,
    has_form: bool,
}

impl Content {
    fn new(menu: &'static str, body: Markup) -> Self {
        Self { status: StatusCode::OK, menu, title: menu.into(), body, has_form: false }
    }

    fn notice(status: StatusCode, title: &str, words: Markup) -> Self {
        let body = html! { section #notice { h2 { (title) } p { (words) } } };
        Self { status, title: title.into(), ..Self::new("", body) }
    }
}

/// `form` is the body of a POST, which asks for a topic's records.
pub(super) async fn render(
    monitor: &Monitor,
    visitor: Visitor,
    (route, query): (Route, Query),
    form: Option<Query>,
) -> Result<(StatusCode, String)> {
    let (config, State { phase, image, .. }) = (monitor.node.config.clone(), monitor.node.state());
    // Links from the first release name a topic in this way.
    let (route, query) = match route {
        Route::Overview if query.has("topic") => {
            (Route::Topic, query.clone().with("name", query.get("topic")))
        }
        _ => (route, query),
    };
    let question = match route {
        Route::Overview => Some((Measure::Bytes, "")),
        Route::Topic => Some((Measure::Bytes, query.get("name"))),
        Route::Traffic => Some(traffic::question(&query)),
        Route::Topics | Route::Groups | Route::Group => None,
    };
    let traffic =
        OptionFuture::from(question.map(|(order, text)| monitor.traffic_surveys.ask(order, text)));
    let (findings, health, traffic) =
        join3(monitor.groups.whole_cluster(), monitor.health.check(&image), traffic).await;
    let traffic = traffic.unwrap_or_else(|| Arc::new(Ok(Default::default())));
    let cx = Context { config, visitor, query, phase, image, health: health?, findings };
    let content = match route {
        _ if !cx.config.is_broker => {
            let words = html! { "A broker's page shows the cluster." };
            Content::notice(StatusCode::OK, "This node is only a controller", words)
        }
        Route::Overview => {
            let vitals = monitor.node.ask_shards(Shard::vitals).await?;
            overview::render(&cx, &vitals, &monitor.history.points(), &traffic)
        }
        // It would call a topic unknown that it has only not heard of yet.
        _ if phase == Phase::Starting => {
            let words = html! { "It does not know the cluster yet." };
            Content::notice(StatusCode::SERVICE_UNAVAILABLE, "This node is starting", words)
        }
        Route::Topics => Content::new("Topics", topics::table(&cx).render(&cx.query)),
        Route::Topic => {
            let (name, mut answer) = (cx.query.get("name"), None);
            if let Some(form) = form {
                let request = records::request(name, &form);
                answer = Some((form, monitor.records.read(cx.visitor.clone(), request).await));
            }
            topics::one(&cx, name, &traffic, answer.as_ref())
        }
        Route::Groups => Content::new("Groups", groups::table(&cx, None).render(&cx.query)),
        Route::Traffic => traffic::render(&cx, &traffic),
        Route::Group => groups::one(&cx, cx.query.get("name")),
    };
    Ok((content.status, frame::render(&cx, &content).into_string()))
}
