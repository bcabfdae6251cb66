import java.time.Duration;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Copies "source" to "copy" in small transactions until SIGTERM. It aborts every fourth and then
 * repeats it, and aborts one whenever it has nothing to copy. Any error ends it. Argument:
 * BOOTSTRAP.
 */
public final class Copier {
  private Copier() {}

  public static void main(String[] args) {
    Map<String, Object> reading =
        Map.of(
            "bootstrap.servers", args[0],
            "group.id", "copier",
            "auto.offset.reset", "earliest",
            "enable.auto.commit", false,
            "max.poll.records", 20);
    Map<String, Object> writing =
        Map.of("bootstrap.servers", args[0], "transactional.id", "copier");
    var in = new StringDeserializer();
    var out = new StringSerializer();
    try (var stop = new StopSignal();
        var consumer = new KafkaConsumer<>(reading, in, in);
        var producer = new KafkaProducer<>(writing, out, out)) {
      producer.initTransactions();
      consumer.subscribe(List.of("source"));
      for (var count = 0; !stop.hasCome(); count++) {
        var records = consumer.poll(Duration.ofMillis(50));
        if (records.isEmpty()) {
          producer.beginTransaction();
          producer.send(new ProducerRecord<>("copy", "idle", "aborted"));
          producer.flush();
          producer.abortTransaction();
          continue;
        }
        for (var commits : count % 4 == 0 ? List.of(false, true) : List.of(true)) {
          producer.beginTransaction();
          records.forEach(it -> producer.send(new ProducerRecord<>("copy", it.key(), it.value())));
          producer.sendOffsetsToTransaction(records.nextOffsets(), consumer.groupMetadata());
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
