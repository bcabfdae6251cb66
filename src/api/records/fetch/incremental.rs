//! A fetch within a session: it reads what is due, and replies with what is new.

use std::future::poll_fn;
use std::rc::Rc;

use futures_lite::FutureExt;

use super::cache::Lease;
use super::room::read_within_budget;
use super::session::{Key, Moment};
use super::{Served, Terms, is_enough, read_share, readable, route};
use crate::runtime::Runtime;
use crate::shard::{Connection, Shard};
use crate::wire::TopicKey;

/// The partitions to reply with. In a new session that is all of them, in the request's order.
pub(super) async fn wait_for_enough<R: Runtime>(
    (shard, connection): (&Rc<Shard<R>>, &Rc<Connection>),
    lease: &Lease,
    min_bytes: i32,
    terms: Terms,
) -> Vec<(TopicKey, Served)> {
    let terms = Terms { session: Some(lease.slot), ..terms };
    loop {
        let read = async |terms| read_due((shard, connection), lease, terms).await;
        let (served, (keys, read_at), bytes) =
            read_within_budget((shard, connection), terms, read).await;
        let mut reply = Vec::new();
        {
            let mut session = lease.session.borrow_mut();
            let is_done = is_enough(&shard.runtime, &served, bytes, min_bytes, terms.deadline)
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
        change.or(connection.wait_until(shard.runtime.sleep_until(terms.deadline))).await;
    }
}

async fn read_due<R: Runtime>(
    (shard, connection): (&Rc<Shard<R>>, &Connection),
    lease: &Lease,
    terms: Terms,
) -> (Vec<Served>, (Vec<Key>, Moment)) {
    let (mut keys, mut wanted) = (Vec::new(), Vec::new());
    let read_at = lease.session.borrow_mut().start_read(|key, request| {
        let (owner, id) = route(shard, &readable(shard, connection, &key.0, terms), key.1);
        keys.push(key.clone());
        wanted.push((owner, (id, *request)));
        id.ok()
    });
    let served = shard.scatter(wanted, move |owner, wanted| read_share(owner, wanted, terms)).await;
    (served, (keys, read_at))
}
