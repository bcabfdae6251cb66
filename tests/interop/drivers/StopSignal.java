import java.util.concurrent.CompletableFuture;

/** Notices SIGTERM, and keeps the JVM alive until it is closed. */
final class StopSignal implements AutoCloseable {
  private final CompletableFuture<Void> signalled = new CompletableFuture<>();
  private final CompletableFuture<Void> closed = new CompletableFuture<>();

  StopSignal() {
    Runtime.getRuntime().addShutdownHook(new Thread(this::holdExit));
  }

  private void holdExit() {
    signalled.complete(null);
    closed.join();
  }

  boolean hasCome() {
    return signalled.isDone();
  }

  void await() {
    signalled.join();
  }

  @Override
  public void close() {
    closed.complete(null);
  }
}
