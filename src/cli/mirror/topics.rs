//! Gives each of the source's topics a copy, and keeps a copier between each two leaders.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use uuid::Uuid;

use super::copier::{Copier, CopierHandle, Route};
use super::progress::{PartitionCopy, Problem, Progress, Severity, TopicCopy};
use super::tails::{self, TopicEnds};
use super::throttle::Throttle;
use super::{Clusters, Selection, own_outcome, settings};
use crate::cli::tool;
use crate::client::admin::{NewTopic, Settings};
use crate::client::configs::Entity;
use crate::client::{Client, Topic};

/// A topic with its settings, or why they are unknown.
pub type Described = Result<(Topic, Settings), String>;

/// The selected topics of one cluster, by name.
pub fn describe(client: &mut Client, selection: &Selection) -> Result<BTreeMap<String, Described>> {
    let topics = selection.topics(client)?;
    let names: Vec<_> = topics.keys().map(String::as_str).collect();
    let mut settings = client.topic_admin().each_topics_settings(&names)?;
    let described = topics.into_iter().filter_map(|(name, topic)| {
        let both = settings.remove(&name)?.and_then(|settings| Ok((topic?, settings)));
        Some((name, both.map_err(|error| error.to_string())))
    });
    Ok(described.collect())
}

/// With more partitions, the copy would send keys elsewhere than its source does.
pub fn refuse_extra_partitions(source: &Topic, copy: &Topic) -> Result<()> {
    let (have, wanted) = (copy.partitions.len(), source.partitions.len());
    ensure!(
        have <= wanted,
        "the copy has {have} partitions, and the source only {wanted}; add the rest there, or \
         delete the topic here to copy it again"
    );
    Ok(())
}

type Routes = BTreeMap<Route, Vec<Arc<PartitionCopy>>>;

pub struct TopicSync {
    clusters: Clusters,
    progress: Arc<Progress>,
    throttle: Arc<Throttle>,
    replication_factor: Option<i16>,
    copiers: BTreeMap<Route, CopierHandle>,
    /// For each open copy, the source's ends when the copy was last seen to have all of it.
    complete: BTreeMap<Uuid, TopicEnds>,
    /// By topic, the unsupported settings that were last named. `None` before the first round,
    /// whose ones the survey has listed.
    unsupported: Option<BTreeMap<String, Vec<String>>>,
}

impl TopicSync {
    pub fn new(
        clusters: Clusters,
        progress: &Arc<Progress>,
        throttle: Throttle,
        replication_factor: Option<i16>,
    ) -> Self {
        let (progress, throttle, copiers) = (progress.clone(), throttle.into(), BTreeMap::new());
        let (complete, unsupported) = (BTreeMap::new(), None);
        Self { clusters, progress, throttle, replication_factor, copiers, complete, unsupported }
    }

    /// Fails if a cluster cannot be reached. The copiers then go on as they are.
    pub fn sync(&mut self) -> Result<()> {
        let Clusters { source, target, selection, .. } = &mut self.clusters;
        let mut sources = describe(source, selection).context("in the source")?;
        let mut copies = describe(target, selection)?;
        self.warn_of_new_settings(&sources);
        let names: BTreeSet<_> = sources.keys().chain(copies.keys()).cloned().collect();
        let (before, mut after, mut routes) =
            (self.progress.topics(), BTreeMap::new(), Routes::new());
        for name in names {
            let known = before.get(&name).map_or(&[][..], TopicCopy::partitions);
            let followed =
                self.follow(sources.remove(&name), copies.remove(&name), known, &mut routes);
            let state = own_outcome(followed)?.unwrap_or_else(|it| Some(TopicCopy::Failed(it)));
            after.extend(state.map(|state| (name, state)));
        }
        self.progress.set_topics(after);
        self.assign(routes);
        Ok(())
    }

    fn warn_of_new_settings(&mut self, sources: &BTreeMap<String, Described>) {
        let readable = sources.values().flatten();
        let now: BTreeMap<_, _> =
            readable.map(|(topic, it)| (topic.name.clone(), settings::unsupported(it))).collect();
        if let Some(before) = &self.unsupported {
            let changed =
                now.iter().filter(|&(name, it)| !it.is_empty() && before.get(name) != Some(it));
            for (name, unsupported) in changed {
                let list = unsupported.join(", ");
                tool::note(format_args!("warning: topic {name}: not carried over: {list}"));
            }
        }
        self.unsupported = Some(now);
    }

    /// `None` for a topic of this cluster that is none of the mirror's business.
    fn follow(
        &mut self,
        source: Option<Described>,
        copy: Option<Described>,
        known: &[Arc<PartitionCopy>],
        routes: &mut Routes,
    ) -> Result<Option<TopicCopy>> {
        let cluster_id = self.clusters.source_id.clone();
        if let Some(Ok((_, settings))) = &copy
            && settings::is_copy_from(&cluster_id, settings)
            && source.is_none()
        {
            ensure!(
                !settings::is_active(settings),
                "the source has deleted it, or does not show it to this user; delete it here too, \
                 or keep it with --cut-over --force --topic"
            );
            return Ok(Some(TopicCopy::CutOver));
        }
        let Some(source) = source else { return Ok(None) };
        let (source, theirs) = source.map_err(|error| anyhow!("in the source, {error}"))?;
        let (copy, ours) = match copy {
            Some(copy) => copy.map_err(anyhow::Error::msg)?,
            None => self.create(&source)?,
        };
        settings::check_origin(&cluster_id, &source, &ours)?;
        if !settings::is_active(&ours) {
            let passed = self.complete.get(&copy.id);
            let ends = tails::check_open_copy(&mut self.clusters, (&source, &copy), passed)?;
            self.complete.insert(copy.id, ends);
            return Ok(Some(TopicCopy::CutOver));
        }
        refuse_extra_partitions(&source, &copy)?;
        let (target, edits) = (&mut self.clusters.target, settings::edits(&theirs, &ours));
        // Before any record, which this cluster's default retention could delete.
        if !edits.is_empty() {
            target.config_admin().alter_configs(&Entity::Topic(copy.name.clone()), &edits)?;
        }
        if copy.partitions.len() < source.partitions.len() {
            target.topic_admin().add_partitions(&copy.name, source.partitions.len() as i32, &[])?;
        }
        Ok(Some(TopicCopy::Copying(route((&source, &copy), known, routes))))
    }

    fn create(&mut self, source: &Topic) -> Result<(Topic, Settings)> {
        let mut admin = self.clusters.target.topic_admin();
        let copy = admin.create_topic(&NewTopic {
            name: source.name.clone(),
            partitions: Some(source.partitions.len() as i32),
            replication_factor: self.replication_factor,
            assignment: Vec::new(),
            configs: settings::of_new_copy(settings::origin(&self.clusters.source_id, source)),
        })?;
        let settings = admin.topic_settings(&[&copy.name])?.remove(&copy.name);
        Ok((copy, settings.context("its copy is being created")?))
    }

    /// Leaves a copier alone if its partitions are the same.
    fn assign(&mut self, routes: Routes) {
        self.copiers.retain(|route, copier| {
            let wanted = routes.get(route).into_iter().flatten();
            wanted.map(Arc::as_ptr).eq(copier.partitions.iter().map(Arc::as_ptr))
        });
        for (route, partitions) in routes {
            self.copiers.entry(route).or_insert_with(|| {
                let (progress, throttle) = (self.progress.clone(), self.throttle.clone());
                Copier::spawn((self.clusters.another(), route), partitions, progress, throttle)
            });
        }
    }
}

/// A topic's partitions. Each that has a leader in both clusters is added to `routes`.
fn route(
    (source, copy): (&Topic, &Topic),
    known: &[Arc<PartitionCopy>],
    routes: &mut Routes,
) -> Vec<Arc<PartitionCopy>> {
    let ids = (source.id, copy.id);
    let place = |index: i32| {
        let known = known.get(index as usize).filter(|known| known.ids == ids).cloned();
        let partition = known.unwrap_or_else(|| PartitionCopy::new(&copy.name, index, ids).into());
        match (source.leader(index), copy.leader(index)) {
            (Ok(from), Ok(to)) => routes.entry((from, to)).or_default().push(partition.clone()),
            (from, _) => {
                let side = if from.is_err() { "in the source" } else { "here" };
                let text = format!("{} has no leader {side}", partition.in_source());
                partition.state().set_problem(Some(Problem { text, severity: Severity::Passing }));
            }
        }
        partition
    };
    source.partitions.iter().map(|partition| partition.index).map(place).collect()
}
