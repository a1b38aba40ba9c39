//! The file of JSON lines that holds the record of repairs.
//!
//! Entries are appended. A file that has grown too large is replaced by one with only the latest entry
//! about each thing. The wall clock only dates the entries, so no step of it deletes any.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::domain::ids::Pid;
use crate::domain::repairs::{DatedEntry, Entry, LoadedRecord};
use crate::kernel::line_file::{self, LineFile};
use crate::kernel::{OrGone, process};
use crate::observe::history::{date, short_boot_id};

const FORMAT: u32 = 1;

pub struct RepairFile {
    pub path: PathBuf,
    pub max_bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Line<T> {
    format: u32,
    #[serde(flatten)]
    entry: T,
}

fn encode(entry: &DatedEntry) -> io::Result<Vec<u8>> {
    LineFile::encode(&[Line { format: FORMAT, entry }])
}

/// A line that is torn, or that a later release wrote in a way that we do not know, is left out.
fn entries(file: impl Read) -> impl Iterator<Item = io::Result<DatedEntry>> {
    line_file::read(file, |text| {
        let line = serde_json::from_slice::<Line<DatedEntry>>(text).ok()?;
        (line.format == FORMAT).then_some(line.entry)
    })
}

/// The latest entry about each thing that `is_wanted` holds for, in the order of their writing.
fn latest(file: impl Read, is_wanted: impl Fn(&DatedEntry) -> bool) -> io::Result<Vec<DatedEntry>> {
    let mut by_key = HashMap::new();
    for (place, entry) in entries(file).enumerate() {
        let mut entry = entry?;
        let key = entry.entry.key(&entry.boot);
        if let Some((_, earlier)) = by_key.remove(&key) {
            entry.succeed(earlier);
        }
        if is_wanted(&entry) {
            by_key.insert(key, (place, entry));
        }
    }
    let mut all = Vec::from_iter(by_key.into_values());
    all.sort_unstable_by_key(|(place, _)| *place);
    Ok(all.into_iter().map(|(_, entry)| entry).collect())
}

impl RepairFile {
    pub fn read(&self) -> Result<Vec<DatedEntry>> {
        self.read_only(|_| true)
    }

    fn read_only(&self, is_wanted: impl Fn(&DatedEntry) -> bool) -> Result<Vec<DatedEntry>> {
        let read = || File::open(&self.path).or_gone()?.map(|it| latest(it, is_wanted)).transpose();
        Ok(read().with_context(|| format!("cannot read {:?}", self.path))?.unwrap_or_default())
    }

    /// What a daemon needs to go on with the record.
    pub fn load(&self) -> Result<LoadedRecord> {
        let (boot, daemon) = (short_boot_id()?, process::stat(Pid(std::process::id()))?.id);
        let pending = self.read_only(|entry| entry.pending_record(&boot).is_some())?;
        let pending = pending.iter().filter_map(|it| it.pending_record(&boot)).cloned().collect();
        Ok(LoadedRecord { boot, daemon, pending })
    }

    /// An entry that a failure has left in the file does no harm when it is written again.
    pub fn append(&self, entries: &[Entry]) -> Result<()> {
        self.try_append(entries).with_context(|| format!("cannot write {:?}", self.path))
    }

    fn try_append(&self, entries: &[Entry]) -> io::Result<()> {
        let (time, boot, mut text) = (date(Duration::ZERO), short_boot_id()?, Vec::new());
        for entry in entries.iter().cloned() {
            let (time, boot) = (time.clone(), boot.clone());
            text.extend(encode(&DatedEntry { time, first: None, boot, entry })?);
        }
        let mut file = LineFile::open_latest(&self.path)?;
        if file.0.metadata()?.len() > self.max_bytes {
            self.shrink(&file, &boot)?;
            file = LineFile::open_latest(&self.path)?;
        }
        file.append_encoded(text)
    }

    /// Keeps half of the file's limit. The evidence against a repair goes last, and before it the repairs
    /// that are pending and the times that were watched. Otherwise the oldest entries go first.
    fn shrink(&self, file: &LineFile, boot: &str) -> io::Result<()> {
        (&file.0).rewind()?;
        let mut all = Vec::from_iter(latest(&file.0, |_| true)?.into_iter().enumerate());
        all.sort_by_key(|(place, dated)| {
            let weight = match &dated.entry {
                Entry::Dropped => 3,
                Entry::Repair(record) if record.later_use.is_some() => 2,
                Entry::Watch(_) => 1,
                _ => u8::from(dated.pending_record(boot).is_some()),
            };
            (weight, *place)
        });
        let (mut kept, mut size) = (Vec::new(), 0);
        while size < self.max_bytes / 2
            && let Some((place, entry)) = all.pop()
        {
            let line = encode(&entry)?;
            size += line.len() as u64;
            kept.push((place, line));
        }
        kept.sort_unstable();
        let mut text = Vec::from_iter(kept.into_iter().flat_map(|(_, line)| line));
        if let Some((_, newest)) = all.into_iter().max_by(|(_, a), (_, b)| a.time.cmp(&b.time)) {
            text.extend(encode(&DatedEntry { first: None, entry: Entry::Dropped, ..newest })?);
        }
        let next = self.path.with_added_extension("new");
        let mut new =
            File::options().write(true).create(true).truncate(true).mode(0o640).open(&next)?;
        new.write_all(&text).and_then(|()| new.sync_all())?;
        fs::rename(&next, &self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::repairs::RepairRecord;

    const FORMAT_1: &str = include_str!("format-1.jsonl");

    fn file_in(dir: &tempfile::TempDir, max_bytes: u64) -> RepairFile {
        RepairFile { path: dir.path().join("repairs.jsonl"), max_bytes }
    }

    fn record(id: &str, change: impl FnOnce(&mut RepairRecord)) -> Entry {
        let repairs = entries(FORMAT_1.as_bytes()).flatten().map(|dated| dated.entry);
        let first = repairs.into_iter().find(|entry| matches!(entry, Entry::Repair(_)));
        let Some(Entry::Repair(mut record)) = first else { panic!("no repair") };
        (record.id, record.is_pending, record.later_use) = (id.to_owned(), false, None);
        change(&mut record);
        Entry::Repair(record)
    }

    fn keys(file: &RepairFile) -> Vec<String> {
        file.read().unwrap().iter().map(|dated| dated.entry.key("")).collect()
    }

    #[test]
    fn format_1_is_read_whole_and_written_unchanged() {
        let lines = entries(FORMAT_1.as_bytes()).map(|entry| encode(&entry.unwrap()).unwrap());
        assert_eq!(String::from_utf8(lines.flatten().collect()).unwrap(), FORMAT_1);
    }

    #[test]
    fn a_repair_that_is_written_again_counts_once_and_keeps_its_later_use() {
        let dir = tempfile::tempdir().unwrap();
        let file = file_in(&dir, 1 << 20);
        file.append(&[record("a", |it| it.later_use = Some(Default::default()))]).unwrap();
        let mut raw = File::options().append(true).open(&file.path).unwrap();
        raw.write_all(&FORMAT_1.as_bytes()[..40]).unwrap();
        file.append(&[record("a", |it| it.is_pending = true)]).unwrap();
        let [only] = &file.read().unwrap()[..] else { panic!("not one entry") };
        let both = |it: &mut RepairRecord| {
            (it.later_use, it.is_pending) = (Some(Default::default()), true);
        };
        assert!(only.entry == record("a", both) && only.first.is_some());
        assert_eq!(file.load().unwrap().pending.len(), 1);
    }

    #[test]
    fn after_a_reboot_only_scratch_files_are_still_pending() {
        let dir = tempfile::tempdir().unwrap();
        let file = file_in(&dir, 1 << 20);
        fs::write(&file.path, FORMAT_1).unwrap();
        assert!(
            file.read().unwrap().iter().filter_map(|it| it.pending_record("b422e2e5")).count() > 1
        );
        let pending = file.load().unwrap().pending;
        assert_eq!(
            Vec::from_iter(pending.iter().map(|it| it.action.to_string())),
            ["purge_scratch"]
        );
    }

    #[test]
    fn a_flood_of_repairs_pushes_out_no_evidence_and_the_loss_is_recorded() {
        let dir = tempfile::tempdir().unwrap();
        let file = file_in(&dir, 8000);
        let used = record("used", |it| it.later_use = Some(Default::default()));
        file.append(&[used, record("pending", |it| it.is_pending = true)]).unwrap();
        (0..200).for_each(|id| file.append(&[record(&id.to_string(), |_| ())]).unwrap());
        assert!(file.path.metadata().unwrap().len() < 9000);
        let keys = keys(&file);
        assert_eq!(keys[..2], ["used", "pending"]);
        let has = |key: &str| keys.iter().any(|it| it == key);
        assert_eq!([has("0"), has("dropped"), has("199")], [false, true, true]);
    }
}
