import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.Properties;
import java.util.concurrent.Future;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** The kafka-clients driver. ../clients.py describes its arguments and output. */
public final class Driver {
  private Driver() {}

  public static void main(String[] args) throws Exception {
    var settings = new Properties();
    settings.put("bootstrap.servers", args[1]);
    for (var setting : List.of(args).subList(3, args.length)) {
      var pair = setting.split("=", 2);
      settings.put(pair[0], pair[1]);
    }
    if (args[0].equals("produce")) {
      produce(args[2], settings);
    } else if (args[0].equals("share")) {
      share(args[2], settings);
    } else {
      consume(args[2], settings);
    }
  }

  private static void produce(String topic, Properties settings) throws Exception {
    var text = new StringSerializer();
    try (var producer = new KafkaProducer<>(settings, text, text)) {
      var isTransactional = settings.containsKey("transactional.id");
      if (isTransactional) {
        producer.initTransactions();
        producer.beginTransaction();
      }
      var sent = new ArrayList<Future<RecordMetadata>>();
      var input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
      for (var line : input.lines().toList()) {
        var pair = line.split(":", 2);
        sent.add(producer.send(new ProducerRecord<>(topic, pair[0], pair[1])));
      }
      for (var acknowledgement : sent) {
        acknowledgement.get();
      }
      if (isTransactional) {
        producer.commitTransaction();
      }
    }
  }

  private static void consume(String topic, Properties settings) {
    var text = new StringDeserializer();
    try (var stop = new StopSignal();
        var consumer = new KafkaConsumer<>(settings, text, text)) {
      consumer.subscribe(List.of(topic));
      while (!stop.hasCome()) {
        print(consumer.poll(Duration.ofMillis(200)));
      }
    }
  }

  private static void share(String topic, Properties settings) {
    var text = new StringDeserializer();
    try (var stop = new StopSignal();
        var consumer = new KafkaShareConsumer<>(settings, text, text)) {
      consumer.subscribe(List.of(topic));
      while (!stop.hasCome()) {
        print(consumer.poll(Duration.ofMillis(200)));
      }
    }
  }

  private static void print(ConsumerRecords<String, String> records) {
    for (var read : records) {
      var line = read.key() + ":" + Objects.requireNonNullElse(read.value(), "NULL");
      System.out.println(read.partition() + " " + read.offset() + " " + line);
    }
  }
}
