//! Finds the cgroup hierarchies from the mount table.

use std::collections::BTreeSet;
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

use super::bounded::{Bounded, FILE_PATIENCE, Hung};
use super::process::{self, Membership};
use crate::domain::ids::{HierarchyId, Pid};
use crate::domain::path::CgroupPath;
use crate::domain::roots::{Root, Roots};

const TABLE: &str = "/proc/self/mountinfo";
/// A lookup in one of these waits for no server and no program.
const LOCAL_KINDS: [&str; 18] = [
    "bcachefs",
    "btrfs",
    "cgroup",
    "cgroup2",
    "devtmpfs",
    "ext2",
    "ext3",
    "ext4",
    "f2fs",
    "hugetlbfs",
    "mqueue",
    "proc",
    "ramfs",
    "rootfs",
    "sysfs",
    "tmpfs",
    "xfs",
    "zfs",
];

/// For the way to a mount that [`Mount::is_behind_remote`].
pub(super) static REMOTE_PATHS: Bounded = Bounded::occasional(FILE_PATIENCE);

pub struct Mount {
    pub id: u64,
    pub device: u64,
    /// The directory of its filesystem that is mounted.
    pub root: Vec<u8>,
    pub mount_point: PathBuf,
    pub kind: Vec<u8>,
    /// Whether it is local, and the way to it leads through a filesystem that can hang, such as NFS.
    pub is_behind_remote: bool,
    /// Those of the filesystem, not of the mount.
    options: Vec<u8>,
}

impl Mount {
    fn is_local(&self) -> bool {
        LOCAL_KINDS.iter().any(|kind| kind.as_bytes() == self.kind)
    }

    /// The directories that an overlay is made of, as whoever mounted it named them.
    pub(super) fn overlay_layers(&self) -> Vec<PathBuf> {
        let options = self.options.split(|&byte| byte == b',');
        let values = options.filter_map(|option| {
            let names = ["lowerdir=", "lowerdir+=", "datadir+=", "upperdir=", "workdir="];
            names.iter().find_map(|name| option.strip_prefix(name.as_bytes()))
        });
        let layers = values.flat_map(|value| value.split(|&byte| byte == b':'));
        layers.map(|layer| OsString::from_vec(unescape(layer)).into()).collect()
    }

    /// The value of one of its filesystem's options.
    pub(super) fn option(&self, name: &str) -> Option<&[u8]> {
        let mut options = self.options.split(|&byte| byte == b',');
        options.find_map(|option| option.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    }
}

/// The roots that `--cgroup-root` names, or with none of those, every cgroup mount.
pub fn discover(confined_to: &[PathBuf]) -> Result<Roots> {
    let table = fs::read(TABLE).with_context(|| format!("cannot read {TABLE}"))?;
    let own = process::cgroups(Pid(std::process::id())).context("cannot read /proc/self/cgroup")?;
    let mounts = reachable(&table, &own)?;
    if confined_to.is_empty() {
        return Ok(Roots::new(mounts));
    }
    let mut roots = Vec::new();
    for dir in confined_to {
        roots.extend(confine(dir, &mounts).with_context(|| format!("cgroup root {dir:?}"))?);
    }
    Ok(Roots::new(roots))
}

/// Leaves out each cgroup mount that lies under a later mount, and each that hangs and is a second
/// view of another. To leave out the only view would hide a part of each job.
fn reachable(table: &[u8], own: &[Membership]) -> Result<Vec<Root>> {
    let mounts = all(table);
    let behind_remote = mounts.iter().filter(|mount| mount.is_behind_remote);
    let behind_remote = BTreeSet::from_iter(behind_remote.map(|mount| mount.mount_point.clone()));
    let (mut reached, mut hung) = (Vec::new(), Vec::new());
    for root in parse(mounts, own) {
        let path = root.mount_point.clone();
        let may_hang = behind_remote.contains(&path);
        match if may_hang { REMOTE_PATHS.call(move || path.metadata()) } else { path.metadata() } {
            Ok(seen) if seen.dev() == root.device => reached.push(root),
            Err(error) if Hung::caused(&error) => hung.push(root),
            _ => {}
        }
    }
    for root in hung {
        let shows_it = |other: &Root| other.device == root.device && root.top.is_within(&other.top);
        ensure!(reached.iter().any(shows_it), "the way to {:?} hangs", root.mount_point);
    }
    Ok(reached)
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
            is_behind_remote: false,
            options: options.to_vec(),
        })
    };
    let mut mounts = Vec::from_iter(table.split(|&byte| byte == b'\n').filter_map(mount));
    let remote = remote_mount_points(&mounts);
    for mount in mounts.iter_mut().filter(|mount| mount.is_local()) {
        mount.is_behind_remote = mount.mount_point.ancestors().any(|path| remote.contains(path));
    }
    mounts
}

/// If the root filesystem hangs, so does everything on the node, so that one is left out.
pub(super) fn remote_mount_points(mounts: &[Mount]) -> BTreeSet<PathBuf> {
    let remote =
        mounts.iter().filter(|mount| !mount.is_local() && mount.mount_point != Path::new("/"));
    remote.map(|mount| mount.mount_point.clone()).collect()
}

fn parse(mounts: Vec<Mount>, own: &[Membership]) -> Vec<Root> {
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
    mounts.into_iter().filter_map(root).collect()
}

/// The kernel writes a blank or a backslash as a backslash and three octal digits.
pub(super) fn unescape(field: &[u8]) -> Vec<u8> {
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
    use crate::testing::stall::in_own_process;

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
        let roots = Roots::new(parse(all(table), &own));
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

    #[test]
    fn a_cgroup_mount_behind_a_hung_filesystem_is_left_out_only_if_another_shows_it() {
        in_own_process(|stall| {
            let device = fs::metadata("/proc").unwrap().dev();
            let device = format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
            let hung = format!(
                "1 0 0:90 / / rw - overlay overlay rw\n2 1 0:91 / /hung rw - nfs4 head:/ rw\n\
                 3 2 {device} /pod /hung/cgroup rw - cgroup2 cgroup2 rw\n"
            );
            let both = format!("{hung}4 1 {device} / /proc rw - cgroup2 cgroup2 rw\n");
            let flags = all(both.as_bytes()).into_iter().map(|mount| mount.is_behind_remote);
            assert_eq!(Vec::from_iter(flags), [false, false, true, false]);
            stall.begin();
            let [root] = &reachable(both.as_bytes(), &[]).unwrap()[..] else { panic!("not one") };
            assert_eq!(root.mount_point, Path::new("/proc"));
            assert!(reachable(hung.as_bytes(), &[]).is_err());
        });
    }
}
