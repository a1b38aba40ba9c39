//! Appends lines to a file that several processes share, and reads them back.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use serde::Serialize;

use super::OrGone;

/// A longer line is not ours, and is skipped without being held in memory.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// Gives each line of which `parse` makes something.
pub fn read<T>(
    file: impl Read,
    parse: impl Fn(&[u8]) -> Option<T>,
) -> impl Iterator<Item = io::Result<T>> {
    let (mut file, mut text) = (BufReader::new(file), Vec::new());
    let mut next = move || loop {
        text.clear();
        let length = file.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut text)? as u64;
        if length == 0 {
            return Ok(None);
        } else if length == MAX_LINE_BYTES && !text.ends_with(b"\n") {
            file.skip_until(b'\n')?;
        } else if let Some(line) = parse(&text) {
            return Ok(Some(line));
        }
    };
    std::iter::from_fn(move || next().transpose())
}

/// It is locked until this is dropped, so that another's half-written line does not look torn.
pub struct LineFile(pub File);

impl LineFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::options().read(true).append(true).create(true).mode(0o640).open(path)?;
        file.lock().map(|()| Self(file))
    }

    /// The same for a file that another writer may rename or replace while we wait for the lock.
    pub fn open_latest(path: &Path) -> io::Result<Self> {
        loop {
            let file = Self::open(path)?;
            if fs::metadata(path).or_gone()?.map(|named| named.ino())
                == Some(file.0.metadata()?.ino())
            {
                return Ok(file);
            }
        }
    }

    /// Writes each as a line of JSON.
    pub fn append(&mut self, records: &[impl Serialize]) -> io::Result<()> {
        self.append_encoded(Self::encode(records)?)
    }

    pub fn encode(records: &[impl Serialize]) -> io::Result<Vec<u8>> {
        let mut lines = Vec::new();
        for record in records {
            serde_json::to_writer(&mut lines, record)?;
            lines.push(b'\n');
        }
        Ok(lines)
    }

    /// Writes what [`Self::encode`] has made.
    pub fn append_encoded(&mut self, mut lines: Vec<u8>) -> io::Result<()> {
        // A full disk can leave half a line, which must not swallow the next record.
        let mut last = [b'\n'];
        if let Some(offset) = self.0.metadata()?.len().checked_sub(1) {
            self.0.read_at(&mut last, offset)?;
        }
        if last != [b'\n'] {
            lines.insert(0, b'\n');
        }
        self.0.write_all(&lines)
    }
}

impl Drop for LineFile {
    /// Closing would not be enough while a child that another thread has forked shares the file.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
