//! The regular expressions that users write, which as in Java match only a whole name.

use regex_lite::{Regex, RegexBuilder};

/// The default of `regex-lite`.
const COMPILED_BYTES_MAX: usize = 10 << 20;

pub fn whole_name_pattern(text: &str) -> Result<Regex, regex_lite::Error> {
    whole_name_pattern_within(text, COMPILED_BYTES_MAX)
}

/// Fails if the compiled form would take more than `bytes`.
pub fn whole_name_pattern_within(text: &str, bytes: usize) -> Result<Regex, regex_lite::Error> {
    let compile = |text: &str| RegexBuilder::new(text).size_limit(bytes).build();
    // Checked alone first, so that a stray parenthesis cannot undo the anchors.
    compile(text).and_then(|_| compile(&format!("^(?:{text})$")))
}
