//! A node's data directories, which are valid only all together.
//!
//! Each holds a part of every shard's journal. With one of them missing or out of date, any log could
//! lack records without knowing it, so the node does not start.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result, bail, ensure};

use super::copies;
use super::directory::{Directory, is_in_use};
use super::identity::{IDENTITY_FILE, Identity};
use crate::config::NodeConfig;
use crate::ids::{ClusterId, DirectoryId, NodeId};
use crate::metadata::FeatureLevel;

const IF_LOST: &str = "If it is lost, move the contents of all of this node's directories aside: \
                       the node then fetches every partition that has another replica";

/// The open directories, the main one first. No other process can open them until this is dropped.
#[derive(Debug)]
pub struct DataDir(Mutex<Vec<Directory>>);

fn identity_of(directory: &Directory) -> &Identity {
    directory.identity.as_ref().expect("opening gives every directory an identity")
}

impl DataDir {
    /// Opens `log.dirs`, gives new ones an identity, and makes the main one `config.log_dir`.
    pub fn open(config: &mut NodeConfig) -> Result<Self> {
        let paths: Vec<_> = config.log_dirs().map(PathBuf::as_path).collect();
        let opened = Self::claim(&paths, config.node_id)?;
        config.other_log_dirs = opened.directories().iter().map(|d| d.path.clone()).collect();
        config.log_dir = config.other_log_dirs.remove(0);
        Ok(opened)
    }

    fn claim(paths: &[&Path], node: NodeId) -> Result<Self> {
        let mut directories: Vec<Directory> = Vec::new();
        for path in paths {
            if let Some(twin) = directories.iter().find(|other| is_same_file(&other.path, path)) {
                bail!(
                    "log.dirs has {:?} and {path:?}, which are one directory; name it once",
                    twin.path
                );
            }
            directories.push(Directory::open(path, node)?);
        }
        let used = directories.iter().filter_map(|d| Some((&*d.path, d.identity.as_ref()?)));
        check_whole(&used.collect::<Vec<_>>())?;

        let is_main = |d: &Directory| d.identity.as_ref().is_some_and(|i| i.main == i.directory);
        match directories.iter().position(is_main) {
            Some(main) => directories[..=main].rotate_right(1),
            None => directories[0].store(Identity::alone(node))?,
        }
        let mut found = identity_of(&directories[0]).clone();
        for directory in &directories {
            let Some(identity) = &directory.identity else { continue };
            let copied = copies::inspect(&directory.path, identity)?;
            found.is_snapshot |= copied.is_snapshot;
            found.has_copied_quorum |= copied.has_quorum;
        }
        directories[0].identity = Some(found);
        // A new directory gets its identity before any other lists it as a member. Otherwise a crash
        // in between would make the next start report it as missing.
        let Identity { main, generation, members, .. } = newest(&directories).clone();
        for new in directories.iter_mut().filter(|directory| directory.identity.is_none()) {
            tracing::info!("adding the data directory {:?}", new.path);
            new.store(Identity {
                main,
                generation,
                members: members.clone(),
                ..Identity::alone(node)
            })?;
        }
        Ok(Self(Mutex::new(directories)))
    }

    /// Marks the directories as in use. It must come before any other write.
    pub fn note_start(&self) -> Result<()> {
        // The main identity records that a directory is a copy, and storing the others erases the
        // evidence. So the main one is stored first.
        let main = Identity { is_running: true, checkpoint: None, ..self.main() };
        self.directories()[0].store(main)?;
        self.advance_generation(true)
    }

    /// Marks the stop as clean. It must come after the last write of any log.
    pub fn note_clean_stop(&self) -> Result<()> {
        self.advance_generation(false)?;
        let checkpoint = copies::Fingerprint::of(&self.directories()[0].path);
        self.update(|main| {
            main.is_running = false;
            // At level 1 an older release may run next, and it would leave this in place.
            main.checkpoint = checkpoint.filter(|_| main.feature_level > FeatureLevel::V1);
        })
    }

    /// Takes the directories as they are, even if they are copies.
    pub fn trust(&self, feature_level: FeatureLevel) -> Result<()> {
        let main =
            Identity { feature_level, is_snapshot: false, has_copied_quorum: false, ..self.main() };
        let mut directories = self.directories();
        for directory in &mut directories[1..] {
            directory.store(identity_of(directory).clone())?;
        }
        directories[0].store(main)
    }

    /// Writes the list of members to every directory, and raises the generation twice. An earlier
    /// copy of a directory is then two behind, while a crash on the way leaves at most one between
    /// them.
    fn advance_generation(&self, is_running: bool) -> Result<()> {
        let mut directories = self.directories();
        if directories.len() == 1 {
            return Ok(());
        }
        let member = |d: &Directory| Ok((identity_of(d).directory, std::path::absolute(&d.path)?));
        let members: BTreeMap<_, _> = directories.iter().map(member).collect::<Result<_>>()?;
        let latest = newest(&directories).generation;
        for generation in latest..=latest + 2 {
            for behind in directories.iter_mut().filter(|d| identity_of(d).generation < generation)
            {
                let members = members.clone();
                behind.store(Identity {
                    generation,
                    members,
                    is_running,
                    ..identity_of(behind).clone()
                })?;
            }
        }
        Ok(())
    }

    /// The identity of the main directory.
    pub(super) fn main(&self) -> Identity {
        identity_of(&self.directories()[0]).clone()
    }

    /// Changes the main directory's identity, durably.
    pub(super) fn update(&self, change: impl FnOnce(&mut Identity)) -> Result<()> {
        let main = &mut self.directories()[0];
        let mut identity = identity_of(main).clone();
        change(&mut identity);
        if identity == *identity_of(main) { Ok(()) } else { main.store(identity) }
    }

    pub fn directory_id(&self) -> DirectoryId {
        identity_of(&self.directories()[0]).directory
    }

    /// `None` until the node has first joined a cluster.
    pub fn cluster_id(&self) -> Option<ClusterId> {
        identity_of(&self.directories()[0]).cluster
    }

    /// Ties the directories to `cluster`, durably. Fails if they belong to another.
    pub fn adopt_cluster(&self, cluster: ClusterId) -> Result<()> {
        self.check_cluster(cluster)?;
        self.update(|main| main.cluster = Some(cluster))
    }

    pub fn check_cluster(&self, cluster: ClusterId) -> Result<()> {
        let main = &self.directories()[0];
        let own = identity_of(main).cluster.unwrap_or(cluster);
        ensure!(
            own == cluster,
            "the data directory {:?} belongs to cluster {own}, but the controllers lead cluster \
             {cluster}; check controller.quorum.voters, or use an empty directory",
            main.path
        );
        Ok(())
    }

    fn directories(&self) -> MutexGuard<'_, Vec<Directory>> {
        self.0.lock().expect("nothing panics while it holds the directories")
    }
}

fn newest(directories: &[Directory]) -> &Identity {
    let identities = directories.iter().filter_map(|directory| directory.identity.as_ref());
    identities.max_by_key(|identity| identity.generation).expect("the main directory has one")
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let inode = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    inode(a).is_some() && inode(a) == inode(b)
}

/// Checks that these are all of one node's directories, each once, as it last left them.
fn check_whole(used: &[(&Path, &Identity)]) -> Result<()> {
    let Some(&(newest_path, newest)) = used.iter().max_by_key(|(_, identity)| identity.generation)
    else {
        return Ok(());
    };
    for (at, &(path, identity)) in used.iter().enumerate() {
        ensure!(
            identity.main == newest.main,
            "the data directories {path:?} and {newest_path:?} were not used together; check what \
             is mounted there. A directory that is to be added must be empty"
        );
        if let Some((twin, _)) = used[..at].iter().find(|(_, i)| i.directory == identity.directory)
        {
            bail!(
                "the data directories {twin:?} and {path:?} are copies of one; keep only one in log.dirs"
            );
        }
        ensure!(
            identity.generation + 1 >= newest.generation,
            "the data directory {path:?} is an older copy than {newest_path:?}; put back the one \
             that this node last used. {IF_LOST}"
        );
    }
    let is_present = |id: &DirectoryId| used.iter().any(|(_, identity)| identity.directory == *id);
    let mut members = used.iter().flat_map(|(_, identity)| &identity.members);
    let missing = match members.find(|(id, _)| !is_present(id)) {
        Some((_, path)) => format!("the data directory that was at {path:?}"),
        None if is_present(&newest.main) => return Ok(()),
        None => format!("the data directory that {newest_path:?} was added to"),
    };
    bail!("{missing} is empty or not in log.dirs; mount its disk, and list it. {IF_LOST}")
}

/// The data directory that `path` is, or that holds it as a partition's or the journal's file.
pub fn enclosing(path: &Path) -> Option<&Path> {
    path.ancestors().take(3).find(|directory| directory.join(IDENTITY_FILE).exists())
}

/// All directories of the node that has `root`, the main one first, or `None` while it runs. Each
/// is sought among `candidates`, and then where the node last had it.
pub fn whole_node(root: &Path, candidates: &[&Path]) -> Result<Option<Vec<PathBuf>>> {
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
    check_whole(&found.iter().map(|(path, identity)| (&**path, identity)).collect::<Vec<_>>())?;
    found.sort_by_key(|(_, identity)| identity.directory != identity.main);
    Ok(Some(found.into_iter().map(|(path, _)| path).collect()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use uuid::Uuid;

    use super::*;

    const IDENTITY_DRAFT: &str = "corelane.identity.tmp";
    const NODE: NodeId = NodeId(1);

    fn refusal(path: &Path, node: NodeId) -> String {
        format!("{:#}", DataDir::claim(&[path], node).unwrap_err())
    }

    #[test]
    fn a_directory_keeps_its_node_and_its_cluster() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("not/there/yet");
        let (own, other) = (ClusterId(Uuid::new_v4()), ClusterId(Uuid::new_v4()));
        let first = DataDir::claim(&[&path], NODE).unwrap();
        assert_eq!(first.cluster_id(), None);
        first.adopt_cluster(own).unwrap();
        let id = first.directory_id();
        assert!(refusal(&path, NODE).contains("in use"));
        drop(first);

        let second = DataDir::claim(&[&path], NODE).unwrap();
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
        DataDir::claim(&[root.path()], NODE).unwrap();
        assert!(!root.path().join(IDENTITY_DRAFT).exists());
    }

    struct Disks(tempfile::TempDir);

    impl Disks {
        fn path(&self, name: char) -> PathBuf {
            self.0.path().join(name.to_string())
        }

        /// Opens a directory for each letter.
        fn open(&self, names: &str) -> Result<DataDir> {
            let paths: Vec<_> = names.chars().map(|name| self.path(name)).collect();
            DataDir::claim(&paths.iter().map(PathBuf::as_path).collect::<Vec<_>>(), NODE)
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
        let disks = Disks(tempfile::tempdir().unwrap());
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
    fn a_start_may_fail_at_any_directory_any_number_of_times() {
        let disks = Disks(tempfile::tempdir().unwrap());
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
