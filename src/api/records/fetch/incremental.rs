//! A fetch within a session: it reads what is due, and replies with what is new.

use std::future::poll_fn;
use std::rc::Rc;

use futures_lite::FutureExt;

use super::budget::read_within_budget;
use super::cache::Lease;
use super::session::{Key, Moment};
use super::{FetchParams, PartitionRead, is_enough, read_on_owner, readable, route};
use crate::runtime::Runtime;
use crate::shard::{Connection, Shard};
use crate::wire::TopicKey;

/// The partitions to reply with. In a new session that is all of them, in the request's order.
pub(super) async fn wait_for_enough<R: Runtime>(
    (shard, connection): (&Rc<Shard<R>>, &Rc<Connection>),
    lease: &Lease,
    min_bytes: i32,
    params: FetchParams,
) -> Vec<(TopicKey, PartitionRead)> {
    let params = FetchParams { session: Some(lease.slot), ..params };
    loop {
        let read = async |params| read_due((shard, connection), lease, params).await;
        let (served, (keys, read_at), bytes) =
            read_within_budget((shard, connection), params, read).await;
        let mut reply = Vec::new();
        {
            let mut session = lease.session.borrow_mut();
            let is_done = is_enough(&shard.runtime, &served, bytes, min_bytes, params.deadline)
                || connection.has_ended()
                || session.is_closed()
                || session.len() == 0;
            for (key, served) in keys.into_iter().zip(served) {
                let is_worth_telling = session.is_worth_telling(&key, &served.response);
                if is_done || !is_worth_telling {
                    session.settle(&key, &served.response, served.has_more, read_at);
                }
                if is_done && is_worth_telling {
                    reply.push((key.0, served));
                }
            }
            if is_done {
                return reply;
            }
        }
        let change = poll_fn(|cx| lease.session.borrow_mut().poll_change(cx, read_at));
        change.or(connection.wait_until(shard.runtime.sleep_until(params.deadline))).await;
    }
}

async fn read_due<R: Runtime>(
    (shard, connection): (&Rc<Shard<R>>, &Connection),
    lease: &Lease,
    params: FetchParams,
) -> (Vec<PartitionRead>, (Vec<Key>, Moment)) {
    let (mut keys, mut wanted) = (Vec::new(), Vec::new());
    let read_at = lease.session.borrow_mut().start_read(|key, request| {
        let (owner, id) = route(shard, &readable(shard, connection, &key.0, params), key.1);
        keys.push(key.clone());
        wanted.push((owner, (id, *request)));
        id.ok()
    });
    let served =
        shard.scatter(wanted, move |owner, wanted| read_on_owner(owner, wanted, params)).await;
    (served, (keys, read_at))
}
