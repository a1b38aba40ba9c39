//! What follows from the packaged systemd unit, such as that a daemon should be running.

use std::fs;
use std::path::Path;

use crate::domain::report::{Finding, FindingKind};
use crate::node::config::Config;
use crate::serve::control::Unanswered;

const UNIT: &str = "cgsteward.service";
/// Where `systemctl enable` and `systemctl mask` make their links, without and with `--runtime`.
const UNIT_DIRECTORIES: [&str; 2] = ["/etc/systemd/system", "/run/systemd/system"];

/// Takes the error of a request to the daemon. Gives a finding if the service should have answered.
pub fn missing_daemon(config: &Config, error: &anyhow::Error) -> Option<Finding> {
    // A daemon that refuses a request is running.
    let is_unanswered = error.is::<Unanswered>() || error.is::<tokio::time::error::Elapsed>();
    if !is_unanswered || !is_enabled(&UNIT_DIRECTORIES.map(Path::new)) {
        return None;
    }
    // With `--config` or `--socket`, the request may have been for some other daemon.
    if Config::load(None).unwrap_or_default().socket != config.socket {
        return None;
    }
    let evidence = format!(
        "{UNIT} is enabled, but no daemon answers on {:?}, so nothing is watched or repaired",
        config.socket
    );
    let advice = "run `systemctl restart cgsteward`; `journalctl -u cgsteward` has its log";
    Some(Finding::of_node(FindingKind::Config, evidence, advice.to_owned()))
}

/// The unit's `ProtectSystem=strict` binds the daemon and not us, so we cannot try the write for it.
pub fn audit_log_warning(config: &Config) -> Option<String> {
    const WRITABLE: [&str; 2] = ["/var/log/cgsteward", "/run/cgsteward"];
    let log = &config.audit_log;
    if WRITABLE.iter().any(|directory| log.starts_with(directory))
        || !is_enabled(&UNIT_DIRECTORIES.map(Path::new))
    {
        return None;
    }
    Some(format!(
        "{UNIT} lets the daemon write {log:?} only if a drop-in names its directory in \
         `ReadWritePaths=`; without one, the daemon refuses to enforce"
    ))
}

/// This reads the links, since `systemctl` can hang on the very node that needs a health check.
fn is_enabled(directories: &[&Path]) -> bool {
    let is_masked = |directory: &&Path| {
        fs::read_link(directory.join(UNIT)).is_ok_and(|target| target == Path::new("/dev/null"))
    };
    // The link of a package that has been removed leads nowhere.
    let wants_us = |path: &Path| {
        path.extension().is_some_and(|suffix| suffix == "wants" || suffix == "requires")
            && path.join(UNIT).exists()
    };
    let mut entries = directories.iter().flat_map(fs::read_dir).flatten().flatten();
    !directories.iter().any(is_masked) && entries.any(|entry| wants_us(&entry.path()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_service_is_enabled_only_if_it_is_wanted_and_installed_and_not_masked() {
        let (links, package) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (wants, unit) =
            (links.path().join("multi-user.target.wants"), package.path().join(UNIT));
        let is_enabled = || is_enabled(&[links.path(), Path::new("/nowhere")]);
        fs::create_dir(&wants).unwrap();
        fs::write(&unit, "").unwrap();
        assert!(!is_enabled());
        symlink(&unit, wants.join(UNIT)).unwrap();
        assert!(is_enabled());
        symlink("/dev/null", links.path().join(UNIT)).unwrap();
        assert!(!is_enabled());
        fs::remove_file(links.path().join(UNIT)).unwrap();
        fs::remove_file(&unit).unwrap();
        assert!(!is_enabled());
    }
}
