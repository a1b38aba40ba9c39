//! Finds the entries that some process has open, mapped or as its working directory, or that a mount
//! in any namespace lies in or shows. It goes by the paths in `/proc`, and so asks no filesystem.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::Directory;
use crate::domain::ids::{Pid, ProcessId};
use crate::kernel::host_files::HostFiles;
use crate::kernel::mounts::{self, Mount};
use crate::kernel::{OrGone, title};

/// An entry in a bin has two names below its directory.
const NAMES_KEPT: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Open,
    Mount,
}

#[derive(Default)]
pub struct InUse {
    paths: BTreeMap<PathBuf, Use>,
    /// The files in use whose paths are too long for the kernel to give.
    pub nameless_inodes: HashSet<u64>,
}

/// Each path by which some process knows one of the directories, with that directory's own path.
#[derive(Default)]
struct Aliases(BTreeSet<(PathBuf, PathBuf)>);

impl Aliases {
    /// The start of the host's path for each file that a process's path may stand for.
    fn translate(&self, path: &Path) -> impl Iterator<Item = PathBuf> {
        self.0.iter().filter_map(move |(alias, own)| start_below(own, alias, path))
    }
}

fn start_below(own: &Path, alias: &Path, path: &Path) -> Option<PathBuf> {
    let names = PathBuf::from_iter(path.strip_prefix(alias).ok()?.iter().take(NAMES_KEPT));
    (!names.as_os_str().is_empty()).then(|| own.join(names))
}

impl InUse {
    /// Each process comes with a thread of it that is not exiting. This fails if one cannot be read.
    pub fn read(
        host: &HostFiles,
        directories: &[Directory],
        processes: &[(ProcessId, Pid)],
    ) -> io::Result<Self> {
        let mut other_mounts = Vec::new();
        let mut views = HashSet::new();
        for &(_, thread) in processes {
            other_mounts.extend(mounts_if_new(thread, &mut views).unwrap_or_default());
        }
        let mounts = || host.mounts.iter().chain(&other_mounts);
        let (mut found, mut aliases) = (Self::default(), Aliases::default());
        for directory in directories {
            let paths = mounts().filter_map(|mount| directory.path_in(mount));
            // A queue from `mq_open` is on a mount of the kernel's own.
            let internal = (directory.kind == "mqueue").then(|| PathBuf::from("/"));
            aliases.0.extend(paths.chain(internal).map(|alias| (alias, directory.path.clone())));
            for mount in mounts().filter(|mount| mount.device == directory.mount_device) {
                let shown = Path::new(OsStr::from_bytes(&mount.root));
                let source = start_below(&directory.path, &directory.path_in_filesystem, shown);
                found.paths.extend(source.map(|path| (path, Use::Mount)));
            }
        }
        for mount in mounts() {
            found.paths.extend(aliases.translate(&mount.mount_point).map(|it| (it, Use::Mount)));
        }
        // The files of an overlay have the overlay's paths, and not those of its layers.
        for layer in mounts().flat_map(Mount::overlay_layers) {
            found.paths.extend(aliases.translate(&layer).map(|it| (it, Use::Mount)));
        }
        for device in host.loop_devices() {
            found.paths.extend(aliases.translate(&device.backing_file).map(|it| (it, Use::Mount)));
        }
        let aliases = Arc::new(aliases);
        // Our own surveys have entries open all the time.
        for &(process, thread) in processes.iter().filter(|(it, _)| it.pid.0 != std::process::id())
        {
            match found.add_files(process, thread, &aliases).or_gone() {
                // The kernel hands the files of a process that is exiting to root.
                Err(error) if !crate::kernel::process::has_ended(process) => {
                    return Err(io::Error::other(format!("process {}: {error}", process.pid)));
                }
                _ => {}
            }
        }
        Ok(found)
    }

    fn add_files(
        &mut self,
        process: ProcessId,
        thread: Pid,
        aliases: &Arc<Aliases>,
    ) -> io::Result<()> {
        let own = PathBuf::from(format!("/proc/{thread}"));
        let descriptors = fs::read_dir(own.join("fd"))?.flatten().map(|entry| entry.path());
        for link in descriptors.chain([own.join("cwd"), own.join("root")]) {
            match fs::read_link(&link).or_gone() {
                Ok(Some(path)) => self.add_open(aliases.translate(&path)),
                Ok(None) => {}
                Err(error) if error.kind() == io::ErrorKind::InvalidFilename => {
                    let found = statx(CWD, &link, AtFlags::STATX_DONT_SYNC, StatxFlags::INO);
                    self.nameless_inodes.extend(found.map(|found| found.stx_ino));
                }
                Err(error) => return Err(error),
            }
        }
        let aliases = aliases.clone();
        let mapped = title::of_user(process, move || mapped_files(thread, &aliases))?;
        self.add_open(mapped.ok_or_else(|| io::Error::other("it is stuck"))?);
        Ok(())
    }

    fn add_open(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        for path in paths {
            self.paths.entry(path).or_insert(Use::Open);
        }
    }

    /// How an entry of one of the directories, or of a bin in one, or anything below it, is in use.
    pub fn of(&self, entry: &Path) -> Option<Use> {
        let (path, how) = self.paths.range(entry.to_owned()..).next()?;
        path.starts_with(entry).then_some(*how)
    }
}

/// The mounts that the thread sees, unless they are one of the `views` that have been read.
fn mounts_if_new(thread: Pid, views: &mut HashSet<[PathBuf; 2]>) -> io::Result<Vec<Mount>> {
    let link = |name: &str| fs::read_link(format!("/proc/{thread}/{name}"));
    let (namespace, root) = (link("ns/mnt")?, link("root")?);
    if views.contains(&[namespace.clone(), root.clone()]) {
        return Ok(Vec::new());
    }
    let mut mounts = mounts::all(&fs::read(format!("/proc/{thread}/mountinfo"))?);
    // The table starts from the process's root, and the paths of its files from the namespace's.
    for mount in &mut mounts {
        mount.mount_point = root.join(mount.mount_point.strip_prefix("/").unwrap_or(&root));
    }
    views.insert([namespace, root]);
    Ok(mounts)
}

fn mapped_files(thread: Pid, aliases: &Aliases) -> io::Result<BTreeSet<PathBuf>> {
    let mut found = BTreeSet::new();
    for line in BufReader::new(File::open(format!("/proc/{thread}/maps"))?).split(b'\n') {
        let mut line = line?;
        let Some(start) = line.iter().position(|&byte| byte == b'/') else { continue };
        let path = line.split_off(start);
        // The kernel writes a newline as `\012`, and leaves a backslash as it is.
        if path.contains(&b'\\') {
            let unescaped = OsString::from_vec(mounts::unescape(&path));
            found.extend(aliases.translate(unescaped.as_ref()));
        }
        found.extend(aliases.translate(OsStr::from_bytes(&path).as_ref()));
    }
    Ok(found)
}
