//! The journal of a purge, from which the next daemon finishes or undoes it.
//!
//! Its first line is a JSON object, and a second line commits it. Its writer holds a lock on it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::protocol::Plan;

/// The files that a journal is about are in memory, so it need not outlive a boot either.
pub const DIRECTORY: &str = "/run/cgsteward/purges";
const FORMAT: u32 = 1;
const COMMIT: &[u8] = b"committed\n";

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    pub scheduler: String,
    pub job: String,
    /// The name of each of the purge's bins.
    pub bin: String,
}

#[derive(Serialize, Deserialize)]
struct FirstLine<P> {
    format: u32,
    #[serde(flatten)]
    header: Header,
    plan: P,
}

pub struct Journal {
    file: File,
    path: PathBuf,
    /// The length of the first line.
    length: u64,
}

/// A journal that no running daemon holds.
pub struct Abandoned {
    pub journal: Journal,
    pub header: Header,
    pub plan: Plan,
    pub is_committed: bool,
}

impl Journal {
    pub fn create(directory: &Path, header: &Header, plan: &Plan) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let path = directory.join(header.bin.trim_start_matches('.'));
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        file.lock()?;
        let mut line =
            serde_json::to_vec(&FirstLine { format: FORMAT, header: header.clone(), plan })?;
        line.push(b'\n');
        file.write_all_at(&line, 0).inspect_err(|_| drop(fs::remove_file(&path)))?;
        Ok(Self { file, path, length: line.len() as u64 })
    }

    /// `None` if its purge is under way, or ended before it had hidden anything.
    pub fn take_over(path: PathBuf) -> io::Result<Option<Abandoned>> {
        let mut file = File::options().read(true).write(true).open(&path)?;
        if file.try_lock().is_err() || file.metadata()?.nlink() == 0 {
            return Ok(None);
        }
        let mut text = Vec::new();
        file.read_to_end(&mut text)?;
        let Some(end) = text.iter().position(|&byte| byte == b'\n') else {
            // The writer of an empty journal may be about to lock it.
            return if text.is_empty() { Ok(None) } else { fs::remove_file(path).map(|()| None) };
        };
        let (line, rest) = text.split_at(end + 1);
        let FirstLine { format, header, plan } = serde_json::from_slice(line)?;
        if format != FORMAT {
            return Err(io::Error::other(format!("it has format {format}, and we read {FORMAT}")));
        }
        let journal = Self { file, path, length: line.len() as u64 };
        Ok(Some(Abandoned { journal, header, plan, is_committed: rest == COMMIT }))
    }

    pub fn set_committed(&self, is_committed: bool) -> io::Result<()> {
        if is_committed {
            self.file.write_all_at(COMMIT, self.length)
        } else {
            self.file.set_len(self.length)
        }
    }

    pub fn remove(self) -> io::Result<()> {
        fs::remove_file(&self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &str = r#"{"format":1,"scheduler":"slurm","job":"8","bin":".b","plan":{"tops":[{"id":{"device":1,"inode":3},"parent":{"device":1,"inode":2},"names":[[100,255]],"is_directory":true}],"segments":[{"shmid":4,"last_use":[5,6,7]}]}}"#;

    #[test]
    fn format_1_is_written_and_read_and_commits_only_with_its_whole_second_line() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("b");
        let FirstLine::<Plan> { header, plan, .. } = serde_json::from_str(LINE).unwrap();
        let journal = Journal::create(directory.path(), &header, &plan).unwrap();
        journal.set_committed(true).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), format!("{LINE}\ncommitted\n"));
        assert!(Journal::take_over(path.clone()).unwrap().is_none());
        journal.set_committed(false).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), format!("{LINE}\n"));
        journal.remove().unwrap();

        // Each has a file of its own, since a child that another test forks shares our locks.
        let is_committed = |name: &str, text: &str| {
            let path = directory.path().join(name);
            fs::write(&path, text).unwrap();
            Journal::take_over(path).unwrap().map(|abandoned| abandoned.is_committed)
        };
        assert_eq!(is_committed("whole", &format!("{LINE}\ncommitted\n")), Some(true));
        assert_eq!(is_committed("torn", &format!("{LINE}\ncomm")), Some(false));
        assert_eq!(is_committed("begun", &LINE[..40]), None);
    }
}
