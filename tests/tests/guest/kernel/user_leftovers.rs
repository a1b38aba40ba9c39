//! What a user with no job owns is named, and each entry of it goes whole or stays whole.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::process::Command;

use cgsteward_tests::fake::{self, ALICE, Running};
use cgsteward_tests::kernel::{Need, lacks};
use cgsteward_tests::leftovers::{COUNT_IPC, SmallIpcLimits, Tmpfs, mount_fuse};
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{read, sh, try_sh, wait_for, wait_until};

use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};

use super::epilog::{EPILOG, call, caller};

pub const SCRATCH: &str = "/var/tmp/scratch";
const OUTSIDE: &str = "/var/tmp/outside";

/// A scratch directory on a disk, and a directory of alice's beside it.
pub struct Disk;

impl Disk {
    pub fn new() -> Self {
        sh(&format!("mkdir -m 1777 {SCRATCH}; mkdir {OUTSIDE}; chown alice {OUTSIDE}"));
        as_alice(&format!("echo precious >{OUTSIDE}/thesis"));
        Self
    }

    pub fn names(&self) -> String {
        sh(&format!("cd {SCRATCH}; ls -A | xargs"))
    }

    #[track_caller]
    fn assert_nothing_else_has_gone(&self) {
        assert_eq!(read(format!("{OUTSIDE}/thesis")), "precious");
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        try_sh(&format!(
            "awk '$2 ~ /^.var.tmp./ {{ print $2 }}' /proc/mounts | xargs -r -n1 umount -l; rm -rf {SCRATCH} {OUTSIDE}"
        ));
    }
}

#[track_caller]
fn as_alice(script: &str) {
    let script = format!("set -e; umask 022; cd {SCRATCH}; {script}");
    let output = Command::new("sh").args(["-c", &script]).uid(ALICE).gid(ALICE).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
}

fn config(grace: &str, rest: &str) -> String {
    format!(
        "grace = '{grace}'\nebpf.enabled = false\n{}{rest}\nleftovers.keep_for = '0s'",
        fake::squeue("true")
    )
}

/// Only its epilogs purge.
fn steward_for_epilogs(scratch: &str, rest: &str) -> Steward {
    let paths = format!("leftovers.scratch_paths = ['{scratch}']");
    Steward::new(&config("1h", &format!("enforce = ['purge_scratch']\n{paths}\n{rest}")))
}

/// What the Epilog of a job of alice's prints. It must succeed.
#[track_caller]
fn epilog(steward: &Steward) -> String {
    let mut command = caller(steward, "slurmd", EPILOG, "--timeout 10m --strict");
    let (has_succeeded, said) = call(command.env("SLURM_JOB_UID", ALICE.to_string()));
    assert!(has_succeeded, "{said}");
    said
}

#[test]
fn each_kind_is_named_beside_a_mount_that_hangs_and_only_what_is_enforced_goes() {
    if lacks(&[Need::FuseAndLoop]) {
        return;
    }
    let (disk, _limits) = (Disk::new(), SmallIpcLimits::set());
    as_alice(&format!(
        "ACT=ipc /guest/bin/actor; fallocate -l 8M /dev/hugepages/table; mkdir -p work mounted/hung
         echo >work/a; truncate -s 1M {OUTSIDE}/image"
    ));
    sh(&format!("{}; losetup /dev/loop0 {OUTSIDE}/image", mount_fuse(&format!("{OUTSIDE}/dead"))));
    let hung = format!("{}; exec sleep 7301", mount_fuse(&format!("{SCRATCH}/mounted/hung")));
    let _server = Running::start(Command::new("sh").args(["-c", &hung]));
    fake::sleeper(7301);
    let paths =
        format!("leftovers.scratch_paths = ['{SCRATCH}', '{SCRATCH}/mounted/hung/x', '{OUTSIDE}']");
    let steward = Steward::new(&config("0s", &paths));
    let daemon = steward.daemon("");

    let evidence =
        |kind| text(&daemon.wait_for_subjects(kind, &["alice"])[0]["evidence"]).to_owned();
    let ipc = evidence("leftover_ipc");
    for limit in [
        "semaphore sets: 4 of 4 taken (100%)",
        "message queues: 3 of 3",
        "POSIX queues: 1 of",
        "MiB: 4 of 4",
    ] {
        assert!(ipc.contains(limit), "{ipc}");
    }
    assert!(evidence("leftover_files").contains(&format!("space of {SCRATCH}: ")));
    assert!(evidence("leftover_mount").contains("2 dead FUSE mounts, 1 loop device"));
    assert!(steward.check().starts_with(
        "WARNING: 1 leftover_ipc, 1 leftover_files, 1 leftover_mount; not checked: config"
    ));
    let listing = steward.json("leftovers");
    let items = Vec::from_iter(listing.list("items").iter().filter(|item| item["user"] == "alice"));
    assert_eq!(
        BTreeSet::from_iter(items.iter().map(|item| text(&item["kind"]))),
        [
            "semaphores",
            "message_queue",
            "posix_queue",
            "hugetlbfs",
            "scratch",
            "fuse_mount",
            "loop_device"
        ]
        .into()
    );
    let notes = listing.0["notes"].to_string();
    assert!(
        notes.contains("its filesystem is fuse") && notes.contains("it belongs to a user"),
        "{notes}"
    );
    wait_until("both dry runs", || steward.log().matches("would purge").count() == 2);
    assert_eq!((sh(COUNT_IPC).as_str(), disk.names().as_str()), ("4 3 1 1", "mounted work"));

    daemon.reload(&config("0s", &format!("{paths}\nenforce = ['purge_ipc']")));
    wait_until("the IPC objects to go", || sh(COUNT_IPC) == "0 0 0 0");
    assert_eq!(disk.names(), "mounted work");
    daemon.reload(&config("0s", &format!("{paths}\nenforce = ['purge_scratch']")));
    wait_until("the entry with no mount to go", || disk.names() == "mounted");
    disk.assert_nothing_else_has_gone();

    // Busybox's umount has no `-c`.
    for command in items.iter().filter_map(|item| item["command"].as_str()) {
        sh(&command.replace(" -c", ""));
    }
    daemon.wait_for_subjects("leftover_mount", &[]);
    wait_until("the last entry to go", || disk.names().is_empty());
}

#[test]
fn an_entry_of_any_shape_goes_whole_and_one_that_anything_else_needs_stays_whole() {
    if lacks(&[Need::Overlay]) {
        return;
    }
    let disk = Disk::new();
    let stays =
        "bound busy exempt foreign frozen layer linked mapped mount open parent private shared";
    as_alice(&format!(
        "for top in {stays} deep locked links wide; do mkdir -p $top/in; echo data >$top/in/file; done
         ACT='deep deep 1500' /guest/bin/actor; echo >\"$(printf 'a\\nb\\377')\"; mkfifo pipe
         (cd wide; seq 1100 | xargs mkdir); chmod 0 locked/in/file locked/in locked; chmod 777 shared/in
         ln -s {OUTSIDE} link; ln -s {OUTSIDE} links/in/home; ln {OUTSIDE}/thesis links/name"
    ));
    sh(&format!(
        "set -e; cd {SCRATCH}; touch foreign/in/roots shared/in/bobs bobs roots {OUTSIDE}/bobs
         chown 1001 shared/in/bobs bobs {OUTSIDE}/bobs; ln {OUTSIDE}/bobs linked/in/name
         mkdir {OUTSIDE}/view; mount --bind bound/in {OUTSIDE}/view; mount --bind {OUTSIDE} mount/in"
    ));
    let frozen = std::fs::File::open(format!("{SCRATCH}/frozen/in/file")).unwrap();
    let flags = ioctl_getflags(&frozen).unwrap();
    ioctl_setflags(&frozen, flags | IFlags::IMMUTABLE).unwrap();
    drop(frozen);
    sh(&format!(
        "cd {OUTSIDE}; mkdir over under; mount -t overlay -o lowerdir={SCRATCH}/layer/in:{OUTSIDE}/under none over"
    ));
    let start =
        |script: &str| Running::start(Command::new("sh").args(["-c", script]).current_dir("/"));
    let _users = [
        start(&format!("cd {SCRATCH}/busy/in; exec sleep 7302")),
        start(&format!("exec sleep 7303 <{SCRATCH}/open/in/file")),
        start(&format!(
            "exec unshare -m sh -c 'mount --bind {SCRATCH}/private /sys; exec sleep 7304'"
        )),
    ];
    let mapper = Running::start(
        Command::new(fake::program("task")).env("ACT", format!("map {SCRATCH}/mapped/in/file")),
    );
    wait_until("its mapping", || read(format!("/proc/{}/maps", mapper.pid())).contains("mapped"));
    let _sleeps = [7302, 7303, 7304].map(fake::sleeper);
    let picture = || sh(&format!("cd {SCRATCH}; find {stays} | sort | xargs stat -c '%n %i %Z'"));
    let untouched = picture();
    let exempt = format!(
        "leftovers.exempt_paths = ['{SCRATCH}/exempt', '{SCRATCH}/parent/in/file', '{SCRATCH}/wide/$USER']"
    );
    let steward = steward_for_epilogs(SCRATCH, &exempt);
    let daemon = steward.daemon("");

    let login = fake::task();
    assert!(epilog(&steward).contains("the user has a process here"));
    drop(login);
    fake::squeue("case $* in *Format*) ;; *) echo 1000 COMPLETING ;; esac");
    assert!(epilog(&steward).contains("lists one that is completing"));
    fake::squeue("case $* in *Format*) echo \"1000|PENDING|1|$(date +%s)||JobHeldUser|\" ;; esac");
    assert!(epilog(&steward).contains("did not purge"));
    assert_eq!(steward.audit().len(), 0);

    fake::squeue("true");
    assert!(epilog(&steward).starts_with("purged the scratch files of user alice"));
    wait_until("the bin to go", || !disk.names().contains(".cgsteward"));
    let expected = stays.replace("bound", "bobs bound").replace("shared", "roots shared");
    wait_until("the deletion to be over", || daemon.status().0["deletions"].is_null());
    assert_eq!(disk.names(), expected);
    let found = picture();
    // An epilog hides a private directory before it has read all of it, and so may have to put it back.
    // The thesis has lost its second name.
    let without_tops = |picture: String| {
        Vec::from_iter(
            picture
                .lines()
                .filter(|line| {
                    !["foreign ", "frozen ", "linked ", "mount/in/thesis "]
                        .iter()
                        .any(|it| line.starts_with(it))
                })
                .map(str::to_owned),
        )
    };
    ioctl_setflags(std::fs::File::open(format!("{SCRATCH}/frozen/in/file")).unwrap(), flags)
        .unwrap();
    assert_eq!(without_tops(found), without_tops(untouched));
    disk.assert_nothing_else_has_gone();
}

#[test]
fn a_large_tree_goes_behind_the_epilog_through_a_crash_and_no_swapped_link_is_followed() {
    let (disk, steward) = (Disk::new(), steward_for_epilogs(SCRATCH, ""));
    as_alice(&format!(
        "mkdir -m 777 big; cd big; for n in $(seq 0 19); do mkdir $n; ACT=\"files $n 500\" /guest/bin/actor; ln -s {OUTSIDE} link$n; done"
    ));
    let swap = |directory: &str, uid| {
        let mut actor = fake::actor(&format!("swap {directory} 20"));
        Running::start(actor.uid(uid).current_dir("/"))
    };
    let daemon = steward.daemon("");
    let swapper = swap(&format!("{SCRATCH}/big"), 1001);
    let before = sh(&format!("stat -c %z {SCRATCH}/big"));
    wait_until("the swaps", || sh(&format!("stat -c %z {SCRATCH}/big")) != before);
    assert!(epilog(&steward).contains("did not purge"));
    drop(swapper);

    assert!(epilog(&steward).starts_with("purged"));
    drop(daemon);
    let bin = sh(&format!("ls -d {SCRATCH}/.cgsteward-scratch-1000-*"));
    // Whether it was committed by then depends on the time that its check took.
    sh(&format!(
        "chmod 1700 {bin}; mkdir -m 700 {SCRATCH}/.cgsteward-scratch-1000-0; cd {SCRATCH}/.cgsteward-scratch-1000-0; mkdir early taken; chown alice *"
    ));
    as_alice("mkdir taken");
    // No user can reach into a bin, so root stands in for one who could.
    let swapper = swap(&format!("{bin}/big"), 0);
    let daemon = steward.daemon("");
    wait_until("the deletion to end", || {
        steward.log().matches("the entries of user alice").count() >= 2
    });
    drop(swapper);
    disk.assert_nothing_else_has_gone();
    let names = wait_for("the bins to go", || {
        daemon.reload(&config("1h", &format!("leftovers.scratch_paths = ['{SCRATCH}']")));
        Some(disk.names()).filter(|names| !names.contains(".cgsteward"))
    });
    assert!(names.starts_with("early taken taken.kept-"), "{names}");
    disk.assert_nothing_else_has_gone();
}

#[test]
fn a_disk_with_no_room_for_a_bin_is_emptied_and_status_shows_the_progress() {
    let (_disk, tmpfs) = (Disk::new(), Tmpfs::at("/mnt"));
    sh("umount /mnt; mount -t tmpfs -o nr_inodes=3002 tmpfs /mnt");
    as_alice("mkdir /mnt/full; ACT='files /mnt/full 3000' /guest/bin/actor");
    sh("! mkdir /mnt/more");
    let steward = steward_for_epilogs("/mnt", "");
    let daemon = steward.daemon("");
    assert!(epilog(&steward).starts_with("purged"));
    wait_until("the files to go", || steward.log().contains("3001 files checked, 3001 deleted"));
    assert_eq!(tmpfs.names(), "");

    // The bin gets its name last, since the daemon would remove it while it is empty.
    sh("mount -o remount,nr_inodes=5000 /mnt; cd /mnt; mkdir -m 1700 new; mkdir -p new/a/roots
        chown alice new/a; touch new/a/roots/b; mv new .cgsteward-scratch-1000-0");
    daemon.reload(&config("1h", "leftovers.scratch_paths = ['/mnt']"));
    wait_until("the warning", || {
        steward.check().starts_with("WARNING: no findings, 0 running; not checked: enforce")
    });
    assert!(steward.text("status").contains(
        "deleting the entries of user alice in /mnt: 0 files checked, 0 deleted; cannot empty"
    ));
    assert!(tmpfs.names().ends_with("a/roots/b"));
}

#[test]
fn a_directory_that_the_site_made_for_a_user_is_left_empty_and_an_exempt_path_may_lead_through_a_link()
 {
    let disk = Disk::new();
    sh(&format!("cd {SCRATCH}; chmod 755 .; mkdir -m 750 alice job7 models; chown alice:alice *"));
    as_alice("mkdir alice/work; touch models/weights");
    let steward = steward_for_epilogs("/scratch", "leftovers.exempt_paths = ['/scratch/models']");
    let _daemon = steward.daemon("");
    sh(&format!("ln -s {SCRATCH} /scratch"));
    let [first, second] = [(); 2].map(|()| epilog(&steward));
    sh("rm /scratch");
    assert!(first.starts_with("purged") && second.is_empty(), "{first}{second}");
    assert_eq!(disk.names(), "alice models");
    assert_eq!(
        sh(&format!("cd {SCRATCH}; stat -c '%u:%g %a' alice; ls -A alice models | xargs")),
        "1000:1000 750\nalice: models: weights"
    );
}
