//! Holds the source to the layers that `docs/internals/architecture.md` describes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// The modules that a test or a simulator drives with a clock of its own.
const CLOCKLESS: &[&str] = &["log", "replication", "balance", "controller", "coordinator"];
const CLOCKS: &[&str] =
    &["Instant::now", "SystemTime", ".elapsed()", "thread::sleep", "tokio::time"];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

struct Source {
    path: PathBuf,
    module: String,
    /// Without comments and unit tests.
    code: String,
}

fn files_under(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn sources() -> Vec<Source> {
    let src = root().join("src");
    let read = |file: PathBuf| {
        let path = file.strip_prefix(&src).unwrap().to_owned();
        let names: Vec<_> = path.to_str()?.strip_suffix(".rs")?.split('/').collect();
        if names.contains(&"tests") || matches!(names[..], ["lib" | "main"]) {
            return None;
        }
        let text = fs::read_to_string(&file).unwrap();
        let lines = text.split("#[cfg(test)]\nmod tests {").next()?.lines();
        let code: Vec<_> = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
        Some(Source { module: names[0].to_owned(), code: code.join("\n"), path })
    };
    files_under(&src).into_iter().filter_map(read).collect()
}

/// Each module of the table, with those that it may use.
fn layers() -> BTreeMap<String, BTreeSet<String>> {
    let page = fs::read_to_string(root().join("docs/internals/architecture.md")).unwrap();
    let table = page.lines().skip_while(|line| !line.starts_with("| `src/` |")).skip(2);
    let mut layers = BTreeMap::new();
    for row in table.take_while(|line| line.starts_with('|')) {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        let module = cells[1].trim_matches(['`', '/']).trim_end_matches(".rs");
        let named = cells[3].split([',', ' ']).map(String::from).collect::<BTreeSet<_>>();
        let mut allowed = if cells[3].starts_with("all above") {
            layers.keys().filter(|&above| !named.contains(above)).cloned().collect()
        } else {
            named
        };
        allowed.extend([module, "checksum", "ids"].map(str::to_owned));
        layers.insert(module.to_owned(), allowed);
    }
    layers
}

/// The first name of each path from the crate's root. A braced list gives an empty one.
fn modules_used(code: &str) -> impl Iterator<Item = &str> {
    let ends_name = |c: char| !c.is_alphanumeric() && c != '_';
    code.split("crate::").skip(1).filter_map(move |path| path.split(ends_name).next())
}

#[test]
fn modules_use_only_what_the_architecture_allows() {
    let layers = layers();
    let mut faults = BTreeSet::new();
    for Source { path, module, code } in sources() {
        let Some(allowed) = layers.get(&module) else {
            faults.insert(format!("{module} has no row in the table"));
            continue;
        };
        for used in modules_used(&code).filter(|&used| !allowed.contains(used)) {
            faults.insert(format!("{} uses crate::{used}", path.display()));
        }
    }
    assert!(faults.is_empty(), "against docs/internals/architecture.md: {faults:#?}");
}

#[track_caller]
fn assert_absent(words: &[&str], applies_to: impl Fn(&str) -> bool) {
    let sources: Vec<_> = sources().into_iter().filter(|s| applies_to(&s.module)).collect();
    assert!(!sources.is_empty());
    for Source { path, code, .. } in sources {
        for word in words {
            assert!(!code.contains(word), "{} must do without {word}", path.display());
        }
    }
}

#[test]
fn state_machines_are_told_the_time() {
    assert_absent(&[CLOCKS, &["tokio::"]].concat(), |module| CLOCKLESS.contains(&module));
}

#[test]
fn the_shard_takes_the_time_from_its_runtime() {
    assert_absent(CLOCKS, |module| ["shard", "api"].contains(&module));
}

#[test]
fn only_the_io_uring_runtime_knows_glommio() {
    for Source { path, code, .. } in sources() {
        let is_user = ["glommio::", "use glommio"].iter().any(|word| code.contains(word));
        assert!(!is_user || path.starts_with("runtime/uring"), "{} uses glommio", path.display());
    }
}

/// The poller would sleep beside a task that it does not know of, and never looks at glommio's
/// timers, sockets, files or threads.
#[test]
fn the_poller_hears_of_every_task_and_wait() {
    let owners: [(&str, &[&str]); _] = [
        ("spawn_local", &["runtime/uring/tasks.rs", "runtime/uring/poller.rs"]),
        ("spawn_blocking", &["runtime/uring/helper_threads.rs", "runtime/uring/mod.rs"]),
        ("BufferedFile", &[]),
        ("DmaFile", &[]),
        ("glommio::timer", &[]),
        ("glommio::net", &[]),
    ];
    for Source { path, code, .. } in
        sources().into_iter().filter(|s| s.path.starts_with("runtime/uring"))
    {
        for (word, files) in owners {
            let is_owner = files.iter().any(|file| path == Path::new(file));
            assert!(is_owner || !code.contains(word), "{} must do without {word}", path.display());
        }
    }
}

fn first_name(text: &str) -> &str {
    text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default()
}

/// The type of an `impl` line that implements no trait.
fn implemented_type(line: &str) -> Option<&str> {
    let header = line.strip_prefix("impl").filter(|_| !line.contains(" for "))?;
    let (header, mut depth) = (header.replace("->", "  "), 0);
    let after_parameters = header.find(|c| {
        depth += i32::from(c == '<') - i32::from(c == '>');
        depth == 0 && c == ' '
    })?;
    Some(first_name(line["impl".len() + after_parameters..].trim_start_matches(" dyn ")))
}

fn defines(code: &str, name: &str) -> bool {
    let mut rests = ["struct ", "enum ", "trait "].iter().flat_map(|word| code.split(word).skip(1));
    rests.any(|rest| first_name(rest) == name)
}

#[test]
fn a_types_methods_are_in_the_file_that_defines_it() {
    let mut faults = BTreeSet::new();
    for Source { path, code, .. } in &sources() {
        // Such a file defines its types through the macro.
        let is_foreign = |&name: &&str| !defines(code, name) && !code.contains("macro_rules!");
        let foreign = code.lines().filter_map(implemented_type).filter(is_foreign);
        faults.extend(foreign.map(|name| format!("{} adds methods to {name}", path.display())));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

/// The first name of each path that `text` starts with: one, or several in braces.
fn first_names(text: &str) -> Vec<&str> {
    let Some(list) = text.strip_prefix('{') else { return vec![first_name(text)] };
    let mut depth = 0;
    let items = list.split(';').next().unwrap_or_default().split(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0 && c == ','
    });
    items.map(first_name).collect()
}

/// For each file or subfolder of `module`, the others that it uses.
fn uses_within(module: &str) -> BTreeMap<String, BTreeSet<String>> {
    let sources: Vec<_> = sources().into_iter().filter(|it| it.module == module).collect();
    let (front, parts): (Vec<_>, Vec<_>) =
        sources.iter().partition(|it| it.path == Path::new(module).join("mod.rs"));
    // What `mod.rs` passes on counts as its origin's.
    let mut origins = BTreeMap::new();
    for export in front[0].code.split("use ").skip(1) {
        let path = export.split(';').next().unwrap_or_default().trim_start_matches("self::");
        let names = path.split([':', '{', ',', ' ']).map(first_name).skip(1);
        origins.extend(
            names.filter(|it| it.starts_with(char::is_uppercase)).map(|it| (it, first_name(path))),
        );
    }
    let mut uses = BTreeMap::<_, BTreeSet<_>>::new();
    for Source { path, code, .. } in parts {
        let names: Vec<_> =
            path.iter().skip(1).map(|it| first_name(it.to_str().unwrap())).collect();
        let depth = names.len() - usize::from(names.ends_with(&["mod"]));
        let prefixes = [format!("crate::{module}::"), "super::".repeat(depth)];
        let used = prefixes.iter().flat_map(|it| code.split(it).skip(1)).flat_map(first_names);
        let used = used.map(|name| origins.get(name).copied().unwrap_or(name));
        let others = used.filter(|&name| name != names[0]).map(String::from);
        uses.entry(names[0].to_owned()).or_default().extend(others);
    }
    uses
}

#[test]
fn the_parts_of_the_log_and_of_the_shard_import_each_other_without_circles() {
    for module in ["log", "shard"] {
        let mut uses = uses_within(module);
        assert!(uses.values().any(|used| used.iter().any(|it| uses.contains_key(it))));
        // Whatever is left after removing those that use none of the rest rests on a circle.
        while let Some((part, _)) =
            uses.iter().find(|(_, used)| used.iter().all(|it| !uses.contains_key(it)))
        {
            uses.remove(&part.clone());
        }
        assert!(uses.is_empty(), "these parts of {module}/ have a circle: {uses:#?}");
    }
}
