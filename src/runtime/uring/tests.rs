//! The poller and the ring, in each of the ways that a shard waits.
//!
//! Nothing ticks here, so a wake-up that is lost makes its test hang.

use std::cell::Cell;
use std::future::poll_fn;
use std::io::{self, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_lite::future::{pending, poll_once, yield_now};
use futures_util::future::join_all;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::OFlags;

use super::ring::{Ring, Watch};
use super::stream::{RETRY_PAUSE, Stream};
use super::tasks::{self, TURN_TIME_MAX, wake_next_turn};
use crate::runtime::Doorbell as _;
use crate::runtime::linux::doorbell::{Doorbell, add_to};
use crate::runtime::linux::timer::{self, sleep_until};
use crate::runtime::linux::write_layout::WriteLayout;

const MOMENT: Duration = Duration::from_millis(2);

fn as_a_shard(doorbell: Arc<Doorbell>, spin: Duration, test: impl AsyncFnOnce(Rc<Ring>)) {
    let cores = crate::config::allowed_cores();
    super::run((cores[fastrand::usize(..cores.len())], 0), doorbell, spin, test).unwrap();
}

fn spawn<T: 'static>(task: impl Future<Output = T> + 'static) -> glommio::Task<T> {
    tasks::spawn(Box::pin(task))
}

async fn next_turn() {
    let mut has_waited = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        wake_next_turn(cx);
        Poll::Pending
    })
    .await;
}

fn connected(ring: &Rc<Ring>) -> (Stream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let theirs = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (Stream::new(ring, listener.accept().unwrap().0), theirs)
}

/// Runs `test` on a shard that sleeps at once, and on one that spins first.
fn however_it_waits(test: impl AsyncFn(Rc<Ring>, Arc<Doorbell>) + Sync) {
    for spin in [Duration::ZERO, MOMENT / 50] {
        let doorbell = Arc::<Doorbell>::default();
        let shard =
            || as_a_shard(doorbell.clone(), spin, async |ring| test(ring, doorbell.clone()).await);
        thread::scope(|scope| scope.spawn(shard).join().unwrap());
    }
}

async fn read_byte(stream: &mut Stream) -> u8 {
    let mut bytes = [0; 2];
    assert_eq!(poll_fn(|cx| stream.poll_read(cx, &mut bytes)).await.unwrap(), 1);
    bytes[0]
}

#[test]
fn a_timer_rings_on_time_though_the_shard_has_slept_for_a_later_one() {
    however_it_waits(async |ring, _| {
        let mut late = sleep_until(Instant::now() + Duration::from_secs(86_400));
        assert!(poll_once(&mut late).await.is_none());
        ring.helpers.run(|| ()).await;
        for _ in 0..3 {
            let deadline = Instant::now() + MOMENT;
            sleep_until(deadline).await;
            assert!(Instant::now() >= deadline);
        }
        drop(late);
        assert_eq!(timer::next_deadline(), None);
    });
}

#[test]
fn no_ring_of_the_doorbell_is_missed() {
    however_it_waits(async |_, doorbell| {
        let ((send, letters), (answer, answers)) = (channel(), channel());
        let bell = doorbell.clone();
        let writer = thread::spawn(move || {
            for number in 0..2000 {
                send.send(number).unwrap();
                bell.ring();
                assert_eq!(answers.recv(), Ok(number));
            }
        });
        poll_fn(|cx| {
            doorbell.answer(cx);
            let last = letters.try_iter().inspect(|&it| answer.send(it).unwrap()).last();
            if last == Some(1999) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        writer.join().unwrap();
    });
}

#[test]
fn sockets_and_helper_threads_take_turns() {
    however_it_waits(async |ring, _| {
        let (mut own, mut theirs) = connected(&ring);
        thread::spawn(move || io::copy(&mut theirs.try_clone()?, &mut theirs));
        for byte in 0..=u8::MAX {
            let sent = [ring.helpers.run(move || byte).await];
            poll_fn(|cx| own.poll_write(cx, &[IoSlice::new(&sent)])).await.unwrap();
            assert_eq!(read_byte(&mut own).await, byte);
        }
    });
}

#[test]
fn a_full_socket_takes_more_once_it_is_read() {
    however_it_waits(async |ring, _| {
        let ((mut own, mut theirs), chunk) = (connected(&ring), vec![7; 1 << 20]);
        let mut write = async || poll_fn(|cx| own.poll_write(cx, &[IoSlice::new(&chunk)])).await;
        let mut sent = 0;
        while let Some(count) = poll_once(write()).await {
            sent += count.unwrap();
        }
        let reader = thread::spawn(move || io::copy(&mut theirs, &mut io::sink()).unwrap());
        while sent < 32 << 20 {
            sent += write().await.unwrap();
        }
        drop(own);
        assert_eq!(ring.helpers.run(|| reader.join().unwrap()).await, sent as u64);
    });
}

#[test]
fn a_peer_that_neither_sends_nor_reads_is_not_called_on_without_pause() {
    however_it_waits(async |ring, _| {
        let ((mut own, mut theirs), chunk) = (connected(&ring), vec![7; 1 << 20]);
        theirs.shutdown(std::net::Shutdown::Write).unwrap();
        let (started, mut refusals) = (Instant::now(), 0);
        poll_fn(|cx| {
            while own.poll_write(cx, &[IoSlice::new(&chunk)]).map(Result::unwrap).is_ready() {}
            refusals += 1;
            if refusals < 10 { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
        assert!(started.elapsed() >= RETRY_PAUSE);
        thread::spawn(move || io::copy(&mut theirs, &mut io::sink()));
        assert!(poll_fn(|cx| own.poll_write(cx, &[IoSlice::new(&chunk)])).await.unwrap() > 0);
    });
}

#[test]
fn a_socket_that_is_dropped_while_it_is_watched_is_closed() {
    however_it_waits(async |ring, _| {
        for is_in_kernel in [false, true] {
            let (mut own, mut theirs) = connected(&ring);
            assert!(poll_once(read_byte(&mut own)).await.is_none());
            if is_in_kernel {
                next_turn().await;
            }
            drop(own);
            assert_eq!(ring.helpers.run(move || theirs.read(&mut [0])).await.unwrap(), 0);
        }
    });
}

#[test]
fn more_watches_than_the_ring_holds_all_fire() {
    however_it_waits(async |ring, _| {
        let (signal, fired) = (eventfd(0, EventfdFlags::CLOEXEC).unwrap(), Cell::new(0));
        let watch = async || {
            let mut watch = Watch::for_reading(&ring);
            watch.arm(signal.as_fd());
            poll_fn(|cx| watch.poll(cx)).await;
            fired.set(fired.get() + 1);
        };
        let mut all = pin!(join_all((0..3000).map(|_| watch())));
        for _ in 0..3 {
            assert!(poll_once(&mut all).await.is_none());
            next_turn().await;
        }
        add_to(signal.as_fd());
        all.await;
        assert_eq!(fired.get(), 3000);
    });
}

#[test]
fn a_task_that_never_rests_keeps_no_socket_waiting() {
    thread_local!(static PASSES: Cell<usize> = const { Cell::new(0) });
    however_it_waits(async |ring, _| {
        let restless = spawn(async {
            loop {
                thread::sleep(TURN_TIME_MAX);
                PASSES.set(PASSES.get() + 1);
                yield_now().await;
            }
        });
        let (mut own, mut theirs) = connected(&ring);
        assert!(poll_once(read_byte(&mut own)).await.is_none());
        theirs.write_all(&[9]).unwrap();
        assert_eq!(read_byte(&mut own).await, 9);
        assert!(PASSES.get() < 20, "{} passes", PASSES.get());
        restless.cancel().await;
    });
}

/// glommio can fall asleep for good each time that it takes over, so it never may.
#[test]
fn glommio_does_not_take_over_however_long_the_thread_is_held_up() {
    however_it_waits(async |ring, _| {
        for _ in 0..2 {
            ring.helpers.run(|| ()).await;
            thread::sleep(Duration::from_millis(120));
            next_turn().await;
        }
        // It counts a pass when that ends.
        assert_eq!(glommio::executor().executor_stats().tasks_executed(), 0);
    });
}

#[test]
fn a_task_hears_that_another_has_been_cancelled() {
    however_it_waits(async |_, _| {
        let (held, released) = futures_channel::oneshot::channel::<()>();
        let holder = spawn(async move { (pending::<()>().await, held) });
        next_turn().await;
        drop(holder);
        assert!(released.await.is_err());
    });
}

#[test]
#[cfg(debug_assertions)]
fn another_thread_that_wakes_a_task_panics() {
    as_a_shard(Arc::default(), Duration::ZERO, async |_| {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        waker.wake_by_ref();
        let panic = thread::scope(|it| it.spawn(|| waker.wake_by_ref()).join()).unwrap_err();
        assert!(panic.downcast::<&str>().unwrap().contains("outside its shard"));
    });
}

#[test]
fn a_write_that_the_kernel_takes_in_parts_arrives_whole() {
    let (mut reader, writer) = io::pipe().unwrap();
    rustix::fs::fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    let contents: Bytes = (0..1 << 20).map(|at| (at % 251) as u8).collect();
    let reading = thread::spawn(move || {
        let mut read = Vec::new();
        io::copy(&mut reader, &mut read).map(|_| read)
    });
    as_a_shard(Arc::default(), Duration::ZERO, async |ring| {
        let layout = WriteLayout::of_parts(vec![contents.clone()], glommio::allocate_dma_buffer);
        ring.write(Rc::new(writer), 0, layout).await.unwrap();
    });
    assert!(reading.join().unwrap().unwrap() == contents);
}
