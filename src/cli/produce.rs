//! `corelane produce`: sends each line of standard input as a record.

use std::io::{self, IsTerminal, Read};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::line_parser::LineParser;
use super::line_reader::{BUFFER_BYTES, LineReader};
use super::tool::{self, Bootstrap, Pair, Properties, PropertiesFile, parse_pair};
use crate::client::producer::{Acks, Producer, Record, Settings};
use crate::wire::records::Codec;

/// Input is read ahead in chunks while a round is in flight. One flush takes all that are ready.
const CHUNKS_AHEAD: usize = 256;
/// A chunk is what one read brings, but at most this many lines, since each takes memory of its own.
const CHUNK_LINES_MAX: usize = 1024;
/// How many ranges of lines an error lists.
const RANGES_LISTED: usize = 20;
/// As in Kafka's producer.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_PARTITIONER: &str = "org.apache.kafka.clients.producer.internals.DefaultPartitioner";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    bootstrap: Bootstrap,
    /// The topic to write to
    #[arg(long, value_name = "NAME")]
    topic: String,
    /// How to read a line: parse.key, key.separator, parse.headers, headers.delimiter,
    /// headers.separator, headers.key.separator, null.marker, ignore.error
    #[arg(long, visible_alias = "reader-property", value_name = "KEY=VALUE")]
    #[arg(value_parser = parse_pair)]
    property: Vec<Pair>,
    /// A file of --property settings. The flag wins over the file
    #[arg(long, value_name = "FILE", value_parser = PropertiesFile::read)]
    reader_config: Option<PropertiesFile>,
    /// A client setting: acks, compression.type, enable.idempotence, batch.size,
    /// max.request.size, request.timeout.ms, delivery.timeout.ms, client.id, transactional.id,
    /// transaction.timeout.ms
    #[arg(long, visible_alias = "command-property", value_name = "KEY=VALUE")]
    #[arg(value_parser = parse_pair)]
    producer_property: Vec<Pair>,
    /// Who must have a record before it counts as sent: 0, 1 (the leader), or all [default: all]
    #[arg(long, value_name = "ACKS", allow_negative_numbers = true, value_parser = parse_acks)]
    request_required_acks: Option<Acks>,
    /// none, gzip, snappy, lz4 or zstd; gzip if the flag stands alone
    #[arg(long, value_name = "CODEC", num_args = 0..=1, default_missing_value = "gzip")]
    #[arg(value_parser = parse_codec)]
    compression_codec: Option<Codec>,
    /// The most bytes in a batch of several records [default: 262144]
    #[arg(long, value_name = "BYTES")]
    batch_size: Option<u32>,
    /// How long a broker may take to answer [default: 30000]
    #[arg(long, value_name = "MS", value_parser = parse_millis)]
    request_timeout_ms: Option<Duration>,
    /// Wait for each line's acknowledgement before sending the next
    #[arg(long)]
    sync: bool,
    /// Write the whole input as one transaction of this id, which commits when the input ends
    #[arg(long, value_name = "ID")]
    transactional_id: Option<String>,
}

struct Options {
    settings: Settings,
    client_id: String,
    /// Its id and its timeout.
    transaction: Option<(String, Duration)>,
}

fn parse_acks(text: &str) -> Result<Acks, &'static str> {
    match text {
        "0" => Ok(Acks::None),
        "1" => Ok(Acks::Leader),
        "all" | "-1" => Ok(Acks::All),
        _ => Err("choose 0, 1 or all"),
    }
}

fn parse_codec(text: &str) -> Result<Codec, &'static str> {
    let codec = Codec::ALL.into_iter().find(|codec| codec.name() == text);
    codec.ok_or("choose none, gzip, snappy, lz4 or zstd")
}

fn parse_millis(text: &str) -> Result<Duration, &'static str> {
    match text.parse::<i32>() {
        Ok(millis @ 1..) => Ok(Duration::from_millis(millis as u64)),
        _ => Err("give a positive number of milliseconds"),
    }
}

impl Args {
    /// A flag wins over its property.
    fn options(&self) -> Result<Options> {
        let mut given = Properties::new("--producer-property", &self.producer_property)
            .over(&self.bootstrap.command_config);
        for (key, harmless, why) in [
            ("partitioner.class", DEFAULT_PARTITIONER, tool::NO_JAVA),
            ("partitioner.ignore.keys", "false", "a record's key always chooses its partition"),
            ("interceptor.classes", "", tool::NO_JAVA),
        ] {
            self.bootstrap.refuse(key, harmless, why)?;
        }
        let default = Settings::default();
        let acks = self.request_required_acks.or(given.parse_with("acks", parse_acks)?);
        let codec = self.compression_codec.or(given.parse_with("compression.type", parse_codec)?);
        let idempotent = given.parse("enable.idempotence")?;
        let batch_bytes = self.batch_size.or(given.parse("batch.size")?);
        let request_bytes = given.parse::<u32>("max.request.size")?;
        let request_timeout = given.parse_with("request.timeout.ms", parse_millis)?;
        let delivery_timeout = given.parse_with("delivery.timeout.ms", parse_millis)?;
        let client_id = given.text("client.id").unwrap_or_else(|| "corelane-produce".to_owned());
        let in_file = given.text("transactional.id").filter(|id| !id.is_empty());
        let timeout = given.parse_with("transaction.timeout.ms", parse_millis)?;
        let id = self.transactional_id.clone().or(in_file);
        let transaction = id.map(|id| (id, timeout.unwrap_or(TRANSACTION_TIMEOUT)));
        given.finish()?;
        let delivery_timeout = delivery_timeout.unwrap_or(default.delivery_timeout);
        let settings = Settings {
            acks: acks.unwrap_or(default.acks),
            idempotent: idempotent.unwrap_or(default.idempotent),
            codec: codec.unwrap_or(default.codec),
            batch_bytes: batch_bytes.map_or(default.batch_bytes, |bytes| bytes as usize),
            request_bytes: request_bytes.map_or(default.request_bytes, |bytes| bytes as usize),
            request_timeout: (self.request_timeout_ms.or(request_timeout))
                .unwrap_or(default.request_timeout.min(delivery_timeout)),
            delivery_timeout,
        };
        ensure!(
            idempotent != Some(true) || settings.acks == Acks::All,
            "enable.idempotence=true needs acks=all"
        );
        ensure!(
            transaction.is_none() || (settings.idempotent && settings.acks == Acks::All),
            "a transaction needs acks=all and enable.idempotence=true"
        );
        ensure!(self.transactional_id.as_deref() != Some(""), "--transactional-id needs a name");
        Ok(Options { settings, client_id, transaction })
    }
}

pub fn run(args: Args) -> Result<()> {
    let parser = LineParser::new(&PropertiesFile::under(&args.reader_config, &args.property))?;
    let Options { settings, client_id, transaction } = args.options()?;
    let mut client = args.bootstrap.connect_as(&client_id)?;
    let line_bytes_max = settings.request_bytes;
    let mut producer = Producer::new(&mut client, &args.topic, settings)?;
    if io::stdin().is_terminal() {
        tool::note(format_args!("Each line is sent to {}. End with Ctrl-D.", args.topic));
    }
    let chunks = read_ahead(parser, line_bytes_max);
    let Some((id, timeout)) = transaction else { return send(&mut producer, chunks, args.sync) };
    producer.begin_transaction(&id, timeout.as_millis() as i32)?;
    if let Err(error) = send(&mut producer, chunks, args.sync) {
        // If this fails too, the transaction's timeout aborts it.
        let _ = producer.end_transaction(false);
        bail!("{error:#}\nThe transaction is aborted, so no line is committed.");
    }
    producer.end_transaction(true).with_context(|| {
        format!(
            "the commit was not confirmed, and may have taken effect; before you send the input \
             again, run `corelane transactions describe --transactional-id {id}`"
        )
    })
}

fn send(producer: &mut Producer, chunks: Receiver<Vec<Result<Record>>>, sync: bool) -> Result<()> {
    let mut lines_queued = 0;
    // There is no linger: a lone line goes at once, and batches form while a flush is under way.
    while let Ok(first) = chunks.recv() {
        let ready = std::iter::once(first).chain(chunks.try_iter().take(CHUNKS_AHEAD));
        let mut timestamp = tool::now_ms();
        for record in ready.flatten() {
            let tag = lines_queued + 1;
            match record {
                Ok(record) => producer.push(Record { tag, timestamp, ..record }),
                Err(error) => {
                    flush(producer, lines_queued)?;
                    bail!("stopped at line {tag}, with all lines before it sent: {error:#}");
                }
            }
            lines_queued = tag;
            if sync {
                flush(producer, lines_queued)?;
                timestamp = tool::now_ms();
            }
        }
        flush(producer, lines_queued)?;
    }
    Ok(())
}

fn flush(producer: &mut Producer, lines_queued: u64) -> Result<()> {
    producer.flush().map_err(|error| {
        anyhow!(
            "{error}\nLines not acknowledged: {}. Nothing after line {lines_queued} was sent.",
            ranges(&producer.unacknowledged())
        )
    })
}

/// Ascending numbers, as in "3, 5-9".
fn ranges(numbers: &[u64]) -> String {
    let mut runs = numbers.chunk_by(|a, b| a + 1 == *b);
    let listed = runs.by_ref().take(RANGES_LISTED).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let listed = listed.collect::<Vec<_>>().join(", ");
    match runs.map(<[u64]>::len).sum::<usize>() {
        0 => listed,
        more => format!("{listed} and {more} later ones"),
    }
}

/// Reads and parses standard input on another thread, up to its end or the first error.
fn read_ahead(parser: LineParser, line_bytes_max: usize) -> Receiver<Vec<Result<Record>>> {
    let (sender, chunks) = mpsc::sync_channel(CHUNKS_AHEAD);
    thread::spawn(move || {
        let mut input = LineReader::new(io::stdin().lock());
        let mut chunk = Vec::new();
        while let Some(line) = read_line(&mut input, line_bytes_max).transpose() {
            // A line of many reads takes a place for each, which bounds the bytes that wait.
            for _ in 0..line.as_ref().map_or(0, |line| line.len() / BUFFER_BYTES) {
                let _ = sender.send(std::mem::take(&mut chunk));
            }
            let record = line.and_then(|line| parser.parse(&line));
            let failed = record.is_err();
            chunk.push(record);
            // Without another whole line in the buffer, the next read may block for long.
            if !failed && chunk.len() < CHUNK_LINES_MAX && input.has_whole_line() {
                continue;
            }
            if sender.send(std::mem::take(&mut chunk)).is_err() || failed {
                return;
            }
        }
    });
    chunks
}

fn read_line(input: &mut LineReader<impl Read>, bytes_max: usize) -> Result<Option<Vec<u8>>> {
    let line = input.next_line(bytes_max)?;
    ensure!(
        line.as_ref().is_none_or(|line| line.len() <= bytes_max),
        "it is longer than {bytes_max} bytes; raise --producer-property max.request.size, and the \
         topic's max.message.bytes"
    );
    Ok(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_line_is_refused_rather_than_cut() {
        let mut input = LineReader::new(&b"1234\r\n12345\n"[..]);
        assert_eq!(read_line(&mut input, 4).unwrap().unwrap(), b"1234");
        assert!(read_line(&mut input, 4).is_err());
    }

    #[test]
    fn neighbouring_lines_are_listed_as_a_range() {
        assert_eq!(ranges(&[3, 5, 6, 7, 9, 10]), "3, 5-7, 9-10");
    }
}
