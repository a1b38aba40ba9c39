//! `doctor` and `check` beside real Slurm.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use cgsteward_tests::cgroup::{is_v1, members};
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::slurm::{AS_ALICE, Slurm};
use cgsteward_tests::steward::{Report, Steward, text};
use cgsteward_tests::{sh, signal, wait_for, wait_until, write};
use rustix::process::Signal;

const PATIENT: &str = "slurm.timeout = '5m'\nebpf.enabled = false";
const CGROUP_CONF: &str = "/etc/slurm/cgroup.conf";

fn doctor() -> Report {
    Steward::new(PATIENT).json("doctor")
}

fn status_of(report: &Report, check: &str) -> String {
    text(&report.list("checks").iter().find(|found| found["name"] == check).unwrap()["status"])
        .to_owned()
}

#[track_caller]
fn assert_healthy() {
    let report = Steward::new("slurm.timeout = '5m'").json("doctor");
    assert_eq!(report.list("findings"), [] as [serde_json::Value; 0]);
    assert!(
        report.list("checks").iter().all(|check| check["status"] != "failed"),
        "{:?}",
        report.list("checks")
    );
    assert!(Steward::new("").check().starts_with("OK: "));
}

#[test]
fn a_healthy_node_raises_no_alarm_and_has_no_phantom() {
    let slurm = Slurm::idle();
    assert_healthy();
    let (suspended, _) = slurm.sleeper("");
    sh(&format!("scontrol suspend {suspended}"));
    slurm.sleeper("-p hidden");
    sh(&format!("{AS_ALICE} salloc --no-shell --oversubscribe"));
    assert_healthy();
    assert_eq!(status_of(&doctor(), "Slurm allocation"), "passed");

    let slurm = Slurm::idle();
    slurm.sleeper("--exclusive");
    assert_healthy();
}

#[test]
fn prologs_epilogs_and_allocations_with_no_step_are_not_phantoms() {
    let slurm = Slurm::idle();
    write(
        "/etc/slurm/hold",
        "#!/bin/sh\ntouch /tmp/held\nwhile [ -e /tmp/held ]; do /bin/sleep 0.5; done\n",
    );
    sh("chmod +x /etc/slurm/hold; sed -i '/^PrologFlags/d' /etc/slurm/slurm.conf");
    sh(
        "printf '%s=/etc/slurm/hold\\n' Prolog Epilog >>/etc/slurm/slurm.conf; systemctl restart slurmctld slurmd",
    );
    let job = slurm.submit("", "true");
    let impatient = Steward::new(&format!("{PATIENT}\noverdue_after = '1s'"));
    // A script that is held for long would be a finding of its own.
    let patient = Steward::new(&format!("{PATIENT}\noverdue_after = '1h'"));
    for phase in ["Prolog", "Epilog"] {
        wait_until("it to be held", || std::path::Path::new("/tmp/held").exists());
        assert_eq!(patient.json("doctor").list("findings"), [] as [serde_json::Value; 0]);
        let hung = wait_for("it to be named", || {
            impatient.json("scan").finding("hung_script", &job.to_string())
        });
        let evidence = text(&hung["evidence"]);
        assert!(
            evidence.starts_with(&format!("its {phase} has run for "))
                && evidence.ends_with("/etc/slurm/hold`"),
            "{evidence}"
        );
        sh("rm /tmp/held");
    }
    sh("sed -i '/hold$/d' /etc/slurm/slurm.conf; systemctl restart slurmctld slurmd");
    sh(&format!("{AS_ALICE} salloc --no-shell"));
    let report = doctor();
    assert_eq!((report.findings().len(), report.states().len()), (0, 0));
    sh("scancel -u alice; cp /guest/slurm.conf /etc/slurm/; systemctl restart slurmctld slurmd");
}

#[test]
fn what_keeps_slurmd_from_starting_or_a_job_from_its_limits_and_its_ipc_is_named() {
    Slurm::idle();
    let report = doctor();
    let names = Vec::from_iter(report.list("checks").iter().map(|check| text(&check["name"])));
    assert!(!names.contains(&"PBS"), "{names:?}");
    let plugin = sh("ls /usr/lib/*/slurm-wlm/task_cgroup.so");
    let swap = "dd if=/dev/zero of=/swap bs=1M count=8; mkswap /swap; swapon /swap";
    let logind = "mkdir -p /run/systemd/logind.conf.d; printf '[Login]\\nRemoveIPC=yes' >/run/systemd/logind.conf.d/a.conf";
    sh(&format!(
        "set -e; mv {plugin} /root/; mv /run/dbus/system_bus_socket /run/dbus/away; {swap}; {logind}"
    ));
    let findings = doctor().0["findings"].to_string();
    sh(&format!(
        "set -e; mv /root/task_cgroup.so {plugin}; mv /run/dbus/away /run/dbus/system_bus_socket
         swapoff /swap; rm -r /swap /run/systemd/logind.conf.d"
    ));
    for words in ["no task_cgroup.so", "without ConstrainSwapSpace", "RemoveIPC=yes"] {
        assert!(findings.contains(words), "{words}: {findings}");
    }
    assert_eq!(findings.contains("system_bus_socket"), !is_v1(), "{findings}");
    for command in ["doctor", "dying"] {
        let said = sh(&format!("{AS_ALICE} /guest/bin/cgsteward {command} 2>&1; true"));
        assert!(said.contains("needs root") && !said.contains("failed to create"), "{said}");
    }
}

/// A real controller could not be made to miscount, so this alters the count in its real answer.
#[test]
fn case_e_is_a_count_that_no_job_explains() {
    let slurm = Slurm::idle();
    let (job, sleep) = slurm.sleeper("");
    let steward = Steward::new(&fake::squeue("exec /usr/bin/squeue \"$@\""));
    write(
        "/tmp/slurm/scontrol",
        "#!/bin/sh\n/usr/bin/scontrol \"$@\" | sed 's/CPUAlloc=[0-9]*/CPUAlloc=8/'\n",
    );
    sh("chmod +x /tmp/slurm/scontrol");
    let finding = steward.json("doctor").finding("phantom_allocation", "").unwrap();
    assert!(text(&finding["evidence"]).ends_with("CPUAlloc=8 where its jobs hold 1"), "{finding}");
    assert!(text(&finding["advice"]).contains("restart slurmctld"));

    // This kind is real: the job is still RUNNING when all that it had here has died.
    job.lose_stepds();
    let left = || {
        job.cgroups()
            .iter()
            .flat_map(|top| cgsteward_tests::cgroup::directories(top))
            .flat_map(|dir| members(&dir))
            .collect::<Vec<_>>()
    };
    left().into_iter().for_each(cgsteward_tests::kill);
    wait_until("its processes to die", || left().is_empty() && !cgsteward_tests::is_alive(sleep));
    assert!(doctor().finding("phantom_allocation", &job.to_string()).is_some());
    sh(&format!("scancel {job}"));
    wait_until("the fix to clear it", || {
        doctor().finding("phantom_allocation", &job.to_string()).is_none()
    });
}

/// Breaks the node, expects the finding, applies the fix that it gives, and restarts Slurm.
#[track_caller]
fn break_and_fix(damage: &str, kind: &str, advice: &str, fix: &str) {
    sh(damage);
    let report = doctor();
    assert_eq!(report.findings(), [kind], "{damage}: {:?}", report.list("findings"));
    assert!(
        text(&report.list("findings")[0]["advice"]).contains(advice),
        "{:?}",
        report.list("findings")
    );
    sh(&format!("{fix}; systemctl reset-failed; systemctl restart slurmd"));
    assert_eq!(doctor().list("findings"), [] as [serde_json::Value; 0]);
}

#[test]
fn each_fix_clears_its_finding_and_slurm_still_starts() {
    let slurm = Slurm::idle();
    let append = |line: &str| format!("echo '{line}' >>{CGROUP_CONF}");
    let remove = |key: &str| format!("sed -i /^{key}/d {CGROUP_CONF}");
    break_and_fix(
        &append("ConstrainKmemSpace=yes"),
        "config",
        "remove ConstrainKmemSpace",
        &remove("ConstrainKmemSpace"),
    );
    let right = "CgroupMountpoint=/sys/fs/cgroup";
    break_and_fix(&append("CgroupMountpoint=/cgroup"), "config", right, &append(right));
    let wrong = if is_v1() { "CgroupPlugin=cgroup/v2" } else { "CgroupPlugin=cgroup/v1" };
    break_and_fix(
        &append(wrong),
        "config",
        "CgroupPlugin=autodetect",
        &append("CgroupPlugin=autodetect"),
    );
    let plugin = |value: &str| {
        format!("sed -i 's#^TaskPlugin=.*#TaskPlugin={value}#' /etc/slurm/slurm.conf")
    };
    break_and_fix(
        &plugin("task/none"),
        "unlimited",
        "`TaskPlugin=task/cgroup`",
        &plugin("task/cgroup"),
    );
    // Debian's logind removes IPC objects unless it is told not to.
    break_and_fix(
        "echo 'session optional pam_systemd.so' >/etc/pam.d/sshd",
        "config",
        "`RemoveIPC=no`",
        "cd /etc/systemd; mkdir -p logind.conf.d; printf '[Login]\\nRemoveIPC=no' >logind.conf.d/50.conf",
    );
    let pam = "printf '@include login-parts\\n-account required pam_slurm_adopt.so\\n' >/etc/pam.d/sshd; \
               echo 'session optional pam_systemd.so' >/etc/pam.d/login-parts";
    break_and_fix(
        pam,
        "config",
        "pam_systemd.so line in /etc/pam.d/login-parts",
        "sed -i 's/^/#/' /etc/pam.d/login-parts",
    );
    if is_v1() {
        let delegate = |value| {
            let dir = "/run/systemd/system/slurmd.service.d";
            format!(
                "mkdir -p {dir}; printf '[Service]\\nDelegate={value}\\n' >{dir}/test.conf; systemctl daemon-reload"
            )
        };
        break_and_fix(&delegate("no"), "config", "`Delegate=yes`", &delegate("yes"));
    }

    let (job, _) = slurm.sleeper("");
    let (file, none) =
        if is_v1() { ("memory.limit_in_bytes", "-1") } else { ("memory.max", "max") };
    let top = job.cgroups().into_iter().find(|top| top.join(file).exists()).unwrap();
    write(top.join(file), none);
    assert_eq!(doctor().findings(), [format!("unlimited {job}")]);
    write(top.with_file_name(file), "2G");
    assert_eq!(doctor().list("findings"), [] as [serde_json::Value; 0]);
    write(top.with_file_name(file), none);
    sh("cp /guest/cgroup.conf /etc/slurm/");
}

/// What slurmd says against the files in `/tmp/conf`, if it would not start.
fn slurmd_complaint() -> Option<String> {
    let mut slurmd = Command::new("slurmd");
    slurmd.arg("-G").env("SLURM_CONF", "/tmp/conf/slurm.conf").stderr(Stdio::piped());
    let mut slurmd = Running::start(&mut slurmd);
    // It waits a minute for a missing file before it gives up.
    let mut lines = BufReader::new(slurmd.0.stderr.take().unwrap()).split(b'\n');
    lines.find_map(|line| {
        let line = String::from_utf8_lossy(&line.unwrap()).into_owned();
        (line.contains("fatal") || line.contains("cannot stat")).then_some(line)
    })
}

#[test]
fn we_and_slurm_agree_that_over_memory_kill_beside_task_cgroup_is_fatal() {
    Slurm::idle();
    sh("mkdir -p /tmp/conf && cp /guest/slurm.conf /guest/cgroup.conf /tmp/conf/");
    sh("echo JobAcctGatherParams=OverMemoryKill >>/tmp/conf/slurm.conf");
    // The slurmd of 22.05 checks this before it has read cgroup.conf, so only slurmctld dies there.
    sh("printf 'SlurmctldPidFile=/tmp/conf/pid\nSlurmctldPort=7917\n' >>/tmp/conf/slurm.conf");
    let theirs = sh("SLURM_CONF=/tmp/conf/slurm.conf timeout 120 slurmctld -D 2>&1 || true");
    assert!(theirs.contains("incompatible memory enforcement"), "{theirs}");
    let ours = Steward::new(PATIENT).text("doctor --slurm-conf /tmp/conf/slurm.conf");
    assert!(ours.contains("will not start: OverMemoryKill"), "{ours}");
}

#[test]
fn we_and_slurm_agree_on_which_cgroup_conf_is_valid() {
    Slurm::idle();
    sh(
        "mkdir -p /tmp/conf && cp /guest/slurm.conf /tmp/conf/ && echo ConstrainCores=yes >/tmp/conf/part.conf",
    );
    let samples: [&[u8]; 25] = [
        b"ConstrainCores=yes ConstrainDevices=yes\n",
        b"constrainramspace = YES  \nConstrainCores=\"no\" # caf\xe9 A=b\r\nConstrainCores=up\n",
        b"ConstrainCores=yes",
        b"Constrain\\\nCores=yes\n",
        b"Include part.conf\n",
        b"Include gone.conf\n",
        b"\xef\xbb\xbfConstrainCores=yes\n",
        b"ConstrainCores=on\n",
        b"ConstrainCores\n",
        b"ConstrainCores=\n",
        b"ConstrainCores=yes please\n",
        b"ConstrainCores=\"yes # no\"\n",
        b"NoSuchKey=1\n",
        b"MinRAMSpace=30M\n",
        b"MinRAMSpace=0x1k\n",
        b"MinRAMSpace=09\n",
        b"MinRAMSpace=-1\n",
        b"MinRAMSpace=UNLIMITED\n",
        b"AllowedRAMSpace=99.5\n",
        b"AllowedRAMSpace=99%\n",
        b"ConstrainKmemSpace=no\n",
        b"TaskAffinity=no\n",
        b"CgroupReleaseAgentDir=/etc/slurm\n",
        b"CgroupAutomount=yes\nAllowedDevicesFile=/x\n",
        b"SystemdTimeout=500\n",
    ];
    let steward = Steward::new(&format!("{PATIENT}\nslurm.bin_dir = '/nowhere'"));
    for sample in samples {
        std::fs::write("/tmp/conf/cgroup.conf", sample).unwrap();
        let accepted = slurmd_complaint().is_none();
        let ours = steward.text("doctor --slurm-conf /tmp/conf/slurm.conf");
        let refused = ours.contains("will not start") || ours.contains("which Slurm refuses");
        assert_eq!(accepted, !refused, "{}: {ours}", sample.escape_ascii());
    }
}

#[test]
fn check_answers_in_time_when_the_controller_hangs() {
    Slurm::idle();
    let controller = sh("systemctl show --value -p MainPID slurmctld").parse().unwrap();
    let steward = Steward::new("slurm.check_allocation = true");
    signal(controller, Signal::STOP);
    // A machine that is too slow for it says "unknown" in time instead, and gets another try.
    let output = wait_for("a verdict within 5 s", || {
        let (started, output) = (Instant::now(), steward.run("check"));
        (started.elapsed() < Duration::from_secs(5) && output.status.code() != Some(3))
            .then_some(output)
    });
    signal(controller, Signal::CONT);
    let line = String::from_utf8(output.stdout).unwrap();
    assert_eq!((output.status.code(), line.lines().count()), (Some(0), 1), "{line}");
    assert!(line.contains("not checked: Slurm "), "{line}");
}
