//! What every `Runtime` must do. `runtime_tests!` runs these on one implementation.
//!
//! Nothing ticks here, so a wake-up that is lost makes its test hang.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::net::TcpListener;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use corelane::config::NodeConfig;
use corelane::log::{BLOCK_BYTES, Mode};
use corelane::runtime::{
    Doorbell, Listener, Native, Runtime, RuntimeExt, ShardThread, Stream, TaskKind, Timer,
};
use futures_lite::future::{poll_once, yield_now, zip};

const MOMENT: Duration = Duration::from_millis(2);
const LONG: Duration = Duration::from_secs(600);

/// One shard's runtime, with what a node would give it.
pub struct Fixture<R: Runtime> {
    pub runtime: R,
    pub doorbell: Arc<R::Doorbell>,
    pub listener: R::Listener,
    /// Where `listener` listens.
    pub host: String,
    pub port: u16,
    /// It exists and is empty.
    pub directory: PathBuf,
}

/// Defines the module `$name` with a test for each case. `$run` takes an
/// `impl AsyncFnOnce(Fixture<R>) + Send + 'static`, and runs it to its end.
macro_rules! runtime_tests {
    ($name:ident, $run:expr) => {
        $crate::runtimes::runtime_tests!($name, $run;
            timers_ring_in_order_and_never_early
            a_task_starts_after_its_spawner_has_let_go
            a_cancelled_task_is_dropped_and_never_polled_again
            no_ring_of_the_doorbell_is_missed
            a_task_that_runs_in_every_turn_starves_no_socket_or_timer
            bytes_arrive_in_order_through_a_full_socket
            a_connection_keeps_its_bytes_when_it_is_detached
            what_was_sent_before_the_end_can_still_be_read
            a_connection_to_no_listener_is_refused
            files_return_what_was_written
            directories_are_made_listed_renamed_in_and_removed
        );
    };
    ($name:ident, $run:expr; $($case:ident)*) => {
        mod $name {
            use super::*;
            $(
                #[test]
                fn $case() {
                    ($run)($crate::runtimes::$case);
                }
            )*
        }
    };
}
pub(crate) use runtime_tests;

runtime_tests!(io_uring, |test| on_native("io_uring", test));
runtime_tests!(portable, |test| on_native("portable", test));

fn on_native(backend: &str, test: impl AsyncFnOnce(Fixture<Native>) + Send + 'static) {
    let config = NodeConfig::from_pairs(&[("io.backend", backend)]).unwrap();
    let (doorbell, scratch) = (Arc::default(), tempfile::tempdir().unwrap());
    let (_, mut threads) = ShardThread::start_all(&config, &[Arc::clone(&doorbell)]).unwrap();
    let (directory, (passed, has_passed)) = (scratch.path().to_owned(), mpsc::channel());
    let main = async move |runtime: Native| {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let (host, port) = ("127.0.0.1".into(), socket.local_addr().unwrap().port());
        let listener = runtime.listen(socket).unwrap();
        test(Fixture { runtime, doorbell, listener, host, port, directory }).await;
        passed.send(()).unwrap();
    };
    threads.remove(0).run(|disk| disk, main);
    has_passed.recv().expect("the test's thread panicked");
}

#[test]
fn a_long_poll_is_charged_to_the_kind_of_task_that_spawned_it() {
    for backend in ["io_uring", "portable"] {
        on_native(backend, async |Fixture { runtime, .. }: Fixture<Native>| {
            let spawner = runtime.clone();
            let parent = async move { spawner.spawn_task(async { thread::sleep(MOMENT) }).await };
            TaskKind::Cleanup.scope(|| runtime.spawn_task(parent)).await;
            let (times, cleanup) = (runtime.poll_times(), TaskKind::Cleanup as usize);
            assert!(times.longest[cleanup] >= MOMENT && times.long_polls[cleanup] > 0);
            assert_eq!(times.longest[TaskKind::Tick as usize], Duration::ZERO);
        });
    }
}

#[test]
fn other_tasks_run_between_slow_steps_of_a_walk() {
    for backend in ["io_uring", "portable"] {
        on_native(backend, async |Fixture { runtime, .. }: Fixture<Native>| {
            let (others, mut seen) = (Rc::new(Cell::new(0)), Vec::new());
            let step = |_| {
                seen.push(others.get());
                let others = others.clone();
                runtime.spawn(Box::pin(async move { others.update(|count| count + 1) }));
                thread::sleep(MOMENT);
                seen.len() < 4
            };
            runtime.in_slices(step).await;
            assert_eq!(seen, [0, 1, 2, 3]);
        });
    }
}

impl<R: Runtime> Fixture<R> {
    /// The caller's end and the listener's.
    async fn connection(&mut self) -> (R::Stream, R::Stream) {
        let accept = poll_fn(|cx| self.listener.poll_accept(cx));
        let (accepted, own) = zip(accept, self.runtime.connect(&self.host, self.port, LONG)).await;
        let (socket, peer) = accepted.unwrap();
        let accepted = self.runtime.attach(socket).unwrap();
        assert_eq!(accepted.peer(), Some(peer));
        (own.unwrap(), accepted)
    }
}

async fn write(stream: &mut impl Stream, bytes: &[u8]) -> io::Result<usize> {
    let (first, second) = bytes.split_at(bytes.len() / 2);
    poll_fn(|cx| stream.poll_write(cx, &[IoSlice::new(first), IoSlice::new(second)])).await
}

async fn write_all(stream: &mut impl Stream, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        bytes = &bytes[write(stream, bytes).await.unwrap()..];
    }
}

/// Stops early at the end of the stream.
async fn read(stream: &mut impl Stream, len: usize) -> Vec<u8> {
    let (mut bytes, mut filled) = (vec![0; len], 0);
    while filled < len {
        match poll_fn(|cx| stream.poll_read(cx, &mut bytes[filled..])).await.unwrap() {
            0 => break,
            count => filled += count,
        }
    }
    bytes.truncate(filled);
    bytes
}

fn pattern(len: usize) -> Bytes {
    (0..len).map(|at| (at % 251) as u8).collect()
}

pub async fn timers_ring_in_order_and_never_early<R: Runtime>(fixture: Fixture<R>) {
    let runtime = &fixture.runtime;
    assert!(poll_once(runtime.sleep_until(runtime.now())).await.is_some());
    // The runtime goes to sleep for this one before the earlier ones are set.
    let mut late = runtime.sleep(LONG);
    assert!(poll_once(&mut late).await.is_none());
    runtime.run_blocking(|| ()).await;
    let mut timers = [1, 2, 3].map(|count| runtime.sleep(count * MOMENT));
    for timer in &mut timers {
        (&mut *timer).await;
        assert!(runtime.now() >= timer.deadline());
    }
    assert!(poll_once(&mut late).await.is_none());
}

pub async fn a_task_starts_after_its_spawner_has_let_go<R: Runtime>(fixture: Fixture<R>) {
    let state = Rc::new(RefCell::new(1));
    let task = {
        let (mut borrowed, state) = (state.borrow_mut(), state.clone());
        let task = fixture.runtime.spawn_task(async move { state.take() });
        *borrowed += 1;
        task
    };
    assert_eq!(task.await, 2);
}

pub async fn a_cancelled_task_is_dropped_and_never_polled_again<R: Runtime>(fixture: Fixture<R>) {
    let (held, released) = futures_channel::oneshot::channel::<()>();
    let (wake, woken) = futures_channel::oneshot::channel::<()>();
    let task = fixture.runtime.spawn_task(async move {
        woken.await.unwrap();
        held.send(()).unwrap();
    });
    fixture.runtime.next_turn().await;
    wake.send(()).unwrap();
    drop(task);
    assert!(released.await.is_err());
}

pub async fn no_ring_of_the_doorbell_is_missed<R: Runtime>(fixture: Fixture<R>) {
    let Fixture { runtime, doorbell, .. } = fixture;
    let posted = Arc::new(AtomicUsize::new(0));
    for round in 1..=500 {
        let (bell, count, own) = (doorbell.clone(), posted.clone(), runtime.clone());
        let post = move || (count.fetch_add(1, SeqCst), bell.ring());
        // From another thread and from the shard's own, in turn.
        let _poster = runtime.spawn_task(async move {
            if round % 2 == 0 { own.run_blocking(post).await } else { post() }
        });
        poll_fn(|cx| {
            doorbell.answer(cx);
            if posted.load(SeqCst) == round { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

pub async fn a_task_that_runs_in_every_turn_starves_no_socket_or_timer<R: Runtime>(
    mut fixture: Fixture<R>,
) {
    let (runtime, turns) = (fixture.runtime.clone(), Rc::new(Cell::new(0)));
    let counted = turns.clone();
    let _restless = fixture.runtime.spawn_task(async move {
        loop {
            counted.set(counted.get() + 1);
            yield_now().await;
            runtime.next_turn().await;
        }
    });
    let (mut own, mut theirs) = fixture.connection().await;
    let send = async {
        fixture.runtime.sleep(MOMENT).await;
        write_all(&mut theirs, b"news").await;
    };
    assert_eq!(zip(read(&mut own, 4), send).await.0, b"news");
    assert!(turns.get() > 0);
}

pub async fn bytes_arrive_in_order_through_a_full_socket<R: Runtime>(mut fixture: Fixture<R>) {
    let ((mut own, mut theirs), chunk) = (fixture.connection().await, pattern(1 << 20));
    let (empty_room, mut sent) = (own.send_room(), Vec::new());
    while let Some(count) = poll_once(write(&mut own, &chunk)).await {
        sent.extend_from_slice(&chunk[..count.unwrap()]);
    }
    assert!(own.send_room() < empty_room);
    let len = sent.len() + 4 * chunk.len();
    let reader = fixture.runtime.spawn_task(async move { read(&mut theirs, len).await });
    for _ in 0..4 {
        write_all(&mut own, &chunk).await;
        sent.extend_from_slice(&chunk);
    }
    assert!(reader.await == sent);
}

pub async fn a_connection_keeps_its_bytes_when_it_is_detached<R: Runtime>(mut fixture: Fixture<R>) {
    let (mut own, mut theirs) = fixture.connection().await;
    write_all(&mut own, b"hello").await;
    while theirs.unread_bytes() < 5 {
        fixture.runtime.sleep(MOMENT).await;
    }
    assert_eq!(read(&mut theirs, 2).await, b"he");
    let socket = theirs.detach();
    let mut theirs = fixture.runtime.attach(fixture.runtime.run_blocking(|| socket).await).unwrap();
    assert_eq!(read(&mut theirs, 3).await, b"llo");
    assert_eq!(zip(read(&mut theirs, 1), write_all(&mut own, b"!")).await.0, b"!");
}

pub async fn what_was_sent_before_the_end_can_still_be_read<R: Runtime>(mut fixture: Fixture<R>) {
    let (mut own, mut theirs) = fixture.connection().await;
    assert!(poll_once(read(&mut own, 1)).await.is_none());
    write_all(&mut own, b"last").await;
    drop(own);
    assert_eq!(read(&mut theirs, 9).await, b"last");

    let (mut own, mut theirs) = fixture.connection().await;
    write_all(&mut own, b"last").await;
    while theirs.unread_bytes() < 4 {
        fixture.runtime.sleep(MOMENT).await;
    }
    theirs.shut_down();
    assert_eq!(read(&mut theirs, 9).await, b"last");
    assert_eq!(read(&mut own, 1).await, b"");
    assert!(write(&mut theirs, b"more").await.is_err());
}

pub async fn a_connection_to_no_listener_is_refused<R: Runtime>(mut fixture: Fixture<R>) {
    // The local port of a connection is this test's own, and nothing listens there.
    let (_own, theirs) = fixture.connection().await;
    let attempt = fixture.runtime.connect(&fixture.host, theirs.peer().unwrap().port(), LONG);
    assert_eq!(attempt.await.err().map(|error| error.kind()), Some(ErrorKind::ConnectionRefused));
}

pub async fn files_return_what_was_written<R: Runtime>(fixture: Fixture<R>) {
    let (runtime, path) = (&fixture.runtime, fixture.directory.join("file"));
    let (disk, contents) = (runtime.disk(), pattern(2 * BLOCK_BYTES + 5));
    let missing = disk.open(&path, Mode::Read).await.err().map(|error| error.kind());
    assert_eq!(missing, Some(ErrorKind::NotFound));
    for mode in [Mode::Write, Mode::WriteThrough] {
        let file = disk.open(&path, mode).await.unwrap();
        file.clone().set_len(0).await.unwrap();
        let parts =
            vec![contents.slice(BLOCK_BYTES..BLOCK_BYTES + 9), contents.slice(BLOCK_BYTES + 9..)];
        let rest = file.clone().write_parts(BLOCK_BYTES as u64, parts);
        let fill = &mut |block: &mut [u8]| block.copy_from_slice(&contents[..BLOCK_BYTES]);
        let (first, rest) = zip(file.clone().write(0, BLOCK_BYTES, fill), rest).await;
        first.and(rest).and(file.clone().sync().await).unwrap();
        assert!(runtime.is_disk_idle());

        let reader = disk.open(&path, Mode::Read).await.unwrap();
        let padded = [&contents[3..], &[0; BLOCK_BYTES - 5]].concat();
        assert!(reader.clone().read(3, 1 << 20).await.unwrap() == padded);
        file.set_len(100).await.unwrap();
        assert_eq!(reader.read(90, 20).await.unwrap(), contents[90..100]);
    }
}

pub async fn directories_are_made_listed_renamed_in_and_removed<R: Runtime>(fixture: Fixture<R>) {
    let (disk, topic) = (fixture.runtime.disk(), fixture.directory.join("topic"));
    disk.create_dir(&topic).await.unwrap();
    assert_eq!(disk.create_dir(&topic).await.unwrap_err().kind(), ErrorKind::AlreadyExists);
    let file = disk.open(&topic.join("draft"), Mode::Write).await.unwrap();
    file.write_parts(0, vec![pattern(1)]).await.unwrap();
    disk.rename(&topic.join("draft"), &topic.join("segment")).await.unwrap();
    disk.sync_dir(&topic).await.unwrap();
    assert_eq!(disk.list(&topic).await.unwrap(), [("segment".into(), BLOCK_BYTES as u64)]);
    for _ in 0..2 {
        disk.remove(&topic).await.unwrap();
    }
    assert_eq!(disk.list(&fixture.directory).await.unwrap(), []);
}
