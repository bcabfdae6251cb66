//! The real disk, on both backends. `tests/engine/runtimes.rs` has what every runtime must do.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{MaybeDone, maybe_done};

use super::{Native, ShardThread, recover};
use crate::config::NodeConfig;
use crate::log::{BLOCK_BYTES, Mode};
use crate::runtime::{Runtime, RuntimeExt};

/// Gives `test` a path where no file is yet.
fn on_each_backend(test: impl AsyncFn(Native, PathBuf) + Clone + Send + 'static) {
    for backend in ["io_uring", "portable"] {
        let config = NodeConfig::from_pairs(&[("io.backend", backend)]).unwrap();
        let (_, mut threads) = ShardThread::start_all(&config, &[Arc::default()]).unwrap();
        let (directory, (passed, has_passed)) = (tempfile::tempdir().unwrap(), mpsc::channel());
        let (test, path) = (test.clone(), directory.path().join("file"));
        let main = async move |runtime| {
            test(runtime, path).await;
            passed.send(()).unwrap();
        };
        threads.remove(0).run(|disk| disk, main);
        assert!(has_passed.recv().is_ok(), "it failed on {backend}");
    }
}

#[test]
fn writes_of_any_size_land_in_allocated_blocks_and_beyond() {
    on_each_backend(async |runtime, path| {
        let mut contents = vec![0; 3 << 20];
        fastrand::fill(&mut contents);
        let start = contents.as_ptr().align_offset(BLOCK_BYTES);
        let contents = Bytes::from(contents).slice(start..start + (2 << 20) + 5);
        let file = runtime.disk().open(&path, Mode::Write).await.unwrap();
        match file.clone().allocate(0..1 << 20).await {
            Err(error) => assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}"),
            Ok(()) => assert!(std::fs::read(&path).unwrap() == vec![0; 1 << 20]),
        }
        for cut in [0, BLOCK_BYTES, 256 << 10, contents.len()].windows(2) {
            let parts =
                vec![contents.slice(cut[0]..cut[0] + 9), contents.slice(cut[0] + 9..cut[1])];
            file.clone().write_parts(cut[0] as u64, parts).await.unwrap();
        }
        file.sync().await.unwrap();
        let expected = [&contents[..], &[0; BLOCK_BYTES - 5]].concat();
        assert!(std::fs::read(&path).unwrap() == expected);
    });
}

#[test]
fn more_calls_than_the_ring_holds_all_complete() {
    on_each_backend(async |runtime, path| {
        let file = runtime.disk().open(&path, Mode::Write).await.unwrap();
        let mut syncs: Vec<_> = (0..1000).map(|_| maybe_done(file.clone().sync())).collect();
        for sync in &mut syncs {
            futures_lite::future::poll_once(sync).await;
        }
        for mut sync in syncs {
            (&mut sync).await;
            assert!(matches!(sync, MaybeDone::Done(Ok(()))));
        }
    });
}

#[test]
fn a_write_keeps_its_bytes_until_they_are_written_after_its_caller_has_gone() {
    on_each_backend(async |runtime, path| {
        let file = runtime.disk().open(&path, Mode::Write).await.unwrap();
        let bytes = Bytes::from(vec![7; 1 << 20]);
        let write = file.clone().write_parts(0, vec![bytes.clone()]);
        futures_lite::future::poll_once(write).await;
        while !bytes.is_unique() {
            file.clone().sync().await.unwrap();
        }
        assert!(std::fs::read(&path).unwrap() == bytes);
    });
}

#[test]
fn only_what_the_page_cache_lacks_misses_it() {
    on_each_backend(async |runtime, path| {
        std::fs::write(&path, vec![7; 3 * BLOCK_BYTES + 5]).unwrap();
        let file = runtime.disk().open(&path, Mode::CachedRead { reads_ahead: false }).await;
        let file = file.unwrap();
        assert_eq!(
            [3 * BLOCK_BYTES as u64 + 4, 1 << 30].map(|at| file.misses_cache(at)),
            [false, true]
        );
    });
}

#[test]
fn a_refused_write_names_its_file() {
    on_each_backend(async |runtime, path| {
        std::fs::write(&path, "").unwrap();
        let file = runtime.disk().open(&path, Mode::Read).await.unwrap();
        let write = file.write_parts(0, vec![vec![7; BLOCK_BYTES].into()]);
        let error = write.await.unwrap_err().to_string();
        assert!(error.starts_with(&format!("cannot write {}", path.display())), "{error}");
    });
}

#[test]
fn recovery_waits_until_no_earlier_writer_has_the_file() {
    on_each_backend(async |runtime, path| {
        let writer = runtime.disk().open(&path, Mode::Write).await.unwrap();
        let open =
            || recover(async move |disk| Ok(disk.open(&path, Mode::Write).await.map(drop)?));
        let recovery = thread::spawn(open);
        runtime.sleep(Duration::from_millis(100)).await;
        assert!(!recovery.is_finished());
        drop(writer);
        runtime.run_blocking(|| recovery.join().unwrap()).await.unwrap();
    });
}

#[test]
fn a_file_that_is_dropped_is_closed_before_the_shard_sleeps() {
    on_each_backend(async |runtime, path| {
        let writer = runtime.disk().open(&path, Mode::Write).await.unwrap();
        writer.clone().sync().await.unwrap();
        let rival = std::fs::File::open(&path).unwrap();
        assert!(rival.try_lock().is_err());
        drop(writer);
        runtime.run_blocking(move || rival.lock().unwrap()).await;
    });
}

#[test]
fn a_long_read_returns_the_bytes_asked_for_up_to_the_end() {
    on_each_backend(async |runtime, path| {
        let size = (4 << 20) + 5000;
        let contents: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
        std::fs::write(&path, &contents).unwrap();
        for mode in [Mode::Read, Mode::CachedRead { reads_ahead: true }] {
            let file = runtime.disk().open(&path, mode).await.unwrap();
            for start in [0, 1, BLOCK_BYTES, (2 << 20) - 1, size, size + 1] {
                for len in [0, 1, 2 << 20, (2 << 20) + 1, 2 * size] {
                    let read = file.clone().read(start as u64, len).await.unwrap();
                    let expected = &contents[start.min(size)..size.min(start + len)];
                    assert!(read == expected, "{len} bytes at {start}");
                }
            }
        }
    });
}

/// The last block of a segment is written again with each flush, in either mode.
#[test]
fn cached_and_direct_reads_both_see_what_either_kind_of_write_has_left() {
    on_each_backend(async |runtime, path| {
        let (disk, cached) = (runtime.disk(), Mode::CachedRead { reads_ahead: true });
        let modes = [Mode::CachedWrite, Mode::Write, Mode::Write, Mode::CachedWrite];
        for (round, mode) in modes.into_iter().enumerate() {
            let bytes = Bytes::from(vec![round as u8 + 1; 2 * BLOCK_BYTES]);
            let (file, at) = (disk.open(&path, mode).await.unwrap(), (round * BLOCK_BYTES) as u64);
            file.write_parts(at, vec![bytes.clone()]).await.unwrap();
            for mode in [cached, Mode::Read] {
                let read = disk.open(&path, mode).await.unwrap().read(at, 1 << 20).await.unwrap();
                assert!(read == bytes, "round {round}, {mode:?}");
            }
        }
    });
}

#[test]
fn a_file_may_vanish_while_it_is_opened() {
    on_each_backend(async |runtime, path| {
        let is_over = Arc::new(AtomicBool::new(false));
        let (stop, file) = (is_over.clone(), path.clone());
        let rival = thread::spawn(move || {
            while !stop.load(Ordering::Relaxed) {
                std::fs::write(&file, "").unwrap();
                std::fs::remove_file(&file).unwrap();
            }
        });
        for mode in [Mode::Write, Mode::WriteThrough, Mode::Read].repeat(300) {
            if let Err(error) = runtime.disk().open(&path, mode).await {
                assert_eq!((mode, error.kind()), (Mode::Read, ErrorKind::NotFound), "{error}");
            }
        }
        is_over.store(true, Ordering::Relaxed);
        rival.join().unwrap();
    });
}

/// A write that reached only the page cache would pass every test that does not cut the power.
#[test]
fn the_journals_writes_are_direct_and_synced() {
    on_each_backend(async |runtime, path| {
        let _file = runtime.disk().open(&path, Mode::WriteThrough).await.unwrap();
        let mut open = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        let own = open.find(|it| it.path().read_link().is_ok_and(|it| it == path)).unwrap();
        let info =
            std::fs::read_to_string(PathBuf::from("/proc/self/fdinfo").join(own.file_name()));
        let flags = info
            .unwrap()
            .lines()
            .find_map(|line| line.strip_prefix("flags:\t"))
            .map(|it| i32::from_str_radix(it, 8));
        let is_tmpfs = rustix::fs::statfs(&path).unwrap().f_type == libc::TMPFS_MAGIC;
        let wanted = libc::O_DSYNC | if is_tmpfs { 0 } else { libc::O_DIRECT };
        assert_eq!(flags.unwrap().unwrap() & wanted, wanted);
    });
}
