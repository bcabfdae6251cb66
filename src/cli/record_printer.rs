//! Prints a record as a line, with its fields in the order of Kafka's console consumer.

use std::io::{self, Write};

use anyhow::Result;

use super::tool::{Pair, Properties};
use crate::client::consumer::Consumed;

#[derive(Clone, Copy)]
enum Field {
    Timestamp,
    Partition,
    Offset,
    Epoch,
    Headers,
    Key,
    Value,
}

const FIELDS: [(&str, Field); 7] = [
    ("print.timestamp", Field::Timestamp),
    ("print.partition", Field::Partition),
    ("print.offset", Field::Offset),
    ("print.epoch", Field::Epoch),
    ("print.headers", Field::Headers),
    ("print.key", Field::Key),
    ("print.value", Field::Value),
];

pub struct RecordPrinter {
    fields: Vec<Field>,
    field_separator: Vec<u8>,
    line_separator: Vec<u8>,
    headers_separator: Vec<u8>,
    null_literal: Vec<u8>,
}

impl RecordPrinter {
    pub fn new(pairs: &[Pair]) -> Result<Self> {
        let mut given = Properties::new("--property", pairs);
        let mut fields = Vec::new();
        for (key, field) in FIELDS {
            if given.parse(key)?.unwrap_or(matches!(field, Field::Value)) {
                fields.push(field);
            }
        }
        let printer = Self {
            fields,
            field_separator: given.separator("key.separator", "\t"),
            line_separator: given.separator("line.separator", "\n"),
            headers_separator: given.separator("headers.separator", ","),
            null_literal: given.text("null.literal").unwrap_or_else(|| "null".into()).into_bytes(),
        };
        given.finish().map(|()| printer)
    }

    pub fn print(&self, out: &mut impl Write, consumed: &Consumed<'_>) -> io::Result<()> {
        let Consumed { partition, batch, record } = consumed;
        for (position, field) in self.fields.iter().enumerate() {
            if position > 0 {
                out.write_all(&self.field_separator)?;
            }
            match field {
                Field::Timestamp if batch.has_log_append_time() => {
                    write!(out, "LogAppendTime:{}", batch.max_timestamp())
                }
                Field::Timestamp => write!(out, "CreateTime:{}", record.timestamp),
                Field::Partition => write!(out, "Partition:{partition}"),
                Field::Offset => write!(out, "Offset:{}", record.offset),
                Field::Epoch => write!(out, "Epoch:{}", batch.leader_epoch()),
                Field::Headers => self.print_headers(out, consumed),
                Field::Key => out.write_all(record.key.unwrap_or(&self.null_literal)),
                Field::Value => out.write_all(record.value.unwrap_or(&self.null_literal)),
            }?;
        }
        out.write_all(&self.line_separator)
    }

    fn print_headers(&self, out: &mut impl Write, consumed: &Consumed<'_>) -> io::Result<()> {
        let headers: Vec<_> = (consumed.record.headers.clone())
            .map(|header| [header.key, b":", header.value.unwrap_or(&self.null_literal)].concat())
            .collect();
        if headers.is_empty() {
            return out.write_all(b"NO_HEADERS");
        }
        out.write_all(&headers.join(&self.headers_separator[..]))
    }
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow;

    use super::*;
    use crate::cli::tool::pairs;
    use crate::wire::batch::BatchHeader;
    use crate::wire::records::{BatchBuilder, Codec, Header, for_each_record};

    #[test]
    fn fields_come_in_a_fixed_order() {
        let headers = [Header { key: b"a", value: Some(b"1") }, Header { key: b"b", value: None }];
        let bytes = BatchBuilder::new(Codec::None)
            .push(5, Some(b"k"), Some(b"v"), &headers)
            .push(6, None, None, &[])
            .finish();
        let wanted = ["key", "offset", "headers", "partition", "timestamp"];
        let mut properties = pairs(&["key.separator=|"]);
        properties.extend(wanted.map(|field| (format!("print.{field}"), "true".to_owned())));
        let printer = RecordPrinter::new(&properties).unwrap();
        let mut out = Vec::new();
        let batch = BatchHeader::peek(&bytes).unwrap();
        for_each_record(&bytes, |record| {
            printer.print(&mut out, &Consumed { partition: 2, batch, record }).unwrap();
            ControlFlow::Continue(())
        })
        .unwrap();
        assert_eq!(
            String::from_utf8(out).unwrap(),
            "CreateTime:5|Partition:2|Offset:0|a:1,b:null|k|v\n\
             CreateTime:6|Partition:2|Offset:1|NO_HEADERS|null|null\n"
        );
    }
}
