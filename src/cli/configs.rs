//! `corelane configs`: shows and changes the settings of topics, groups and brokers.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Result, bail, ensure};
use clap::{ArgGroup, ValueEnum};
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;
use serde_json::json;

use super::tool::{self, Bootstrap, Pair, parse_pair};
use crate::client::admin::PATIENCE;
use crate::client::configs::Entity;
use crate::client::{Backoff, Client};
use crate::config::Properties;

/// Kafka's names, by the protocol's number.
const SOURCES: [&str; 9] = [
    "UNKNOWN",
    "DYNAMIC_TOPIC_CONFIG",
    "DYNAMIC_BROKER_CONFIG",
    "DYNAMIC_DEFAULT_BROKER_CONFIG",
    "STATIC_BROKER_CONFIG",
    "DEFAULT_CONFIG",
    "DYNAMIC_BROKER_LOGGER_CONFIG",
    "DYNAMIC_CLIENT_METRICS_CONFIG",
    "DYNAMIC_GROUP_CONFIG",
];

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("action").required(true).args(["describe", "alter"])))]
#[command(group(ArgGroup::new("entity").required(true).args(["entity_type", "topic", "group", "broker", "broker_defaults", "broker_logger"])))]
#[command(group(ArgGroup::new("edits").multiple(true).conflicts_with("describe").args(["add_config", "add_config_file", "delete_config"])))]
pub struct Args {
    #[command(flatten)]
    bootstrap: Bootstrap,
    /// Show the settings that were set while running
    #[arg(long)]
    describe: bool,
    /// Change settings
    #[arg(long, requires = "edits")]
    alter: bool,
    /// The kind of entity. Without a name, --describe shows every entity of that kind
    #[arg(long, value_name = "TYPE")]
    entity_type: Option<EntityType>,
    /// The topic's or group's name, or the broker's id
    #[arg(long, value_name = "NAME", conflicts_with_all = ["topic", "group", "broker", "broker_defaults", "broker_logger"])]
    entity_name: Option<String>,
    /// The default of all brokers
    #[arg(long, conflicts_with_all = ["entity_name", "topic", "group", "broker", "broker_defaults", "broker_logger"])]
    entity_default: bool,
    /// Short for --entity-type topics --entity-name NAME
    #[arg(long, value_name = "NAME")]
    topic: Option<String>,
    /// Short for --entity-type groups --entity-name NAME
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Short for --entity-type brokers --entity-name ID
    #[arg(long, value_name = "ID")]
    broker: Option<i32>,
    /// Short for --entity-type brokers --entity-default
    #[arg(long)]
    broker_defaults: bool,
    /// Short for --entity-type broker-loggers --entity-name ID
    #[arg(long, value_name = "ID")]
    broker_logger: Option<i32>,
    /// Show every setting in force
    #[arg(long, conflicts_with = "alter")]
    all: bool,
    /// Print the description, or what was changed, as JSON
    #[arg(long)]
    json: bool,
    /// Settings to set, with a list in brackets, as in k1=v1,k2=[a,b]
    #[arg(long, value_name = "KEY=VALUE,...", value_parser = parse_settings)]
    add_config: Vec<Pairs>,
    /// A properties file of settings to set
    #[arg(long, value_name = "FILE", conflicts_with = "add_config")]
    add_config_file: Option<String>,
    /// Settings to return to their defaults
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    delete_config: Vec<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum EntityType {
    Topics,
    Groups,
    Brokers,
    BrokerLoggers,
}

#[derive(Clone, Debug)]
struct Pairs(Vec<Pair>);

fn parse_settings(text: &str) -> Result<Pairs, String> {
    let mut in_list = false;
    let is_separator = |c| {
        in_list = c == '[' || (in_list && c != ']');
        c == ',' && !in_list
    };
    let parse = |item| {
        let (key, value) = parse_pair(item).map_err(|_| "write it as k1=v1,k2=[a,b]")?;
        Ok((key, value.replace(['[', ']'], "").trim().to_owned()))
    };
    text.split(is_separator).map(parse).collect::<Result<_, _>>().map(Pairs)
}

impl Args {
    /// `None` when only a type was given.
    fn entity(&self) -> Result<Option<Entity>> {
        Ok(match (self.entity_type, &self.entity_name) {
            (Some(EntityType::Groups), _) if self.entity_default => {
                bail!("the defaults of groups are set in the brokers' files, as group.consumer.*")
            }
            (Some(EntityType::Topics), _) if self.entity_default => {
                bail!("the defaults of topics are set on brokers: use --broker-defaults")
            }
            (Some(EntityType::BrokerLoggers), _) if self.entity_default => {
                bail!("each broker has its own log levels: name it with --entity-name")
            }
            _ if self.entity_default || self.broker_defaults => Some(Entity::BrokerDefaults),
            (Some(EntityType::Topics), name) => name.clone().map(Entity::Topic),
            (Some(EntityType::Groups), name) => name.clone().map(Entity::Group),
            _ if self.group.is_some() => self.group.clone().map(Entity::Group),
            _ if self.broker_logger.is_some() => self.broker_logger.map(Entity::BrokerLoggers),
            (Some(kind), Some(id)) => match id.parse() {
                Ok(id) if matches!(kind, EntityType::Brokers) => Some(Entity::Broker(id)),
                Ok(id) => Some(Entity::BrokerLoggers(id)),
                Err(_) => bail!("a broker's --entity-name is its id, not {id:?}"),
            },
            _ => self.topic.clone().map(Entity::Topic).or(self.broker.map(Entity::Broker)),
        })
    }

    fn additions(&self) -> Result<Vec<Pair>> {
        let Some(path) = &self.add_config_file else {
            return Ok(self.add_config.iter().flat_map(|pairs| pairs.0.clone()).collect());
        };
        let file = Properties::read(path.as_ref())?;
        ensure!(file.warnings.is_empty(), "nothing was changed: {}", file.warnings.join("; "));
        Ok(file.into_pairs().collect())
    }
}

#[derive(serde::Serialize)]
struct Description {
    #[serde(skip)]
    entity: Entity,
    entity_type: &'static str,
    /// `None` for the default of all brokers.
    entity_name: Option<String>,
    configs: Vec<Setting>,
}

#[derive(serde::Serialize)]
struct Setting {
    #[serde(flatten)]
    in_force: Level,
    sensitive: bool,
    read_only: bool,
    synonyms: Vec<Level>,
}

#[derive(serde::Serialize)]
struct Level {
    name: String,
    value: Option<String>,
    source: &'static str,
}

impl Level {
    fn new(name: &str, value: Option<&str>, source: i8) -> Self {
        let source = SOURCES.get(source as usize).unwrap_or(&SOURCES[0]);
        Self { name: name.to_owned(), value: value.map(str::to_owned), source }
    }

    fn pair(&self) -> String {
        format!("{}={}", self.name, self.value.as_deref().unwrap_or("null"))
    }
}

impl Description {
    /// Unless `all`, it has only what was set on the entity itself.
    fn new(entity: Entity, mut settings: Vec<DescribeConfigsResourceResult>, all: bool) -> Self {
        let (entity_type, entity_name, own_source) = match &entity {
            Entity::Topic(name) => ("topics", Some(name.clone()), 1),
            Entity::Group(name) => ("groups", Some(name.clone()), 8),
            Entity::Broker(id) => ("brokers", Some(id.to_string()), 2),
            Entity::BrokerDefaults => ("brokers", None, 3),
            Entity::BrokerLoggers(id) => ("broker-loggers", Some(id.to_string()), 6),
        };
        settings.retain(|setting| all || setting.config_source == own_source);
        settings.sort_by(|a, b| a.name.cmp(&b.name));
        let configs = settings.iter().map(|setting| Setting {
            in_force: Level::new(&setting.name, setting.value.as_deref(), setting.config_source),
            sensitive: setting.is_sensitive,
            read_only: setting.read_only,
            synonyms: (setting.synonyms.iter())
                .map(|level| Level::new(&level.name, level.value.as_deref(), level.source))
                .collect(),
        });
        Self { entity, entity_type, entity_name, configs: configs.collect() }
    }

    /// The layout of `kafka-configs --describe`, which scripts parse.
    fn text(&self, all: bool) -> String {
        let which = match self.entity {
            Entity::BrokerDefaults => "Default",
            _ if all => "All",
            _ => "Dynamic",
        };
        let mut text = format!("{which} configs for {} are:\n", self.entity);
        for Setting { in_force, sensitive, synonyms, .. } in &self.configs {
            let levels: Vec<_> =
                synonyms.iter().map(|s| format!("{}:{}", s.source, s.pair())).collect();
            let (pair, levels) = (in_force.pair(), levels.join(", "));
            let _ = writeln!(text, "  {pair} sensitive={sensitive} synonyms={{{levels}}}");
        }
        text
    }
}

pub fn run(args: Args) -> Result<()> {
    let (entity, additions) = (args.entity()?, args.additions()?);
    ensure!(entity.is_some() || !args.alter, "--alter needs --entity-name or --entity-default");
    let mut client = args.bootstrap.connect("corelane-configs")?;
    if let Some(Entity::Broker(id) | Entity::BrokerLoggers(id)) = entity {
        let ids = client.running_brokers();
        ensure!(ids.contains(&id), "broker {id} is not running; these are: {ids:?}");
    }
    let entities = match (entity, args.entity_type) {
        (Some(entity), _) if args.alter => {
            return alter(&mut client, entity, additions, &args);
        }
        (Some(entity), _) => vec![entity],
        (None, Some(EntityType::Topics)) => {
            let topics = Backoff::new(PATIENCE).retry(|| client.topics())?;
            topics.into_iter().map(|topic| Entity::Topic(topic.name)).collect()
        }
        (None, Some(EntityType::Groups)) => client.config_admin().configured_groups()?,
        (None, Some(EntityType::BrokerLoggers)) => {
            client.running_brokers().into_iter().map(Entity::BrokerLoggers).collect()
        }
        (None, _) => {
            let brokers = client.running_brokers().into_iter().map(Entity::Broker);
            brokers.chain([Entity::BrokerDefaults]).collect()
        }
    };
    let descriptions = entities.into_iter().map(|entity| describe(&mut client, entity, args.all));
    let descriptions = descriptions.collect::<Result<Vec<_>>>()?;
    if args.json {
        return tool::print_json(&descriptions);
    }
    tool::print(&descriptions.iter().map(|each| each.text(args.all)).collect::<String>())
}

fn describe(client: &mut Client, entity: Entity, all: bool) -> Result<Description> {
    let settings = client.config_admin().describe_configs(&entity)?;
    Ok(Description::new(entity, settings, all))
}

fn alter(client: &mut Client, entity: Entity, additions: Vec<Pair>, args: &Args) -> Result<()> {
    let mut edits: Vec<_> = additions.into_iter().map(|(key, value)| (key, Some(value))).collect();
    let Description { entity_type, entity_name, configs: before, .. } =
        describe(client, entity.clone(), false)?;
    for key in args.delete_config.iter().map(|key| key.trim()) {
        // Brokers accept the deletion of an unset key, so warn of what may be a typo.
        if before.iter().all(|setting| setting.in_force.name != key) {
            tool::note(format_args!("warning: {key:?} is not set for {entity}"));
        }
        edits.push((key.to_owned(), None));
    }
    client.config_admin().alter_configs(&entity, &edits)?;
    if args.json {
        let changes = BTreeMap::from_iter(edits);
        return tool::print_json(
            &json!({"entity_type": entity_type, "entity_name": entity_name, "changes": changes}),
        );
    }
    let default = if entity == Entity::BrokerDefaults { "default " } else { "" };
    tool::print(&format!("Completed updating {default}config for {entity}.\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_separate_settings_except_in_brackets() {
        let parsed = parse_settings("a=1, b = [x,y],c=[],d=e=f").unwrap().0;
        assert_eq!(parsed, tool::pairs(&["a=1", "b=x,y", "c=", "d=e=f"]));
        assert!(parse_settings("b=x,y").is_err());
    }
}
