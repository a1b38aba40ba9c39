//! A real Prometheus scrapes real daemons, and evaluates every rule and every panel's query.

mod panels;

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::process::Command;

use cgsteward_tests::cgroup::{SlurmTree, attach, make, mount};
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::kernel::{HugePages, fill_a_pipe};
use cgsteward_tests::prometheus::{FILES, Prometheus, named};
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{read, sh, signal, tls, wait_until, write};
use rustix::process::Signal;

/// Runs on cgroup v2, with every feature on.
const NODE: &str = "127.0.0.1:9001";
/// Runs on v1 hierarchies, without eBPF.
const OLD_NODE: &str = "127.0.0.1:9002";
const WHOLE_NODE: &str = "127.0.0.1:9004";
const DEAD_NODE: &str = "127.0.0.1:9003";

const SETTINGS: &str = "grace = '1s'
scan_interval = '5s'
ebpf.ring_buffer_bytes = 65536
kill.stuck_after = '1s'
memory = { interval = '2s', warn_ids = 5000 }
job_metrics = { enabled = true, interval = '1s' }
outside.enabled = true
leftovers.report_above = '1M'
";
const SLURM: &str = "[slurm]
bin_dir = '/tmp/slurm'
conf = '/guest/slurm.conf'
version = '24.11'
ask_interval = '200ms'
check_allocation = true
";
/// Jobs 1 and 2 are running, as far as the controller knows.
const SQUEUE: &str = r#"for job in 1 2; do case "$*" in
  *--Format*) echo "$job RUNNING 1 OK cpu=1,mem=50M" ;;
  *) echo "$job RUNNING" ;;
esac; done"#;

#[test]
fn it_is_scraped_over_plain_http_and_promtool_finds_nothing_wrong() {
    let (tree, _stepd, task) = (SlurmTree::new(), fake::stepd(1), fake::task());
    tree.plant_with(1, task.pid());
    let steward = Steward::new(SETTINGS);
    let (daemon, prometheus) = (steward.daemon(""), Prometheus::start(false));
    prometheus.scrape(&[&daemon.address]);
    prometheus.wait_for_data("cgsteward_job_memory_bytes and on() cgsteward_memcg_live");
    let url = format!("http://{}/metrics", daemon.address);
    assert_eq!(
        sh(&format!("wget -qO /tmp/page {url} && promtool check metrics </tmp/page 2>&1")),
        ""
    );
}

#[test]
fn with_tls_each_fault_raises_its_alert_and_then_every_panel_has_data() {
    make_credentials();
    let prometheus = Prometheus::start(true);
    let mut fleet = Fleet { prometheus: &prometheus, raised: BTreeSet::new() };
    fleet.expect(&["NotScraped"]);

    let (tree, _stepd, task) = (SlurmTree::new(), fake::stepd(1), fake::task());
    let (scope, slice) = (&tree.bases[0], tree.bases[0].parent().unwrap());
    write(slice.join("cgroup.subtree_control"), "+cpu +cpuset");
    write(scope.join("cgroup.subtree_control"), "+cpu +cpuset");
    tree.plant_with(1, task.pid());
    write(scope.join("job_1/memory.max"), 50 << 20);
    fake::squeue(SQUEUE);
    book_cpus(2);
    sh("sed -i s/RealMemory=2500/RealMemory=1500/ /guest/slurm.conf");
    // Early, since censuses are minutes apart once they have spent their allowance of CPU time.
    leave_one_dying(&tree);
    let steward = Steward::new(&format!("{SETTINGS}{SLURM}"));
    let daemon = serve(&steward, NODE, "--enforce kill --cgroup-root /sys/fs/cgroup");
    prometheus.scrape(&[NODE]);
    prometheus.wait_for_data("count_over_time(cgsteward_memcg_live[5m]) > 3");
    wait_until("a healthy node to raise nothing", || prometheus.firing().is_empty());

    fleet.raise(&["Unlimited"], || write(scope.join("job_1/memory.max"), "max"));
    write(scope.join("job_1/memory.max"), 50 << 20);
    let [stray, second] = [fake::task(), fake::task()];
    fleet.raise(&["StrayProcesses"], || tree.plant_with(2, stray.pid()));
    fleet.raise(&["TaskEscaped"], || {
        tree.plant_with(1, second.pid());
        attach(&mount("memory"), second.pid());
    });
    let _blocked = fleet.raise(&["StuckProcesses"], || block_a_task(&tree));
    sh("fsfreeze --unfreeze /var/tmp");
    let _loose = fleet.raise(&["Orphans", "OutsideJob", "DeviceHeld", "LeftoverMemory"], || {
        fake::device("/dev/nvidia0");
        let mut job = fake::Supervisor::of(5);
        job.run("head -c 2097152 /dev/zero >/dev/shm/left");
        job.leave_daemon(5400);
        Running::start(fake::actor("open /dev/nvidia0").uid(1001))
    });
    fleet.raise(&["DeviceUnfenced"], || {
        sh("sed -i 's/^NodeName.*/& Gres=gpu:1/' /guest/slurm.conf");
        write("/guest/gres.conf", "Name=gpu File=/dev/nvidia0\n");
    });
    drop(fleet.raise(&["MemoryShort"], || HugePages::reserve(1400)));
    drop(fleet.raise(&["KernelMemoryGrowing"], || [fill_a_pipe(), fill_a_pipe()]));
    fleet.raise(&["NodeOutOfMemory"], || {
        let victim = fake::task();
        write(format!("/proc/{}/oom_score_adj", victim.pid()), 1000);
        write("/proc/sysrq-trigger", "f");
        victim
    });
    fleet.raise(&["PhantomAllocation"], || book_cpus(9));
    fleet.raise(&["RiskyConfig"], || sh("echo ConstrainKmemSpace=yes >>/guest/cgroup.conf"));
    fleet.raise(&["ControllerMissing"], || {
        [scope, slice].map(|level| write(level.join("cgroup.subtree_control"), "-cpu"))
    });
    fleet.raise(&["MkdirFailing"], || {
        write(scope.join("job_1/cgroup.max.descendants"), 1);
        std::fs::create_dir(scope.join("job_1/step_1")).unwrap_err()
    });
    fleet.raise(&["ReloadFailed"], || {
        write(steward.file("config"), "no_such_key = 1");
        signal(daemon.pid(), Signal::HUP);
    });

    let (old, _half_attached) = (Steward::new("grace = '1s'"), attach_in_part());
    let _old_daemon = serve(&old, OLD_NODE, "--no-ebpf --enforce purge --cgroup-root /cgroup");
    fleet.raise(&["ProbeDetached", "PartialAttach", "Blind"], || {
        prometheus.scrape(&[NODE, OLD_NODE])
    });
    fleet.raise(&["Down"], || prometheus.scrape(&[NODE, OLD_NODE, DEAD_NODE]));

    fleet.raise(&["LeakGrowing"], || (100..160).for_each(|job| drop(tree.plant(job))));
    fleet.raise(&["EventsLost", "KernelMemoryPressure", "IdsRunningOut"], || {
        let many = make(mount("memory").join("many"));
        write(many.join("cgroup.subtree_control"), "+memory");
        signal(daemon.pid(), Signal::STOP);
        (0..17_000).for_each(|id| drop(make(many.join(id.to_string()))));
        signal(daemon.pid(), Signal::CONT);
    });
    let _unaudited = fleet.raise(&["AuditFailing"], || {
        sh(&format!("rm {0:?} && mkdir {0:?}", steward.file("audit")));
        let task = fake::task();
        tree.plant_with(4, task.pid());
        task
    });

    let queries = ["fleet.json", "node.json", "job.json"].into_iter().flat_map(panels::queries);
    let wanted: Vec<_> = queries.chain(named("record", "recording-rules.yml")).collect();
    wanted.iter().for_each(|expression| prometheus.wait_for_data(expression));
    panels::assert_each_finding_repair_and_scheduler_is_shown(&prometheus);
    // What users own is in scope only for a daemon that has the whole node.
    let whole =
        Steward::new("grace = '1s'\noverdue_after = '5s'\nleftovers.scratch_paths = ['/var/tmp']");
    let _whole_daemon = serve(&whole, WHOLE_NODE, "--no-ebpf");
    let _hung = fleet.raise(&["UserLeftovers", "HungScript"], || {
        sh("touch /var/tmp/left; chown 1005 /var/tmp/left");
        prometheus.scrape(&[NODE, OLD_NODE, DEAD_NODE, WHOLE_NODE]);
        let mut slurmd = Command::new(fake::program("slurmd"));
        Running::start(slurmd.envs([
            ("ACT", "parent"),
            ("SLURM_SCRIPT_CONTEXT", "epilog_slurmd"),
            ("SLURM_JOB_ID", "9"),
        ]))
    });
    assert_eq!(fleet.raised, named("alert", "alert-rules.yml"));
    println!("{} alerts fired, and {} queries have data", fleet.raised.len(), wanted.len());
    assert!(!read("/tmp/prometheus.log").contains("Evaluating rule failed"));
}

struct Fleet<'a> {
    prometheus: &'a Prometheus,
    raised: BTreeSet<String>,
}

impl Fleet<'_> {
    /// The alerts are quiet before the fault is planted, and fire after.
    #[track_caller]
    fn raise<T>(&mut self, alerts: &[&str], plant: impl FnOnce() -> T) -> T {
        assert!(self.prometheus.firing().is_disjoint(&full(alerts)), "{alerts:?} came early");
        let planted = plant();
        self.expect(alerts);
        planted
    }

    #[track_caller]
    fn expect(&mut self, alerts: &[&str]) {
        wait_until(&alerts.join(", "), || self.prometheus.firing().is_superset(&full(alerts)));
        self.raised.extend(full(alerts));
    }
}

fn full(alerts: &[&str]) -> BTreeSet<String> {
    alerts.iter().map(|name| format!("Cgsteward{name}")).collect()
}

/// The web config that demands TLS, a client certificate and a password, and those for Prometheus.
fn make_credentials() {
    sh(&format!("mkdir -p {FILES}"));
    tls::make(FILES.as_ref());
    write(format!("{FILES}/password"), "secret");
    let tls = "cert_file: server.crt, key_file: server.key, client_ca_file: ca.crt, \
               client_auth_type: RequireAndVerifyClientCert";
    let users = format!("prometheus: '{}'", bcrypt::hash("secret", 4).unwrap());
    write(
        format!("{FILES}/web.yml"),
        format!("tls_server_config: {{{tls}}}\nbasic_auth_users: {{{users}}}"),
    );
}

fn serve(steward: &Steward, address: &str, flags: &str) -> Running {
    let web = format!("--web.listen-address {address} --web.config.file {FILES}/web.yml");
    steward.start(&format!("daemon {web} {flags}"))
}

fn book_cpus(cpus: u32) {
    let account = format!("CPUAlloc={cpus} AllocMem=100 ThreadsPerCore=1");
    write(
        "/tmp/slurm/new",
        format!("#!/bin/sh\ncase $2 in aliases) echo n1 ;; *) echo {account} ;; esac"),
    );
    sh("chmod +x /tmp/slurm/new && mv /tmp/slurm/new /tmp/slurm/scontrol");
}

/// An ended job's task, which cannot die until `/var/tmp` is thawed.
fn block_a_task(tree: &SlurmTree) -> Running {
    sh("fsfreeze --freeze /var/tmp");
    let blocked = Running::start(Command::new("touch").arg("/var/tmp/blocked"));
    wait_until("it to block", || {
        read(format!("/proc/{}/wchan", blocked.pid())).contains("percpu_rwsem")
    });
    tree.plant_with(3, blocked.pid());
    blocked
}

/// Job 7 is in two v1 hierarchies, and job 8 in only one of them.
fn attach_in_part() -> [Running; 4] {
    sh(
        "for c in freezer devices; do mkdir -p /cgroup/$c; mount -t cgroup -o $c none /cgroup/$c; done",
    );
    let step =
        |hierarchy, job| make(format!("/cgroup/{hierarchy}/slurm/uid_1000/job_{job}/step_0"));
    let [whole, half] = [fake::task(), fake::task()];
    attach(&step("freezer", 7), whole.pid());
    attach(&step("devices", 7), whole.pid());
    attach(&step("freezer", 8), half.pid());
    [whole, half, fake::stepd(7), fake::stepd(8)]
}

fn leave_one_dying(tree: &SlurmTree) {
    let job = make(&tree.job(99)[0]);
    sh(&format!("ACT='write {} /dev/shm/pin 65536' actor && rmdir {0}", job.display()));
}
