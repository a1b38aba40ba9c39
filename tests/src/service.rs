//! The packaged daemon, under its own unit.

use crate::cgroup::{destroy, mount};
use crate::steward::{get, json_lines};
use crate::{sh, try_sh, wait_until, write};

/// Dropping this purges the package.
pub struct Service;

impl Service {
    pub fn install() -> Self {
        Self::start_after("dpkg -i /guest/cgsteward_*.deb")
    }

    /// Debian's rpm knows of no package that could meet a dependency.
    pub fn install_rpm() -> Self {
        Self::start_after("rpm --install --nodeps /guest/cgsteward-*-1.*.rpm")
    }

    pub fn start_after(install: &str) -> Self {
        sh(&format!("{install} && systemctl enable --now cgsteward"));
        Self
    }

    pub fn reload_with(&self, config: &str) {
        write("/etc/cgsteward/config.toml", config);
        sh("systemctl reload cgsteward");
    }

    pub fn show(&self, property: &str) -> String {
        sh(&format!("systemctl show --value -p {property} cgsteward"))
    }

    pub fn log(&self) -> String {
        sh("journalctl -o cat -u cgsteward")
    }

    pub fn metrics(&self) -> String {
        get("127.0.0.1:10906", "/metrics")
    }

    /// The repairs that the running daemon enforces, in alphabetical order.
    pub fn enforced(&self) -> Vec<String> {
        let repair = |line: &str| {
            let name = line.strip_prefix("cgsteward_enforcing{action=\"")?.strip_suffix("\"} 1")?;
            Some(name.to_owned())
        };
        let mut repairs: Vec<_> = self.metrics().lines().filter_map(repair).collect();
        repairs.sort();
        repairs
    }

    #[track_caller]
    pub fn wait_until_done(&self, action: &str) {
        wait_until(&format!("{action} to be done"), || {
            let audit =
                std::fs::read_to_string("/var/log/cgsteward/audit.jsonl").unwrap_or_default();
            json_lines(&audit)
                .iter()
                .any(|record| record["action"] == action && record["result"] == "done")
        });
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
        try_sh(
            "dpkg --purge cgsteward; rpm --erase cgsteward
             rm -rf /etc/cgsteward /var/log/cgsteward
             systemctl stop cgsteward-jobs.scope; journalctl --rotate; journalctl --vacuum-time=1us",
        );
        // On v1, systemd leaves the scope in each hierarchy that it does not manage.
        for controller in ["memory", "freezer", "cpuset", "pids", "cpuacct"] {
            destroy(&mount(controller).join("system.slice/cgsteward-jobs.scope"));
        }
    }
}
