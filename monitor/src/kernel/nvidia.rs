//! The names of NVIDIA's GPUs, from its driver's files in /proc. No device is opened.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use super::bounded::{Bounded, FILE_PATIENCE};
use crate::domain::devices::GpuName;

const DIRECTORY: &str = "/proc/driver/nvidia/gpus";

/// A reading calls into the driver, which can hang on a GPU that has failed.
static DRIVER: Bounded = Bounded::new(FILE_PATIENCE);
static KNOWN: Mutex<Option<Arc<[Gpu]>>> = Mutex::new(None);

pub struct Gpu {
    pub path: PathBuf,
    /// Its PCI address.
    pub address: String,
    pub name: GpuName,
}

/// They are read once, as soon as the driver can name them all. Until then there are none.
pub fn gpus() -> Arc<[Gpu]> {
    let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if known().is_none() && Path::new(DIRECTORY).exists() {
        let found = DRIVER.call(|| read(Path::new(DIRECTORY))).ok().filter(|all| !all.is_empty());
        *known() = found.map(Arc::from);
    }
    known().clone().unwrap_or_default()
}

fn read(directory: &Path) -> io::Result<Vec<Gpu>> {
    let mut addresses =
        Vec::from_iter(fs::read_dir(directory)?.flatten().map(|entry| entry.file_name()));
    addresses.sort();
    let gpu = |(index, address): (usize, std::ffi::OsString)| {
        let text = fs::read_to_string(directory.join(&address).join("information"))?;
        let value = |key: &str| text.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
        // It names a file. A GPU that was never initialised has question marks there.
        let is_plain =
            |uuid: &&str| uuid.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let minor = value("Device Minor:").and_then(|minor| minor.parse::<u32>().ok());
        let (uuid, minor) =
            value("GPU UUID:").filter(is_plain).zip(minor).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Gpu {
            path: format!("/dev/nvidia{minor}").into(),
            address: address.to_string_lossy().into_owned(),
            name: GpuName { index, uuid: uuid.to_owned() },
        })
    };
    addresses.into_iter().enumerate().map(gpu).collect()
}
