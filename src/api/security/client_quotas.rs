//! DescribeClientQuotas and AlterClientQuotas.

use kafka_protocol::ResponseError::{InvalidRequest, UnsupportedVersion};
use kafka_protocol::messages::alter_client_quotas_request::{EntryData, OpData};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, alter_client_quotas_response as altered,
    describe_client_quotas_response as described,
};

use crate::api::access::CLUSTER;
use crate::api::context::{Context, NAME_BYTES_MAX, code_and_message, refusal, repeated};
use crate::metadata::{Action, GrantChange, QuotaEntity, QuotaKind, QuotaName, Refusal};

const EXACT: i8 = 0;
const DEFAULT: i8 = 1;
const ANY_NAME: i8 = 2;
/// Kafka's tool asks for quotas of this entity type too. There never are any.
const ADDRESS: &str = "ip";
/// Kafka's other quotas, which a script may remove though they cannot be set.
const NEVER_SET: [&str; 2] = ["request_percentage", "controller_mutation_rate"];

fn invalid<T>(message: impl ToString) -> Result<T, Refusal> {
    Err(refusal(InvalidRequest, message))
}

pub async fn describe(
    cx: &Context,
    request: DescribeClientQuotasRequest,
) -> DescribeClientQuotasResponse {
    let admitted = cx.require(Action::DESCRIBE_CONFIGS, CLUSTER).map_err(Refusal::from);
    if let failure @ Err(_) = admitted.and_then(|()| check_filter(&request.components)) {
        let (code, message) = code_and_message(failure);
        let response = DescribeClientQuotasResponse::default().with_entries(None);
        return response.with_error_code(code).with_error_message(message);
    }
    let image = cx.broker.image();
    let wanted = image.grants.quotas.iter().filter(|((entity, _), _)| matches(&request, entity));
    let wanted: Vec<_> = wanted.map(|((entity, flow), &rate)| (entity, *flow, rate)).collect();
    let entries = wanted.chunk_by(|a, b| a.0 == b.0).map(|quotas| {
        let entity = quotas[0].0.parts().map(|(kind, name)| {
            let part = described::EntityData::default().with_entity_type(kind.into());
            part.with_entity_name(name.map(|name| name.to_owned().into()))
        });
        let values = quotas.iter().map(|&(_, flow, rate)| {
            described::ValueData::default().with_key(flow.key().into()).with_value(rate as f64)
        });
        described::EntryData::default().with_entity(entity.collect()).with_values(values.collect())
    });
    DescribeClientQuotasResponse::default().with_entries(Some(entries.collect()))
}

fn check_filter(components: &[ComponentData]) -> Result<(), Refusal> {
    let kinds = components.iter().map(|component| component.entity_type.as_str());
    if kinds.clone().any(str::is_empty) || !repeated(kinds.clone()).is_empty() {
        return invalid("Name each entity type once.");
    }
    if kinds.clone().any(|kind| ![QuotaEntity::USER, QuotaEntity::CLIENT, ADDRESS].contains(&kind))
    {
        return Err(refusal(UnsupportedVersion, "The entity types are user and client-id."));
    }
    let is_sound = |it: &ComponentData| {
        matches!((it.match_type, &it._match), (EXACT, Some(_)) | (DEFAULT | ANY_NAME, None))
    };
    if !components.iter().all(is_sound) {
        return invalid("An exact match needs a name, and the other two kinds take none.");
    }
    if components.len() > 1 && { kinds }.any(|kind| kind == ADDRESS) {
        return invalid("An address cannot be combined with a user or a client id.");
    }
    Ok(())
}

fn matches(request: &DescribeClientQuotasRequest, entity: &QuotaEntity) -> bool {
    let is_met = |component: &ComponentData| {
        entity.parts().any(|(kind, name)| {
            *component.entity_type == *kind
                && (component.match_type == ANY_NAME || component._match.as_deref() == name)
        })
    };
    request.components.iter().all(is_met)
        && (!request.strict || request.components.len() == entity.parts().count())
}

pub async fn alter(cx: &Context, request: AlterClientQuotasRequest) -> AlterClientQuotasResponse {
    let admitted = cx.require(Action::ALTER_CONFIGS, CLUSTER).map_err(Refusal::from);
    let entities: Vec<_> = request.entries.iter().map(entity).collect();
    let repeats = repeated(entities.iter().flatten());
    let plans = request.entries.iter().zip(&entities).map(|(entry, entity)| {
        let entity = admitted.clone().and(entity.clone())?;
        if repeats.contains(&entity) || !repeated(entry.ops.iter().map(|op| &op.key)).is_empty() {
            return invalid("Name each entity once, and each of its keys once.");
        }
        let ops = entry.ops.iter().filter(|op| !(op.remove && NEVER_SET.contains(&&*op.key)));
        let changes = ops.map(|op| change(&entity, op)).collect::<Result<_, _>>()?;
        Ok(if request.validate_only { Vec::new() } else { changes })
    });
    let outcomes = cx.change_grants(plans.collect()).await;
    let entries = request.entries.into_iter().zip(outcomes).map(|(entry, outcome)| {
        let entity = entry.entity.into_iter().map(|part| {
            let echo = altered::EntityData::default().with_entity_type(part.entity_type);
            echo.with_entity_name(part.entity_name)
        });
        let (code, message) = code_and_message(outcome);
        let entry = altered::EntryData::default().with_entity(entity.collect());
        entry.with_error_code(code).with_error_message(message)
    });
    AlterClientQuotasResponse::default().with_entries(entries.collect())
}

fn entity(entry: &EntryData) -> Result<QuotaEntity, Refusal> {
    let mut entity = QuotaEntity { user: QuotaName::Unnamed, client: QuotaName::Unnamed };
    for part in &entry.entity {
        let party = match &*part.entity_type {
            QuotaEntity::USER => &mut entity.user,
            QuotaEntity::CLIENT => &mut entity.client,
            _ => return invalid("Quotas are for a user or a client-id; others are not supported."),
        };
        *party = match &part.entity_name {
            None => QuotaName::Default,
            Some(name) if name.len() <= NAME_BYTES_MAX => QuotaName::Named(name.to_string()),
            Some(_) => return invalid(format!("A name may have {NAME_BYTES_MAX} bytes at most.")),
        };
    }
    if entry.entity.is_empty() { invalid("Name a user or a client-id.") } else { Ok(entity) }
}

fn change(entity: &QuotaEntity, op: &OpData) -> Result<GrantChange, Refusal> {
    let Some(flow) = QuotaKind::of_key(&op.key) else {
        return invalid("Only producer_byte_rate and consumer_byte_rate are supported.");
    };
    let is_rate = (1.0..=i64::MAX as f64).contains(&op.value) && op.value.fract() == 0.0;
    if !op.remove && !is_rate {
        return invalid("A rate is a whole number of bytes a second, from 1 up.");
    }
    Ok(GrantChange::Quota((entity.clone(), flow), (!op.remove).then_some(op.value as u64)))
}
