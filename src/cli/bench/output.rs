//! Where the figures go: a table or JSON, and a page.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::report::Report;
use super::runs::Run;
use super::{page, table};
use crate::cli::tool;

#[derive(Debug, clap::Args)]
pub struct Output {
    /// Print JSON, with each second's figures and the latency histograms
    #[arg(long)]
    json: bool,
    /// Also write a page with throughput over time and the percentile curve
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// What to call this run, here and when it is compared later
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,
    /// Compare with a run that was saved with --json; may be repeated
    #[arg(long, value_name = "FILE.json")]
    compare: Vec<PathBuf>,
    /// Measure nothing: only show the runs of --compare
    #[arg(long, requires = "compare", conflicts_with_all = ["json", "label"])]
    pub no_run: bool,
}

impl Output {
    /// Loads the saved runs and checks the report's path, so that a bad file fails before a long
    /// run.
    pub fn prepare(&self) -> Result<Vec<Run>> {
        let saved = self.compare.iter().map(|path| Run::load(path)).collect::<Result<_>>()?;
        if let Some(path) = &self.report {
            let is_new = !path.exists();
            (fs::File::options().append(true).create(true).open(path))
                .with_context(|| format!("--report: cannot write {path:?}"))?;
            let page = fs::canonicalize(path).ok();
            ensure!(
                page.is_none() || self.compare.iter().all(|run| fs::canonicalize(run).ok() != page),
                "--report would overwrite the saved run {path:?}: name another file"
            );
            if is_new {
                fs::remove_file(path)?;
            }
        }
        Ok(saved)
    }

    pub fn write(&self, mut runs: Vec<Run>, mut reports: Vec<Report>) -> Result<()> {
        if !reports.is_empty() {
            reports.iter_mut().for_each(|report| report.label.clone_from(&self.label));
            if self.json {
                tool::print(&(serde_json::to_string(&reports)? + "\n"))?;
            }
            runs.push(Run { label: self.label.clone().unwrap_or("this run".to_owned()), reports });
        } else if !self.no_run {
            return Ok(());
        }
        if !self.json {
            tool::print(&table::render(&runs))?;
        }
        let Some(path) = &self.report else { return Ok(()) };
        fs::write(path, page::render(&runs)?)
            .with_context(|| format!("--report: cannot write {path:?}"))
    }
}
