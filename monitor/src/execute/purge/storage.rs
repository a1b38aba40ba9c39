//! Carries out a purge's steps on the host's files and segments.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;

use super::journal::{self, Header, Journal};
use super::protocol::{Plan, SegmentState, Storage, TopEntry};
use crate::domain::ids::FileId;
use crate::domain::outcome::{Outcome, Refusal};
use crate::domain::text::Printable;
use crate::execute::Attempt;
use crate::kernel::bins::Bin;
use crate::kernel::host_files::HostFiles;
use crate::kernel::{OrGone, segments};

pub struct HostStorage {
    header: Header,
    journal: Option<Journal>,
    host: HostFiles,
    /// By the directory that each is in.
    bins: BTreeMap<FileId, Bin>,
    /// Whether the purge has passed the point after which it is finished, and never undone.
    pub is_committed: bool,
}

impl HostStorage {
    pub fn new(header: Header, journal: Option<Journal>) -> Attempt<Self> {
        let host = HostFiles::read()
            .map_err(|error| Outcome::failed("read", "the host's mounts", error))?;
        Ok(Self { header, journal, host, bins: BTreeMap::new(), is_committed: false })
    }

    /// Gives `work` the bin beside the entry, and the entry's name.
    fn with_bin<T>(
        &mut self,
        top: &TopEntry,
        work: impl FnOnce(&mut Bin, &[u8]) -> io::Result<T>,
    ) -> io::Result<T> {
        let bin = match self.bins.entry(top.parent) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let locations = self.host.locate(top.id, &top.names);
                entry.insert(Bin::beside(locations, top.parent, &self.header.bin)?)
            }
        };
        work(bin, top.names.last().ok_or(ErrorKind::InvalidData)?)
    }

    /// For a step before the commit, which an entry that has gone or been replaced must stop.
    fn with_entry<T>(
        &mut self,
        top: &TopEntry,
        work: impl FnOnce(&mut Bin, &[u8]) -> io::Result<T>,
    ) -> Attempt<T> {
        let done = self.with_bin(top, work).or_gone();
        let done = done.map_err(|error| Outcome::failed("rename", self.path(top, None), error))?;
        done.ok_or(Refusal::FilesChanged.into())
    }

    /// One bin's failure does not stop the others. A directory that has gone has no bin.
    fn for_each_bin(&mut self, plan: &Plan, work: fn(&Bin) -> io::Result<()>) -> Attempt {
        let parents = BTreeMap::from_iter(plan.tops.iter().map(|top| (top.parent, top)));
        let mut attempt = Ok(());
        for top in parents.into_values() {
            if let Err(error) = self.with_bin(top, |bin, _| work(bin)).or_gone() {
                let path = self.path(top, Some(&self.header.bin));
                attempt = Err(Outcome::failed("remove", path, error));
            }
        }
        attempt
    }

    /// For a message, the path of the entry or of its `sibling`.
    fn path(&self, top: &TopEntry, sibling: Option<&str>) -> String {
        let locations = self.host.locate(top.id, &top.names);
        let mut path = locations.first().map(|at| at.path()).unwrap_or_default();
        sibling.inspect(|name| path.set_file_name(name));
        Printable(path.as_os_str().as_bytes()).to_string()
    }
}

fn journal_failure(error: io::Error) -> Outcome {
    Outcome::failed("write a journal in", journal::DIRECTORY, error)
}

impl Storage for HostStorage {
    fn change_time(&mut self, top: &TopEntry) -> Attempt<(i64, u64)> {
        self.with_entry(top, |bin, name| bin.change_time(name, top.id))
    }

    fn segments(&mut self) -> Attempt<Vec<SegmentState>> {
        let all =
            segments::list().map_err(|error| Outcome::failed("list", "the segments", error))?;
        Ok(all
            .iter()
            .map(|one| SegmentState { shmid: one.shmid, last_use: one.last_use })
            .collect())
    }

    fn open_journal(&mut self, plan: &Plan) -> Attempt {
        let journal = Journal::create(journal::DIRECTORY.as_ref(), &self.header, plan);
        self.journal = Some(journal.map_err(journal_failure)?);
        Ok(())
    }

    fn set_committed(&mut self, is_committed: bool) -> Attempt {
        let written = self.journal.iter().try_for_each(|one| one.set_committed(is_committed));
        written.map_err(journal_failure)?;
        self.is_committed = is_committed;
        Ok(())
    }

    fn close_journal(&mut self) -> Attempt {
        self.journal.take().map_or(Ok(()), Journal::remove).map_err(journal_failure)
    }

    fn hide(&mut self, top: &TopEntry) -> Attempt {
        self.with_entry(top, |bin, name| bin.hide(name, top.id))
    }

    fn put_back(&mut self, top: &TopEntry) -> Attempt<bool> {
        match self.with_bin(top, |bin, name| bin.put_back(name)).or_gone() {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(Outcome::failed("put back", self.path(top, None), error)),
        }
    }

    fn remove_segment(&mut self, shmid: i32) -> Attempt {
        match segments::remove(shmid) {
            // EINVAL says that it has gone.
            Err(error) if error.kind() != ErrorKind::InvalidInput => {
                Err(Outcome::failed("remove the segment", shmid, error))
            }
            _ => Ok(()),
        }
    }

    fn empty_bins(&mut self, plan: &Plan) -> Attempt {
        self.for_each_bin(plan, Bin::delete_contents)
    }

    fn remove_bins(&mut self, plan: &Plan) -> Attempt {
        self.for_each_bin(plan, Bin::remove)
    }
}
