//! Calls a coordinator's shard, and notes for the list of slow requests what its write waited for.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;

use super::context::Context;
use crate::runtime::Runtime;
use crate::shard::Shard;
use crate::wire::TopicKey;

/// As [`Shard::call`]. Only the reply to `cx`'s request may await it.
pub(super) fn call_coordinator<R, T, F, W>(
    (shard, cx): (&Rc<Shard<R>>, &Context),
    target: usize,
    work: W,
) -> impl Future<Output = T> + use<R, T, F, W>
where
    R: Runtime,
    T: Send + 'static,
    F: Future<Output = T> + 'static,
    W: FnOnce(Rc<Shard<R>>) -> F + Send + 'static,
{
    let call = shard.call(target, move |owner| {
        let mut last = None;
        let work = owner.coordinator_writes.watch(&mut last, || work(owner.clone()));
        async move {
            let (mut work, writes) = (pin!(work), &owner.coordinator_writes);
            let result = poll_fn(|cx| writes.watch(&mut last, || work.as_mut().poll(cx))).await;
            (result, last.and_then(|write| Some((write.partition, write.times()?))))
        }
    });
    let (shard, connection) = (shard.clone(), cx.connection.clone());
    async move {
        let (result, write) = call.await;
        if let Some(((id, times), connection)) = write.zip(connection.upgrade()) {
            let topic = shard.metadata.topic(&TopicKey::Id(id.topic)).ok();
            let mut notes = connection.meter.notes();
            notes.partition = topic.map(|topic| (Rc::from(&*topic.name), id.index));
            notes.write = Some(times);
        }
        result
    }
}
