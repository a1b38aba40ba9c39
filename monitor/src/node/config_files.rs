//! Finds the config file and the drop-ins in `config.d` beside it, and merges them.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use toml::{Table, Value};

use super::config::{Config, DEFAULT_SOCKET};
use crate::domain::text::printable;
use crate::scheduler::site::{self, SiteLayout};
use crate::serve::file::{read, text};

pub const DEFAULT_PATH: &str = "/etc/cgsteward/config.toml";
const DROP_IN_DIRECTORY: &str = "config.d";
const MAX_DROP_INS: usize = 256;
/// The key of the `[[layout]]` stanzas, which add up where other lists replace one another.
const LAYOUTS: &str = "layout";

/// Where a config came from.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// The files that were read, in order.
    pub files: Vec<PathBuf>,
    pub skipped: Vec<Skipped>,
    /// What the files set, by dotted key. The layouts are a list under `layout`.
    pub settings: BTreeMap<String, Setting>,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct Skipped {
    pub path: String,
    pub reason: &'static str,
}

#[derive(Clone, Debug)]
pub struct Setting {
    pub value: Value,
    /// Each file that set the key, in order. The last one's value counts.
    pub files: Vec<PathBuf>,
}

impl Sources {
    fn skip(&mut self, path: &Path, reason: &'static str) {
        self.skipped.push(Skipped { path: printable(&path.to_string_lossy()), reason });
    }

    /// Lists the config file. The default file may be absent, and one that was named may not.
    fn find_main_file(&mut self, named: Option<&Path>) {
        let file = named.unwrap_or(DEFAULT_PATH.as_ref());
        if named.is_some() || !is_absent(&fs::metadata(file)) {
            self.files.push(file.to_owned());
        }
    }

    fn find_drop_ins(&mut self, named: Option<&Path>) -> Result<()> {
        let main = named.unwrap_or(DEFAULT_PATH.as_ref());
        let directory = main.with_file_name(DROP_IN_DIRECTORY);
        self.list_directory(&directory, main).with_context(|| format!("directory {directory:?}"))
    }

    fn list_directory(&mut self, directory: &Path, main: &Path) -> Result<()> {
        let entry = fs::symlink_metadata(directory);
        // If the config file itself is out of reach, its own error says so.
        if is_absent(&entry) || entry.is_err() && fs::metadata(main).is_err() {
            return Ok(());
        }
        let parent = fs::metadata(main.with_file_name("."))?;
        let main_owner = fs::metadata(main).ok().map(|file| file.uid());
        if is_strangers(parent.mode(), entry?.uid(), main_owner) {
            self.skip(directory, "another user made it, in a directory that users share");
            return Ok(());
        }
        refuse_if_anyone_may_write(&fs::metadata(directory)?)?;
        let entries = fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name()));
        let mut names: Vec<_> = entries.take(MAX_DROP_INS + 1).collect::<io::Result<_>>()?;
        ensure!(names.len() <= MAX_DROP_INS, "it has more than {MAX_DROP_INS} entries");
        names.sort();
        for name in names {
            let path = directory.join(&name);
            if name.as_encoded_bytes().starts_with(b".") {
                self.skip(&path, "it is hidden");
            } else if !name.as_encoded_bytes().ends_with(b".toml") {
                self.skip(&path, "its name does not end in .toml");
            } else {
                check_drop_in(&path).with_context(|| format!("{name:?}"))?;
                self.files.push(path);
            }
        }
        Ok(())
    }
}

fn is_absent(metadata: &io::Result<Metadata>) -> bool {
    metadata.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

/// Whoever can make `config.d` can usually replace the config file too. In a sticky directory such
/// as `/tmp` they cannot, so there it must belong to root or to the config file's owner.
fn is_strangers(parent_mode: u32, owner: u32, main_owner: Option<u32>) -> bool {
    parent_mode & libc::S_ISVTX != 0 && owner != 0 && Some(owner) != main_owner
}

/// This is an error and no reason to skip the file, which may hold the site's exemptions.
fn refuse_if_anyone_may_write(metadata: &Metadata) -> Result<()> {
    ensure!(
        metadata.mode() & libc::S_IWOTH == 0,
        "any user may write to it; run `chmod o-w` on it"
    );
    Ok(())
}

fn check_drop_in(path: &Path) -> Result<()> {
    let metadata = fs::metadata(path)?;
    // As with systemd, a link to /dev/null is an empty drop-in.
    if metadata.file_type().is_char_device() && fs::canonicalize(path)? == Path::new("/dev/null") {
        return Ok(());
    }
    ensure!(metadata.is_file(), "it is not a regular file");
    refuse_if_anyone_may_write(&metadata)
}

/// The files that have been read so far, as one.
#[derive(Default)]
struct Merged {
    table: Table,
    layouts: Vec<SiteLayout>,
    sources: Sources,
}

impl Merged {
    /// Each file must be valid by itself, so a mistake is found even if a later file hides it.
    fn add(&mut self, file: &Path, bytes: &[u8]) -> Result<()> {
        let text = text(bytes)?;
        let mistake = |offset: usize, message: &str| {
            let line = text.get(..offset).unwrap_or_default().matches('\n').count() + 1;
            // A line that was pasted from a web page can have one, and it looks like a space.
            let has_nbsp = text.lines().nth(line - 1).is_some_and(|text| text.contains('\u{a0}'));
            let hint = if has_nbsp { "; the line has a no-break space" } else { "" };
            anyhow!("line {line}: {}{hint}", printable(message))
        };
        let misread = |error: toml::de::Error| {
            mistake(error.span().unwrap_or_default().start, error.message())
        };
        let mut alone: Config = toml::from_str(&text).map_err(misread)?;
        let known = alone.built_in_drivers().iter().map(|driver| driver.rules()).collect();
        // The earlier files' layouts have passed, so any mistake is in this file.
        self.layouts.append(&mut alone.layouts);
        site::check(&self.layouts, &known)
            .map_err(|error| mistake(error.span().start, &error.get_ref().to_string()))?;
        let table = toml::from_str(&text).map_err(misread)?;
        merge(&mut self.table, table, "", &mut |key, value| {
            let mut files =
                self.sources.settings.remove(&key).map_or_else(Vec::new, |old| old.files);
            files.push(file.to_owned());
            self.sources.settings.insert(key, Setting { value: value.clone(), files });
        });
        Ok(())
    }

    fn finish(mut self) -> Result<Config> {
        self.table.remove(LAYOUTS);
        Ok(Config { layouts: self.layouts, sources: self.sources, ..self.table.try_into()? })
    }
}

/// Merges tables key by key, and tells `changed` the dotted key and the new value of each setting.
fn merge(
    earlier: &mut Table,
    later: Table,
    prefix: &str,
    changed: &mut impl FnMut(String, &Value),
) {
    for (name, value) in later {
        let key = format!("{prefix}{name}");
        let merged = match (earlier.remove(&name), value) {
            (old, Value::Table(later)) => {
                let mut table = if let Some(Value::Table(old)) = old { old } else { Table::new() };
                merge(&mut table, later, &format!("{key}."), changed);
                earlier.insert(name, Value::Table(table));
                continue;
            }
            (Some(Value::Array(old)), Value::Array(more)) if key == LAYOUTS => {
                Value::Array([old, more].concat())
            }
            (_, value) => value,
        };
        changed(key, &merged);
        earlier.insert(name, merged);
    }
}

impl Config {
    /// Reads the file and then its drop-ins. With no `path`, that is the default file, which may be
    /// absent. No account is looked up.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let mut merged = Merged::default();
        merged.sources.find_main_file(path);
        merged.sources.find_drop_ins(path)?;
        for file in merged.sources.files.clone() {
            let added = read(&file).map_err(Into::into).and_then(|bytes| merged.add(&file, &bytes));
            added.with_context(|| format!("config file {file:?}"))?;
        }
        merged.finish()
    }

    /// Reads the text of a single file.
    #[cfg(any(test, feature = "fuzz"))]
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut merged = Merged::default();
        merged.add(Path::new(""), bytes)?;
        merged.finish()
    }

    /// The socket of a config that may have mistakes in its other keys. `None` if no file names
    /// one, and some file cannot be read as TOML at all.
    pub fn socket_in(path: Option<&Path>) -> Option<PathBuf> {
        #[derive(serde::Deserialize)]
        struct SocketKey {
            socket: Option<PathBuf>,
        }
        let mut sources = Sources::default();
        sources.find_main_file(path);
        let mut all_were_read = sources.find_drop_ins(path).is_ok();
        let key_in = |file| toml::from_str::<SocketKey>(&text(&read(file).ok()?).ok()?).ok();
        for file in sources.files.iter().rev() {
            match key_in(file) {
                Some(SocketKey { socket: Some(socket) }) => return Some(socket),
                Some(_) => {}
                None => all_were_read = false,
            }
        }
        all_were_read.then(|| DEFAULT_SOCKET.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_a_sticky_directory_only_root_and_the_files_owner_may_make_drop_ins() {
        assert!(is_strangers(0o1777, 1000, Some(0)));
        assert!(is_strangers(0o1770, 1000, None));
        assert!(!is_strangers(0o1777, 0, Some(1000)));
        assert!(!is_strangers(0o1777, 1000, Some(1000)));
        assert!(!is_strangers(0o755, 1000, Some(0)));
    }
}
