//! How names, numbers and users' bytes are shown.

use std::fmt::Write;

use indicatif::HumanCount;
use maud::{Markup, html};

use super::Query;
use crate::client::health::Kind;
use crate::ids::NodeId;

const NAME_CHARS_MAX: usize = 120;
const NAMES_PER_CELL: usize = 5;

/// Text from a user, cut short, without control characters, and isolated so that right-to-left
/// text cannot reorder what is around it.
pub fn name(text: &str) -> Markup {
    let shown = text.chars().map(|c| if is_control(c) { char::REPLACEMENT_CHARACTER } else { c });
    let shown: String = shown.take(NAME_CHARS_MAX).collect();
    html! { bdi { (shown) @if text.chars().nth(NAME_CHARS_MAX).is_some() { "…" } } }
}

/// With the marks of direction, which can end an isolation and then reorder what follows it.
fn is_control(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A link to the page of a topic or a group.
pub fn link(route: &str, text: &str) -> Markup {
    html! { a href={ (route) (Query::default().with("name", text).link()) } { (name(text)) } }
}

/// Bytes as text, with escapes for all that is not UTF-8, is invisible or would reorder the rest.
pub fn escaped(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '\n' | '\t' => text.push(c),
                _ if c.is_ascii_control() => text.extend((c as u8).escape_ascii().map(char::from)),
                _ if is_control(c) => text.extend(c.escape_unicode()),
                _ => text.push(c),
            }
        }
        write!(text, "{}", chunk.invalid().escape_ascii()).expect("a string takes any text");
    }
    text
}

pub fn few(items: impl ExactSizeIterator<Item = Markup>) -> Markup {
    let more = items.len().saturating_sub(NAMES_PER_CELL);
    html! {
        @for (at, item) in items.take(NAMES_PER_CELL).enumerate() { @if at > 0 { ", " } (item) }
        @if more > 0 { span.note { " and " (count(more as u64)) " more" } }
    }
}

pub fn nodes(ids: &[NodeId]) -> String {
    ids.iter().map(NodeId::to_string).collect::<Vec<_>>().join(", ")
}

pub fn count(number: u64) -> String {
    HumanCount(number).to_string()
}

/// With three significant digits, or as a whole number if it has more. Zero has no decimals.
pub fn amount(number: f64) -> String {
    match number {
        0.0 | 99.95.. => count(number.round() as u64),
        9.995.. => format!("{number:.1}"),
        _ => format!("{number:.2}"),
    }
}

/// In the decimal unit that suits it.
pub fn bytes(number: f64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|(size, _)| number >= *size) {
        Some((size, unit)) => format!("{}\u{a0}{unit}", amount(number / size)),
        None => format!("{number:.0}\u{a0}B"),
    }
}

/// Orders the worst trouble first, and none last.
pub fn rank(trouble: Option<Kind>) -> (bool, Option<Kind>) {
    (trouble.is_none(), trouble)
}

pub fn condition_name(trouble: Option<Kind>) -> &'static str {
    trouble.map_or("healthy", Kind::name)
}

pub fn condition(trouble: Option<Kind>) -> Markup {
    judged(trouble.is_none(), condition_name(trouble))
}

pub fn judged(is_good: bool, text: &str) -> Markup {
    html! { span class=(if is_good { "good" } else { "bad" }) { (text) } }
}

/// A row of large figures, each under its label.
pub fn figures(figures: &[(&str, String)]) -> Markup {
    html! { dl.figures { @for (label, value) in figures { div { dt { (label) } dd { (value) } } } } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_are_not_plain_text_are_escaped() {
        let bytes = ["é\n\0\x1b\u{85}\u{202e}<".as_bytes(), b"\xff\xc3"].concat();
        assert_eq!(escaped(&bytes), "é\n\\x00\\x1b\\u{85}\\u{202e}<\\xff\\xc3");
    }

    #[test]
    fn amounts_keep_three_digits() {
        let shown = [0.0, 0.126, 9.996, 99.96, 1234567.8].map(amount);
        assert_eq!(shown, ["0", "0.13", "10.0", "100", "1,234,568"]);
    }
}
