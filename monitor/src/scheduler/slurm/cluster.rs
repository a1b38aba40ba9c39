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

use super::Slurm;
use crate::domain::ids::{Pid, Uid};
use crate::kernel::title::{self, Wait};
use crate::kernel::{OrGone, process};
use crate::scheduler::command;
use crate::scheduler::daemons::runs;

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
    pub config: &'a Slurm,
    install: Install,
}

/// Which Slurm to ask.
#[derive(Clone, Default)]
struct Install {
    /// `None` is the path that is built into its commands.
    conf: Option<PathBuf>,
    /// Its commands, if they are not the distribution's.
    bin_dir: Option<PathBuf>,
}

impl Install {
    fn with_conf(conf: &Path) -> Self {
        Self { conf: Some(conf.to_owned()), bin_dir: None }
    }
}

impl<'a> Cluster<'a> {
    /// Each cluster that may run jobs here: the one in our config, and that of each slurmd.
    pub fn all(config: &'a Slurm, trusted: &BTreeSet<Uid>) -> Result<Vec<Self>> {
        let installs = every_process().and_then(|processes| slurmds(&processes, trusted));
        let mut installs = installs.context("cannot tell which slurm.conf slurmd uses")?;
        installs.extend(config.conf.as_deref().map(Install::with_conf));
        if installs.is_empty() {
            ensure!(
                env::var_os("SLURM_CONF").is_none_or(|file| Some(file.into()) == usual_conf()),
                "no slurmd runs, and $SLURM_CONF may be another cluster's: set `conf` under [slurm]"
            );
            // The slurmd that has gone may have used any of them.
            installs.push(Install::default());
            installs.extend(usual_confs().skip(1).map(Install::with_conf));
        }
        let mut seen = BTreeSet::new();
        installs.retain(|Install { conf, bin_dir }| {
            let file = conf.clone().map(|file| file.canonicalize().unwrap_or(file));
            seen.insert(file.ok_or_else(|| bin_dir.clone()))
        });
        Ok(installs.into_iter().map(|install| Self { config, install }).collect())
    }

    /// The cluster that a `slurm.conf` describes, for a question on which no action rests.
    pub fn of(config: &'a Slurm, conf: &Path) -> Self {
        Self { config, install: Install::with_conf(conf) }
    }

    pub fn run(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let Install { conf, bin_dir } = &self.install;
        let bin_dir = self.config.bin_dir.as_deref().or(bin_dir.as_deref());
        let mut command = command::new(bin_dir, program);
        command.args(arguments).envs(conf.iter().map(|file| ("SLURM_CONF", file)));
        command.env("SLURM_TIME_FORMAT", "%s");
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
pub fn conf_to_check(config: &Slurm, trusted: &BTreeSet<Uid>) -> Option<PathBuf> {
    conf_among(config, &every_process().unwrap_or_default(), trusted)
}

/// The same, for a caller that knows which processes may be a slurmd.
pub fn conf_among(config: &Slurm, processes: &[Pid], trusted: &BTreeSet<Uid>) -> Option<PathBuf> {
    (config.conf.clone())
        .or_else(|| env::var_os("SLURM_CONF").map(PathBuf::from))
        .or_else(|| slurmds(processes, trusted).ok()?.into_iter().find_map(|slurmd| slurmd.conf))
        .or_else(usual_conf)
}

fn usual_confs() -> impl Iterator<Item = &'static Path> {
    USUAL_PLACES.into_iter().map(Path::new).filter(|file| file.exists())
}

fn usual_conf() -> Option<PathBuf> {
    usual_confs().next().map(Path::to_owned)
}

fn every_process() -> Result<Vec<Pid>> {
    Ok(process::list()?.into_iter().map(|(pid, _)| pid).collect())
}

/// One for each slurmd among the processes, outside any container.
fn slurmds(processes: &[Pid], trusted: &BTreeSet<Uid>) -> Result<Vec<Install>> {
    let is_slurmd = |pid: Pid| {
        let stat = process::stat(pid)?;
        std::io::Result::Ok(runs(&stat, "slurmd", trusted)?.then_some(stat.id))
    };
    let (mut installs, mut servers) = (Vec::new(), BTreeSet::new());
    for &pid in processes {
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
        servers.extend(conf_server(&arguments).map(<[u8]>::to_vec));
        // Each build of Slurm has its own default slurm.conf.
        let bin_dir = process::executable(pid).ok().and_then(|slurmd| own_bin_dir(&slurmd));
        let conf = conf.or_else(|| usual_conf().filter(|_| bin_dir.is_none()));
        installs.push(Install { conf, bin_dir });
    }
    // They share one link to the config that they were sent.
    ensure!(servers.len() <= 1, "the slurmds here get their configs from different servers");
    Ok(installs)
}

fn own_bin_dir(slurmd: &Path) -> Option<PathBuf> {
    let prefix = slurmd.parent()?.parent().filter(|&prefix| prefix != "/usr" && prefix != "/")?;
    Some(prefix.join("bin")).filter(|bin| bin.join("squeue").exists())
}

fn conf_server(arguments: &[Vec<u8>]) -> Option<&[u8]> {
    let mut words = arguments.iter();
    let joined = words.find_map(|word| word.strip_prefix(b"--conf-server"))?;
    joined.strip_prefix(b"=").or_else(|| words.next().map(Vec::as_slice))
}

/// slurmd takes `--conf-server` first, then `-f`, and then `$SLURM_CONF`.
fn conf_of(arguments: &[Vec<u8>], environment: &[Vec<u8>]) -> Option<PathBuf> {
    if conf_server(arguments).is_some() {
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
