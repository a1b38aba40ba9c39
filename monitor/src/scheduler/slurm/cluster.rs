//! Finds out which cluster this node belongs to, and runs Slurm's commands against that one.
//!
//! Job ids and node names repeat across clusters, so another cluster's controller would call every
//! job here ended.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::config::SlurmConfig;
use crate::domain::ids::{Pid, Uid};
use crate::kernel::title::{self, Wait};
use crate::kernel::{OrGone, process};
use crate::scheduler::command;

/// Where a slurmd with `--conf-server` keeps what it was sent.
const CONFIGLESS: &str = "/run/slurm/conf/slurm.conf";
/// In the order in which Slurm's commands try them. The first three depend on how it was built.
pub const USUAL_PLACES: [&str; 4] = [
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    CONFIGLESS,
];

pub struct Cluster<'a> {
    pub config: &'a SlurmConfig,
    /// `None` is the path that is built into Slurm.
    conf: Option<PathBuf>,
}

impl<'a> Cluster<'a> {
    /// Each cluster that may run jobs here: the one in our config, and that of each slurmd.
    pub fn all(config: &'a SlurmConfig, trusted: &BTreeSet<Uid>) -> Result<Vec<Self>> {
        let mut confs = Vec::from_iter(config.conf.clone().map(Some));
        confs.extend(slurmd_confs(trusted).context("cannot tell which slurm.conf slurmd uses")?);
        if confs.is_empty() {
            ensure!(
                env::var_os("SLURM_CONF").is_none_or(|file| Some(file.into()) == usual_conf()),
                "no slurmd runs, and $SLURM_CONF may be another cluster's: set `conf` under [slurm]"
            );
            confs.push(None);
        }
        let mut files = BTreeSet::new();
        confs.retain(|conf| {
            files.insert(
                conf.clone().or_else(usual_conf).map(|file| file.canonicalize().unwrap_or(file)),
            )
        });
        Ok(confs.into_iter().map(|conf| Self { config, conf }).collect())
    }

    /// The cluster that a `slurm.conf` describes, for a question on which no action rests.
    pub fn of(config: &'a SlurmConfig, conf: &Path) -> Self {
        Self { config, conf: Some(conf.to_owned()) }
    }

    pub fn run(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let mut command = command::new(self.config.bin_dir.as_deref(), program);
        command.args(arguments).envs(self.conf.iter().map(|file| ("SLURM_CONF", file)));
        command::output(command, self.config.timeout)
    }

    /// The names under which it knows this host.
    pub fn own_names(&self) -> Result<Vec<String>> {
        let names = self.run("scontrol", &["show", "aliases"]);
        let names = names.map(|names| Vec::from_iter(names.split_whitespace().map(str::to_owned)));
        if let Some(name) = &self.config.node_name {
            // A config that was cloned from another node would prove every job here absent.
            let known = names.unwrap_or_default();
            ensure!(
                known.is_empty() || known.contains(name),
                "`node_name` is {name:?}, but Slurm calls this host {:?}",
                known.join(",")
            );
            return Ok(vec![name.clone()]);
        }
        let names = names?;
        ensure!(!names.is_empty(), "Slurm has no node on this host: set `node_name` under [slurm]");
        Ok(names)
    }
}

/// The `slurm.conf` whose settings are to be checked.
pub fn conf_to_check(config: &SlurmConfig, trusted: &BTreeSet<Uid>) -> Option<PathBuf> {
    (config.conf.clone())
        .or_else(|| env::var_os("SLURM_CONF").map(PathBuf::from))
        .or_else(|| slurmd_confs(trusted).ok()?.into_iter().flatten().next())
        .or_else(usual_conf)
}

fn usual_conf() -> Option<PathBuf> {
    USUAL_PLACES.iter().map(PathBuf::from).find(|file| file.exists())
}

/// One for each slurmd that runs here, outside any container.
fn slurmd_confs(trusted: &BTreeSet<Uid>) -> Result<Vec<Option<PathBuf>>> {
    let is_slurmd = |pid: Pid| {
        let stat = process::stat(pid)?;
        let named = |name: &[u8]| name == b"slurmd" || name.starts_with(b"slurmd-");
        let found = named(stat.comm.as_bytes())
            && trusted.contains(&process::real_uid(pid)?)
            && process::executable(pid)?.file_name().is_some_and(|name| named(name.as_bytes()))
            && process::shares_our_root(pid)?;
        std::io::Result::Ok(found.then_some(stat.id))
    };
    let mut confs = Vec::new();
    for (pid, _) in process::list()? {
        let Some(slurmd) = is_slurmd(pid).or_gone()?.flatten() else { continue };
        let read =
            || Ok(title::arguments(slurmd, Wait::UntilStuck)?.zip(title::environment(slurmd)?));
        let Some(words) = std::io::Result::or_gone(read())? else { continue };
        let (arguments, environment) = words.with_context(|| format!("slurmd {pid} is stuck"))?;
        let conf = conf_of(&arguments, &environment);
        ensure!(
            conf.iter().all(|file| file.is_absolute()),
            "slurmd {pid} was given a relative path"
        );
        confs.push(conf);
    }
    Ok(confs)
}

/// slurmd takes `--conf-server` first, then `-f`, and then `$SLURM_CONF`.
fn conf_of(arguments: &[Vec<u8>], environment: &[Vec<u8>]) -> Option<PathBuf> {
    if arguments.iter().any(|word| word.starts_with(b"--conf-server")) {
        return Some(CONFIGLESS.into());
    }
    let flag = arguments.iter().enumerate().rev().find_map(|(index, word)| {
        let flags = word.strip_prefix(b"-")?;
        let switches = flags.iter().take_while(|flag| b"bcCDGMsvZ".contains(flag)).count();
        match flags[switches..].strip_prefix(b"f")? {
            [] => arguments.get(index + 1).map(Vec::as_slice),
            file => Some(file),
        }
    });
    let variable = || environment.iter().find_map(|entry| entry.strip_prefix(b"SLURM_CONF="));
    flag.or_else(variable).map(|file| OsStr::from_bytes(file).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurmds_config_is_found_as_slurmd_finds_it() {
        let words = |text: &str| Vec::from_iter(text.split(' ').map(Vec::from));
        for (arguments, environment, conf) in [
            ("slurmd -D -s", "A=b", None),
            ("slurmd --systemd -Nfoo", "MY_SLURM_CONF=/a SLURM_CONF=/b", Some("/b")),
            ("slurmd -f /a", "SLURM_CONF=/b", Some("/a")),
            ("slurmd -Dvf /a", "", Some("/a")),
            ("slurmd -f/a -f/c", "", Some("/c")),
            ("slurmd --conf-server=head", "SLURM_CONF=/b", Some(CONFIGLESS)),
        ] {
            assert_eq!(conf_of(&words(arguments), &words(environment)), conf.map(PathBuf::from));
        }
    }
}
