//! `corelane dump`.

mod printer;

use std::collections::BTreeMap;
use std::io::{self, BufWriter};
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use self::printer::{Detail, Printer};
use super::tool;
use crate::log::RecoveryError;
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

fn dump(paths: &[PathBuf], printer: &mut Printer<impl io::Write>) -> io::Result<()> {
    let roots: Vec<_> = paths.iter().filter_map(|path| data_dir::enclosing(path)).collect();
    // The directories of one node share a survey.
    let mut surveys = BTreeMap::<PathBuf, Option<Rc<Survey>>>::new();
    for &root in &roots {
        if surveys.contains_key(root) {
            continue;
        }
        match data_dir::whole_node(root, &roots) {
            Ok(node) => {
                let is_named = node.iter().any(|root| paths.contains(root));
                let survey = survey(&node, is_named, printer)?.map(Rc::new);
                surveys.extend(node.into_iter().map(|root| (root, survey.clone())));
            }
            Err(error) => {
                printer.print(root, checked_alone(&error))?;
                surveys.insert(root.into(), None);
            }
        }
    }
    for path in paths {
        let root = data_dir::enclosing(path);
        let survey = root.and_then(|root| surveys[root].as_deref());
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

/// What is wrong with the node as a whole counts only if the user asked about all of it.
fn survey(
    roots: &[PathBuf],
    is_named: bool,
    printer: &mut Printer<impl io::Write>,
) -> io::Result<Option<Survey>> {
    let root = &roots[0];
    let damage = |cause| Finding::Damage { bytes: None, cause };
    match Survey::take(roots) {
        Ok(survey) => {
            for fault in survey.faults.iter().filter(|_| is_named) {
                printer.print(root, damage(fault.clone()))?;
            }
            return Ok(Some(survey));
        }
        Err(RecoveryError::Io(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
            return Err(io::Error::other(format!("{error}; run as its owner")));
        }
        Err(error) if is_named => {
            printer.print(root, damage(format!("a start would fail: {error}")))?
        }
        Err(error) => printer.print(root, checked_alone(&error))?,
    }
    Ok(None)
}

fn checked_alone(why: &dyn std::fmt::Display) -> Finding<'static> {
    Finding::Note(format!("each file is checked by itself, so a missing one goes unnoticed: {why}"))
}
