//! Keeps the history in two files of JSON lines: the one that grows, and the one before it.
//!
//! The wall clock only dates the entries. Their age is told by their stamps, so that no step of the
//! clock deletes or hides any.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tracing::info;

use crate::domain::history::{Dated, Entry, History, Present, Stamp, Watch, When, assemble};
use crate::domain::ids::Pid;
use crate::domain::text::{bytes, span};
use crate::kernel::line_file::{self, LineFile};
use crate::kernel::{OrGone, now, process, system};

const FORMAT: u32 = 1;
/// How much of a file's start or end is searched for a stamp. Every line of ours is shorter.
const STAMP_SEARCH_BYTES: u64 = 16 << 10;
/// Enough of the boot id to tell two boots apart. Every line has it.
const BOOT_ID_LENGTH: usize = 8;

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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    written: Option<Stamp>,
}

/// Describes a watch that begins now.
pub fn start_watch(sees_oom_kills: bool) -> Watch {
    Watch {
        since: now(),
        uptime: system::uptime(),
        nanoseconds_per_tick: process::nanoseconds_per_tick(),
        sees_oom_kills,
    }
}

/// The date of a moment that long ago, as the history writes it.
pub fn date(ago: Duration) -> String {
    let time = SystemTime::now().checked_sub(ago).filter(|time| *time > SystemTime::UNIX_EPOCH);
    humantime::format_rfc3339_millis(time.unwrap_or(SystemTime::UNIX_EPOCH)).to_string()
}

/// A line that is torn, or that a later release wrote in a way that we do not know, is left out.
fn lines(file: impl Read) -> impl Iterator<Item = io::Result<Line>> {
    line_file::read(file, parse)
}

fn parse(line: &[u8]) -> Option<Line> {
    serde_json::from_slice::<Line>(line).ok().filter(|line| line.format == FORMAT)
}

/// Leaves the file's offset at its start.
fn last_stamp(mut file: &File) -> io::Result<Option<Stamp>> {
    let mut tail = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(STAMP_SEARCH_BYTES)))?;
    file.take(STAMP_SEARCH_BYTES).read_to_end(&mut tail)?;
    file.rewind()?;
    Ok(tail.rsplit(|&byte| byte == b'\n').find_map(|line| parse(line)?.written))
}

pub fn short_boot_id() -> io::Result<String> {
    Ok(system::boot_id()?.chars().take(BOOT_ID_LENGTH).collect())
}

fn stamp_after(last: Option<&Stamp>) -> io::Result<Stamp> {
    Ok(Stamp::after(last, short_boot_id()?, Pid(std::process::id()), system::uptime().as_secs()))
}

/// A later process with the writer's pid has started after the stamp was made.
fn writer_is_running(stamp: &Stamp, present: &Stamp) -> bool {
    let is_the_writer = |stat: process::Stat| {
        system::uptime().saturating_sub(stat.age()).as_secs() <= stamp.uptime
            && !process::has_ended(stat.id)
    };
    stamp.boot == present.boot && process::stat(stamp.pid).is_ok_and(is_the_writer)
}

impl HistoryFile {
    fn older(&self) -> PathBuf {
        self.path.with_added_extension("1")
    }

    /// Writes all of the entries or none.
    pub fn append(&self, entries: &[(When, Entry)]) -> Result<()> {
        self.try_append(entries).with_context(|| format!("cannot write {:?}", self.path))
    }

    fn try_append(&self, entries: &[(When, Entry)]) -> io::Result<()> {
        let mut file = LineFile::open_latest(&self.path)?;
        let older = File::open(self.older()).or_gone()?;
        let last_of_older = older.as_ref().map(last_stamp).transpose()?.flatten();
        let stamp = stamp_after(last_stamp(&file.0)?.as_ref().or(last_of_older.as_ref()))?;
        let line = |(when, entry): &(When, Entry)| {
            let ago = match *when {
                When::At(time) => now().since(time),
                When::StartOf(supervisor) => process::age(supervisor),
            };
            let entry = Dated { time: date(ago), what: entry.clone() };
            Line { format: FORMAT, entry, written: Some(stamp.clone()) }
        };
        let text = LineFile::encode(&Vec::from_iter(entries.iter().map(line)))?;

        let mut older_bytes = older.map(|older| older.metadata()).transpose()?.map(|it| it.len());
        if let Some(size) = older_bytes
            && stamp.since(last_of_older.as_ref()) > self.max_age
        {
            fs::remove_file(self.older())?;
            self.log_deletion(size, &format!("they are older than {}", span(self.max_age)));
            older_bytes = None;
        }
        let length = file.0.metadata()?.len();
        let first = lines((&file.0).take(STAMP_SEARCH_BYTES)).flatten().next();
        // A stamp's count starts again if the last one is unreadable, so the older file can seem
        // younger than this one. It then stays until its own time has come.
        let is_old = older_bytes.is_none()
            && first.is_some_and(|first| stamp.since(first.written.as_ref()) > self.max_age);
        let is_full = length > 0 && length + text.len() as u64 > self.max_bytes / 2;
        if is_old || is_full {
            fs::rename(&self.path, self.older())?;
            if let Some(size) = older_bytes {
                self.log_deletion(size, &format!("max_size is {}", bytes(self.max_bytes)));
            }
            file = LineFile::open(&self.path)?;
        }
        let length = file.0.metadata()?.len();
        file.append_encoded(text).inspect_err(|_| drop(file.0.set_len(length)))
    }

    fn log_deletion(&self, size: u64, reason: &str) {
        let (size, path) = (bytes(size), self.older());
        info!("deleted the history's oldest entries, {size} in {path:?}, since {reason}");
    }

    pub fn read(&self) -> Result<History> {
        self.try_read().with_context(|| format!("cannot read {:?}", self.path))
    }

    fn try_read(&self) -> io::Result<History> {
        let files = [File::open(self.older()).or_gone()?, File::open(&self.path).or_gone()?];
        let mut last = None;
        for file in files.iter().flatten() {
            last = last_stamp(file)?.or(last);
        }
        let (stamp, oldest_date) = (stamp_after(last.as_ref())?, date(self.max_age));
        let present = Present {
            is_running: &|writer| writer_is_running(writer, &stamp),
            is_expired: &|date, written| match written {
                Some(_) => stamp.since(written) > self.max_age,
                None => *date < *oldest_date,
            },
        };
        let mut failure = Ok(());
        let all = files.into_iter().flatten().flat_map(lines);
        let all = all.map_while(|line| line.map_err(|error| failure = Err(error)).ok());
        let history = assemble(all.map(|line| (line.entry, line.written)), &present);
        failure.map(|()| history)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::domain::history::{Fact, GapReason, JobHistory};
    use crate::testing::stall::in_own_process;

    const FORMAT_1: &str = include_str!("history-format-1.jsonl");
    /// The same format, with the events and fields that are optional in it.
    const STAMPED: &str = include_str!("history-format-1-stamped.jsonl");

    fn file_in(dir: &tempfile::TempDir, max_bytes: u64) -> HistoryFile {
        let max_age = Duration::from_hours(24 * 365 * 200);
        HistoryFile { path: dir.path().join("history"), max_bytes, max_age }
    }

    fn add(file: &HistoryFile, job: u32) {
        let entry = Entry { scheduler: "s".into(), job: job.to_string(), fact: Fact::Ended };
        file.append(&[(When::At(now()), entry)]).unwrap();
    }

    fn ids(file: &HistoryFile) -> Vec<u32> {
        file.read().unwrap().jobs.iter().map(|job| job.id.parse().unwrap()).collect()
    }

    #[test]
    fn format_1_is_read_whole_and_written_unchanged() {
        for text in FORMAT_1.lines().chain(STAMPED.lines()) {
            let line: Line = serde_json::from_str(text).unwrap();
            assert_eq!(serde_json::to_string(&line).unwrap(), text);
        }
        let dir = tempfile::tempdir().unwrap();
        let file = file_in(&dir, 1 << 20);
        fs::write(&file.path, FORMAT_1).unwrap();
        let [job] = &file.read().unwrap().jobs[..] else { panic!("not one job") };
        let summary = "1 OOM kill, 1 task moved, unkillable, leaked, remove done";
        assert_eq!((job.summary().as_str(), job.peak_bytes), (summary, Some(4096)));

        fs::write(&file.path, STAMPED).unwrap();
        let reasons = |job: &JobHistory| Vec::from_iter(job.unwatched.iter().map(|gap| gap.reason));
        let expected = [[GapReason::DaemonStopped], [GapReason::DaemonLost]];
        assert_eq!(Vec::from_iter(file.read().unwrap().jobs.iter().map(reasons)), expected);
        let of_node = file.read().unwrap().unwatched.into_iter().map(|gap| gap.reason);
        assert_eq!(Vec::from_iter(of_node), expected.concat());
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
    fn a_line_of_600_megabytes_is_skipped_in_little_memory() {
        in_own_process(|_| {
            let dir = tempfile::tempdir().unwrap();
            let file = file_in(&dir, u64::MAX);
            add(&file, 1);
            File::options().write(true).open(&file.path).unwrap().set_len(600_000_000).unwrap();
            add(&file, 2);
            assert_eq!(ids(&file), [1, 2]);
            let status = procfs::process::Process::myself().unwrap().status().unwrap();
            assert!(status.vmhwm.unwrap() < 100 << 10, "{:?} KiB", status.vmhwm);
        });
    }

    fn rewrite(file: &HistoryFile, change: impl Fn(&mut Line)) {
        for path in [file.older(), file.path.clone()].iter().filter(|path| path.exists()) {
            let mut all = Vec::from_iter(lines(File::open(path).unwrap()).flatten());
            all.iter_mut().for_each(&change);
            fs::write(path, LineFile::encode(&all).unwrap()).unwrap();
        }
    }

    /// Adds a line such as a writer would leave after the node has been up for two more hours.
    fn add_two_hours_later(file: &HistoryFile, job: u32) {
        let last = lines(File::open(&file.path).unwrap()).flatten().last().unwrap();
        let stamp = last.written.unwrap();
        let written = Some(Stamp { elapsed: stamp.elapsed + 7200, ..stamp });
        let what = Entry { job: job.to_string(), ..last.entry.what };
        let line = Line { entry: Dated { what, ..last.entry }, written, ..last };
        LineFile::open(&file.path).unwrap().append(&[line]).unwrap();
    }

    #[test]
    fn the_oldest_jobs_go_for_size() {
        let dir = tempfile::tempdir().unwrap();
        let file = file_in(&dir, 4000);
        (1..=100).for_each(|job| add(&file, job));
        let size = |path: &PathBuf| path.metadata().unwrap().len();
        assert!(size(&file.path) + size(&file.older()) <= 4000);
        assert!(ids(&file).len() > 10 && ids(&file).ends_with(&[99, 100]));
    }

    #[test]
    fn the_oldest_jobs_go_once_the_node_has_been_up_for_their_age() {
        let dir = tempfile::tempdir().unwrap();
        let file = HistoryFile { max_age: Duration::from_hours(1), ..file_in(&dir, 1 << 20) };
        fs::write(&file.path, FORMAT_1.replace("2026-", "2016-")).unwrap();
        add(&file, 1);
        assert!(ids(&file) == [1] && !file.older().exists());
        add_two_hours_later(&file, 2);
        add(&file, 3);
        assert!(ids(&file) == [2, 3] && file.older().exists());
        add_two_hours_later(&file, 4);
        add(&file, 5);
        assert_eq!(ids(&file), [4, 5]);
        let kept = fs::read_to_string(file.older()).unwrap();
        assert_eq!(
            Vec::from_iter(kept.lines().map(|line| line.contains(r#""job":"3""#))),
            [true, false]
        );
    }

    #[test]
    fn no_date_deletes_or_hides_a_job() {
        for date in ["1970-01-01T00:00:09.000Z", "2200-01-01T00:00:00.000Z"] {
            let dir = tempfile::tempdir().unwrap();
            let file = HistoryFile { max_age: Duration::from_hours(1), ..file_in(&dir, 1 << 20) };
            add(&file, 1);
            fs::rename(&file.path, file.older()).unwrap();
            add(&file, 2);
            rewrite(&file, |line| line.entry.time = date.to_owned());
            let modified = humantime::parse_rfc3339(date).unwrap();
            File::open(file.older()).unwrap().set_modified(modified).unwrap();
            (3..=5).for_each(|job| add(&file, job));
            assert_eq!(ids(&file), [1, 2, 3, 4, 5]);
        }
    }

    #[test]
    fn a_process_that_took_the_writers_pid_is_not_the_writer() {
        let own = stamp_after(None).unwrap();
        assert!(writer_is_running(&own, &own));
        assert!(!writer_is_running(&Stamp { uptime: 0, ..own.clone() }, &own));
        assert!(!writer_is_running(&Stamp { boot: "earlier".into(), ..own.clone() }, &own));
    }
}
