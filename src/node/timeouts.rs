//! Blocking calls to disks that may never answer. Each gets a thread, which is left behind if so.

use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::Result;

const CHECK_INTERVAL: Duration = Duration::from_millis(50);

fn timed_out(timeout: Duration) -> anyhow::Error {
    let text =
        format!("it has not answered for {} ms (log.dir.stall.timeout.ms)", timeout.as_millis());
    io::Error::new(io::ErrorKind::TimedOut, text).into()
}

fn spawn(call: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name("data-dir".into()).spawn(call).map(drop)
}

/// The outer error is that no thread can be had.
pub(super) fn call_within<T: Send + 'static>(
    timeout: Duration,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<Result<T>> {
    let (sender, answer) = mpsc::channel();
    spawn(move || drop(sender.send(call())))?;
    Ok(answer.recv_timeout(timeout).unwrap_or_else(|_| Err(timed_out(timeout))))
}

/// Makes the calls side by side. Once one has succeeded, the others get `timeout`, or less if they
/// are found to be `in_vain`.
pub(super) fn call_all<T: Send + 'static>(
    mut calls: Vec<(usize, impl FnOnce() -> Result<T> + Send + 'static)>,
    timeout: Duration,
    in_vain: impl Fn(usize) -> bool,
) -> Result<Vec<(usize, Result<T>)>> {
    if calls.len() == 1 {
        return Ok(calls.drain(..).map(|(key, call)| (key, call())).collect());
    }
    let (sender, answers) = mpsc::channel();
    let mut awaited: Vec<_> = calls.iter().map(|(key, _)| *key).collect();
    for (key, call) in calls {
        let sender = sender.clone();
        spawn(move || drop(sender.send((key, call()))))?;
    }
    let (mut results, mut deadline) = (Vec::new(), None);
    while !awaited.iter().all(|&key| in_vain(key)) {
        match answers.recv_timeout(CHECK_INTERVAL) {
            Ok((key, result)) => {
                deadline = deadline.or(result.is_ok().then(|| Instant::now() + timeout));
                awaited.retain(|&other| other != key);
                results.push((key, result));
            }
            Err(_) if deadline.is_some_and(|deadline| deadline <= Instant::now()) => break,
            Err(_) => {}
        }
    }
    results.extend(awaited.into_iter().map(|key| (key, Err(timed_out(timeout)))));
    Ok(results)
}
