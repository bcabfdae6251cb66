//! A host's `/proc` and `/sys`, which may be copies under another root.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, ensure};

/// Paths given to it, and those it returns, are absolute as the host sees them.
pub struct Host {
    root: PathBuf,
}

impl Host {
    pub fn under(root: &Path) -> Result<Self> {
        let root = root.canonicalize().with_context(|| format!("cannot use the root {root:?}"))?;
        ensure!(
            root.join("proc").is_dir() && root.join("sys").is_dir(),
            "{root:?} has no proc and sys; --root takes the directory that holds both"
        );
        Ok(Self { root })
    }

    /// Whether this process runs on it, so that its system calls can be tried.
    pub(super) fn is_live(&self) -> bool {
        self.root == Path::new("/")
    }

    pub(super) fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    /// Follows links, but never out of the root.
    pub(super) fn resolve(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let real = self.locate(path).canonicalize()?;
        let inside = real.strip_prefix(&self.root).map(|inside| Path::new("/").join(inside));
        inside.map_err(|_| io::Error::other("it leads out of the root"))
    }

    /// The directory at `path`, or else the nearest above it, where it would be created.
    pub(super) fn nearest_directory(&self, path: &Path) -> PathBuf {
        let mut existing = path.ancestors().filter_map(|path| self.resolve(path).ok());
        existing.find(|path| self.locate(path).is_dir()).unwrap_or_else(|| "/".into())
    }

    pub(super) fn text(&self, path: impl AsRef<Path>) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.locate(self.resolve(path)?))?).into_owned())
    }

    /// A setting as it would be written: of a menu such as `always [never]`, the chosen word.
    pub(super) fn value(&self, path: impl AsRef<Path>) -> io::Result<String> {
        let text = self.text(path)?;
        let words: Vec<_> = text.split_whitespace().collect();
        let chosen = words.iter().find_map(|word| word.strip_prefix('[')?.strip_suffix(']'));
        Ok(chosen.map_or_else(|| words.join(" "), String::from))
    }

    /// Changes a setting of the kernel. It creates no file, and writes only under /proc and /sys.
    pub(super) fn set(&self, path: &Path, value: &str) -> io::Result<()> {
        let path = self.resolve(path)?;
        if !path.starts_with("/proc") && !path.starts_with("/sys") {
            return Err(io::Error::other("it is not under /proc or /sys"));
        }
        let mut file = fs::File::options().write(true).truncate(true).open(self.locate(path))?;
        io::Write::write_all(&mut file, format!("{value}\n").as_bytes())
    }

    /// The names in a directory, with `tx-9` before `tx-10`. A missing one has none.
    pub(super) fn names(&self, path: impl AsRef<Path>) -> Vec<String> {
        let entries = fs::read_dir(self.locate(path)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
        names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        names
    }
}
