//! Keeps the history in two files of JSON lines: the one that grows, and the one before it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::domain::history::{Dated, Entry, JobHistory, When, assemble};
use crate::kernel::line_file::LineFile;
use crate::kernel::{OrGone, now, process};

const FORMAT: u32 = 1;

pub struct HistoryFile {
    pub path: PathBuf,
    /// Of both files together.
    pub max_bytes: u64,
    pub max_age: Duration,
}

#[derive(Serialize, Deserialize)]
struct Line {
    format: u32,
    #[serde(flatten)]
    entry: Dated<Entry>,
}

fn date(ago: Duration) -> String {
    let time = SystemTime::now().checked_sub(ago).filter(|time| *time > SystemTime::UNIX_EPOCH);
    humantime::format_rfc3339_millis(time.unwrap_or(SystemTime::UNIX_EPOCH)).to_string()
}

/// A line that is torn, or that a later release wrote in a way that we do not know, is left out.
fn entries(file: File) -> impl Iterator<Item = io::Result<Dated<Entry>>> {
    let parse = |line: Vec<u8>| {
        let line = serde_json::from_slice::<Line>(&line).ok();
        line.filter(|line| line.format == FORMAT).map(|line| line.entry)
    };
    BufReader::new(file).split(b'\n').filter_map(move |line| line.map(parse).transpose())
}

impl HistoryFile {
    fn older(&self) -> PathBuf {
        self.path.with_added_extension("1")
    }

    /// Writes all of the entries or none.
    pub fn append(&self, entries: &[(When, Entry)]) -> Result<()> {
        let line = |(when, entry): &(When, Entry)| {
            let ago = match *when {
                When::At(time) => now().since(time),
                When::StartOf(supervisor) => process::age(supervisor),
            };
            Line { format: FORMAT, entry: Dated { time: date(ago), what: entry.clone() } }
        };
        let append = || -> io::Result<()> {
            let mut file = self.open_with_room()?;
            let length = file.0.metadata()?.len();
            let written = file.append(&Vec::from_iter(entries.iter().map(line)));
            written.inspect_err(|_| drop(file.0.set_len(length)))
        };
        append().with_context(|| format!("cannot write {:?}", self.path))
    }

    fn open_with_room(&self) -> io::Result<LineFile> {
        let mut file = LineFile::open(&self.path)?;
        // Another writer may have renamed it while we waited for the lock.
        while fs::metadata(&self.path).or_gone()?.map(|named| named.ino())
            != Some(file.0.metadata()?.ino())
        {
            file = LineFile::open(&self.path)?;
        }
        let age = |time: SystemTime| time.elapsed().unwrap_or_default();
        let older = fs::metadata(self.older()).and_then(|older| older.modified()).or_gone()?;
        if older.map(age) > Some(self.max_age) {
            fs::remove_file(self.older())?;
        }
        // A job's start can be far older than its entry.
        let mut written = entries(File::open(&self.path)?).flatten().take(16);
        let limit = date(self.max_age);
        let is_old = written.next().is_some_and(|first| first.time < limit)
            && written.all(|entry| entry.time < limit);
        if file.0.metadata()?.len() < self.max_bytes / 2 && !is_old {
            return Ok(file);
        }
        fs::rename(&self.path, self.older())?;
        LineFile::open(&self.path)
    }

    /// The oldest comes first.
    pub fn read(&self) -> Result<Vec<JobHistory>> {
        let read = || -> io::Result<_> {
            let files = [File::open(self.older()).or_gone()?, File::open(&self.path).or_gone()?];
            let mut failure = Ok(());
            let all = files.into_iter().flatten().flat_map(entries);
            let jobs = assemble(all.map_while(|entry| entry.map_err(|e| failure = Err(e)).ok()));
            failure.map(|()| jobs)
        };
        let mut jobs = read().with_context(|| format!("cannot read {:?}", self.path))?;
        let limit = date(self.max_age);
        jobs.retain(|job| job.ended.as_ref().is_none_or(|ended| *ended >= limit));
        Ok(jobs)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::domain::history::Fact;

    const FORMAT_1: &str = include_str!("history-format-1.jsonl");

    fn file_in(dir: &tempfile::TempDir, max_bytes: u64) -> HistoryFile {
        let max_age = Duration::from_hours(24 * 365 * 200);
        HistoryFile { path: dir.path().join("history"), max_bytes, max_age }
    }

    fn add(file: &HistoryFile, job: u32) {
        let entry = Entry { scheduler: "s".into(), job: job.to_string(), fact: Fact::Ended };
        file.append(&[(When::At(now()), entry)]).unwrap();
    }

    fn ids(file: &HistoryFile) -> Vec<u32> {
        file.read().unwrap().iter().map(|job| job.id.parse().unwrap()).collect()
    }

    #[test]
    fn format_1_is_read_whole_and_written_unchanged() {
        for text in FORMAT_1.lines() {
            let line: Line = serde_json::from_str(text).unwrap();
            assert_eq!(serde_json::to_string(&line).unwrap(), text);
        }
        let dir = tempfile::tempdir().unwrap();
        let file = file_in(&dir, 1 << 20);
        fs::write(&file.path, FORMAT_1).unwrap();
        let [job] = &file.read().unwrap()[..] else { panic!("not one job") };
        let summary = "1 OOM kill, 1 task moved, unkillable, leaked, remove done";
        assert_eq!((job.summary().as_str(), job.peak_bytes), (summary, Some(4096)));
    }

    #[test]
    fn a_torn_line_or_one_of_a_later_format_costs_only_itself() {
        let dir = tempfile::tempdir().unwrap();
        let file = file_in(&dir, 1 << 20);
        add(&file, 1);
        let later = FORMAT_1.replace(r#""format":1"#, r#""format":2"#);
        let mut raw = File::options().append(true).open(&file.path).unwrap();
        raw.write_all(format!("{later}\0\0{}", &FORMAT_1[..30]).as_bytes()).unwrap();
        add(&file, 2);
        assert_eq!(ids(&file), [1, 2]);
    }

    #[test]
    fn the_oldest_jobs_go_for_size_and_for_age() {
        let dir = tempfile::tempdir().unwrap();
        let file = file_in(&dir, 2000);
        (1..=100).for_each(|job| add(&file, job));
        let size = |path: &PathBuf| path.metadata().unwrap().len();
        assert!(size(&file.path) + size(&file.older()) < 2200);
        assert!(ids(&file).len() > 10 && ids(&file).ends_with(&[99, 100]));

        let file = HistoryFile { max_age: Duration::from_hours(1), ..file };
        fs::write(&file.path, FORMAT_1).unwrap();
        assert!(!ids(&file).contains(&7));
        add(&file, 101);
        let long_ago = SystemTime::now() - Duration::from_hours(2);
        File::open(file.older()).unwrap().set_modified(long_ago).unwrap();
        add(&file, 102);
        assert!(ids(&file) == [101, 102] && !file.older().exists());
    }
}
