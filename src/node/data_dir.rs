//! A node's open data directories, and the identities that it keeps up to date in all of them.
//!
//! Each has what holds for the whole node, so that any of them may fail.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::copies::Fingerprint;
use super::directory::{Directory, is_in_use};
use super::identity::{IDENTITY_FILE, Identity};
use super::members::{Members, describe};
use super::opening::{Listed, Opened, open_all};
use super::place::Place;
use super::timeouts::call_all;
use crate::config::NodeConfig;
use crate::ids::{ClusterId, DirectoryId, NodeId};
use crate::log::{Disks, Journals};
use crate::metadata::FeatureLevel;

/// No other process can open the directories until this is dropped.
#[derive(Debug)]
pub struct DataDir {
    pub disks: Arc<Disks>,
    is_broker: bool,
    timeout: Duration,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// What holds for the whole node.
    node: Identity,
    /// By root. One that is offline is let go, so that its disk can be unmounted.
    directories: BTreeMap<usize, Directory>,
}

/// What to do about a directory that has no room for its identity.
#[derive(Clone, Copy, PartialEq)]
enum IfFull {
    Fail,
    /// It is enough that another one has it.
    Skip,
}

fn identity_of(directory: &Directory) -> &Identity {
    directory.identity.as_ref().expect("opening gives every directory an identity")
}

impl DataDir {
    /// Opens `log.dirs`, gives new ones an identity, and makes the one for `quorum/`
    /// `config.log_dir`. The order of `config.log_dirs()` is then that of the roots.
    pub fn open(config: &mut NodeConfig) -> Result<Self> {
        let paths: Vec<_> = config.log_dirs().map(PathBuf::as_path).collect();
        let (node, timeout) = ((config.node_id, config.is_broker), config.log_dir_stall_timeout);
        let (opened, mut paths) = Self::claim(&paths, node, timeout)?;
        config.log_dir = paths.remove(0);
        config.other_log_dirs = paths;
        Ok(opened)
    }

    fn claim(
        paths: &[&Path],
        (node_id, is_broker): (NodeId, bool),
        timeout: Duration,
    ) -> Result<(Self, Vec<PathBuf>)> {
        let Opened { listed, mut node, journals, are_independent } =
            open_all(paths, (node_id, is_broker), timeout)?;
        let described =
            |it: &Listed| Ok(describe(std::path::absolute(&it.path)?, &it.identity, &node));
        let disks =
            Disks::new(listed.iter().map(described).collect::<io::Result<Vec<_>>>()?, journals);
        if are_independent && is_broker {
            disks.allow_offline();
        }
        let (mut directories, mut paths) = (BTreeMap::new(), Vec::new());
        for (root, Listed { path, identity, opened }) in listed.into_iter().enumerate() {
            // A new directory gets its identity before any other lists it as a member. Otherwise a
            // crash in between would make the next start report it as missing.
            let with_identity = |mut directory: Directory| {
                if directory.identity.is_none() {
                    if identity.directory != identity.main {
                        tracing::info!("adding the data directory {path:?}");
                    }
                    let new = Identity {
                        is_running: false,
                        has_own_journal: false,
                        checkpoint: None,
                        ..identity
                    };
                    directory.identity = Some(directory.storing(new)()?);
                }
                anyhow::Ok(directory)
            };
            match opened {
                Ok(directory) => drop(directories.insert(root, with_identity(directory)?)),
                Err(error) => fail(&disks, root, error)?,
            }
            paths.push(path);
        }
        list_members(&mut node, &disks, &directories);
        let state = Mutex::new(State { node, directories });
        Ok((Self { disks: disks.into(), is_broker, timeout, state }, paths))
    }

    /// Marks the directories as in use. It must come before any other write.
    pub fn note_start(&self) -> Result<()> {
        // Storing a copied identity erases the evidence, which is why each says what was found.
        let is_shared = self.disks.journals() == Journals::Shared;
        let Identity { cluster, feature_level, is_snapshot, has_copied_quorum, applied, .. } =
            self.node();
        self.store(IfFull::Fail, |it| {
            (it.cluster, it.feature_level) = (cluster, feature_level);
            (it.is_snapshot, it.has_copied_quorum) = (is_snapshot, has_copied_quorum);
            (it.is_running, it.checkpoint) = (true, None);
            it.has_own_journal &= !is_shared;
            if !it.has_own_journal {
                it.applied = applied;
            }
        })?;
        self.advance_generation()
    }

    /// To be called after recovery, and before any log is written again.
    pub fn note_recovery(&self) -> Result<()> {
        let has_own_journal = self.is_broker
            && self.disks.journals() != Journals::Shared
            && !self.node().members.is_empty();
        let online: Vec<_> =
            self.disks.online_roots().map(|it| self.disks.directory(it).id).collect();
        self.store(IfFull::Fail, |it| {
            it.has_own_journal |= has_own_journal;
            it.offline.retain(|id, _| !online.contains(id));
        })?;
        if self.is_broker && self.node().feature_level > FeatureLevel::V1 {
            self.disks.allow_offline();
        }
        Ok(())
    }

    /// Marks the stop as clean. It must come after the last write of any log.
    pub fn note_clean_stop(&self) -> Result<()> {
        self.advance_generation()?;
        // At level 1 an older release may run next, and it would leave these in place.
        let has_level_2 = self.node().feature_level > FeatureLevel::V1;
        let fingerprint =
            |root| (self.disks.directory(root).id, Fingerprint::of(self.disks.path(root)));
        let roots = self.disks.online_roots().filter(|_| has_level_2);
        let fingerprints: BTreeMap<_, _> = roots.map(fingerprint).collect();
        self.store(IfFull::Fail, |it| {
            (it.is_running, it.checkpoint) =
                (false, fingerprints.get(&it.directory).copied().flatten());
        })
    }

    /// Takes the directories as they are, even if they are copies.
    pub fn trust(&self, feature_level: FeatureLevel) -> Result<()> {
        self.store(IfFull::Fail, |it| {
            (it.feature_level, it.is_snapshot, it.has_copied_quorum) =
                (feature_level, false, false);
            // It makes the identity differ, so that it is stored with the birth times of the copy.
            it.birth_times = Default::default();
        })
    }

    /// Writes the list of members to every directory, and raises the generation twice. An earlier
    /// copy of a directory is then two behind, while a crash on the way leaves at most one between
    /// them.
    fn advance_generation(&self) -> Result<()> {
        let Identity { generation: latest, members, places, .. } = self.node();
        for generation in (latest..=latest + 2).filter(|_| !members.is_empty()) {
            self.store(IfFull::Fail, |it| {
                if it.generation < generation {
                    (it.generation, it.members, it.places) =
                        (generation, members.clone(), places.clone());
                }
            })?;
        }
        Ok(())
    }

    /// What holds for the whole node.
    pub(super) fn node(&self) -> Identity {
        self.state().node.clone()
    }

    /// Changes the identities, durably.
    pub(super) fn update(&self, change: impl Fn(&mut Identity)) -> Result<()> {
        self.store(IfFull::Skip, change)
    }

    /// Succeeds once a directory has the change, and the others that are online have it or are full.
    fn store(&self, if_full: IfFull, change: impl Fn(&mut Identity)) -> Result<()> {
        let State { node, directories } = &mut *self.state();
        change(node);
        for (_, gone) in directories.extract_if(.., |&root, _| !self.disks.is_online(root)) {
            node.offline.insert(identity_of(&gone).directory, identity_of(&gone).generation);
        }
        let changed = |(&root, directory): (&usize, &Directory)| {
            let mut identity = identity_of(directory).clone();
            change(&mut identity);
            identity.offline.clone_from(&node.offline);
            (identity != *identity_of(directory)).then(|| (root, directory.storing(identity)))
        };
        let calls = directories.iter().filter_map(changed).collect();
        let mut full = Vec::new();
        for (root, stored) in call_all(calls, self.timeout, |root| !self.disks.is_online(root))? {
            match stored {
                Ok(identity) => {
                    directories.get_mut(&root).expect("it was called").identity = Some(identity)
                }
                Err(error) if if_full == IfFull::Skip && !self.is_failure(&error) => {
                    full.push(error)
                }
                Err(error) => fail(&self.disks, root, error)?,
            }
        }
        let has_stored = self.disks.online_roots().count() > full.len();
        full.pop().filter(|_| !has_stored).map_or(Ok(()), Err)
    }

    /// Whether a running node gives a directory up for this error, or else tries again.
    fn is_failure(&self, error: &anyhow::Error) -> bool {
        let Some(error) = error.downcast_ref::<io::Error>() else { return false };
        let passes =
            matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
                || matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
        !passes && self.disks.can_lose_one()
    }

    /// The id that stands for all directories.
    pub fn directory_id(&self) -> DirectoryId {
        self.node().main
    }

    /// The directories that the node has had, and that are not online.
    pub fn lost_directories(&self) -> Vec<DirectoryId> {
        let is_online = |id| self.disks.online_roots().any(|it| self.disks.directory(it).id == id);
        self.node().members.into_keys().filter(|&id| !is_online(id)).collect()
    }

    /// `None` until the node has first joined a cluster.
    pub fn cluster_id(&self) -> Option<ClusterId> {
        self.node().cluster
    }

    /// Ties the directories to `cluster`, durably. Fails if they belong to another.
    pub fn adopt_cluster(&self, cluster: ClusterId) -> Result<()> {
        self.check_cluster(cluster)?;
        self.update(|it| it.cluster = Some(cluster))
    }

    pub fn check_cluster(&self, cluster: ClusterId) -> Result<()> {
        let own = self.cluster_id().unwrap_or(cluster);
        ensure!(
            own == cluster,
            "the data directory {:?} belongs to cluster {own}, but the controllers lead cluster \
             {cluster}; check controller.quorum.voters, or use an empty directory",
            self.disks.path(0)
        );
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while it holds the directories")
    }
}

/// Takes a directory offline. Returns the `error` if the node cannot do without that.
fn fail(disks: &Disks, root: usize, error: anyhow::Error) -> Result<()> {
    disks.fail(root, &format!("{error:#}"));
    if disks.can_serve() { Ok(()) } else { Err(error) }
}

/// Brings the node's list of members in line with `log.dirs`.
fn list_members(node: &mut Identity, disks: &Disks, open: &BTreeMap<usize, Directory>) {
    if node.members.is_empty() && disks.roots().len() == 1 {
        return;
    }
    let is_open = |id: &DirectoryId| open.values().any(|it| identity_of(it).directory == *id);
    for (id, path) in node.members.iter_mut().filter(|(id, _)| !is_open(id)) {
        // The last run may have ended between two steps of raising the generation.
        node.offline.entry(*id).or_insert(node.generation.saturating_sub(1));
        let is_listed = disks.roots().any(|root| disks.directory(root).id == *id);
        if !is_listed && path != Path::new("") {
            tracing::warn!(
                "the data directory that was at {path:?} is gone, so its partitions are fetched \
                 from their other replicas"
            );
            *path = PathBuf::new();
            node.places.remove(id);
        }
    }
    for root in disks.roots() {
        let (id, path) = (disks.directory(root).id, disks.path(root));
        node.members.insert(id, path.into());
        if disks.is_online(root) {
            node.places.remove(&id);
            node.places.extend(Place::of(path).map(|place| (id, place)));
        }
    }
}

/// The data directory that `path` is, or that holds it as a partition's or the journal's file.
pub fn enclosing(path: &Path) -> Option<&Path> {
    path.ancestors().take(3).find(|directory| directory.join(IDENTITY_FILE).exists())
}

/// The directories of the node that has `root`, or `None` while it runs. Each is sought among `candidates`, and then where the node last had it.
pub fn whole_node(root: &Path, candidates: &[&Path]) -> Result<Option<Disks>> {
    let own = Identity::read(root)?.with_context(|| format!("{root:?} has no {IDENTITY_FILE}"))?;
    let last_seen = own.members.values().filter_map(|path| path.canonicalize().ok());
    let mut found = vec![(root.to_owned(), own.clone())];
    for path in candidates.iter().map(PathBuf::from).chain(last_seen) {
        if let Ok(Some(identity)) = Identity::read(&path)
            && identity.main == own.main
            && found.iter().all(|(_, other)| other.directory != identity.directory)
        {
            found.push((path, identity));
        }
    }
    if found.iter().any(|(path, _)| is_in_use(path)) {
        return Ok(None);
    }
    found.sort_by_key(|(_, identity)| identity.directory != identity.main);
    let members = Members(found.iter().map(|(path, identity)| (&**path, identity)).collect());
    members.check()?;
    let (node, journals) = (members.merged(), members.journals());
    Ok(Some(Disks::new(
        found.iter().map(|(path, own)| describe(path.clone(), own, &node)),
        journals,
    )))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use uuid::Uuid;

    use super::*;

    const IDENTITY_DRAFT: &str = "corelane.identity.tmp";
    const NODE: NodeId = NodeId(1);

    fn claim(paths: &[&Path], node: NodeId) -> Result<DataDir> {
        Ok(DataDir::claim(paths, (node, true), Duration::from_secs(60))?.0)
    }

    fn refusal(path: &Path, node: NodeId) -> String {
        format!("{:#}", claim(&[path], node).unwrap_err())
    }

    #[test]
    fn a_directory_keeps_its_node_and_its_cluster() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("not/there/yet");
        let (own, other) = (ClusterId(Uuid::new_v4()), ClusterId(Uuid::new_v4()));
        let first = claim(&[&path], NODE).unwrap();
        assert_eq!(first.cluster_id(), None);
        first.adopt_cluster(own).unwrap();
        let id = first.directory_id();
        assert!(refusal(&path, NODE).contains("in use"));
        drop(first);

        let second = claim(&[&path], NODE).unwrap();
        assert_eq!((second.directory_id(), second.cluster_id()), (id, Some(own)));
        second.adopt_cluster(own).unwrap();
        let error = second.adopt_cluster(other).unwrap_err().to_string();
        assert!(error.contains(&format!("belongs to cluster {own}")), "{error}");
        drop(second);
        assert!(refusal(&path, NodeId(2)).contains("belongs to node 1, but node.id is 2"));
    }

    #[test]
    fn data_without_an_identity_is_refused_and_gains_no_file() {
        for (file, cause) in [
            ("meta.properties", "Kafka's own data"),
            ("orders-0/00000000000000000000.log", "Kafka's own data"),
            ("journal/0", "no corelane.identity"),
        ] {
            let root = tempfile::tempdir().unwrap();
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(&file, "data").unwrap();
            assert!(refusal(root.path(), NODE).contains(cause), "{file:?}");
            assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
        }
    }

    #[test]
    fn a_fresh_file_system_and_an_interrupted_first_start_are_accepted() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("lost+found")).unwrap();
        fs::write(root.path().join(IDENTITY_DRAFT), "vers").unwrap();
        claim(&[root.path()], NODE).unwrap();
        assert!(!root.path().join(IDENTITY_DRAFT).exists());
    }

    struct Mounts(tempfile::TempDir);

    impl Mounts {
        fn path(&self, name: char) -> PathBuf {
            self.0.path().join(name.to_string())
        }

        /// Opens a directory for each letter.
        fn open(&self, names: &str) -> Result<DataDir> {
            let paths: Vec<_> = names.chars().map(|name| self.path(name)).collect();
            claim(&paths.iter().map(PathBuf::as_path).collect::<Vec<_>>(), NODE)
        }

        fn start(&self, names: &str) -> DirectoryId {
            let opened = self.open(names).unwrap();
            opened.note_start().unwrap();
            opened.directory_id()
        }

        fn copy(&self, from: char, to: char) {
            let [from, to] = [from, to].map(|name| self.path(name).join(IDENTITY_FILE));
            fs::create_dir_all(to.parent().unwrap()).unwrap();
            fs::copy(from, to).unwrap();
        }
    }

    #[test]
    fn directories_may_be_added_and_reordered_but_none_may_be_missed() {
        let disks = Mounts(tempfile::tempdir().unwrap());
        let id = disks.start("a");
        disks.copy('a', 'v');
        assert_eq!(disks.start("ba"), id);
        disks.copy('b', 'o');
        assert_eq!(disks.start("abc"), id);
        disks.copy('b', 't');
        disks.start("xy");
        std::os::unix::fs::symlink(disks.path('a'), disks.path('l')).unwrap();
        for (names, cause) in [
            ("ac", "/b\" is empty or not in log.dirs"),
            ("nbc", "/a\" is empty or not in log.dirs"),
            ("ayc", "not used together"),
            ("aoc", "/o\" is an older copy"),
            ("vbc", "/v\" is an older copy"),
            ("abct", "copies of one"),
            ("abcl", "are one directory"),
        ] {
            let error = disks.open(names).unwrap_err().to_string();
            assert!(error.contains(cause), "{names}: {error}");
        }
        assert_eq!(fs::read_dir(disks.path('n')).unwrap().count(), 0);
        assert_eq!(disks.start("cta"), id);
    }

    #[test]
    fn at_level_2_any_directory_may_be_missing_and_may_return_but_not_as_an_older_copy() {
        let disks = Mounts(tempfile::tempdir().unwrap());
        let cluster = ClusterId(Uuid::new_v4());
        let run = |names| {
            let opened = disks.open(names).unwrap();
            opened.note_start().unwrap();
            for root in opened.disks.online_roots() {
                fs::create_dir_all(opened.disks.path(root).join("checkpoint")).unwrap();
            }
            opened.note_recovery().unwrap();
            opened.adopt_cluster(cluster).unwrap();
            opened.update(|it| it.feature_level = FeatureLevel::V2).unwrap();
            opened.note_clean_stop().unwrap();
            let returned =
                opened.disks.roots().filter(|&it| opened.disks.directory(it).was_offline);
            let counts = [opened.lost_directories().len(), opened.disks.offline_roots().count()];
            (opened.directory_id(), counts, returned.count())
        };
        let id = run("abc").0;
        disks.copy('b', 'o');
        assert_eq!(run("abc"), (id, [0, 0], 0));
        assert_eq!(run("c"), (id, [2, 0], 0));
        assert!(disks.open("aoc").unwrap_err().to_string().contains("is an older copy"));
        assert_eq!(run("cba"), (id, [0, 0], 2));

        let obstacle = disks.path('a').join(IDENTITY_DRAFT);
        fs::create_dir(&obstacle).unwrap();
        assert_eq!(run("abc"), (id, [1, 1], 0));
        fs::remove_dir(&obstacle).unwrap();
        assert_eq!(run("abc"), (id, [0, 0], 1));

        fs::remove_dir(disks.path('a').join("checkpoint")).unwrap();
        assert_eq!(run("abc"), (id, [1, 1], 0));
        fs::remove_dir_all(disks.path('a')).unwrap();
        assert_eq!(run("abc"), (id, [1, 0], 0));
        assert_eq!(disks.open("a").unwrap().cluster_id(), Some(cluster));
    }

    #[test]
    fn a_start_may_fail_at_any_directory_any_number_of_times() {
        let disks = Mounts(tempfile::tempdir().unwrap());
        for broken in "abcbbcaacc".chars() {
            let obstacle = disks.path(broken).join(IDENTITY_DRAFT);
            fs::create_dir_all(&obstacle).unwrap();
            let error = disks.open("abc").and_then(|all| all.note_start()).unwrap_err();
            assert!(error.to_string().starts_with("cannot update"), "{error:#}");
            fs::remove_dir(obstacle).unwrap();
        }
        disks.start("abc");
        assert!(disks.open("ab").is_err());
    }
}
