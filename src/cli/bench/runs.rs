//! Whole runs of the command, new or saved, arranged for comparison.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::report::Report;
use super::sweep;
use super::workload::Name;
use crate::cli::tool;

pub struct Run {
    pub label: String,
    pub reports: Vec<Report>,
}

impl Run {
    /// Reads what `--json` printed. Without a label of its own, it goes by its file's name.
    pub fn load(path: &Path) -> Result<Self> {
        let text = tool::read_text(path).context("--compare")?;
        let remedy = || format!("--compare: {path:?} is not the output of `corelane bench --json`");
        let reports: Vec<Report> = serde_json::from_str(&text).with_context(remedy)?;
        ensure!(!reports.is_empty(), "{}: it holds no workload", remedy());
        let name = || path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { label: reports[0].label.clone().unwrap_or_else(name), reports })
    }
}

/// What one run measured of one workload.
pub struct Column<'a> {
    /// The run's place among all, which picks its colour.
    pub run: usize,
    pub label: &'a str,
    /// The only report, or the one that stands for a sweep.
    pub report: &'a Report,
    /// A sweep's steps, by rate.
    pub steps: Vec<&'a Report>,
    /// The label and report of the first run of this workload, unless this is that run.
    pub base: Option<(&'a str, &'a Report)>,
}

impl Column<'_> {
    /// Says how its load differs from the first run's, if it does.
    pub fn warning(&self) -> Option<String> {
        let (base_label, base) = self.base?;
        let (own, theirs) = (self.report.load(), base.load());
        let only = |label: &str, parts: &[String], others: &[String]| {
            let parts: Vec<_> = parts.iter().filter(|it| !others.contains(it)).cloned().collect();
            (!parts.is_empty()).then(|| format!("{label} has {}", parts.join(", ")))
        };
        let sides = [only(base_label, &theirs, &own), only(self.label, &own, &theirs)];
        let sides: Vec<_> = sides.into_iter().flatten().collect();
        let name = self.report.workload.name;
        (!sides.is_empty()).then(|| format!("The loads of {name} differ: {}.", sides.join("; ")))
    }
}

/// Each workload that any run has, with a column for each such run.
pub fn by_workload(runs: &[Run]) -> Vec<(Name, Vec<Column<'_>>)> {
    let columns_of = |name| {
        let columns = runs.iter().enumerate().filter_map(|(run, Run { label, reports })| {
            let mut steps: Vec<_> = reports.iter().filter(|it| it.workload.name == name).collect();
            steps.sort_by_key(|report| report.workload.rate);
            let report = sweep::best(&steps).or(steps.first().copied())?;
            steps.retain(|report| report.sweep.is_some());
            Some(Column { run, label, report, steps, base: None })
        });
        let mut columns: Vec<_> = columns.collect();
        if let [first, later @ ..] = &mut columns[..] {
            later.iter_mut().for_each(|column| column.base = Some((first.label, first.report)));
        }
        (name, columns)
    };
    let all = Name::value_variants().iter().copied().map(columns_of);
    all.filter(|(_, columns)| !columns.is_empty()).collect()
}
