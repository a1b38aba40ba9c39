//! Finds the cgroup hierarchies from the mount table.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::process::{self, Membership};
use crate::domain::ids::{HierarchyId, Pid};
use crate::domain::path::CgroupPath;
use crate::domain::roots::{Root, Roots};

const TABLE: &str = "/proc/self/mountinfo";

pub struct Mount {
    pub id: u64,
    pub device: u64,
    /// The directory of its filesystem that is mounted.
    pub root: Vec<u8>,
    pub mount_point: PathBuf,
    pub kind: Vec<u8>,
    /// Those of the filesystem, not of the mount.
    options: Vec<u8>,
}

/// The roots that `--cgroup-root` names, or with none of those, every cgroup mount.
pub fn discover(confined_to: &[PathBuf]) -> Result<Roots> {
    let table = fs::read(TABLE).with_context(|| format!("cannot read {TABLE}"))?;
    let own = process::cgroups(Pid(std::process::id())).context("cannot read /proc/self/cgroup")?;
    let mut mounts = parse(&table, &own);
    // One that lies under a later mount cannot be reached.
    mounts
        .retain(|root| fs::metadata(&root.mount_point).is_ok_and(|seen| seen.dev() == root.device));
    if confined_to.is_empty() {
        return Ok(Roots::new(mounts));
    }
    let mut roots = Vec::new();
    for dir in confined_to {
        roots.extend(confine(dir, &mounts).with_context(|| format!("cgroup root {dir:?}"))?);
    }
    Ok(Roots::new(roots))
}

/// Notices each change to the roots from the moment that it is made.
pub struct Watch {
    table: fs::File,
    confined_to: Vec<PathBuf>,
    known: Option<Roots>,
}

impl Watch {
    pub fn new(confined_to: &[PathBuf]) -> io::Result<Self> {
        let table = fs::File::open(TABLE)?;
        Ok(Self { table, known: discover(confined_to).ok(), confined_to: confined_to.to_vec() })
    }

    /// Calls `changed` whenever the roots are no longer what they were, until it returns false.
    pub fn run(mut self, mut changed: impl FnMut() -> bool) -> io::Result<()> {
        /// An automounter can change the table many times a second.
        const PAUSE: Duration = Duration::from_secs(1);
        loop {
            retry_on_intr(|| poll(&mut [PollFd::new(&self.table, PollFlags::PRI)], None))?;
            let before = std::mem::replace(&mut self.known, discover(&self.confined_to).ok());
            if self.known != before && !changed() {
                return Ok(());
            }
            std::thread::sleep(PAUSE);
        }
    }
}

fn confine(dir: &Path, mounts: &[Root]) -> Result<Vec<Root>> {
    let dir = dir.canonicalize()?;
    let metadata = dir.metadata()?;
    ensure!(metadata.is_dir(), "not a directory");
    let join_all = |start: &CgroupPath, rest: &Path| {
        rest.iter().fold(start.clone(), |path, name| path.join(name.as_bytes()))
    };

    let around = (mounts.iter().filter(|mount| mount.device == metadata.dev()))
        .filter_map(|mount| Some((mount, dir.strip_prefix(&mount.mount_point).ok()?)))
        .min_by_key(|(_, rest)| rest.iter().count());
    if let Some((mount, rest)) = around {
        return Ok(vec![Root { top: join_all(&mount.mount_root, rest), ..mount.clone() }]);
    }
    // On v1, /sys/fs/cgroup is a tmpfs that holds the mounts.
    let within = mounts.iter().filter(|mount| mount.mount_point.starts_with(&dir));
    let mut roots: Vec<_> = within.cloned().collect();
    if roots.is_empty() {
        roots.push(Root {
            hierarchy: HierarchyId::COPY,
            label: "copy".to_owned(),
            top: join_all(&CgroupPath::root(), dir.strip_prefix("/")?),
            mount_point: "/".into(),
            mount_root: CgroupPath::root(),
            device: metadata.dev(),
            is_copy: true,
            recursive_protection: false,
        });
    }
    Ok(roots)
}

/// The lines of a mountinfo file.
pub fn all(table: &[u8]) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let [id, _, device, root, mount_point, .., b"-", kind, _, options] = fields[..] else {
            return None;
        };
        let (major, minor) = str::from_utf8(device).ok()?.split_once(':')?;
        Some(Mount {
            id: str::from_utf8(id).ok()?.parse().ok()?,
            device: rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?),
            root: unescape(root),
            mount_point: OsString::from_vec(unescape(mount_point)).into(),
            kind: kind.to_vec(),
            options: options.to_vec(),
        })
    };
    table.split(|&byte| byte == b'\n').filter_map(mount).collect()
}

fn parse(table: &[u8], own: &[Membership]) -> Vec<Root> {
    let root = |mount: Mount| {
        let mounted = |name: &str| {
            mount.options.split(|&byte| byte == b',').any(|option| option == name.as_bytes())
        };
        let (hierarchy, label) = match &mount.kind[..] {
            b"cgroup2" => (HierarchyId::UNIFIED, "unified"),
            b"cgroup" => {
                let found = own.iter().find(|line| line.controllers.split(',').all(mounted))?;
                (found.cgroup.hierarchy, found.controllers.as_str())
            }
            _ => return None,
        };
        let mount_root = CgroupPath::new(mount.root);
        Some(Root {
            hierarchy,
            label: label.to_owned(),
            top: mount_root.clone(),
            mount_point: mount.mount_point,
            mount_root,
            device: mount.device,
            is_copy: false,
            recursive_protection: mounted("memory_recursiveprot"),
        })
    };
    all(table).into_iter().filter_map(root).collect()
}

/// The kernel writes a blank or a backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> Vec<u8> {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |value, digit| value << 3 | digit & 7));
        bytes.extend(rest);
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joined_named_and_bound_hierarchies_are_each_found_once() {
        let table = br"22 1 0:20 / /proc rw - proc proc rw
31 25 0:27 /slurm /srv/bound rw shared:9 master:1 - cgroup cgroup rw,freezer
32 25 0:27 / /cgroup/my\040freezer rw - cgroup  rw,freezer,release_agent=/bin/x
33 25 0:28 / /sys/fs/cgroup/cpu,cpuacct rw shared:10 - cgroup cgroup rw,cpu,cpuacct
34 25 0:29 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd
35 25 0:30 /pod /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw,nsdelegate
";
        let own =
            process::parse_cgroups(b"5:freezer:/\n2:cpu,cpuacct:/a:b\n1:name=systemd:/\n0::/\n");
        let roots = Roots::new(parse(table, &own));
        let found: Vec<_> = (roots.iter())
            .map(|root| {
                format!("{} {} {} {}", root.hierarchy.0, root.label, root.top, root.show(&root.top))
            })
            .collect();
        let expected = [
            "0 unified /pod /sys/fs/cgroup/unified",
            "1 name=systemd / /sys/fs/cgroup/systemd",
            "2 cpu,cpuacct / /sys/fs/cgroup/cpu,cpuacct",
            "5 freezer / /cgroup/my freezer",
        ];
        assert_eq!(found, expected);
    }
}
