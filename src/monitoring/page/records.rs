//! The part of a topic's page that asks for its latest records, and shows them.

use maud::{Markup, html};

use super::text::{count, escaped};
use super::{Context, Query};
use crate::client::latest::{Excerpt, Latest, RECORDS_MAX, RecordExcerpt};
use crate::config::Secret;
use crate::metadata::Topic;
use crate::monitoring::records::{Access, RecordsRequest, Refusal};

/// A form that was sent, and what came of it.
pub type Answer = (Query, Result<Latest, Refusal>);

pub fn request(topic: &str, form: &Query) -> RecordsRequest {
    RecordsRequest {
        topic: topic.into(),
        partition: form.get("partition").into(),
        access: form.get("access").into(),
        user: form.get("user").into(),
        password: Secret::new(form.get("password")),
    }
}

pub fn render(cx: &Context, topic: &Topic, answer: Option<&Answer>) -> Markup {
    let offered = Access::offered(&cx.config);
    let obstacle = cx
        .visitor
        .is_offered_records(&cx.config)
        .err()
        .or(offered.is_empty().then_some(
        "This node's listeners ask for a certificate or a token, and the page can log in only with \
         a password. Use corelane consume.",
    ));
    html! {
        section #records {
            header {
                h2 { "Latest records" }
                @if obstacle.is_none() {
                    (form(topic, &offered, &answer.map(|it| it.0.clone()).unwrap_or_default()))
                }
            }
            @if let Some(remedy) = obstacle { p.note { (remedy) } }
            @else {
                // A refresh leaves it alone.
                #answer data-keep aria-live="polite" {
                    @match answer {
                        Some((_, Ok(latest))) => (list(latest)),
                        Some((_, Err(refusal))) => p.bad { (refusal.reason) },
                        None => p.note { "The last " (RECORDS_MAX) " committed records are read when you ask." },
                    }
                }
            }
        }
    }
}

/// It never repeats a password.
fn form(topic: &Topic, offered: &[Access<'_>], sent: &Query) -> Markup {
    let action = Query::default().with("name", &topic.name).link();
    html! {
        form method="post" action={ "topic" (action) } {
            @if offered.iter().any(|access| access.mechanism.is_some()) {
                input name="user" value=(sent.get("user")) required placeholder="Kafka user"
                    aria-label="Kafka user" autocomplete="username" autocapitalize="none";
                input name="password" type="password" required placeholder="Password"
                    aria-label="Password" autocomplete="current-password";
                select name="access" aria-label="Mechanism and listener" {
                    @for name in offered.iter().map(Access::name) {
                        option selected[name == sent.get("access")] { (name) }
                    }
                }
            }
            input name="partition" type="number" min="0" max=(topic.partitions.len().saturating_sub(1))
                value=(sent.get("partition")) placeholder="All partitions" aria-label="Partition";
            button { "Show records" }
        }
    }
}

fn list(latest: &Latest) -> Markup {
    html! {
        @for gap in &latest.gaps { p.bad { "Records may be missing: " (gap) } }
        @if latest.records.is_empty() { p.note { "No committed records were found." } }
        @else { ol.records { @for it in &latest.records { (record(it)) } } }
    }
}

fn record(record: &RecordExcerpt) -> Markup {
    let time = jiff::Timestamp::from_millisecond(record.timestamp).ok();
    html! {
        li {
            p.note {
                span { "partition " b { (record.partition) } }
                span { "offset " b { (record.offset) } }
                @if let Some(time) = time.filter(|_| record.timestamp >= 0) {
                    time { (format!("{time:.3}")) }
                }
            }
            dl {
                @if let Some(key) = &record.key { dt { "key" } dd.key-bytes { (bytes(Some(key))) } }
                dt { "value" }
                dd.value { (bytes(record.value.as_ref())) }
                @for (key, value) in &record.headers {
                    dt { "header" }
                    dd.header { (bytes(Some(key))) ": " (bytes(value.as_ref())) }
                }
                @if record.has_more_headers { dt { "header" } dd.note { "and more" } }
            }
        }
    }
}

fn bytes(excerpt: Option<&Excerpt>) -> Markup {
    let Some(Excerpt { bytes, full_length }) = excerpt else { return html! { i.note { "null" } } };
    html! {
        code dir="ltr" { (escaped(bytes)) }
        @if bytes.len() < *full_length { i.note { " … " (count(*full_length as u64)) " bytes in all" } }
        @if *full_length == 0 { i.note { "empty" } }
    }
}
