//! A line chart of the recent past. Only its lines are SVG, so its labels keep their size on any
//! screen.

use maud::{Markup, html};

use super::text::amount;
use crate::monitoring::history::STEP;

/// The drawing's width and height, before it is stretched.
const SIZE: f64 = 1000.0;
/// A chart spans at least this many steps, even just after the node has started.
const STEPS_MIN: usize = 60;

/// Its name and its values, the latest last. `None` leaves a gap.
pub type Line<'a> = (&'a str, Vec<Option<f64>>);

pub fn chart(title: &str, lines: &[Line<'_>]) -> Markup {
    let top = round_up(lines.iter().flat_map(|line| &line.1).flatten().fold(0.0, |a, b| b.max(a)));
    let steps = lines.iter().map(|line| line.1.len()).fold(STEPS_MIN, usize::max);
    let y = |value: f64| SIZE * (1.0 - value / top);
    let path = |values: &[Option<f64>]| {
        let mut is_drawing = false;
        let points = values.iter().zip(steps - values.len() + 1..).filter_map(|(value, step)| {
            let command =
                if std::mem::replace(&mut is_drawing, value.is_some()) { 'L' } else { 'M' };
            let x = SIZE * step as f64 / steps as f64;
            // The empty stroke shows a lone point.
            Some(format!("{command}{x:.0} {:.0}h0", y((*value)?)))
        });
        points.collect::<String>()
    };
    let levels = [top, top / 2.0, 0.0];
    html! {
        figure {
            figcaption {
                h2 { (title) }
                @for (at, (name, values)) in lines.iter().enumerate() {
                    span class={ "key line" (at) } {
                        (name) " " b { (values.last().copied().flatten().map_or("–".into(), amount)) }
                    }
                }
            }
            .levels { @for level in levels { span { (level) } } }
            svg viewBox={ "0 0 " (SIZE) " " (SIZE) } preserveAspectRatio="none" role="img"
                aria-label=(title) {
                @for level in levels { line x1="0" x2=(SIZE) y1=(y(level)) y2=(y(level)) {} }
                @for (at, (_, values)) in lines.iter().enumerate() {
                    path class={ "line" (at) } d=(path(values)) {}
                }
            }
            .times { span { (steps as u64 * STEP.as_secs()) " s ago" } span { "now" } }
        }
    }
}

/// To 1, 2 or 5 times a power of ten, and at least 1.
fn round_up(value: f64) -> f64 {
    let rounds = (0..18).flat_map(|power| [1.0, 2.0, 5.0].map(|first| first * 10f64.powi(power)));
    rounds.into_iter().find(|&round| round >= value).unwrap_or(value)
}
