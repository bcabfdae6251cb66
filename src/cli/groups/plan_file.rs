//! The CSV file that `--export` prints and `--from-file` reads.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::cli::table::printable;
use crate::client::PartitionName;
use crate::client::groups::Offsets;

const BAD_LINES_LISTED: usize = 20;
const LINE_CHARS_SHOWN: usize = 100;

/// New offsets by group.
pub type Plan = BTreeMap<String, Offsets>;

/// Each offset with the number of the line that gave it.
type Rows<'a> = BTreeMap<(&'a str, PartitionName), (i64, usize)>;

pub fn format(plan: &Plan, names_groups: bool) -> Result<String> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    for (group, offsets) in plan {
        for ((topic, index), offset) in offsets {
            let fields = [group, topic, &index.to_string(), &offset.to_string()];
            csv.write_record(&fields[usize::from(!names_groups)..])?;
        }
    }
    Ok(String::from_utf8(csv.into_inner()?)?)
}

/// Fails unless every row is used. A row that names no group is for all of `groups`.
pub fn parse(text: &str, groups: &[String]) -> Result<Plan> {
    // The reader's positions count only LF, and begin at any blank lines before a row.
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader.has_headers(false).flexible(true).from_reader(text.as_bytes());
    let (mut rows, mut faults) = (Rows::new(), Vec::new());
    for record in reader.into_records() {
        let record = record?;
        let position = record.position().context("a row has no position")?;
        let rest = text.get(position.byte() as usize..).unwrap_or_default();
        let row = rest.trim_start_matches('\n');
        let number = position.line() as usize + rest.len() - row.len();
        if let Err(error) = add_row(&mut rows, record.iter().collect(), number, groups) {
            let shown = row.chars().take_while(|&c| c != '\n').take(LINE_CHARS_SHOWN);
            let shown = printable(&shown.collect::<String>());
            faults.push(format!("line {number} ({shown}): {error}"));
        }
    }
    if !faults.is_empty() {
        let more = faults.len().saturating_sub(BAD_LINES_LISTED);
        faults.truncate(BAD_LINES_LISTED);
        faults.extend((more > 0).then(|| format!("and {more} more")));
        bail!("{}", faults.join("\n"));
    }
    ensure!(!rows.is_empty(), "it holds no offsets");
    let mut plan = Plan::new();
    for ((group, partition), (offset, _)) in rows {
        plan.entry(group.to_owned()).or_default().insert(partition, offset);
    }
    Ok(plan)
}

fn add_row<'a>(
    rows: &mut Rows<'a>,
    mut fields: Vec<&str>,
    line: usize,
    groups: &'a [String],
) -> Result<()> {
    // Spreadsheets save empty rows and columns.
    while fields.pop_if(|field| field.trim().is_empty()).is_some() {}
    let (group, [topic, index, offset]) = match fields[..] {
        [] => return Ok(()),
        [topic, index, offset] => (None, [topic, index, offset].map(str::trim)),
        [group, topic, index, offset] => (Some(group), [topic, index, offset].map(str::trim)),
        _ => bail!(
            "it has {} field(s); write [group,]topic,partition,offset, separated by commas",
            fields.len()
        ),
    };
    let mut headings = [topic, index, offset].into_iter().zip(["topic", "partition", "offset"]);
    if headings.all(|(field, heading)| field.eq_ignore_ascii_case(heading)) {
        return Ok(());
    }
    let (index, offset) = (whole_number("partition", index)?, whole_number("offset", offset)?);
    ensure!(!topic.is_empty(), "it names no topic");
    let groups = match group {
        Some(name) => std::slice::from_ref(chosen_group(name, groups)?),
        None => groups,
    };
    for group in groups {
        let place = (&group[..], (topic.to_owned(), index));
        let (earlier, earlier_line) = *rows.entry(place).or_insert((offset, line));
        ensure!(earlier == offset, "line {earlier_line} gives this partition offset {earlier}");
    }
    Ok(())
}

fn whole_number<T: FromStr>(what: &str, field: &str) -> Result<T> {
    field.parse().map_err(|_| anyhow!("the {what} {field:?} is not a number; write only digits"))
}

/// A group's name may begin or end with a space.
fn chosen_group<'a>(name: &str, groups: &'a [String]) -> Result<&'a String> {
    let find = |name: &str| groups.iter().find(|group| *group == name);
    find(name).or_else(|| find(name.trim())).with_context(|| {
        format!("it is for group {name:?}; name that with --group, or remove the line")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(rows: &[(&str, i32, i64)]) -> Plan {
        let mut plan = Plan::new();
        for &(group, index, offset) in rows {
            plan.entry(group.into()).or_default().insert(("orders".into(), index), offset);
        }
        plan
    }

    fn refusal(text: &str) -> String {
        parse(text, &["g".into()]).unwrap_err().to_string()
    }

    #[test]
    fn the_way_a_file_was_saved_changes_nothing() {
        for text in [
            "orders,0,1200\norders,1,7\n",
            "orders,0,1200\r\n\r\norders,1,7",
            "orders,0,1200\rorders,1,7\r",
            "Topic,Partition,Offset\n\"orders\",\"0\",\"1200\"\n orders , 1 , 7 \n",
            "orders,0,1200,,\n,,,,\ng,orders,1,7,\norders,1,7\n",
        ] {
            let expected = plan(&[("g", 0, 1200), ("g", 1, 7)]);
            assert_eq!(parse(text, &["g".into()]).unwrap(), expected, "{text:?}");
        }
    }

    #[test]
    fn a_row_that_would_not_be_used_is_named() {
        for (row, cause) in [
            ("orders,0,\"1,200\"", "the offset \"1,200\" is not a number"),
            ("orders,0,1,200", "it is for group \"orders\""),
            ("orders,0,1.2E+03", "the offset \"1.2E+03\" is not a number"),
            ("orders,x,5", "the partition \"x\" is not a number"),
            ("orders;0;5", "it has 1 field(s)"),
            ("orders,0,", "it has 2 field(s)"),
            (",0,5", "it names no topic"),
            ("other,orders,0,5", "it is for group \"other\""),
            ("orders,1,8", "line 1 gives this partition offset 7"),
        ] {
            for end in ["\n", "\r\n", "\r"] {
                let error = refusal(&["orders,1,7", "", row, "orders,2,9"].join(end));
                assert!(error.starts_with(&format!("line 3 ({row}): {cause}")), "{error}");
            }
        }
        assert!(refusal("orders,0,\"5\norders,1,6\n").starts_with("line 1 "));
        assert_eq!(refusal("a\nb\n").lines().count(), 2);
        assert_eq!(refusal("\n"), "it holds no offsets");
    }

    #[test]
    fn an_export_reads_back_whatever_the_groups_are_called() {
        let groups = ["a,b", "say \"hi\"", "two\nlines", " a", "a"].map(String::from);
        let rows: Vec<_> = (0..).zip(&groups).map(|(at, group)| (&group[..], at, 5)).collect();
        assert_eq!(parse(&format(&plan(&rows), true).unwrap(), &groups).unwrap(), plan(&rows));
        assert_eq!(format(&plan(&[("g", 0, 5)]), false).unwrap(), "orders,0,5\n");
    }
}
