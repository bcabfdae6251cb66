//! `corelane dump`.

mod printer;

use std::collections::BTreeMap;
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use self::printer::{Detail, Printer};
use super::tool;
use crate::log::inspect::{self, Finding, Survey};
use crate::node::data_dir;

#[derive(clap::Args)]
pub struct Args {
    /// Data directories, partition directories, segments or journal files
    #[arg(value_name = "PATH", required_unless_present = "files")]
    paths: Vec<PathBuf>,
    /// More paths, separated by commas, as for kafka-dump-log
    #[arg(long, value_name = "PATHS", value_delimiter = ',')]
    files: Vec<PathBuf>,
    /// Print every record too
    #[arg(long, visible_alias = "print-data-log", conflicts_with = "summary")]
    records: bool,
    /// Print only damage, and one line for each file
    #[arg(long)]
    summary: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let resolve =
        |path: &PathBuf| path.canonicalize().with_context(|| format!("cannot read {path:?}"));
    let paths: Vec<_> = args.paths.iter().chain(&args.files).map(resolve).collect::<Result<_>>()?;
    let detail = match (args.summary, args.records) {
        (true, _) => Detail::Files,
        (_, true) => Detail::Records,
        _ => Detail::Batches,
    };
    let mut printer = Printer::new(BufWriter::new(io::stdout().lock()), detail, args.json);
    let outcome = dump(&paths, &mut printer).and_then(|()| printer.finish());
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
        outcome => tool::finish_output(outcome)?,
    }
    ensure!(
        printer.damaged_files.is_empty(),
        "found damage in {}",
        tool::commas(printer.damaged_files.iter().map(|path| format!("{path:?}")))
    );
    Ok(())
}

/// By data directory. Those of one node share a survey.
type Surveys = BTreeMap<PathBuf, Rc<Survey>>;

fn dump(paths: &[PathBuf], printer: &mut Printer<impl io::Write>) -> io::Result<()> {
    let surveys = survey_nodes(paths, printer)?;
    for path in paths {
        let root = data_dir::enclosing(path);
        let survey = root.and_then(|root| surveys.get(root)).map(Rc::as_ref);
        let files = inspect::files(path, survey)?;
        if files.is_empty() && root != Some(path) {
            return Err(io::Error::other(format!(
                "{path:?} is no segment (*.log), journal file (*.journal) or checkpoint, and holds \
                 none; name one of those, or a directory of log.dirs"
            )));
        }
        for file in files {
            inspect::check(&file, survey, &mut |path, finding| printer.print(path, finding))?;
        }
    }
    Ok(())
}

/// Reads each node's checkpoints and journals. A fault of the whole node counts as damage only if
/// the user named its data directory.
fn survey_nodes(paths: &[PathBuf], printer: &mut Printer<impl io::Write>) -> io::Result<Surveys> {
    let mut roots: Vec<_> = paths.iter().filter_map(|path| data_dir::enclosing(path)).collect();
    let is_named = |root: &Path| paths.iter().any(|path| path == root);
    roots.sort_by_key(|root| (!is_named(root), *root));
    roots.dedup();
    let damage = |cause| Finding::Damage { bytes: None, cause };
    let mut surveys = Surveys::new();
    for &root in &roots {
        if surveys.contains_key(root) {
            continue;
        }
        let why = match survey_node(root, &roots) {
            Ok(Some((node, survey))) => {
                for fault in survey.faults.iter().filter(|_| is_named(root)) {
                    printer.print(root, damage(fault.clone()))?;
                }
                surveys.extend(node.into_iter().map(|root| (root, survey.clone())));
                continue;
            }
            Err(error) if is_named(root) => {
                printer.print(root, damage(format!("a start would fail: {error:#}")))?;
                continue;
            }
            Err(error) => format!("{error:#}"),
            Ok(None) => {
                "a node is running here, and a file that it changes may look damaged".into()
            }
        };
        let note =
            format!("each file is checked by itself, so a missing one goes unnoticed: {why}");
        printer.print(root, Finding::Note(note))?;
    }
    Ok(surveys)
}

/// Also returns the node's directories. `None` while it runs.
fn survey_node(root: &Path, roots: &[&Path]) -> Result<Option<(Vec<PathBuf>, Rc<Survey>)>> {
    let Some(disks) = data_dir::whole_node(root, roots)? else { return Ok(None) };
    let node = disks.roots().map(|root| disks.path(root).into()).collect();
    Ok(Some((node, Survey::take(disks)?.into())))
}
