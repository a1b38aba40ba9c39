//! Reads the copies of its hooks that the server sends to pbs_mom.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::conf::{Conf, read_text};
use crate::kernel::OrGone;

fn read(conf: &Conf, hook: &str, suffix: &str) -> Result<Option<String>> {
    let file = conf.mom_priv.join("hooks").join(format!("{hook}.{suffix}"));
    read_text(&file).or_gone().with_context(|| format!("{file:?}"))
}

/// The keys that we need of the config of OpenPBS's cgroups hook.
#[derive(Default, Deserialize)]
pub struct HookConfig {
    cgroup_prefix: Option<String>,
    pub cgroup_lock_file: Option<PathBuf>,
}

impl HookConfig {
    pub fn read(conf: &Conf, hook: &str) -> Result<Self> {
        let Some(text) = read(conf, hook, "CF")? else { return Ok(Self::default()) };
        serde_json::from_str(&text).with_context(|| format!("{hook}.CF"))
    }

    /// The name of the directory above `jobid`. The hook escapes its prefix as systemd would.
    pub fn unit(&self) -> String {
        let mut unit = String::new();
        for (index, byte) in self.cgroup_prefix.as_deref().unwrap_or("pbs_jobs").bytes().enumerate()
        {
            match byte {
                b'/' => unit.push('-'),
                b'.' if index > 0 => unit.push('.'),
                _ if byte == b'_' || byte.is_ascii_alphanumeric() => unit.push(byte.into()),
                _ => _ = write!(unit, "\\x{byte:02x}"),
            }
        }
        unit + ".service"
    }
}

/// The events on which a hook runs. `None` if it is missing or disabled.
pub fn events(conf: &Conf, hook: &str) -> Result<Option<BTreeSet<String>>> {
    let attributes = read(conf, hook, "HK")?;
    let attributes = attributes.filter(|text| text.lines().all(|line| line != "enabled=false"));
    Ok(attributes.map(|text| {
        let events = text.lines().filter_map(|line| line.strip_prefix("event="));
        events.flat_map(|list| list.split(',')).map(str::to_owned).collect()
    }))
}

/// A hook for v2 has to enable controllers. That of PBS Professional has the same name as
/// OpenPBS's, which does not.
pub fn knows_v2(conf: &Conf, hook: &str) -> Result<bool> {
    Ok(read(conf, hook, "PY")?.is_none_or(|script| script.contains("subtree_control")))
}

/// Before release 20 the hook made a slice for each job, which is a layout that we do not recognise.
pub fn makes_slices(conf: &Conf, hook: &str) -> Result<bool> {
    let script = read(conf, hook, "PY")?.unwrap_or_default();
    Ok(script.contains("['cgroup_prefix'] + '.slice'") && !script.contains(".service/jobid"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prefix_is_escaped_as_the_hook_does() {
        let unit = |json| serde_json::from_str::<HookConfig>(json).unwrap().unit();
        assert_eq!(unit(r#"{"cgroup": {}}"#), "pbs_jobs.service");
        assert_eq!(unit(r#"{"cgroup_prefix": ".my-site/a.b"}"#), r"\x2emy\x2dsite-a.b.service");
    }

    #[test]
    fn the_hook_of_release_19_is_told_from_later_ones() {
        let home = tempfile::tempdir().unwrap();
        let conf = Conf::parse(&format!("PBS_HOME={}", home.path().display())).unwrap();
        std::fs::create_dir_all(conf.mom_priv.join("hooks")).unwrap();
        for (suffix, expected) in [(".slice", true), (".service/jobid", false)] {
            let script = format!("top = cfg['cgroup_prefix'] + '{suffix}'");
            std::fs::write(conf.mom_priv.join("hooks/own.PY"), script).unwrap();
            assert_eq!(makes_slices(&conf, "own").unwrap(), expected);
        }
    }
}
