//! Each package's whole life beside real jobs, with every repair made inside the unit's sandbox.

mod devices;
mod epilog;
mod habits;
mod health;
mod takeover;

use std::path::Path;
use std::process::Command;

use cgsteward_tests::cgroup::{attach, destroy, is_v1, make, mount};
use cgsteward_tests::fake::Running;
use cgsteward_tests::service::Service;
use cgsteward_tests::slurm::Slurm;
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{is_alive, pids_of, read, sh, try_sh, wait_for, wait_until, write};

const ENFORCING: &str = "grace = '2s'
enforce = ['remove', 'kill', 'reattach', 'reclaim']
slurm.ask_interval = '200ms'
job_metrics = { enabled = true, interval = '1s', names = ['jobstats'] }
memory = { interval = '1s', reclaim_above = 0, reclaim_subtrees = ['/spent'] }";

#[test]
fn it_repairs_under_its_unit_and_jobs_go_on_through_an_upgrade_and_a_removal() {
    let slurm = Slurm::idle();
    let (healthy, sleep) = slurm.sleeper("");
    let place = |pid: u32| read(format!("/proc/{pid}/cgroup"));
    let home = place(sleep);
    let leaked = slurm.leak();
    // Only the first census is sure to come soon, since the daemon paces the others by their cost.
    let spent = make(mount("memory").join("spent"));
    sh(&format!(
        "cd {spent:?}; echo +memory >cgroup.subtree_control; mkdir job && ACT='write job /var/tmp/spent 400000' actor && sync && rmdir job"
    ));

    let service = Service::install();
    let metrics = service.metrics();
    assert!(metrics.contains("cgsteward_enforcing{action=\"remove\"} 0"));
    assert_eq!(
        metrics
            .lines()
            .filter(|line| line.starts_with("cgsteward_probe_attached") && line.ends_with(" 1"))
            .count(),
        12
    );
    assert!(!leaked.cgroups().is_empty() && place(sleep) == home);
    sh(
        "cd /usr/share && test -s man/man1/cgsteward-daemon.1.gz -a -s cgsteward/dashboards/scrape.yml && bash -n bash-completion/completions/cgsteward",
    );

    // Only a daemon that knows Slurm's version can say that this key stops it.
    let pid = service.show("MainPID");
    sh("echo CgroupReleaseAgentDir=/x >>/etc/slurm/cgroup.conf");
    service.reload_with("slurm.timeout = '5m'");
    wait_until("the finding", || service.log().contains("does not take CgroupReleaseAgentDir"));
    sh("cp /guest/cgroup.conf /etc/slurm/");

    let status = || String::from_utf8(try_sh("/usr/bin/cgsteward status").stdout).unwrap();
    for (bad, cause) in [("web.config_file = '/nope.yml'", "/nope.yml"), ("[web", "line 1")] {
        write("/etc/cgsteward/config.toml", bad);
        assert!(!try_sh("systemctl reload cgsteward").status.success(), "{bad}");
        let status = status();
        assert!(status.contains("the last reload failed") && status.contains(cause), "{status}");
    }
    service.reload_with(ENFORCING);
    assert!(!status().contains("the last reload failed"));
    service.wait_until_done("remove");
    let limit = format!("cgroup_memory_total_bytes{{jobid=\"{healthy}\"}} {}", 200 << 20);
    wait_until("the job's series", || service.metrics().contains(&limit));

    wait_until("the reclaim", || service.log().contains("reclaimed in /spent"));
    destroy(&spent);

    let (lost, stray) = slurm.sleeper("");
    lost.lose_stepds();
    sh(&format!("scancel {lost}"));
    service.wait_until_done("kill");
    wait_until("the stray to die", || !is_alive(stray));

    attach(&mount("memory").join(if is_v1() { "" } else { "init.scope" }), sleep);
    service.wait_until_done("reattach");
    assert_eq!(place(sleep), home);

    let start = "run --job own --cpus 1 --mem 64M -- sleep 27182".split(' ');
    let _client = Running::start(Command::new("/usr/bin/cgsteward").args(start));
    let own = wait_for("our own job", || pids_of("sleep 27182").pop());
    assert_eq!(
        sh("/usr/bin/cgsteward run --mem 64M -- sh -c 'sleep 1000 >/dev/null 2>&1 & echo ran'"),
        "ran"
    );
    let (own_home, watchdog) = (place(own), service.show("WatchdogTimestampMonotonic"));
    wait_until("a sign of life", || service.show("WatchdogTimestampMonotonic") != watchdog);
    assert_eq!(service.show("MainPID"), pid);

    sh(
        "cd /tmp && dpkg-deb -R /guest/cgsteward_*.deb next && sed -i '/^Version/s/$/+1/' next/DEBIAN/control && dpkg-deb -Znone -b next && dpkg -i next.deb",
    );
    assert_ne!(service.show("MainPID"), pid);
    let metrics = service.metrics();
    assert!(
        metrics.contains("enforcing{action=\"kill\"} 1")
            && metrics.contains("allocator_cpus{state=\"allocated\"} 1")
    );
    sh("dpkg --remove cgsteward");
    assert!(!Path::new("/sys/fs/bpf/cgsteward").exists());
    assert_eq!(service.show("ActiveState"), "inactive");
    assert!(
        !Path::new("/usr/bin/cgsteward").exists()
            && Path::new("/var/log/cgsteward/audit.jsonl").exists()
    );
    assert_eq!((place(sleep), place(own), healthy.state()), (home, own_home, "RUNNING".to_owned()));
    assert!(is_alive(own));
}

#[test]
fn the_rpm_drains_beside_a_job_that_goes_on_through_an_upgrade_and_a_removal() {
    let slurm = Slurm::idle();
    let (healthy, sleep) = slurm.sleeper("");
    let home = read(format!("/proc/{sleep}/cgroup"));
    // The unit has a /var/tmp of its own, and this job's cgroups go before it starts.
    let writer =
        slurm.submit("", "dd if=/dev/zero of=/var/tmp/$SLURM_JOB_ID bs=1M count=4 conv=fsync");
    slurm.wait_until_gone(writer);
    let cached = || {
        let dying = Steward::new("").json("dying");
        let own = dying.list("cgroups").iter().filter(|entry| entry["job"] == writer.to_string());
        own.map(|entry| entry["file_bytes"].as_u64().unwrap()).sum::<u64>()
    };
    wait_until("its cgroups to be dying", || cached() >= 4 << 20);

    let service = Service::install_rpm();
    assert_eq!(sh("rpm --verify --nodeps cgsteward"), "");
    service.reload_with(ENFORCING);
    service.wait_until_done("reclaim");
    wait_until("the file to leave the cache", || cached() < 1 << 20);

    let pid = service.show("MainPID");
    sh("rpm --upgrade --nodeps /guest/cgsteward-*-2.*.rpm");
    assert_eq!(sh("rpm --query --queryformat '%{RELEASE}' cgsteward"), "2");
    assert_ne!(service.show("MainPID"), pid);
    assert_eq!(sh("systemctl is-enabled cgsteward"), "enabled");
    assert!(service.metrics().contains("enforcing{action=\"kill\"} 1"));

    sh("rpm --erase cgsteward");
    assert!(!Path::new("/sys/fs/bpf/cgsteward").exists());
    assert_eq!(service.show("ActiveState"), "inactive");
    assert_eq!(read("/etc/cgsteward/config.toml.rpmsave"), ENFORCING);
    assert!(!Path::new("/usr/bin/cgsteward").exists());
    assert!(Path::new("/var/log/cgsteward/audit.jsonl").exists());
    assert_eq!((read(format!("/proc/{sleep}/cgroup")), healthy.state()), (home, "RUNNING".into()));
}

mod v2 {
    use crate::rollout::{Site, follow_the_page};

    #[test]
    fn the_rollout_page_takes_a_node_from_the_package_to_enforcing() {
        follow_the_page(Site::SingleNodeWithoutHooks);
    }
}
