//! Rows, printed in aligned columns or as JSON.

use anyhow::Result;
use serde_json::{Map, Value};

use crate::cli::tool;

pub struct Table {
    headings: Vec<&'static str>,
    rows: Vec<Vec<Value>>,
}

/// Escapes control characters, so that a name chosen by a client cannot move the cursor or start a
/// line.
pub fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

fn cell(value: &Value) -> String {
    let text = match value {
        Value::Null => String::new(),
        Value::String(text) => printable(text),
        Value::Array(items) => tool::commas(items),
        Value::Object(topics) => {
            let each =
                topics.iter().map(|(topic, items)| format!("{}:{}", printable(topic), cell(items)));
            each.collect::<Vec<_>>().join(";")
        }
        other => other.to_string(),
    };
    if text.is_empty() { "-".to_owned() } else { text }
}

impl Table {
    pub fn new(headings: &[&'static str]) -> Self {
        Self { headings: headings.to_vec(), rows: Vec::new() }
    }

    /// Takes an array. Cells beyond the last heading are left out.
    pub fn push(&mut self, row: Value) {
        let Value::Array(mut cells) = row else { panic!("a row is an array") };
        cells.truncate(self.headings.len());
        self.rows.push(cells);
    }

    /// Puts the rows with the largest number in this column first, and those without one last.
    pub fn sort_descending(&mut self, heading: &str) {
        let at = self.headings.iter().position(|it| *it == heading).expect("it has that column");
        self.rows.sort_by_key(|row| std::cmp::Reverse(row[at].as_i64()));
    }

    pub fn print(&self, as_json: bool) -> Result<()> {
        if as_json { tool::print_json(&self.json()) } else { tool::print(&self.text()) }
    }

    fn json(&self) -> Value {
        let key = |heading: &&str| heading.trim_start_matches('#').to_lowercase().replace('-', "_");
        let object = |row: &Vec<Value>| {
            self.headings.iter().map(key).zip(row.clone()).collect::<Map<_, _>>()
        };
        self.rows.iter().map(object).collect()
    }

    pub fn text(&self) -> String {
        if self.rows.is_empty() {
            return String::new();
        }
        let mut lines = vec![self.headings.iter().map(|&heading| heading.to_owned()).collect()];
        lines.extend(self.rows.iter().map(|row| row.iter().map(cell).collect::<Vec<_>>()));
        let width =
            |at: usize| lines.iter().map(|line| line[at].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..self.headings.len()).map(width).collect();
        let align = |line: &Vec<String>| {
            let cells = line.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
            cells.collect::<String>().trim_end().to_owned() + "\n"
        };
        lines.iter().map(align).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn columns_line_up_and_a_name_stays_on_its_line() {
        let mut table = Table::new(&["GROUP", "#MEMBERS", "NEW-ASSIGNMENT"]);
        table.push(json!(["a\nb-long", null, {"t": [0, 1], "u": [2]}]));
        assert_eq!(
            table.text(),
            "GROUP      #MEMBERS  NEW-ASSIGNMENT\na\\nb-long  -         t:0,1;u:2\n"
        );
        let row = json!({"group": "a\nb-long", "members": null, "new_assignment": {"t": [0, 1], "u": [2]}});
        assert_eq!(table.json(), json!([row]));
    }
}
