import java.util.List;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.CloseOptions;
import org.apache.kafka.streams.CloseOptions.GroupMembershipOperation;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Materialized;

/**
 * Counts the words of "lines" into "counts" until SIGTERM. Arguments: BOOTSTRAP STATE_DIR
 * [GUARANTEE].
 */
public final class WordCount {
  private WordCount() {}

  public static void main(String[] args) {
    var settings = new Properties();
    settings.put("application.id", "wordcount");
    settings.put("bootstrap.servers", args[0]);
    settings.put("state.dir", args[1]);
    settings.put("default.key.serde", Serdes.StringSerde.class);
    settings.put("default.value.serde", Serdes.StringSerde.class);
    settings.put("processing.guarantee", args.length > 2 ? args[2] : "at_least_once");
    // Both are 30 s by default.
    settings.put("commit.interval.ms", 500);
    settings.put("repartition.purge.interval.ms", 500);

    var builder = new StreamsBuilder();
    builder
        .<String, String>stream("lines")
        .flatMapValues(line -> List.of(line.split(" ")))
        .groupBy((key, word) -> word)
        .count(Materialized.as("store"))
        .toStream()
        .mapValues(count -> count.toString())
        .to("counts");

    try (var stop = new StopSignal();
        var streams = new KafkaStreams(builder.build(), settings)) {
      streams.start();
      stop.await();
      // Or the next run would wait for this one's session to expire.
      streams.close(CloseOptions.groupMembershipOperation(GroupMembershipOperation.LEAVE_GROUP));
    }
  }
}
