//! Finds the devices that a process has open or mapped, by their numbers.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use super::title;
use crate::domain::ids::{Pid, ProcessId};
use crate::domain::text::Printable;

/// Each directory, and what comes before the number in a name there. A node for the whole driver,
/// such as `nvidiactl` or `kfd`, takes no device from the next job.
const USUAL_GPUS: [(&str, &str); 3] =
    [("/dev", "nvidia"), ("/dev/dri", "renderD"), ("/dev/accel", "accel")];

/// Whether it is a block device, and its major and minor number.
type Number = (bool, u32, u32);

/// Each has the first path under which it was found, escaped.
#[derive(Clone, Default)]
pub struct Devices(Arc<BTreeMap<Number, String>>);

impl Devices {
    /// Those of the paths that are devices, and the usual GPUs.
    pub fn find(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut devices = BTreeMap::new();
        for path in paths.into_iter().chain(usual_gpus()) {
            if let Some(number) = number(&path) {
                let shown = || Printable(path.as_os_str().as_encoded_bytes()).to_string();
                devices.entry(number).or_insert_with(shown);
            }
        }
        Self(Arc::new(devices))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What we call the device at this path.
    pub fn name_of(&self, path: &Path) -> Option<&String> {
        self.0.get(&number(path)?)
    }

    /// `None` if the process is stuck. `thread` is one of its threads that is not exiting.
    pub fn held_by(&self, process: ProcessId, thread: Pid) -> io::Result<Option<Vec<String>>> {
        let Some(held) = title::of_user(process, move || held(thread))? else { return Ok(None) };
        Ok(Some(held.iter().filter_map(|number| self.0.get(number)).cloned().collect()))
    }
}

fn usual_gpus() -> impl Iterator<Item = PathBuf> {
    USUAL_GPUS.into_iter().flat_map(|(dir, prefix)| {
        let is_gpu = move |entry: &fs::DirEntry| {
            let name = entry.file_name();
            name.to_str().and_then(|name| name.strip_prefix(prefix)?.parse::<u32>().ok()).is_some()
        };
        fs::read_dir(dir).into_iter().flatten().flatten().filter(is_gpu).map(|entry| entry.path())
    })
}

/// It takes what the kernel has cached, so a file on a dead server does not keep it waiting.
fn number(path: &Path) -> Option<Number> {
    let found = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).ok()?;
    let is_block = match FileType::from_raw_mode(found.stx_mode.into()) {
        FileType::CharacterDevice => false,
        FileType::BlockDevice => true,
        _ => return None,
    };
    Some((is_block, found.stx_rdev_major, found.stx_rdev_minor))
}

/// A container has nodes of its own for the same devices, so no path or inode would do.
fn held(pid: Pid) -> io::Result<BTreeSet<Number>> {
    let open = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    let mut held: BTreeSet<_> = open.filter_map(|entry| number(&entry.path())).collect();
    let mut files = HashSet::new();
    for line in BufReader::new(File::open(format!("/proc/{pid}/maps"))?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        if let [range, _, _, device, inode] = line.split(' ').take(5).collect::<Vec<_>>()[..]
            && inode != "0"
            && files.insert(format!("{device} {inode}"))
            && let Some((start, end)) = range.split_once('-')
        {
            // `maps` pads its addresses with zeros, and `map_files` does not.
            let [start, end] = [start, end].map(|address| address.trim_start_matches('0'));
            held.extend(number(format!("/proc/{pid}/map_files/{start}-{end}").as_ref()));
        }
    }
    Ok(held)
}
