//! The table of groups, and a group's page.

use std::cmp::Reverse;

use hyper::StatusCode;
use maud::{Markup, html};

use super::table::{Table, has};
use super::text::{count, few, figures, link, name};
use super::{Content, Context};
use crate::client::survey::GroupSummary;

const LAG: &str = "Lag in records";
const INCOMPLETE: &str = "Groups and lags are incomplete";

/// All groups with their whole lag, or those that read `topic` with their lag in it.
pub fn table<'a>(cx: &'a Context, topic: Option<&'a str>) -> Table<'a, &'a GroupSummary> {
    let groups = cx.findings.groups.iter();
    let groups = groups.filter(|group| topic.is_none_or(|topic| group.lags.contains_key(topic)));
    let title = if topic.is_some() { "Groups that read it" } else { "Groups" };
    let table = Table::new("groups", title, groups)
        .search("Find a group, state or topic", |group, sought| {
            [&group.name, &group.state]
                .into_iter()
                .chain(group.lags.keys())
                .any(|it| has(it, sought))
        })
        .footer(failures(cx))
        .text("Group", |group| link("group", &group.name))
        .text("Protocol", |group| html! { (group.kind) })
        .text("State", |group| html! { (group.state) })
        .text("Coordinator", |group| html! { (group.coordinator) })
        .count("Members", |group| group.clients.len() as u64);
    let Some(topic) = topic else {
        return table
            .number(LAG, |group| group.known_lag() as f64, |group| html! { (total_lag(group)) })
            .text("Lag by topic", |group| {
                let cell = |(topic, known)| html! { (link("topic", topic)) ": " (lag(known)) };
                few(lags(group).into_iter().map(cell))
            });
    };
    let known = move |group: &&GroupSummary| group.lags[topic];
    table.number(LAG, move |it| known(it).unwrap_or(0) as f64, move |it| html! { (lag(known(it))) })
}

pub fn one(cx: &Context, sought: &str) -> Content {
    let Some(group) = cx.findings.groups.iter().find(|group| group.name == sought) else {
        let words = html! {
            "No group is named " b { (name(sought)) } ". " a href="groups" { "See all groups" } "."
        };
        return match cx.findings.failures.first() {
            None => Content::notice(StatusCode::NOT_FOUND, "Unknown group", words),
            Some(why) => Content::notice(StatusCode::SERVICE_UNAVAILABLE, INCOMPLETE, name(why)),
        };
    };
    let facts = [
        ("State", group.state.clone()),
        ("Protocol", group.kind.clone()),
        ("Coordinator", group.coordinator.to_string()),
        ("Members", count(group.clients.len() as u64)),
        (LAG, total_lag(group)),
    ];
    let topics = Table::new("topics", "Topics that it reads", lags(group))
        .search("Find a topic", |(topic, _), sought| has(topic, sought))
        .text("Topic", |(topic, _)| link("topic", topic))
        .number(LAG, |it| it.1.unwrap_or(0) as f64, |it| html! { (lag(it.1)) });
    let members = Table::new("members", "Members", &group.clients)
        .search("Find a client", |client, sought| has(client, sought))
        .text("Client", |client| name(client));
    let body = html! {
        h2 #subject { span.note { "Group " } (name(&group.name)) }
        section #totals { (figures(&facts)) }
        (topics.render(&cx.query))
        @match cx.visitor.may_see_clients(&cx.config) {
            Ok(()) => (members.render(&cx.query)),
            Err(remedy) => section #members { h2 { "Members" } p.note { (remedy) } },
        }
    };
    Content { title: "Group".into(), ..Content::new("Groups", body) }
}

fn failures(cx: &Context) -> Markup {
    html! { @for failure in &cx.findings.failures { p.bad { (INCOMPLETE) ": " (name(failure)) } } }
}

/// By topic, the largest first.
fn lags(group: &GroupSummary) -> Vec<(&str, Option<u64>)> {
    let mut lags: Vec<_> = group.lags.iter().map(|(topic, &lag)| (&**topic, lag)).collect();
    lags.sort_by_key(|(_, lag)| Reverse((lag.unwrap_or(0), lag.is_none())));
    lags
}

fn lag(known: Option<u64>) -> String {
    known.map_or("unknown".into(), count)
}

fn total_lag(group: &GroupSummary) -> String {
    let bound = if group.has_unknown_lag() { "at least " } else { "" };
    format!("{bound}{}", count(group.known_lag()))
}
