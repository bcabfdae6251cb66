//! Splits input into lines where Kafka's console producer does: at LF, CRLF and CR.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, ensure};
use encoding_rs::{Encoding, UTF_8};

pub const BUFFER_BYTES: usize = 64 << 10;

pub struct LineReader<R> {
    input: BufReader<R>,
    is_first_line: bool,
    /// The last line ended in a CR, and what follows has not been read: it may be slow to come.
    is_after_cr: bool,
}

fn line_end(bytes: &[u8]) -> Option<usize> {
    memchr::memchr2(b'\n', b'\r', bytes)
}

impl<R: Read> LineReader<R> {
    pub fn new(input: R) -> Self {
        let input = BufReader::with_capacity(BUFFER_BYTES, input);
        Self { input, is_first_line: true, is_after_cr: false }
    }

    /// The next line without its ending, which the last may lack. A line of more than `bytes_max`
    /// may come back incomplete, but still longer than that.
    pub fn next_line(&mut self, bytes_max: usize) -> Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        let mut is_ended = false;
        while !is_ended && line.len() <= bytes_max.saturating_add("\u{feff}".len()) {
            if self.input.fill_buf().context("cannot read standard input")?.is_empty() {
                break;
            }
            self.skip_lf_of_crlf();
            let buffer = self.input.buffer();
            let length = line_end(buffer).unwrap_or(buffer.len());
            line.extend_from_slice(&buffer[..length]);
            is_ended = length < buffer.len();
            self.is_after_cr = buffer.get(length) == Some(&b'\r');
            self.input.consume(length + usize::from(is_ended));
        }
        self.skip_lf_of_crlf();
        if std::mem::take(&mut self.is_first_line)
            && let Some((encoding, mark_bytes)) = Encoding::for_bom(&line)
        {
            ensure!(encoding == UTF_8, "standard input is {}; save it as UTF-8", encoding.name());
            line.drain(..mark_bytes);
        }
        Ok((is_ended || !line.is_empty()).then_some(line))
    }

    /// Whether the next line can be had without waiting for input.
    pub fn has_whole_line(&self) -> bool {
        line_end(self.input.buffer()).is_some()
    }

    fn skip_lf_of_crlf(&mut self) {
        if let Some(&next) = self.input.buffer().first()
            && std::mem::take(&mut self.is_after_cr)
        {
            self.input.consume(usize::from(next == b'\n'));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(input: impl Read) -> Vec<Vec<u8>> {
        let mut reader = LineReader::new(input);
        std::iter::from_fn(|| reader.next_line(4).unwrap()).collect()
    }

    #[test]
    fn lines_lose_only_their_ending_and_a_byte_order_mark_however_they_arrive() {
        let input = b"\xef\xbb\xbfabcd\r\n\n\xff\rb\r\r\nlast";
        for cut in 0..input.len() {
            let (front, back) = input.split_at(cut);
            assert_eq!(lines(front.chain(back)), [&b"abcd"[..], b"", b"\xff", b"b", b"", b"last"]);
        }
        assert_eq!(lines(b"a\r".chain(&b"\n"[..])), [b"a"]);
    }

    #[test]
    fn an_endless_line_is_not_read_to_its_end() {
        assert!(LineReader::new(std::io::repeat(b'a')).next_line(4).unwrap().unwrap().len() > 4);
    }

    #[test]
    fn utf_16_is_refused() {
        let error = LineReader::new(&b"\xff\xfea\0\n\0"[..]).next_line(4).unwrap_err();
        assert_eq!(error.to_string(), "standard input is UTF-16LE; save it as UTF-8");
    }
}
