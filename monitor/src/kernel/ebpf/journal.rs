//! Keeps each event that concerns descent, from when it leaves the ring buffer until a checkpoint covers it.
//!
//! An entry is a record of the ring buffer after its length. A length of zero stands for a record that
//! could not be kept. What a checkpoint covers becomes a hole, so no entry ever moves.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{FallocateFlags, fallocate};

/// The most that is kept beyond the last checkpoint.
const MAX_BYTES: u64 = 8 << 20;
const LENGTH_BYTES: usize = size_of::<u32>();

pub struct Journal {
    file: File,
    start: AtomicU64,
    end: AtomicU64,
}

impl Journal {
    /// Passes each record from `start` on to `replay`, and `None` where records are missing.
    pub fn resume(
        file: File,
        start: u64,
        mut replay: impl FnMut(Option<&[u8]>),
    ) -> io::Result<Self> {
        let length = file.metadata()?.len().checked_sub(start);
        let mut bytes = vec![0; length.unwrap_or(0).min(2 * MAX_BYTES) as usize];
        file.read_exact_at(&mut bytes, start)?;
        let mut rest = bytes.as_slice();
        while let Some((length, after)) = rest.split_first_chunk::<LENGTH_BYTES>()
            && let Some((record, after)) =
                after.split_at_checked(u32::from_ne_bytes(*length) as usize)
        {
            replay((!record.is_empty()).then_some(record));
            rest = after;
        }
        // A crash can cut the last entry short, but its record is then still in the ring buffer.
        let end = start + (bytes.len() - rest.len()) as u64;
        file.set_len(end)?;
        let journal = Self { file, start: start.into(), end: end.into() };
        if length != Some(bytes.len() as u64) {
            replay(None);
            journal.note_missing()?;
        }
        Ok(journal)
    }

    pub fn end(&self) -> u64 {
        self.end.load(Relaxed)
    }

    /// Only one thread may call this. It fails only if the loss of the record cannot be noted either.
    pub fn append(&self, record: &[u8]) -> io::Result<()> {
        let length = u32::try_from(record.len()).map_err(io::Error::other)?;
        let (entry, end) = ([&length.to_ne_bytes(), record].concat(), self.end());
        if end - self.start.load(Relaxed) > MAX_BYTES
            || self.file.write_all_at(&entry, end).is_err()
        {
            self.file.set_len(end)?;
            return self.note_missing();
        }
        self.end.store(end + entry.len() as u64, Relaxed);
        Ok(())
    }

    /// This needs no room on the filesystem.
    fn note_missing(&self) -> io::Result<()> {
        self.file.set_len(self.end.fetch_add(LENGTH_BYTES as u64, Relaxed) + LENGTH_BYTES as u64)
    }

    /// Frees the entries before this offset, which a checkpoint covers.
    pub fn discard_until(&self, offset: u64) -> io::Result<()> {
        if self.start.fetch_max(offset, Relaxed) < offset {
            fallocate(
                &self.file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                0,
                offset,
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    /// Gives the first byte of each record.
    fn resume(file: &File, start: u64) -> (Journal, Vec<Option<u8>>) {
        let mut seen = Vec::new();
        let note = |record: Option<&[u8]>| seen.push(record.map(|record| record[0]));
        (Journal::resume(file.try_clone().unwrap(), start, note).unwrap(), seen)
    }

    #[test]
    fn what_follows_the_checkpoint_is_replayed_and_a_torn_entry_is_dropped() {
        let file = tempfile::tempfile().unwrap();
        let (journal, _) = resume(&file, 0);
        journal.append(&[1; 100_000]).unwrap();
        let checkpoint = journal.end();
        [[2; 8], [3; 8]].iter().for_each(|record| journal.append(record).unwrap());
        journal.discard_until(checkpoint).unwrap();
        assert!(file.metadata().unwrap().blocks() * 512 < 100_000);
        assert_eq!(resume(&file, checkpoint).1, [Some(2), Some(3)]);

        file.set_len(journal.end() - 1).unwrap();
        resume(&file, checkpoint).0.append(&[4]).unwrap();
        assert_eq!(resume(&file, checkpoint).1, [Some(2), Some(4)]);
    }

    #[test]
    fn a_record_that_is_not_kept_is_a_gap_for_every_later_daemon() {
        let file = tempfile::tempfile().unwrap();
        let (journal, _) = resume(&file, 0);
        journal.append(&vec![1; MAX_BYTES.try_into().unwrap()]).unwrap();
        journal.append(&[2]).unwrap();
        assert_eq!(resume(&file, 0).1, [Some(1), None]);

        let deleted = tempfile::tempfile().unwrap();
        assert_eq!([resume(&deleted, 64).1, resume(&deleted, 64).1], [[None], [None]]);
    }
}
