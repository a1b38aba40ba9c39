//! The role and the playbook that the package ships, with the inventory that the manual gives.

use std::process::Output;

use cgsteward_tests::service::Service;
use cgsteward_tests::{read, sh, try_sh, wait_until, write};

use super::OwnHooks;
use crate::rollout::OWN_EPILOG;

const MANUAL: &str = include_str!("../../../../docs/installing.md");
const DROP_IN: &str = "/etc/cgsteward/config.d/50-site.toml";
const DIRECTORY: &str = "/root/ansible";

/// The files of an admin node, until this is dropped.
struct Ansible;

impl Ansible {
    fn unpack() -> Self {
        sh(&format!(
            "cp /guest/cgsteward_*.deb /root/cgsteward.deb && dpkg -x /root/cgsteward.deb {DIRECTORY}"
        ));
        Self
    }

    /// Runs the playbook on this node alone, with these repairs in the manual's inventory.
    fn play(&self, repairs: &str) -> Output {
        let example = MANUAL.split_once("```yaml\n").unwrap().1.split_once("```").unwrap().0;
        let inventory = example
            .replace("n[1:500]:", "n1:")
            .replace("head:", "n1:")
            .replace(r#""remove", "reclaim""#, repairs);
        write(format!("{DIRECTORY}/inventory.yml"), inventory);
        try_sh(&format!(
            "cd {DIRECTORY} && LC_ALL=C.UTF-8 ANSIBLE_PIPELINING=1 ansible-playbook --connection local \
             -i inventory.yml usr/share/cgsteward/ansible/site.yml 2>&1"
        ))
    }

    /// The log of a run that must succeed.
    fn apply(&self, repairs: &str) -> String {
        let output = self.play(repairs);
        let log = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success(), "{log}");
        log
    }
}

impl Drop for Ansible {
    fn drop(&mut self) {
        try_sh(&format!(
            "rm -rf {DIRECTORY} /root/.ansible /root/cgsteward.deb /var/cache/cgsteward.deb"
        ));
    }
}

#[test]
fn the_role_changes_a_node_once_and_refuses_a_bad_config() {
    let (service, ansible) = (Service, Ansible::unpack());
    let _hooks = OwnHooks::set(&[("Epilog", OWN_EPILOG)]);
    let slurm_setting =
        |key: &str| sh(&format!("scontrol show config | sed -En 's/^{key}(\\[[0-9]+\\])? += //p'"));

    let first = ansible.apply(r#""remove""#);
    assert!(first.contains(&format!("Epilog stays {OWN_EPILOG}")), "{first}");
    assert_eq!([service.show("ActiveState"), service.show("UnitFileState")], ["active", "enabled"]);
    assert_eq!(service.enforced(), ["remove"]);
    wait_until("the health check to be in force", || {
        slurm_setting("HealthCheckProgram")
            == "/usr/share/cgsteward/health-checks/slurm-health-check"
    });
    assert_eq!(slurm_setting("HealthCheckInterval"), "300 sec");
    assert_eq!(slurm_setting("Epilog"), OWN_EPILOG);

    let state = || (service.show("MainPID"), read(DROP_IN), read("/etc/slurm/slurm.conf"));
    let before = state();
    let second = ansible.apply(r#""remove""#);
    assert!(second.contains(" changed=0 "), "{second}");
    assert_eq!(state(), before);

    let refused = ansible.play(r#""remvoe""#);
    let log = String::from_utf8_lossy(&refused.stdout);
    assert!(!refused.status.success(), "{log}");
    assert!(log.contains("failed to validate") && log.contains("remvoe"), "{log}");
    assert_eq!(state(), before);

    // The site gives up its own Epilog, and enforces more.
    sh(": >/etc/slurm/site/hooks.conf && scontrol reconfigure");
    wait_until("Slurm to have no Epilog", || slurm_setting("Epilog") != OWN_EPILOG);
    ansible.apply(r#""remove", "kill""#);
    assert_eq!(service.enforced(), ["kill", "remove"]);
    assert_eq!(service.show("MainPID"), before.0, "a reload is no restart");
    wait_until("the Epilog to be in force", || {
        slurm_setting("Epilog") == "/usr/share/cgsteward/hooks/slurm-epilog"
    });
}
