//! A line chart of the recent past, as inline SVG.

use maud::{Markup, html};

use super::history::STEP;

const WIDTH: f64 = 600.0;
const HEIGHT: f64 = 150.0;
/// Room for the labels of the axes.
const LEFT: f64 = 44.0;
const MARGIN: f64 = 20.0;
/// A chart spans at least this many steps, even just after the node has started.
const STEPS_MIN: usize = 60;

/// Its name and its values, the latest last. `None` leaves a gap.
pub(super) type Line<'a> = (&'a str, Vec<Option<f64>>);

pub(super) fn chart(title: &str, lines: &[Line<'_>]) -> Markup {
    let top = round_up(lines.iter().flat_map(|line| &line.1).flatten().fold(0.0, |a, b| b.max(a)));
    let steps = lines.iter().map(|line| line.1.len()).fold(STEPS_MIN, usize::max);
    let y = |value: f64| MARGIN / 2.0 + HEIGHT * (1.0 - value / top);
    let path = |values: &[Option<f64>]| {
        let mut is_drawing = false;
        let points = values.iter().zip(steps - values.len() + 1..).filter_map(|(value, step)| {
            let command =
                if std::mem::replace(&mut is_drawing, value.is_some()) { 'L' } else { 'M' };
            let x = LEFT + WIDTH * step as f64 / steps as f64;
            // The empty stroke shows a lone point.
            Some(format!("{command}{x:.1} {:.1}h0", y((*value)?)))
        });
        points.collect::<String>()
    };
    let (right, bottom) = (LEFT + WIDTH, HEIGHT + 1.5 * MARGIN);
    html! {
        figure {
            figcaption {
                b { (title) }
                @for (at, (name, values)) in lines.iter().enumerate() {
                    span class={ "key line" (at) } {
                        (name) " "
                        (values.last().copied().flatten().map_or("–".into(), |v| format!("{v:.2}")))
                    }
                }
            }
            svg viewBox={ "0 0 " (right + 2.0) " " (bottom) } role="img" aria-label=(title) {
                @for value in [0.0, top / 2.0, top] {
                    line x1=(LEFT) x2=(right) y1=(y(value)) y2=(y(value)) {}
                    text x=(LEFT - 6.0) y=(y(value) + 4.0) text-anchor="end" { (value) }
                }
                text x=(LEFT) y=(bottom - 3.0) { (steps as u64 * STEP.as_secs()) " s ago" }
                text x=(right) y=(bottom - 3.0) text-anchor="end" { "now" }
                @for (at, (_, values)) in lines.iter().enumerate() {
                    path class={ "line" (at) } d=(path(values)) {}
                }
            }
        }
    }
}

/// To 1, 2 or 5 times a power of ten, and at least 1.
fn round_up(value: f64) -> f64 {
    let rounds = (0..18).flat_map(|power| [1.0, 2.0, 5.0].map(|first| first * 10f64.powi(power)));
    rounds.into_iter().find(|&round| round >= value).unwrap_or(value)
}
