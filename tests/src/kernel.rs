//! What the guest's kernel lacks, and ways to make it seem to lack more.
#![allow(unsafe_code, reason = "seccomp has no safe wrapper")]

use std::fs;
use std::io::{PipeReader, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread;

use crate::cgroup::is_v1;
use crate::{read, sh, try_sh};

const BTF: &str = "/sys/kernel/btf/vmlinux";

/// What a test cannot do without, and some kernels lack.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// To stop a program at a system call. RHEL 8 has none.
    SeccompNotifications,
    /// v2's `cgroup.kill`, from Linux 5.14.
    CgroupKill,
    /// Newer kernels hand a removed cgroup's pages to its parent.
    PagesThatPin,
    /// v1's `memory.force_empty`, or v2's `memory.reclaim`.
    KernelReclaim,
    /// The BPF LSM is active, and as from Linux 6.2 none of its programs is ever skipped.
    ReentrantLsm,
    /// Preemption can be switched on at run time, as from Linux 5.12.
    DynamicPreemption,
    Overlay,
    FuseAndLoop,
    /// Not the kernel's: Slurm 22.05 lacks this value of `PrologFlags`.
    RunInJob,
}

impl Need {
    pub fn is_met(self) -> bool {
        match self {
            Self::SeccompNotifications => {
                read("/proc/sys/kernel/seccomp/actions_avail").contains("user_notif")
            }
            Self::CgroupKill => find_name(&btf(), "cgroup_kill_write").is_some(),
            Self::PagesThatPin => find_name(&btf(), "lru_reparent_memcg").is_none(),
            Self::ReentrantLsm => {
                has_bpf_lsm() && find_name(&btf(), "__bpf_prog_enter_recur").is_some()
            }
            Self::DynamicPreemption => find_name(&btf(), "sched_dynamic_write").is_some(),
            Self::Overlay => read("/proc/filesystems").contains("overlay"),
            Self::FuseAndLoop => {
                ["/dev/fuse", "/dev/loop-control"].iter().all(|it| Path::new(it).exists())
            }
            Self::RunInJob => !sh("slurmd -V").contains(" 22."),
            Self::KernelReclaim => is_v1() || Path::new("/sys/fs/cgroup/memory.reclaim").exists(),
        }
    }
}

/// If so, the test must return. `cargo xtask` then counts it as not run, and fails unless that
/// guest's kernel is known to lack this.
pub fn lacks(needs: &[Need]) -> bool {
    crate::require_guest();
    let lack = needs.iter().find(|need| !need.is_met());
    lack.inspect(|need| println!("NOT RUN without {need:?}")).is_some()
}

pub fn has_bpf_lsm() -> bool {
    read("/sys/kernel/security/lsm").contains("bpf")
}

/// How many BPF programs are loaded whose names start like this.
pub fn bpf_programs(start: &str) -> usize {
    let symbols = read("/proc/kallsyms");
    // The kernel has functions of its own with such names, as `bpf_prog_get_file_line`.
    let programs = symbols.lines().filter(|line| line.ends_with("[bpf]"));
    let names = programs.filter_map(|line| line.split_once("bpf_prog_")?.1.split_once('_'));
    names.filter(|(_, name)| name.starts_with(start)).count()
}

/// Dropping this frees them.
pub struct HugePages;

impl HugePages {
    /// The kernel may find fewer, but not so few as nine in ten.
    pub fn reserve(mebibytes: u64) -> Self {
        sh("sync; echo 3 >/proc/sys/vm/drop_caches");
        let reserved = Self;
        crate::write("/proc/sys/vm/nr_hugepages", mebibytes / 2);
        let pages: u64 = read("/proc/sys/vm/nr_hugepages").parse().expect("a number");
        assert!(pages * 2 > mebibytes * 9 / 10, "only {pages} huge pages");
        reserved
    }
}

impl Drop for HugePages {
    fn drop(&mut self) {
        crate::write("/proc/sys/vm/nr_hugepages", 0);
    }
}

/// A pipe's pages are in none of the kernel's counters, as a driver's are. This holds 200 MiB of them.
pub fn fill_a_pipe() -> PipeReader {
    let (reader, mut writer) = std::io::pipe().expect("a pipe");
    // SAFETY: the descriptor is open, and the command takes a number.
    assert!(unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_SETPIPE_SZ, 256 << 20) } > 0);
    (0..200).for_each(|_| writer.write_all(&vec![0; 1 << 20]).expect("room in the pipe"));
    reader
}

fn btf() -> Vec<u8> {
    fs::read(BTF).expect("the kernel has BTF")
}

fn find_name(btf: &[u8], name: &str) -> Option<usize> {
    let whole = format!("\0{name}\0");
    btf.windows(whole.len()).position(|bytes| bytes == whole.as_bytes()).map(|nul| nul + 1)
}

/// Until this is dropped, programs see a BTF in which some names have changed.
pub struct AlteredBtf;

impl AlteredBtf {
    /// A longer name runs over into the next one, which is that of the next member.
    pub fn rename(names: &[(&str, &str)]) -> Self {
        let mut btf = btf();
        for (old, new) in names {
            if let Some(start) = find_name(&btf, old) {
                btf[start..][..new.len()].copy_from_slice(new.as_bytes());
                btf[start + new.len()] = 0;
            }
        }
        fs::write("/tmp/btf", btf).expect("room in /tmp");
        sh(&format!("mount --bind /tmp/btf {BTF}"));
        Self
    }
}

impl Drop for AlteredBtf {
    fn drop(&mut self) {
        try_sh(&format!("umount {BTF}; rm /tmp/btf"));
    }
}

/// The programs that `start` starts get ENOSYS from these system calls.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "these are small")]
pub fn without_calls<T: Send>(calls: &[libc::c_long], start: impl FnOnce() -> T + Send) -> T {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

    let op = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let refuse = op(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0);
    let mut filter = vec![op(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    filter.extend(calls.iter().flat_map(|&call| [op(BPF_JMP | BPF_JEQ, call as u32, 1), refuse]));
    filter.push(op(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    // A filter belongs to one thread and its children.
    let filtered = || {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: the program is valid for the length of the call.
        let set = unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program)
        };
        assert_eq!(set, 0, "{}", std::io::Error::last_os_error());
        start()
    };
    thread::scope(|scope| scope.spawn(filtered).join().expect("it starts"))
}
