//! AlterClientQuotas and DescribeClientQuotas.

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::{AlterClientQuotasRequest, DescribeClientQuotasRequest};

use super::text;
use crate::side::Side;

const PRODUCE: &str = "producer_byte_rate";
const FETCH: &str = "consumer_byte_rate";

fn entry(entity: &[(&str, Option<&str>)], ops: &[(&str, Option<f64>)]) -> EntryData {
    let parts = entity.iter().map(|(kind, name)| {
        EntityData::default().with_entity_type(text(kind)).with_entity_name(name.map(text))
    });
    let ops = ops.iter().map(|(key, value)| {
        OpData::default()
            .with_key(text(key))
            .with_remove(value.is_none())
            .with_value(value.unwrap_or_default())
    });
    EntryData::default().with_entity(parts.collect()).with_ops(ops.collect())
}

fn filter(strict: bool, components: &[(&str, i8, Option<&str>)]) -> DescribeClientQuotasRequest {
    let components = components.iter().map(|&(kind, how, name)| {
        ComponentData::default()
            .with_entity_type(text(kind))
            .with_match_type(how)
            .with_match(name.map(text))
    });
    DescribeClientQuotasRequest::default().with_strict(strict).with_components(components.collect())
}

pub fn alter_and_describe(side: &mut Side, version: i16) {
    let (user, both) = ([("user", Some("u"))], [("user", Some("u")), ("client-id", None)]);
    let one = |entry| AlterClientQuotasRequest::default().with_entries(vec![entry]);
    side.call(
        "only a check",
        version,
        &one(entry(&user, &[(FETCH, Some(9.0))])).with_validate_only(true),
    );
    for (case, entry) in [
        ("no entity", entry(&[], &[(FETCH, Some(9.0))])),
        ("an unknown type", entry(&[("team", None)], &[(FETCH, Some(9.0))])),
        ("an unknown key", entry(&user, &[("speed", Some(9.0))])),
        ("a key twice", entry(&user, &[(FETCH, Some(9.0)), (FETCH, Some(8.0))])),
        ("a fraction", entry(&user, &[(FETCH, Some(9.5))])),
        ("zero", entry(&user, &[(FETCH, Some(0.0))])),
        ("a share of time", entry(&[("user", Some("v"))], &[("request_percentage", None)])),
        ("removing what is not there", entry(&user, &[(FETCH, None)])),
        ("two rates", entry(&both, &[(PRODUCE, Some(1e6)), (FETCH, Some(2e6))])),
    ] {
        side.call(case, version, &one(entry));
    }
    let count_is = |side: &mut Side, count| {
        let all = filter(false, &[]);
        side.wait_until("the quotas show", (version, &all), |reply| {
            reply.entries.iter().flatten().count() == count
        });
    };
    count_is(side, 1);
    for (case, request) in [
        ("all", filter(false, &[])),
        ("strictly nothing", filter(true, &[])),
        ("a user", filter(false, &[("user", 0, Some("u"))])),
        ("a user alone", filter(true, &[("user", 0, Some("u"))])),
        ("the default user", filter(false, &[("user", 1, None)])),
        ("any client", filter(false, &[("client-id", 2, None)])),
        ("both parts", filter(true, &[("user", 2, None), ("client-id", 1, None)])),
        ("addresses", filter(false, &[("ip", 2, None)])),
        ("an address and a user", filter(false, &[("ip", 2, None), ("user", 2, None)])),
        ("a type twice", filter(false, &[("user", 2, None), ("user", 1, None)])),
        ("an unknown type", filter(false, &[("team", 2, None)])),
        ("an exact match of nothing", filter(false, &[("user", 0, None)])),
    ] {
        side.call(case, version, &request);
    }
    side.call("a removal", version, &one(entry(&both, &[(PRODUCE, None), (FETCH, None)])));
    count_is(side, 0);
}
