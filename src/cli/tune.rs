//! `corelane tune`.

use std::fmt::Write;
use std::io;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::node_settings::NodeSettings;
use super::tool;
use crate::config::Settings;
use crate::tuning::{
    self, Finding, Host, Item, Node, Profile, Step, SyncTime, UNDO_RECORD, Verdict,
};

/// A slower sync waits for the medium itself: the disk has no cache that survives a power cut.
const SLOW_SYNC_US: u64 = 2000;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: NodeSettings,
    /// What to tune for
    #[arg(long, default_value = "throughput")]
    profile: Profile,
    /// Leave out these items of the profile, separated by commas
    #[arg(long, value_name = "ITEMS", value_delimiter = ',')]
    skip: Vec<String>,
    /// Make the changes, which last until --undo or a reboot. Needs root
    #[arg(long)]
    apply: bool,
    /// Put back all that --apply has changed. Needs root
    #[arg(long, conflicts_with_all = ["apply", "skip", "profile"])]
    undo: bool,
    /// Look for /proc, /sys, /run and log.dirs under this directory
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

type Reviewed = (Item, Vec<Finding>);

pub fn run(args: Args) -> Result<()> {
    let host = Host::under(&args.root)?;
    if args.undo {
        return print_steps(&tuning::undo(&host)?, "", args.json);
    }
    let settings = Settings::check(&args.settings.read()?, &mut Vec::new())?;
    let node = Node::of(&host, &settings)?;
    let review = |item| {
        let findings = tuning::review(&host, &node, &item);
        (item, findings)
    };
    let reviewed: Vec<Reviewed> = chosen_items(&args)?.into_iter().map(review).collect();
    if args.apply {
        return apply(&host, &reviewed, args.json);
    }
    let measure = |directory| (directory, tuning::measure_sync(&host, PathBuf::as_path(directory)));
    let syncs: Vec<_> = node.directories.iter().map(measure).collect();
    if args.json {
        return print_json(&reviewed, &syncs);
    }
    let mut text: String = reviewed.iter().map(describe_item).collect();
    text += "\n";
    text.extend(syncs.iter().map(describe_sync));
    let changes = count(&reviewed, |verdict| matches!(verdict, Verdict::Change { .. }));
    let by_hand = count(&reviewed, |verdict| matches!(verdict, Verdict::ByHand { .. }));
    writeln!(text, "\nItems that --apply would change: {changes}. To change by hand: {by_hand}.")?;
    tool::print(&text)
}

fn chosen_items(args: &Args) -> Result<Vec<Item>> {
    let mut items = args.profile.items();
    if let Some(name) = args.skip.iter().find(|name| items.iter().all(|item| item.name != **name)) {
        let names: Vec<_> = items.iter().map(|item| item.name.as_str()).collect();
        bail!("--skip names {name:?}, but the profile's items are {}", names.join(", "));
    }
    items.retain(|item| !args.skip.contains(&item.name));
    Ok(items)
}

fn count(reviewed: &[Reviewed], is_wanted: fn(&Verdict) -> bool) -> usize {
    reviewed.iter().filter(|(_, findings)| findings.iter().any(|f| is_wanted(&f.verdict))).count()
}

fn apply(host: &Host, reviewed: &[Reviewed], as_json: bool) -> Result<()> {
    let findings = reviewed.iter().flat_map(|(_, findings)| findings);
    let changes = findings.filter_map(|finding| match &finding.verdict {
        Verdict::Change { current, wanted } => Some((&*finding.subject, &**current, &**wanted)),
        _ => None,
    });
    let steps = tuning::apply(host, &changes.collect::<Vec<_>>())?;
    let mut rest = String::new();
    if steps.iter().any(|step| step.error.is_none()) {
        rest = format!("The old values are in {UNDO_RECORD}, for `corelane tune --undo`.\n");
    }
    let is_left = |finding: &Finding| matches!(finding.verdict, Verdict::ByHand { .. });
    rest.extend(reviewed.iter().filter(|(_, all)| all.iter().any(is_left)).map(describe_item));
    print_steps(&steps, &rest, as_json)
}

fn print_steps(steps: &[Step], rest: &str, as_json: bool) -> Result<()> {
    let describe = |Step { path, from, to, error }: &Step| match error {
        None => format!("set {path:?} from {from:?} to {to:?}\n"),
        Some(error) => format!("cannot set {path:?} to {to:?}: {error}\n"),
    };
    if as_json {
        tool::print_json(&steps)?;
    } else if steps.is_empty() {
        tool::print(&format!("There is nothing to set.\n{rest}"))?;
    } else {
        tool::print(&(steps.iter().map(describe).collect::<String>() + rest))?;
    }
    let failed = steps.iter().filter(|step| step.error.is_some()).count();
    ensure!(
        failed == 0,
        "{failed} of {} settings were refused, and the rest are set. In a container, run this on \
         its host; where a driver does not allow one, --skip its item",
        steps.len()
    );
    Ok(())
}

fn describe_item((item, findings): &Reviewed) -> String {
    let (mut state, mut lines) = (if findings.is_empty() { "absent" } else { "ok" }, Vec::new());
    let mut last_advice = None;
    for Finding { subject, verdict } in findings {
        let (its_state, line) = match verdict {
            Verdict::Ok { .. } => continue,
            Verdict::Change { current, wanted } => ("change", format!("{current:?} -> {wanted}")),
            Verdict::ByHand { current, wanted, advice } => {
                last_advice = Some(advice.clone());
                ("by hand", format!("{current:?} -> {wanted}"))
            }
            Verdict::Unknown { why } => ("unknown", why.clone()),
        };
        if state != "change" {
            state = its_state;
        }
        lines.push(format!("{}: {line}", subject.to_string_lossy().escape_debug()));
    }
    if !lines.is_empty() {
        lines.insert(0, item.reason.clone());
    }
    let details = lines.into_iter().chain(last_advice).map(|line| format!("{:11}{line}\n", ""));
    format!("{state:9}{}\n{}", item.name, details.collect::<String>())
}

fn describe_sync((directory, measured): &(&PathBuf, io::Result<SyncTime>)) -> String {
    match measured {
        Ok(SyncTime { writes, median_us, slowest_us }) => {
            let warning = if *median_us > SLOW_SYNC_US {
                " Every acknowledgement waits that long; a disk with power-loss protection is faster."
            } else {
                ""
            };
            format!(
                "A synced write in {directory:?} takes {median_us} us at the median, and the \
                 slowest of {writes} took {slowest_us} us.{warning}\n"
            )
        }
        Err(error) => format!("A synced write in {directory:?} cannot be timed: {error}.\n"),
    }
}

fn print_json(reviewed: &[Reviewed], syncs: &[(&PathBuf, io::Result<SyncTime>)]) -> Result<()> {
    let items = reviewed.iter().map(|(item, findings)| {
        Ok(json!({"name": item.name, "reason": item.reason, "findings": serde_json::to_value(findings)?}))
    });
    let syncs = syncs.iter().map(|(directory, measured)| {
        let mut row = match measured {
            Ok(time) => json!(time),
            Err(error) => json!({"error": error.to_string()}),
        };
        row["directory"] = directory.to_string_lossy().into();
        row
    });
    let items = items.collect::<Result<Vec<_>>>()?;
    tool::print_json(&json!({"items": items, "syncs": syncs.collect::<Vec<_>>()}))
}
