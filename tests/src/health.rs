//! Runs the health checks that we ship, as a site would.

use std::process::Command;

use crate::steward::Steward;
use crate::{require_guest, sh, try_sh};

pub const SNIPPETS: &str = "/guest/health-checks";

/// Puts cgsteward where the packages do, with a test's config. Dropping this undoes that.
pub struct Installed;

impl Installed {
    pub fn with(steward: &Steward) -> Self {
        sh(&format!(
            "mkdir -p /etc/cgsteward /usr/share/cgsteward && cp {:?} /etc/cgsteward/config.toml && \
             ln -s /guest/bin/cgsteward /usr/bin/ && ln -s {SNIPPETS} /guest/hooks /usr/share/cgsteward/",
            steward.file("config")
        ));
        Self
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        try_sh(
            "rm -rf /etc/cgsteward /usr/share/cgsteward /usr/bin/cgsteward /run/cgsteward/nhc-drained",
        );
    }
}

/// Runs the check in `nhc.conf` as NHC does, whose `die` passes its reason through `eval` in single
/// quotes. Returns the reason, if it fails.
pub fn nhc() -> Option<String> {
    require_guest();
    let script = r#"
        die() { shift; eval printf %s "'$*'"; exit 1; }
        . ./cgsteward.nhc
        eval "$(sed -n 's/^\* || //p' nhc.conf)"
    "#;
    let output = Command::new("bash").args(["-c", script]).current_dir(SNIPPETS).output();
    let output = output.expect("bash starts");
    assert!(output.stderr.is_empty(), "{output:?}");
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}
