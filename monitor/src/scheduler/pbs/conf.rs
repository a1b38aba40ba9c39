//! Reads pbs.conf, which says where pbs_mom keeps its spool and who its server is.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::kernel::bounded::{Bounded, FILE_PATIENCE};
use crate::kernel::file_lock;

const MAX_BYTES: usize = 1 << 20;

/// PBS's files are part of each reading of the supervisors, on which every scheduler's jobs wait.
pub static FILES: Bounded = Bounded::new(FILE_PATIENCE);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conf {
    pub mom_priv: PathBuf,
    pub exec: Option<PathBuf>,
    pub server: Option<String>,
    pub node_name: Option<String>,
    pub starts_mom: bool,
}

impl Conf {
    pub fn read(file: &Path) -> Result<Self> {
        let read = || Self::parse(&read_text(file)?);
        read().with_context(|| format!("{file:?}"))
    }

    /// PBS's libraries read it as `KEY=value` lines, and its scripts as shell.
    pub fn parse(text: &str) -> Result<Self> {
        let value = |wanted: &str| {
            let mut settings = text.lines().rev().filter_map(|line| line.split_once('='));
            let (_, value) = settings.find(|(key, _)| key.trim() == wanted)?;
            Some(value.trim().trim_matches(['"', '\''])).filter(|value| !value.is_empty())
        };
        let home = value("PBS_MOM_HOME").or_else(|| value("PBS_HOME"));
        let home = Path::new(home.context("it does not set PBS_HOME")?);
        ensure!(home.is_absolute(), "its PBS_HOME or PBS_MOM_HOME does not start with /");
        Ok(Self {
            mom_priv: home.join("mom_priv"),
            exec: value("PBS_EXEC").map(PathBuf::from),
            server: value("PBS_SERVER").map(str::to_owned),
            starts_mom: value("PBS_START_MOM") != Some("0"),
            node_name: value("PBS_MOM_NODE_NAME").map(str::to_owned),
        })
    }
}

/// One of PBS's small text files.
pub fn read_text(file: &Path) -> io::Result<String> {
    let file = file.to_owned();
    let bytes = FILES.call(move || {
        let mut bytes = Vec::new();
        file_lock::open(&file)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Ok(bytes)
    })?;
    if bytes.len() > MAX_BYTES {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    if bytes.contains(&0) {
        return Err(io::Error::other("it holds NUL bytes: save it as UTF-8 text"));
    }
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_moms_own_home_and_the_last_line_win() {
        let text = "PBS_HOME=/a\r\n PBS_MOM_HOME=/b\r\nPBS_MOM_HOME=\"/c\" \r\n#PBS_MOM_HOME=/d";
        assert_eq!(Conf::parse(text).unwrap().mom_priv, Path::new("/c/mom_priv"));
        let conf = Conf::parse("PBS_HOME=/a\nPBS_MOM_HOME=\nPBS_SERVER=head").unwrap();
        assert_eq!((conf.mom_priv, conf.server), ("/a/mom_priv".into(), Some("head".into())));
    }

    #[test]
    fn a_home_that_is_missing_or_relative_is_named() {
        let error = |text| Conf::parse(text).unwrap_err().to_string();
        assert_eq!(error("PBS_EXEC=/opt/pbs"), "it does not set PBS_HOME");
        assert!(error("PBS_HOME=$ROOT/pbs").contains("does not start with /"));
    }
}
