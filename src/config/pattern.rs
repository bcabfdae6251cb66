//! The regular expressions that users write, which as in Java match only a whole name.

use regex_lite::Regex;

pub fn whole_name_pattern(text: &str) -> Result<Regex, regex_lite::Error> {
    // Checked alone first, so that a stray parenthesis cannot undo the anchors.
    Regex::new(text).and_then(|_| Regex::new(&format!("^(?:{text})$")))
}
