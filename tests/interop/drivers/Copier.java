import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** The Java copier, which also runs on older clients. ../clients.py describes its arguments. */
public final class Copier {
  private Copier() {}

  public static void main(String[] args) {
    var name = args[1];
    Map<String, Object> reading =
        Map.of(
            "bootstrap.servers", args[0],
            "group.id", name,
            "auto.offset.reset", "earliest",
            "enable.auto.commit", false,
            "max.poll.records", 20);
    Map<String, Object> writing = Map.of("bootstrap.servers", args[0], "transactional.id", name);
    var in = new StringDeserializer();
    var out = new StringSerializer();
    try (var stop = new StopSignal();
        var consumer = new KafkaConsumer<>(reading, in, in);
        var producer = new KafkaProducer<>(writing, out, out)) {
      producer.initTransactions();
      consumer.subscribe(List.of("source"));
      var count = 0;
      while (!stop.hasCome()) {
        var records = consumer.poll(Duration.ofMillis(100));
        if (records.isEmpty()) {
          continue;
        }
        for (var commits : count++ % 4 == 0 ? List.of(false, true) : List.of(true)) {
          producer.beginTransaction();
          var next = new HashMap<TopicPartition, OffsetAndMetadata>();
          for (var it : records) {
            producer.send(new ProducerRecord<>(name, it.key(), it.value()));
            next.put(
                new TopicPartition(it.topic(), it.partition()),
                new OffsetAndMetadata(it.offset() + 1));
          }
          producer.sendOffsetsToTransaction(next, consumer.groupMetadata());
          if (commits) {
            producer.commitTransaction();
          } else {
            producer.flush();
            producer.abortTransaction();
          }
        }
      }
    }
  }
}
