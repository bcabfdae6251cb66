import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.IntegerDeserializer;
import org.apache.kafka.common.serialization.IntegerSerializer;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;

/**
 * Times a record each millisecond through a Streams application that copies a topic at
 * exactly_once_v2, from when it was due until a read_committed consumer has it. Arguments: BOOTSTRAP
 * INPUT OUTPUT STATE_DIR WARMUP_SECONDS SECONDS. Both topics must be new.
 */
public final class StreamsLatency {
  private static final long INTERVAL_NS = 1_000_000;
  private static final Duration PATIENCE = Duration.ofSeconds(60);

  private StreamsLatency() {}

  public static void main(String[] args) throws InterruptedException {
    var skipped = 1000 * Integer.parseInt(args[4]);
    var count = skipped + 1000 * Integer.parseInt(args[5]);
    try (var streams = copier(args[0], args[1], args[2], args[3])) {
      streams.start();
      var deadline = System.nanoTime() + PATIENCE.toNanos();
      while (streams.state() != KafkaStreams.State.RUNNING) {
        check(System.nanoTime() < deadline, "the application does not start");
        Thread.sleep(10);
      }
      var latencies = Arrays.copyOfRange(measure(args[0], args[1], args[2], count), skipped, count);
      Arrays.sort(latencies);
      var p50 = latencies[latencies.length / 2] / 1e6;
      var p99 = latencies[latencies.length * 99 / 100] / 1e6;
      System.out.printf(Locale.ROOT, "{\"p50\": %.3f, \"p99\": %.3f}%n", p50, p99);
    }
  }

  private static KafkaStreams copier(String servers, String input, String output, String state) {
    var settings = new Properties();
    settings.put("bootstrap.servers", servers);
    settings.put("application.id", output);
    settings.put("state.dir", state);
    settings.put("processing.guarantee", "exactly_once_v2");
    var builder = new StreamsBuilder();
    builder.stream(input, Consumed.with(Serdes.Integer(), Serdes.Integer())).to(output);
    return new KafkaStreams(builder.build(), settings);
  }

  /** Each record's latency in nanoseconds, by its number. */
  private static long[] measure(String servers, String input, String output, int count) {
    Map<String, Object> writing = Map.of("bootstrap.servers", servers, "linger.ms", 0);
    Map<String, Object> reading =
        Map.of(
            "bootstrap.servers", servers,
            "isolation.level", "read_committed",
            "auto.offset.reset", "earliest");
    var in = new IntegerDeserializer();
    var out = new IntegerSerializer();
    var timer = Executors.newSingleThreadScheduledExecutor();
    try (var producer = new KafkaProducer<>(writing, out, out);
        var consumer = new KafkaConsumer<>(reading, in, in)) {
      List<TopicPartition> partitions =
          consumer.partitionsFor(output).stream()
              .map(it -> new TopicPartition(output, it.partition()))
              .toList();
      consumer.assign(partitions);
      var sent = new AtomicInteger();
      Runnable send =
          () -> {
            var number = sent.getAndIncrement();
            if (number < count) {
              producer.send(new ProducerRecord<>(input, number, number));
            }
          };
      var latencies = new long[count];
      var start = System.nanoTime();
      var deadline = start + count * INTERVAL_NS + PATIENCE.toNanos();
      timer.scheduleAtFixedRate(send, 0, INTERVAL_NS, TimeUnit.NANOSECONDS);
      for (var read = 0; read < count; ) {
        check(System.nanoTime() < deadline, "records are missing");
        for (var record : consumer.poll(Duration.ofMillis(100))) {
          check(latencies[record.value()] == 0, "a record came twice");
          latencies[record.value()] = System.nanoTime() - start - record.value() * INTERVAL_NS;
          read++;
        }
      }
      return latencies;
    } finally {
      timer.shutdownNow();
    }
  }

  private static void check(boolean holds, String problem) {
    if (!holds) {
      throw new IllegalStateException(problem);
    }
  }
}
