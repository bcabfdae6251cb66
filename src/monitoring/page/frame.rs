//! What surrounds every page: the node's name, the menu and the cluster's health.

use maud::{DOCTYPE, Markup, html};

use super::text::{condition, judged};
use super::{Content, Context};
use crate::client::health::Verdict;
use crate::monitoring::Phase;

const REFRESH_SECONDS: u32 = 2;
const MENU: [(&str, &str); 4] =
    [("Overview", "./"), ("Topics", "topics"), ("Groups", "groups"), ("Traffic", "traffic")];

pub fn render(cx: &Context, content: &Content) -> Markup {
    let (me, Verdict { problems, warnings, .. }) = (cx.config.node_id, &cx.health.verdict);
    let is_paused = cx.query.has("paused");
    let pause = match is_paused {
        true => ("Resume", cx.query.clone().without("paused")),
        false => ("Pause", cx.query.clone().with("paused", "")),
    };
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (content.title) " · Corelane node " (me) }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="page.css";
                script type="module" src="page.js" {}
                // A reload would clear a form, and the records that it has brought.
                @if !is_paused && !content.has_form {
                    noscript { meta http-equiv="refresh" content=(REFRESH_SECONDS); }
                }
            }
            body data-refresh-seconds=(REFRESH_SECONDS) data-starting[cx.phase == Phase::Starting] {
                header #top {
                    h1 { "Corelane " span.note { "node " (me) } }
                    span #verdict {
                        @match cx.health.unreadiness {
                            Some(reason) => span.bad { "not ready: " (reason) },
                            None if problems.is_empty() && !warnings.is_empty() => {
                                (judged(true, "healthy, with a warning"))
                            }
                            None => (condition(problems.first().map(|problem| problem.kind))),
                        }
                    }
                    nav {
                        @for (name, route) in MENU {
                            a href=(route) aria-current=[(name == content.menu).then_some("page")] { (name) }
                        }
                    }
                    a #pause href=(pause.1.link()) { (pause.0) }
                }
                p #stale role="alert" data-keep {}
                main #main {
                    @if !problems.is_empty() {
                        ul #problems { @for problem in problems { li { (problem.text) } } }
                    }
                    @if !warnings.is_empty() {
                        ul #warnings { @for warning in warnings { li { (warning) } } }
                    }
                    (content.body)
                }
                footer.note { "Corelane " (env!("CARGO_PKG_VERSION")) }
            }
        }
    }
}
