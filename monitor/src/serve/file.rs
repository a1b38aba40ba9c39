//! Reads a config file of bounded size.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, ensure};

const MAX_BYTES: usize = 1 << 20;

/// Reads no more than [`text`] needs to refuse a file that is too large.
pub fn read(file: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(file)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    ensure!(bytes.len() <= MAX_BYTES, "it is larger than 1 MiB");
    ensure!(!bytes.contains(&0), "it holds NUL bytes: save it as UTF-8 text");
    Ok(String::from_utf8_lossy(bytes))
}
