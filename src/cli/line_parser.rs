//! Turns a line of input into a record: headers, then key, then value, as the properties ask.

use anyhow::{Result, bail, ensure};

use super::tool::{Pair, Properties};
use crate::client::producer::{OwnedHeader, Record};

pub struct LineParser {
    parse_key: bool,
    key_separator: Vec<u8>,
    parse_headers: bool,
    headers_delimiter: Vec<u8>,
    headers_separator: Vec<u8>,
    headers_key_separator: Vec<u8>,
    ignore_error: bool,
    null_marker: Option<Vec<u8>>,
}

impl LineParser {
    pub fn new(pairs: &[Pair]) -> Result<Self> {
        let mut given = Properties::new("--property", pairs);
        let mut separator = |key, default| {
            let separator = given.separator(key, default);
            ensure!(!separator.is_empty(), "--property {key} cannot be empty");
            Ok(separator)
        };
        let parser = Self {
            key_separator: separator("key.separator", "\t")?,
            headers_delimiter: separator("headers.delimiter", "\t")?,
            headers_separator: separator("headers.separator", ",")?,
            headers_key_separator: separator("headers.key.separator", ":")?,
            parse_key: given.parse("parse.key")?.unwrap_or(false),
            parse_headers: given.parse("parse.headers")?.unwrap_or(false),
            ignore_error: given.parse("ignore.error")?.unwrap_or(false),
            null_marker: given.text("null.marker").map(String::into_bytes),
        };
        given.finish()?;
        ensure!(
            parser.headers_delimiter != parser.headers_separator
                && parser.headers_delimiter != parser.headers_key_separator
                && parser.headers_separator != parser.headers_key_separator,
            "headers.delimiter, headers.separator and headers.key.separator must all differ"
        );
        Ok(parser)
    }

    pub fn parse(&self, mut line: &[u8]) -> Result<Record> {
        let mut record = Record::default();
        if self.parse_headers
            && let Some(list) = self.cut(&mut line, &self.headers_delimiter, "headers.delimiter")?
            && self.null_marker.as_deref() != Some(list)
        {
            record.headers = self.headers(list)?;
        }
        if self.parse_key {
            let key = self.cut(&mut line, &self.key_separator, "key.separator")?;
            record.key = key.and_then(|key| self.field(key));
        }
        record.value = self.field(line);
        Ok(record)
    }

    fn headers(&self, mut list: &[u8]) -> Result<Vec<OwnedHeader>> {
        let mut headers = Vec::new();
        while !list.is_empty() {
            let mut header;
            (header, list) = split_once(list, &self.headers_separator).unwrap_or((list, &[]));
            let name =
                self.cut(&mut header, &self.headers_key_separator, "headers.key.separator")?;
            let (name, value) = name.map_or((header, None), |name| (name, self.field(header)));
            ensure!(str::from_utf8(name).is_ok(), "a header's name is not UTF-8");
            ensure!(self.null_marker.as_deref() != Some(name), "a header's name cannot be null");
            headers.push((name.to_vec(), value));
        }
        Ok(headers)
    }

    /// Takes what comes before `separator` off the front of `rest`.
    fn cut<'a>(
        &self,
        rest: &mut &'a [u8],
        separator: &[u8],
        key: &str,
    ) -> Result<Option<&'a [u8]>> {
        match split_once(rest, separator) {
            Some((front, back)) => {
                *rest = back;
                Ok(Some(front))
            }
            None if self.ignore_error => Ok(None),
            None => bail!(
                "it has no {key} ({:?}); --property ignore.error=true sends such lines anyway",
                String::from_utf8_lossy(separator)
            ),
        }
    }

    fn field(&self, text: &[u8]) -> Option<Vec<u8>> {
        (self.null_marker.as_deref() != Some(text)).then(|| text.to_vec())
    }
}

fn split_once<'a>(text: &'a [u8], separator: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let at = text.windows(separator.len()).position(|window| window == separator)?;
    Some((&text[..at], &text[at + separator.len()..]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::tool::pairs;

    fn parse(properties: &[&str], line: &[u8]) -> Result<Record> {
        LineParser::new(&pairs(properties))?.parse(line)
    }

    #[test]
    fn the_key_ends_at_the_first_separator() {
        let record = parse(&["parse.key=true", "key.separator=::"], b"k\xff::a::b").unwrap();
        assert_eq!((record.key.unwrap(), record.value.unwrap()), (b"k\xff".into(), b"a::b".into()));
    }

    #[test]
    fn the_null_marker_stands_for_keys_values_and_header_values() {
        let properties = ["parse.key=true", "parse.headers=true", "null.marker=NULL"];
        let record = parse(&properties, b"a:1,b:NULL\tNULL\tNULL").unwrap();
        let headers = vec![(b"a".into(), Some(b"1".into())), (b"b".into(), None)];
        assert_eq!(record, Record { headers, ..Record::default() });
    }

    #[test]
    fn a_missing_separator_is_an_error_unless_ignored() {
        let error = parse(&["parse.key=true"], b"v").unwrap_err();
        assert!(error.to_string().contains("no key.separator"), "{error}");
        let record = parse(&["parse.key=true", "ignore.error=true"], b"v").unwrap();
        assert_eq!((record.key, record.value), (None, Some(b"v".into())));
    }
}
