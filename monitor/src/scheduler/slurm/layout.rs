//! Slurm's cgroups: `slurm/uid_N/job_N` on v1, and `slurmstepd.scope/job_N` on v2.

use crate::domain::job::{JobName, decimal};
use crate::domain::layout::{JobDir, Layout, Locking, is_systemd_unit};
use crate::domain::path::CgroupPath;
use crate::domain::roots::Root;
use crate::domain::scheduler::{Nodes, Unaskable};
use crate::scheduler::daemons::is_hosts_unit;

/// Slurm flocks the scope on v2, and on v1 the directory above its base.
pub fn recognise(names: &[&[u8]]) -> Option<Layout> {
    let (first, below) = names.split_first()?;
    // A Slurm built with `--enable-multiple-slurmd` puts the node's name in the path.
    let job = |name: Option<JobName>, top, lock, node: &[u8]| {
        let node = (!node.is_empty()).then(|| String::from_utf8_lossy(node).into_owned());
        name.map_or(Layout::Permanent, |name| Layout::Job {
            name,
            top,
            lock: Locking::Directory(lock),
            node,
        })
    };
    if let Some(node) = scope(first) {
        let Some(child) = below.first() else { return Some(Layout::Base) };
        return Some(job(numbered(child).or_else(|| sluid(child)), 2, 1, node));
    }
    let node = v1_base(first)?;
    match below {
        [] => Some(Layout::Base),
        [user] if is_user(user) => Some(Layout::JobParent { lock: 0 }),
        [user, child, ..] if is_user(user) => Some(job(numbered(child), 3, 0, node)),
        _ => None,
    }
}

/// From 26.05 a job's directory is named by its SLUID, from which the job id cannot be derived.
/// This takes only what Slurm prints: `s` and 13 upper-case Crockford digits that fit 64 bits.
/// Zero stands for no SLUID, so a directory of that name may hold the steps of any number of jobs.
pub fn sluid(text: &[u8]) -> Option<JobName> {
    let digits = text.strip_prefix(b"s")?;
    let crockford = |digit| b"0123456789ABCDEFGHJKMNPQRSTVWXYZ".contains(digit);
    let valid = digits.len() == 13 && digits.iter().all(crockford) && digits[0] <= b'F';
    let is_zero = digits.iter().all(|&digit| digit == b'0');
    (valid && !is_zero).then(|| JobName::Text(String::from_utf8_lossy(text).into()))
}

/// The nodes to ask the controller about, or why it cannot be asked.
pub fn nodes(_: &str, dirs: &[(JobDir, &Root)]) -> Result<Nodes, Unaskable> {
    let node = |(dir, root): &(JobDir, &Root)| {
        (!root.is_copy && is_this_hosts(dir.lock.directory()?, root)).then(|| dir.node.clone())
    };
    let nodes: Option<_> = dirs.iter().map(node).collect();
    nodes.ok_or(Unaskable(
        "its tree belongs to a container or another node, whose controller we cannot ask",
    ))
}

/// This host's Slurm locks a hierarchy's root, or its scope.
fn is_this_hosts(lock: &CgroupPath, root: &Root) -> bool {
    let is_usual = lock.name().is_empty() || lock.name().ends_with(b"slurmstepd.scope");
    is_hosts_unit(lock, root) && (is_usual || root.top != CgroupPath::root())
}

/// `[NODE_]slurmstepd.scope` gives the node's name, which may be empty.
fn scope(name: &[u8]) -> Option<&[u8]> {
    match name.strip_suffix(b"slurmstepd.scope")? {
        [] => Some(&[]),
        prefix => prefix.strip_suffix(b"_"),
    }
}

/// `slurm[_NODE]` gives the node's name, which may be empty.
fn v1_base(name: &[u8]) -> Option<&[u8]> {
    match name.strip_prefix(b"slurm").filter(|_| !is_systemd_unit(name))? {
        [] => Some(&[]),
        suffix => suffix.strip_prefix(b"_"),
    }
}

fn is_user(name: &[u8]) -> bool {
    name.strip_prefix(b"uid_").and_then(decimal::<u32>).is_some()
}

fn numbered(name: &[u8]) -> Option<JobName> {
    decimal(name.strip_prefix(b"job_")?).map(JobName::Number)
}
