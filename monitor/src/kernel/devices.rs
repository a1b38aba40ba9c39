//! Finds the devices that a process has open or mapped, by their numbers.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use super::{nvidia, title};
use crate::domain::devices::{Device, DeviceNumber};
use crate::domain::ids::{Pid, ProcessId};
use crate::domain::text::Printable;

/// Each directory, and what comes before the number in a name there. A node for the whole driver,
/// such as `nvidiactl` or `kfd`, takes no device from the next job.
const USUAL_GPUS: [(&str, &str); 3] =
    [("/dev", "nvidia"), ("/dev/dri", "renderD"), ("/dev/accel", "accel")];

/// A running job's process is looked at only this far. A program opens its GPUs early.
const MAX_DESCRIPTORS: usize = 4096;

#[derive(Clone, Default)]
pub struct Devices(Arc<BTreeMap<DeviceNumber, Device>>);

/// How closely a process is looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Look {
    /// Only its descriptors of files in `/dev`. This takes none of its locks, and asks no filesystem.
    Descriptors,
    /// All its descriptors, and its mappings.
    Everything,
}

impl Devices {
    /// Those of the paths that are devices, and the usual GPUs.
    pub fn find(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut devices = BTreeMap::new();
        for path in paths.into_iter().chain(usual_gpus()) {
            if let Some(number) = number(&path) {
                let shown = || Printable(path.as_os_str().as_encoded_bytes()).to_string();
                devices.entry(number).or_insert_with(|| Device { path: shown(), gpu: None });
            }
        }
        if !devices.is_empty() {
            for gpu in nvidia::gpus().iter() {
                let device = number(&gpu.path).and_then(|number| devices.get_mut(&number));
                device.into_iter().for_each(|device| device.gpu = Some(gpu.name.clone()));
            }
        }
        Self(Arc::new(devices))
    }

    pub fn all(&self) -> &BTreeMap<DeviceNumber, Device> {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What we call the device at this path.
    pub fn name_of(&self, path: &Path) -> Option<&String> {
        self.0.get(&number(path)?).map(|device| &device.path)
    }

    /// `None` if the process is stuck. `thread` is one of its threads that is not exiting.
    pub fn held_by(
        &self,
        process: ProcessId,
        thread: Pid,
        look: Look,
    ) -> io::Result<Option<Vec<String>>> {
        let held = match look {
            Look::Descriptors => Some(open_in_dev(thread)?),
            Look::Everything => title::of_user(process, move || held(thread))?,
        };
        let path = |number| Some(self.0.get(&number)?.path.clone());
        Ok(held.map(|held| held.into_iter().filter_map(path).collect()))
    }
}

/// Whether the path is named as a GPU's usually is.
pub fn is_gpu(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    USUAL_GPUS.iter().any(|(dir, prefix)| {
        path.parent() == Some(Path::new(dir))
            && name.strip_prefix(prefix).is_some_and(|it| it.parse::<u32>().is_ok())
    })
}

/// The NUMA node that the device is attached to, if the kernel knows.
pub fn numa_node(path: &Path) -> Option<usize> {
    let DeviceNumber { is_block, major, minor } = number(path)?;
    let class = if is_block { "block" } else { "char" };
    // NVIDIA's driver has no entry under /sys/dev.
    let gpus = nvidia::gpus();
    let on_pci = gpus
        .iter()
        .find(|gpu| gpu.path == path)
        .map(|gpu| format!("bus/pci/devices/{}", gpu.address));
    let directory = on_pci.unwrap_or_else(|| format!("dev/{class}/{major}:{minor}/device"));
    fs::read_to_string(format!("/sys/{directory}/numa_node")).ok()?.trim().parse().ok()
}

pub fn usual_gpus() -> impl Iterator<Item = PathBuf> {
    let entries = USUAL_GPUS.into_iter().flat_map(|(dir, _)| fs::read_dir(dir)).flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| is_gpu(path))
}

/// It takes what the kernel has cached, so a file on a dead server does not keep it waiting.
pub fn number(path: &Path) -> Option<DeviceNumber> {
    let found = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).ok()?;
    let is_block = match FileType::from_raw_mode(found.stx_mode.into()) {
        FileType::CharacterDevice => false,
        FileType::BlockDevice => true,
        _ => return None,
    };
    Some(DeviceNumber { is_block, major: found.stx_rdev_major, minor: found.stx_rdev_minor })
}

fn open_in_dev(pid: Pid) -> io::Result<BTreeSet<DeviceNumber>> {
    let open = fs::read_dir(format!("/proc/{pid}/fd"))?
        .flatten()
        .take(MAX_DESCRIPTORS)
        .map(|entry| entry.path());
    let in_dev = open.filter(|link| fs::read_link(link).is_ok_and(|file| file.starts_with("/dev")));
    Ok(in_dev.filter_map(|link| number(&link)).collect())
}

/// A container has nodes of its own for the same devices, so no path or inode would do.
fn held(pid: Pid) -> io::Result<BTreeSet<DeviceNumber>> {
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
