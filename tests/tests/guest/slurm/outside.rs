//! Users log in through a real sshd, with and without a job.

use std::process::{Command, Stdio};

use cgsteward_tests::fake::{Running, sleeper};
use cgsteward_tests::slurm::Slurm;
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{is_alive, sh, wait_until, write};

const CONFIG: &str = "grace = '1s'
slurm = { ask_interval = '200ms', timeout = '5m' }
outside = { enabled = true, after = '3s', exempt_groups = ['staff'] }";
const PAM: &str = "auth required pam_permit.so\nsession required pam_loginuid.so\n";

fn log_in(user: &str, command: &str) -> Running {
    let options = "-i /tmp/key -o LogLevel=ERROR -o StrictHostKeyChecking=no \
                   -o UserKnownHostsFile=/dev/null -o KexAlgorithms=curve25519-sha256";
    let mut ssh = Command::new("ssh");
    ssh.args(options.split(' ')).args([&format!("{user}@127.0.0.1"), command]);
    Running::start(ssh.stdin(Stdio::null()))
}

#[test]
fn of_all_who_are_logged_in_only_a_user_with_no_job_dies_and_not_while_the_controller_is_down() {
    let (slurm, steward) = (Slurm::idle(), Steward::new(CONFIG));
    let is_told = || steward.text("doctor").contains("ssh logins run outside any job");
    write("/etc/pam.d/sshd", format!("{PAM}account required pam_permit.so\n"));
    assert!(is_told());
    // Only alice needs a job to log in.
    let adopt = sh("find /usr/lib -name pam_slurm_adopt.so");
    let account =
        format!("account sufficient pam_succeed_if.so user != alice\naccount required {adopt}\n");
    write("/etc/pam.d/sshd", format!("{PAM}{account}"));
    assert!(!is_told());
    sh("ssh-keygen -q -t ed25519 -N '' -f /tmp/key && install -m 644 /tmp/key.pub /etc/ssh/keys
        printf '%s\\n' 'AuthorizedKeysFile /etc/ssh/keys' 'ListenAddress 127.0.0.1' 'LoginGraceTime 0' \
            >/etc/ssh/sshd_config.d/test.conf
        systemctl start ssh && systemd-run --quiet --unit=bobs --uid=bob env sleep 5304");

    let (job, _) = slurm.sleeper("");
    let _sessions = [
        ("alice", "sleep 5301"),
        ("dave", "sleep 5302"),
        ("root", "setpriv --reuid=bob sleep 5303"),
        ("bob", "sleep 5305"),
    ]
    .map(|(user, command)| log_in(user, command));
    let [adopted, admin, as_bob, service, loose] = [5301, 5302, 5303, 5304, 5305].map(sleeper);
    sh("systemctl stop slurmctld");
    let daemon = steward.daemon("--enforce remove,kill,reattach,reclaim,kill_orphans,kill_outside");
    let spared = [adopted, admin, as_bob, service];
    let reasons = [
        &format!("{job} running"),
        "exempt group",
        "administrator's login",
        "service bobs.service",
    ];
    assert_eq!(steward.owners(spared), reasons);
    wait_until("its time to pass", || {
        let finding = daemon.wait_for_provisional("gave no listing", &["bob"]).remove(0);
        let evidence = text(&finding["evidence"]);
        !["0s,", "1s,", "2s,", "3s,"].iter().any(|age| evidence.contains(&format!("for {age}")))
    });
    assert!(is_alive(loose) && steward.audited("user", "bob") == 0);

    sh("systemctl start slurmctld");
    daemon.wait_for_metric("repairs_total{action='kill_outside',result='done'}", 1);
    assert_eq!((is_alive(loose), spared.map(is_alive)), (false, [true; 4]));
    assert!(steward.signalled("kill_outside").contains(&loose));
    [admin, as_bob].into_iter().for_each(cgsteward_tests::kill);
    sh("systemctl stop ssh bobs; rm /etc/pam.d/sshd /tmp/key*");
}
