//! The files that one daemon leaves for the next. Pids and the kernel's ids mean nothing after a reboot.

use std::fs::{self, File, OpenOptions};
use std::io::{BufReader, BufWriter, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Result, ensure};
use nix::unistd::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::system;

#[derive(Serialize, Deserialize)]
struct Stamped<T> {
    format: u32,
    boot_id: String,
    #[serde(flatten)]
    contents: T,
}

/// Replaces the file in one step.
pub fn save(path: &Path, format: u32, contents: impl Serialize) -> Result<()> {
    let new = path.with_added_extension("new");
    let mut file = BufWriter::new(create(&new)?);
    serde_json::to_writer(&mut file, &Stamped { format, boot_id: system::boot_id()?, contents })?;
    file.flush()?;
    Ok(fs::rename(new, path)?)
}

/// `None` if there is no file of this boot.
pub fn load<T: DeserializeOwned>(path: &Path, format: u32) -> Result<Option<T>> {
    let Some(file) = open(path)? else { return Ok(None) };
    let saved: Stamped<T> = serde_json::from_reader(BufReader::new(file))?;
    ensure!(saved.format == format, "it has format {}, and we read {format}", saved.format);
    Ok((saved.boot_id == system::boot_id()?).then_some(saved.contents))
}

/// Makes an empty file, in place of any that has the name.
pub fn create(path: &Path) -> Result<File> {
    fs::remove_file(path).ok();
    Ok(options().create_new(true).open(path)?)
}

/// `None` if there is no such file.
pub fn open(path: &Path) -> Result<Option<File>> {
    let file = match options().open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    ensure!(file.metadata()?.uid() == geteuid().as_raw(), "another user owns it");
    Ok(Some(file))
}

fn options() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options
}
