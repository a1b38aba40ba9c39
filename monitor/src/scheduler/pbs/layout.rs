//! PBS's cgroups. A hook makes them, and each of the three that sites use has its own layout.

use crate::domain::job::{JobName, decimal};
use crate::domain::layout::{JobDir, Layout, Locking, REPORT_ONLY};
use crate::domain::path::CgroupPath;
use crate::domain::roots::Root;
use crate::domain::scheduler::{Nodes, Unaskable};
use crate::scheduler::daemons::is_hosts_unit;

/// The sweep of OpenPBS's hook renames a directory before it removes it.
pub const ORPHAN: &str = ".orphan";
/// Both are below mom_priv.
pub const OPENPBS_LOCK: &str = "cgroups.lock";
const COMMUNITY_LOCK: &str = "hooks/cgroup_v2/.lock";
pub const NOT_THIS_HOSTS: &str = "its tree belongs to a container or another node";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// `PREFIX.service/jobid/ID`, on v1.
    OpenPbs,
    /// `pbs_jobs.service/jobs/SEQUENCE[.N]`, on v2. Its hook's source is not public.
    Professional,
    /// `pbs-mom.service/pbs_jobs/ID`, on v2, from kulhanek/openpbs.hooks.
    Community,
}

impl Kind {
    fn of(unit: &[u8], parent: &[u8]) -> Option<Self> {
        let is_pbs = unit.strip_suffix(b".service")?.starts_with(b"pbs");
        match parent {
            b"jobid" => Some(Self::OpenPbs),
            b"jobs" if is_pbs => Some(Self::Professional),
            b"pbs_jobs" if is_pbs => Some(Self::Community),
            _ => None,
        }
    }
}

pub fn recognise(names: &[&[u8]]) -> Option<Layout> {
    let [unit, parent, below @ ..] = names else { return None };
    let (id, lock) = match (Kind::of(unit, parent)?, below.first()) {
        // Reclaim works in a base.
        (Kind::Professional, None) => return Some(Layout::Permanent),
        (_, None) => return Some(Layout::Base),
        (Kind::OpenPbs, Some(child)) => {
            let id = child.strip_suffix(ORPHAN.as_bytes()).unwrap_or(child);
            (job_id(id), Locking::File(OPENPBS_LOCK))
        }
        (Kind::Community, Some(child)) => (job_id(child), Locking::File(COMMUNITY_LOCK)),
        (Kind::Professional, Some(child)) => (short_id(child), Locking::Unknown),
    };
    let job = |id| Layout::Job { name: text(id), top: 3, lock, node: None };
    Some(id.map_or(Layout::Permanent, job))
}

pub fn text(id: &str) -> JobName {
    JobName::Text(id.into())
}

fn is_number(text: &str) -> bool {
    decimal::<u64>(text.as_bytes()).is_some()
}

/// A job's sequence number, and its index if it is a subjob of an array.
fn numbers(id: &str) -> Option<(&str, Option<&str>)> {
    let (numbers, _) = id.split_once('.')?;
    let (sequence, index) = match numbers.split_once('[') {
        Some((sequence, index)) => (sequence, Some(index.strip_suffix(']')?)),
        None => (numbers, None),
    };
    (is_number(sequence) && index.is_none_or(is_number)).then_some((sequence, index))
}

/// `12.server` or `12[3].server`. It is safe as an argument, and between single quotes.
pub fn job_id(name: &[u8]) -> Option<&str> {
    let id = str::from_utf8(name).ok().filter(|id| id.len() <= 320 && numbers(id).is_some())?;
    let (_, server) = id.split_once('.')?;
    let is_host = server.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    (is_host && !server.is_empty()).then_some(id)
}

fn short_id(name: &[u8]) -> Option<&str> {
    str::from_utf8(name).ok().filter(|id| id.splitn(2, '.').all(is_number))
}

/// Each name that a job's directory may have, in any layout.
pub fn names_of(id: &str) -> impl Iterator<Item = JobName> + use<> {
    let short = numbers(id).into_iter().flat_map(|(sequence, index)| {
        index.map(|index| text(&format!("{sequence}.{index}"))).into_iter().chain([text(sequence)])
    });
    Vec::from_iter(short.chain([text(id)])).into_iter()
}

/// It is not sure that the `N` of `SEQUENCE.N` is an index, so any subjob speaks for it.
pub fn sequence_of(name: &JobName) -> Option<JobName> {
    let JobName::Text(name) = name else { return None };
    Some(text(short_id(name.as_bytes())?.split_once('.')?.0))
}

/// The layout of a job's directory, and the cgroup of the unit that it lies in.
pub fn unit_of(top: &CgroupPath) -> Option<(Kind, CgroupPath)> {
    let parent = top.parent()?;
    let unit = parent.parent()?;
    Some((Kind::of(unit.name(), parent.name())?, unit))
}

pub fn is_this_hosts(top: &CgroupPath, root: &Root) -> bool {
    !root.is_copy && unit_of(top).is_some_and(|(_, unit)| is_hosts_unit(&unit, root))
}

/// The server is asked about a job wherever it runs, so no node is named.
pub fn nodes(id: &str, dirs: &[(JobDir, &Root)]) -> Result<Nodes, Unaskable> {
    if job_id(id.as_bytes()).is_none() || dirs.iter().any(|(dir, _)| dir.lock == Locking::Unknown) {
        return Err(Unaskable(REPORT_ONLY));
    }
    let is_ours = dirs.iter().all(|(dir, root)| is_this_hosts(&dir.top, root));
    is_ours.then(|| [None].into()).ok_or(Unaskable(NOT_THIS_HOSTS))
}
