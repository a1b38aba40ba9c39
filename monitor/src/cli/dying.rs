//! `cgsteward dying`

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use super::{output, progress, tell};
use crate::domain::ids::CgroupId;
use crate::domain::leftovers::LeftoverObject;
use crate::domain::memory::{
    AncestorKind, Cause, Census, Dying, ID_LIMIT, MemcgReading, PinnedBytes,
};
use crate::domain::path::CgroupPath;
use crate::domain::report::SCHEMA;
use crate::domain::text::{bytes, count};
use crate::kernel::accounts;
use crate::kernel::ebpf::brief;
use crate::node::Node;
use crate::node::config::Config;

/// Rows for each owner. `--json` has every cgroup.
const MAX_ROWS: usize = 20;

/// For dying cgroups, the tmpfs files and segments that pin each.
pub type Pinning = BTreeMap<CgroupId, Vec<LeftoverObject>>;

#[derive(Serialize)]
struct DyingReport {
    schema: u32,
    count: usize,
    kernel_count: usize,
    live: usize,
    limit: usize,
    partial: bool,
    /// Why there are no names.
    note: Option<String>,
    cgroups: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    path: String,
    owner: String,
    scheduler: Option<&'static str>,
    job: Option<String>,
    pinned_bytes: u64,
    #[serde(flatten)]
    split: Option<PinnedBytes>,
    cause: Cause,
    /// The largest of the tmpfs files and segments that pin it.
    files: Vec<LeftoverObject>,
}

pub fn run(config: Config, json: bool) -> Result<()> {
    let node = Node::new(config);
    let mut model = node.scan(node.policy(None, false))?;
    let reading =
        progress::during("counting dying cgroups", || node.read_memory(&mut model, true))?;
    let mut dying: Vec<_> = reading.census.iter().flat_map(|census| &census.dying).collect();
    dying.sort_by_key(|dying| Reverse(dying.pinned_bytes));
    let mut pinning =
        reading.census.as_ref().map(|census| pinning_files(&node, census)).unwrap_or_default();
    if !json {
        if !dying.is_empty() && node.programs().is_ok_and(|programs| programs.reparents_pages()) {
            output::line("note: this kernel hands a removed cgroup's pages to its parent")?;
        }
        return print(&reading, &dying, &pinning, &node.config.memory.subtrees());
    }
    let entry = |dying: &&Dying| Entry {
        path: dying.path.to_string(),
        owner: dying.owner(),
        scheduler: dying.scheduler,
        job: dying.job.as_ref().map(|key| key.to_string()),
        pinned_bytes: dying.pinned_bytes,
        split: dying.split,
        cause: dying.cause,
        files: pinning.remove(&dying.id).unwrap_or_default(),
    };
    output::json(&DyingReport {
        schema: SCHEMA,
        count: reading.dying(),
        kernel_count: reading.kernel_dying,
        live: reading.live,
        limit: ID_LIMIT,
        partial: reading.census.as_ref().is_ok_and(|census| census.partial),
        note: reading.census.as_ref().err().map(ToString::to_string),
        cgroups: dying.iter().map(entry).collect(),
    })
}

/// They only add to a report, so a failure is told and does not end it.
pub fn pinning_files(node: &Node, census: &Census) -> Pinning {
    let told = |error: &anyhow::Error| {
        tell(&format!("cannot name the files that pin them: {}", brief(error)))
    };
    progress::during("finding the files that pin them", || node.pinning_files(census))
        .inspect_err(told)
        .unwrap_or_default()
}

pub fn print_pinning<'a>(dying: impl Iterator<Item = &'a Dying>, pinning: &Pinning) -> Result<()> {
    let files = |dying: &'a Dying| {
        pinning.get(&dying.id).into_iter().flatten().map(move |file| (dying, file))
    };
    let mut files = Vec::from_iter(dying.flat_map(files));
    files.sort_by_key(|(_, file)| Reverse(file.bytes));
    if files.is_empty() {
        return Ok(());
    }
    let row = |&(dying, file): &(&Dying, &LeftoverObject)| {
        let pins = dying
            .job
            .as_ref()
            .map_or_else(|| dying.path.to_string(), |job| format!("{} job {job}", dying.owner()));
        [pins, accounts::user_name(file.uid), bytes(file.bytes), file.name.to_string()]
    };
    output::table(["PINS", "USER", "SIZE", "FILE"], files.iter().take(MAX_ROWS).map(row))?;
    output::line("")
}

fn print(
    reading: &MemcgReading,
    dying: &[&Dying],
    pinning: &Pinning,
    named: &[CgroupPath],
) -> Result<()> {
    let mut owners = BTreeMap::<_, BTreeMap<_, Vec<&Dying>>>::new();
    for &dying in dying {
        let group = dying
            .job
            .as_ref()
            .map_or_else(|| dying.path.truncate(2).to_string(), |key| format!("job {key}"));
        owners.entry(dying.owner()).or_default().entry(group).or_default().push(dying);
    }
    let weight =
        |group: &[&Dying]| (group.iter().map(|dying| dying.pinned_bytes).sum::<u64>(), group.len());
    let mut owners: Vec<_> =
        owners.into_iter().map(|(owner, groups)| (owner, Vec::from_iter(groups))).collect();
    owners
        .iter_mut()
        .for_each(|(_, groups)| groups.sort_by_cached_key(|(_, group)| Reverse(weight(group))));
    owners.sort_by_cached_key(|(_, groups)| Reverse(weight(&merge(groups))));

    let mut rows = Vec::new();
    for (owner, groups) in &owners {
        rows.push(row(owner.clone(), &merge(groups)));
        let (shown, rest) = groups.split_at(groups.len().min(MAX_ROWS));
        rows.extend(shown.iter().map(|(name, group)| row(format!("  {name}"), group)));
        if !rest.is_empty() {
            rows.push(row(format!("  {} more", rest.len()), &merge(rest)));
        }
    }
    if !rows.is_empty() {
        output::table(["OWNER", "DYING", "PINNED", "CACHE", "TMPFS", "KERNEL"], rows)?;
        output::line("")?;
    }
    print_pinning(dying.iter().copied(), pinning)?;
    advice_by_cause(
        dying.iter().copied(),
        named,
        |_| "`cgsteward reclaim` frees what is not dirty or in use",
    )
    .iter()
    .try_for_each(|(remedy, n)| output::line(&format!("{n} {remedy}")))?;
    match &reading.census {
        Ok(census) if census.partial => {
            output::line("note: cgroups went during the walk, so some may be missing")?
        }
        Ok(_) => {}
        Err(reason) => {
            output::line(&format!("note: this is the kernel's count, with no names: {reason}"))?
        }
    }
    let total = count(reading.dying(), "dying memory cgroup", "dying memory cgroups");
    output::line(&format!("{total}; {} of {ID_LIMIT} ids in use", reading.ids_used()))
}

fn merge<'a>(groups: &[(String, Vec<&'a Dying>)]) -> Vec<&'a Dying> {
    groups.iter().flat_map(|(_, group)| group).copied().collect()
}

fn row(name: String, group: &[&Dying]) -> [String; 6] {
    let mut split = PinnedBytes::default();
    group.iter().filter_map(|dying| dying.split).for_each(|part| split += part);
    let pinned = group.iter().map(|dying| dying.pinned_bytes).sum();
    let [pinned, file, tmpfs, kernel] =
        [pinned, split.file_bytes, split.tmpfs_bytes, split.kernel_bytes].map(bytes);
    [name, group.len().to_string(), pinned, file, tmpfs, kernel]
}

/// What holds them and what would free them, with how many each applies to. `next_step` says that
/// for those below a parent that we may reclaim in.
pub fn advice_by_cause<'a>(
    dying: impl Iterator<Item = &'a Dying>,
    named: &[CgroupPath],
    next_step: impl Fn(&CgroupPath) -> &'static str,
) -> BTreeMap<String, usize> {
    let mut advice_by_cause = BTreeMap::new();
    for dying in dying {
        let ancestor = &dying.ancestor.0;
        let reclaim = match dying.ancestor_kind {
            AncestorKind::InJob => {
                "their job's cgroup is still there, and has to go first".to_owned()
            }
            _ if dying.is_reclaimable(named) => next_step(ancestor).to_owned(),
            _ => format!(
                "`cgsteward reclaim --subtree {}` frees what is not dirty or in use",
                ancestor.truncate(1)
            ),
        };
        let remedy = match dying.cause {
            Cause::Tmpfs => {
                "held by tmpfs files or shared memory: they go when their owner deletes those"
                    .to_owned()
            }
            Cause::Cache => format!("held by page cache: {reclaim}"),
            Cause::Kernel => format!("held by kernel memory: {reclaim}"),
            Cause::Unknown => format!("held by memory of an unknown kind: {reclaim}"),
            Cause::Reference => {
                "with no memory left: the kernel releases them in its own time".to_owned()
            }
        };
        *advice_by_cause.entry(remedy).or_default() += 1;
    }
    advice_by_cause
}
