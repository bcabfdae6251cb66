// The KafkaJS driver. ../../clients.py describes its arguments and output.

import { Console } from "node:console";
import { once } from "node:events";
import { text } from "node:stream/consumers";

import zstd from "@bokuweb/zstd-wasm";
import kafkajs from "kafkajs";
// @ts-expect-error: it comes without types.
import snappy from "kafkajs-snappy";
import lz4 from "lz4-napi";

/** @typedef {(bytes: Buffer) => Uint8Array | Promise<Uint8Array>} Transform */
/** @typedef {(kafka: kafkajs.Kafka, topic: string, settings: Record<string, string>) => Promise<void>} Action */

const { CompressionCodecs, CompressionTypes, Kafka } = kafkajs;
const { GZIP, LZ4, None, Snappy, ZSTD } = CompressionTypes;
/** @type {Record<string, kafkajs.CompressionTypes>} */
const CODECS = { none: None, gzip: GZIP, snappy: Snappy, lz4: LZ4, zstd: ZSTD };
const SETTINGS = ["auto.offset.reset", "compression.type", "group.id"];

/**
 * KafkaJS has only gzip built in.
 * @param {Transform} compress
 * @param {Transform} decompress
 */
const codecOf = (compress, decompress) => () => ({
  compress: async (/** @type {{ buffer: Buffer }} */ encoder) =>
    Buffer.from(await compress(encoder.buffer)),
  decompress: async (/** @type {Buffer} */ bytes) => Buffer.from(await decompress(bytes)),
});
await zstd.init();
CompressionCodecs[Snappy] = snappy;
CompressionCodecs[LZ4] = codecOf(lz4.compressFrame, lz4.decompressFrame);
CompressionCodecs[ZSTD] = codecOf(zstd.compress, zstd.decompress);

// KafkaJS logs to the console, and standard output is for the records.
globalThis.console = new Console(process.stderr);

/** @type {(line: string, separator: string) => [string, string]} */
function cut(line, separator) {
  const at = line.indexOf(separator);
  return [line.slice(0, at), line.slice(at + 1)];
}

/** @type {Action} */
async function produce(kafka, topic, settings) {
  const lines = (await text(process.stdin)).split("\n").filter(Boolean);
  const messages = lines.map((line) => cut(line, ":")).map(([key, value]) => ({ key, value }));
  const compression = CODECS[settings["compression.type"] ?? "none"];
  const producer = kafka.producer();
  await producer.connect();
  await producer.send({ topic, messages, compression });
  await producer.disconnect();
}

/** @type {Action} */
async function consume(kafka, topic, settings) {
  const stopped = once(process, "SIGTERM");
  const consumer = kafka.consumer({ groupId: settings["group.id"] });
  await consumer.connect();
  await consumer.subscribe({ topic, fromBeginning: settings["auto.offset.reset"] === "earliest" });
  await consumer.run({
    eachMessage: async ({ partition, message: { offset, key, value } }) => {
      process.stdout.write(`${partition} ${offset} ${key}:${value ?? "NULL"}\n`);
    },
  });
  await stopped;
  await consumer.disconnect();
}

const [action, bootstrap, topic, ...pairs] = process.argv.slice(2);
const settings = Object.fromEntries(pairs.map((pair) => cut(pair, "=")));
const unknown = Object.keys(settings).find((key) => !SETTINGS.includes(key));
if (unknown) {
  throw new Error(`this driver cannot set ${unknown}`);
}
/** @type {Record<string, Action>} */
const actions = { produce, consume };
await actions[action](new Kafka({ brokers: bootstrap.split(",") }), topic, settings);
