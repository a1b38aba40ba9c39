//! The tools that manage a fleet, Debian's clush and Ansible, on a fleet of one node with real Slurm.

mod ansible;

use cgsteward_tests::slurm::{EditedConfig, Slurm};
use cgsteward_tests::{sh, try_sh, write};

use crate::rollout::{OWN_EPILOG, OWN_HEALTH_CHECK, Site, follow_the_page};

#[test]
fn the_rollout_page_takes_a_fleet_to_enforcing_and_keeps_its_own_hooks() {
    let _clush = Clush::start();
    let _hooks = OwnHooks::set(&[("Epilog", OWN_EPILOG), ("HealthCheckProgram", OWN_HEALTH_CHECK)]);
    sh("echo HealthCheckInterval=300 >>/etc/slurm/slurm.conf");
    follow_the_page(Site::FleetWithOwnHooks);
}

/// `clush -a` reaches this node, through an sshd on loopback, until this is dropped.
struct Clush;

impl Clush {
    fn start() -> Self {
        sh("mkdir -p /root/.ssh /root/.config/clustershell && cd /root/.ssh &&
            ssh-keygen -q -t ed25519 -N '' -f id_ed25519 && cp id_ed25519.pub authorized_keys &&
            echo n1 $(cat /etc/ssh/ssh_host_ed25519_key.pub) >known_hosts");
        // The default key exchange is slow under emulation.
        write("/root/.ssh/config", "KexAlgorithms curve25519-sha256\n");
        write("/root/.config/clustershell/clush.conf", "[Main]\nconnect_timeout: 300\n");
        write(
            "/root/.config/clustershell/groups.conf",
            "[Main]\ndefault: site\n[site]\nmap: echo n1\nall: echo n1\n",
        );
        write(
            "/etc/ssh/sshd_config.d/fleet.conf",
            "ListenAddress 127.0.0.1\nUsePAM no\nLoginGraceTime 0\n",
        );
        assert_eq!(sh("nodeset --fold --all"), "n1", "clush must reach no other host");
        sh("systemctl start ssh");
        Self
    }
}

impl Drop for Clush {
    fn drop(&mut self) {
        try_sh(
            "systemctl stop ssh; rm -rf /root/.ssh /root/.config/clustershell /etc/ssh/sshd_config.d/fleet.conf",
        );
    }
}

/// Slurm has scripts of the site's own until this is dropped. They are named in an included file, so
/// a search of `slurm.conf` alone would miss them.
struct OwnHooks {
    _restore_slurm_conf: EditedConfig,
}

impl OwnHooks {
    fn set(scripts: &[(&str, &str)]) -> Self {
        let slurm = Slurm::idle();
        sh("mkdir /etc/slurm/site");
        for (key, script) in scripts {
            write(script, "#!/bin/sh\n: >\"$0.ran\"\n");
            sh(&format!("chmod +x {script} && echo {key}={script} >>/etc/slurm/site/hooks.conf"));
        }
        Self { _restore_slurm_conf: slurm.edited("$aInclude /etc/slurm/site/hooks.conf") }
    }
}

impl Drop for OwnHooks {
    fn drop(&mut self) {
        try_sh("cp /guest/slurm.conf /etc/slurm/; rm -r /etc/slurm/site");
    }
}
