//! The levels of this broker's loggers. As in Kafka, a change lasts until the broker stops.

use kafka_protocol::ResponseError::{InvalidConfig, InvalidRequest};

use crate::api::context::{Context, refusal};
use crate::config::{Description, Edit, Operation, Source, ValueType, quoted};
use crate::logging::{self, LOGGERS, Level, ROOT};
use crate::metadata::Refusal;

fn check_broker(cx: &Context, id: &str) -> Result<(), Refusal> {
    let me = cx.broker.config().node_id;
    let message = || format!("This is broker {me}. Ask each broker about its own loggers.");
    (id.parse() == Ok(me.0)).then_some(()).ok_or_else(|| refusal(InvalidRequest, message()))
}

pub(super) fn describe(cx: &Context, id: &str) -> Result<Vec<Description>, Refusal> {
    let describe = |name| Description {
        name,
        value: Some(logging::level_of(name).name.into()),
        source: Source::BrokerLogger,
        synonyms: Vec::new(),
        value_type: ValueType::Unknown,
        read_only: false,
        doc: "",
    };
    check_broker(cx, id).map(|()| LOGGERS.map(describe).into())
}

/// Makes all of the edits, or none.
pub(super) fn alter(
    cx: &Context,
    id: &str,
    edits: &[Edit],
    validate_only: bool,
) -> Result<(), Refusal> {
    check_broker(cx, id)?;
    let changes = edits.iter().map(check).collect::<Result<Vec<_>, _>>()?;
    for (logger, level) in changes.into_iter().filter(|_| !validate_only) {
        let (user, name) = (&cx.caller.principal, level.map_or("the root's", |it| it.name));
        // First, since the new level may hide this line.
        tracing::warn!("{user:?} sets the level of the logger {logger} to {name}");
        logging::set_level(logger, level);
    }
    Ok(())
}

fn check(edit: &Edit) -> Result<(&'static str, Option<Level>), Refusal> {
    let logger = LOGGERS.into_iter().find(|&name| name == edit.key).ok_or_else(|| {
        let (name, known) = (quoted(&edit.key), LOGGERS.join(", "));
        refusal(InvalidConfig, format!("No logger is named {name}. These are: {known}."))
    });
    match edit.operation {
        Operation::Append | Operation::Subtract => {
            Err(refusal(InvalidRequest, "A log level is not a list. Set it instead."))
        }
        Operation::Delete if edit.key == ROOT => {
            Err(refusal(InvalidRequest, "The root logger must have a level. Set it instead."))
        }
        Operation::Delete => Ok((logger?, None)),
        Operation::Set => {
            let (logger, level) =
                (logger?, Level::ALL.into_iter().find(|it| it.name == edit.value));
            level.map(|level| (logger, Some(level))).ok_or_else(|| {
                let (value, known) = (quoted(&edit.value), Level::ALL.map(|it| it.name).join(", "));
                refusal(InvalidConfig, format!("{value} is not a log level. These are: {known}."))
            })
        }
    }
}
