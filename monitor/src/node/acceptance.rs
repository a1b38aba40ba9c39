//! Decides whether the daemon accepts a config. A reload and `check-config` both ask here, and
//! asking changes nothing.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::config::Config;
use crate::domain::action::Repair;
use crate::domain::roots::Roots;
use crate::kernel::{self, mounts};
use crate::serve::http::WebSettings;

/// How a daemon's report starts to say that it has refused a config, or a changed web config.
pub const RELOAD_FAILED: &str = "config: the last reload failed, so the old config is in force";
pub const WEB_REFRESH_FAILED: &str = "config: the old TLS settings and passwords are in force";

pub struct Accepted {
    /// The config, with its accounts looked up.
    pub config: Config,
    pub web: WebSettings,
    /// The keys that differ from the running daemon's, and that only a restart can change.
    pub needs_restart: Vec<&'static str>,
}

/// This blocks, since looking up an account can wait on the network.
pub fn accept(mut config: Config, running: Option<&Config>) -> Result<Accepted> {
    let web = WebSettings::load(&config.web)?;
    let mut needs_restart = Vec::new();
    if let Some(running) = running {
        config.inherit_accounts(running);
        needs_restart = config.keep_fixed_keys(running);
    }
    config.look_up_accounts();
    let roots = mounts::discover(&config.cgroup_roots)?;
    if !config.enforce.is_empty() {
        refuse_copies(&roots)?;
        // Only root's attempt shows what a daemon that enforces could write.
        if kernel::is_root() {
            let log = &config.audit_log;
            try_appending(log).with_context(|| format!("cannot write the audit log {log:?}"))?;
        }
    }
    Ok(Accepted { config, web, needs_restart })
}

pub(super) fn refuse_copies(roots: &Roots) -> Result<()> {
    if let Some(copy) = roots.iter().find(|root| root.is_copy) {
        bail!(
            "{} is not on a cgroup filesystem: it can be scanned, but not changed",
            copy.show(&copy.top)
        );
    }
    Ok(())
}

/// Finds out whether the file could be opened, or made with its directories, and leaves nothing behind.
fn try_appending(file: &Path) -> io::Result<()> {
    match File::options().read(true).append(true).open(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        opened => return opened.map(drop),
    }
    let file = std::path::absolute(file)?;
    let nearest = file.ancestors().skip(1).find(|directory| directory.exists());
    let probe =
        nearest.ok_or(ErrorKind::NotFound)?.join(format!(".cgsteward-{}", fastrand::u64(..)));
    File::create_new(&probe)?;
    fs::remove_file(probe)
}

impl Config {
    /// A warning for each enforced repair that the rest of the config leaves with nothing to do.
    pub fn idle_repairs(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.enforce.contains(&Repair::KillOutside) && !self.outside.enabled {
            warnings
                .push("kill_outside does nothing without `enabled = true` under [outside]".into());
        }
        if self.enforce.contains(&Repair::PurgeScratch) && self.leftovers.scratch_paths.is_empty() {
            warnings.push(
                "purge_scratch does nothing without `scratch_paths` under [leftovers]".into(),
            );
        }
        warnings
    }
}
