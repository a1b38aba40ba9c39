//! Boots one guest with no network, runs a script in it, and collects its verdict.

use std::arch::x86_64::_rdtsc;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::{Cgroups, Guest, Kernel};
use crate::arch::Arch;
use crate::shell::{cache, read, run};

pub struct Payload<'a> {
    /// Programs to put on the guest's `PATH`, by name.
    pub programs: &'a [(String, PathBuf)],
    /// Files and folders to put in `/guest`.
    pub files: &'a [PathBuf],
    pub script: String,
    pub memory_mib: u32,
    pub timeout: Duration,
    pub clock: Clock,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Clock {
    Host,
    /// A nanosecond is one instruction, whatever else this machine does.
    Instructions,
}

pub struct Verdict {
    pub status: i32,
    pub output: String,
}

/// Passes each line of the script's output to `show` as it comes. No verdict is an error.
pub fn boot(guest: &Guest, payload: &Payload, show: impl Fn(&str)) -> Result<Verdict> {
    guest.build_images()?;
    let work = tempfile::tempdir_in(cache()?)?;
    let initramfs = initramfs(guest, work.path(), payload)?;
    let console = cache()?.join(format!("console-{}.log", guest.name));

    let mut qemu = qemu(guest, payload, &initramfs, &console)?.spawn()?;
    let (mut output, mut status) = (String::new(), None);
    for line in BufReader::new(qemu.stdout.take().context("no pipe")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        match line.strip_prefix("guest: exit ") {
            Some(code) => status = code.trim().parse().ok(),
            None => {
                show(&line);
                output.extend([&line, "\n"]);
            }
        }
    }
    let ended = qemu.wait()?;
    let Some(status) = status else {
        bail!("no verdict from {} ({ended}); its console is in {console:?}", guest.name);
    };
    Ok(Verdict { status, output })
}

fn qemu(guest: &Guest, payload: &Payload, initramfs: &Path, console: &Path) -> Result<Command> {
    let legacy = "systemd.unified_cgroup_hierarchy=0 SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1";
    let cgroups = match guest.cgroups {
        Cgroups::V1 => &format!("{legacy} systemd.legacy_systemd_cgroup_controller=1"),
        Cgroups::Hybrid => legacy,
        Cgroups::V2 => "systemd.unified_cgroup_hierarchy=1",
    };
    // Files are thus traced with fentry in some guests, and through the BPF LSM in the others. A
    // kernel that is given keeps its own security modules.
    let mode = match (&guest.kernel, guest.cgroups) {
        (Kernel::File(..), _) => cgroups.to_owned(),
        (_, Cgroups::V2) => format!("{cgroups} lsm=capability,bpf"),
        _ => format!("{cgroups} lsm=capability"),
    };
    let (machine, cpu, ports, output) = match guest.arch {
        // QEMU 7.2 now and then corrupts the flags after a cmpxchg16b, and the guest panics.
        Arch::Amd64 => ("q35", "Nehalem,-cx16", "console=ttyS0 guest.port=ttyS1", "isa-serial"),
        Arch::Arm64 => ("virt", "neoverse-n1", "console=ttyAMA0 guest.port=ttyS0", "pci-serial"),
    };
    // QEMU finds translated code by its virtual address, so with random addresses it would
    // translate each program again every time that it starts.
    let emulation = "norandmaps init_on_alloc=0 mitigations=off tsc=reliable no_timer_check cryptomgr.notests \
         audit=0 hardened_usercopy=off nowatchdog";
    let (kilohertz, counting) = match payload.clock {
        Clock::Host => (tsc_kilohertz(), [].as_slice()),
        Clock::Instructions => (1_000_000, ["-icount", "shift=0,sleep=off"].as_slice()),
    };
    // On a busy host the guest can mismeasure this severalfold, and its clock then runs that much
    // too fast or too slow.
    let clock = format!("tsc_early_khz={kilohertz}");
    let mut command = Command::new("timeout");
    command
        .args(["--foreground", &payload.timeout.as_secs().to_string()])
        .arg(format!("qemu-system-{}", guest.arch.machine()))
        // With a thread for each CPU, QEMU can keep running the breakpoint that the kernel plants
        // while it patches its own code, as it does for each probe. The guest then hangs or panics.
        .args(["-accel", "tcg,thread=single", "-machine", machine, "-cpu", cpu, "-smp", "2"])
        .args(counting)
        .args(["-m", &payload.memory_mib.to_string()])
        .args(["-nic", "none", "-nodefaults", "-display", "none", "-no-reboot"])
        .arg("-kernel")
        .arg(guest.kernel_files()?.0)
        .arg("-initrd")
        .arg(initramfs)
        .args(["-append", &format!("{ports} loglevel=5 panic=-1 {emulation} {clock} {mode}")])
        .arg("-drive")
        .arg(format!("file={},format=raw,if=none,id=disk,snapshot=on", guest.disk()?.display()))
        // A filesystem that a test can freeze, where the first is the root.
        .arg("-drive")
        .arg(format!(
            "file={},format=raw,if=none,id=spare,snapshot=on",
            guest.busybox()?.join("disk.img").display()
        ))
        .args(["-device", "nvme,serial=guest"])
        .args(["-device", "nvme-ns,drive=disk,nsid=1", "-device", "nvme-ns,drive=spare,nsid=2"])
        .args(["-serial", &format!("file:{}", console.display())])
        .args([
            "-chardev",
            "stdio,id=output,signal=off",
            "-device",
            &format!("{output},chardev=output"),
        ])
        .stdin(Stdio::null())
        .stdout(Stdio::piped());
    Ok(command)
}

/// The rate of this machine's time stamp counter, which an emulated x86 guest reads as its own.
#[allow(unsafe_code, reason = "rdtsc has no safe wrapper")]
fn tsc_kilohertz() -> u128 {
    // Of many readings, the quickest was not interrupted.
    let read = || {
        // SAFETY: every x86-64 processor has the instruction.
        let readings = (0..100).map(|_| (Instant::now(), unsafe { _rdtsc() }, Instant::now()));
        readings.min_by_key(|(before, _, after)| *after - *before).expect("a reading")
    };
    let (began, first, _) = read();
    std::thread::sleep(Duration::from_millis(20));
    let (ended, last, _) = read();
    u128::from(last - first) * 1_000_000 / (ended - began).as_nanos()
}

fn initramfs(guest: &Guest, work: &Path, payload: &Payload) -> Result<PathBuf> {
    let root = work.join("root");
    let install = |from: &Path, to: &str| -> Result<()> {
        let to = root.join(to.trim_start_matches('/'));
        fs::create_dir_all(to.parent().context("no parent")?)?;
        fs::copy(from, &to).with_context(|| format!("cannot copy {}", from.display()))?;
        Ok(fs::set_permissions(to, fs::Permissions::from_mode(0o755))?)
    };

    let recipes = Path::new("xtask/guest");
    run(Command::new("cp").arg("-r").arg(guest.busybox()?.join("root")).arg(&root))?;
    for (turn, module) in guest.kernel_files()?.1.iter().enumerate() {
        let name = module.file_name().context("no name")?.display();
        install(module, &format!("modules/{turn:02}-{name}"))?;
    }
    install(&recipes.join("init.sh"), "init")?;
    install(&recipes.join("run.sh"), "guest/run")?;
    for config in ["slurm.conf", "cgroup.conf", "condor_config"] {
        install(&recipes.join(config), &format!("guest/{config}"))?;
    }
    for file in payload.files {
        run(Command::new("cp").arg("-r").arg(file).arg(root.join("guest")))?;
    }
    fs::write(root.join("guest/main"), &payload.script)?;
    for (name, program) in payload.programs {
        install(program, &format!("guest/bin/{name}"))?;
        if guest.arch != Arch::Amd64 {
            continue;
        }
        let libraries = read(Command::new("ldd").arg(program))?;
        for library in libraries.split_whitespace().filter(|word| word.starts_with('/')) {
            install(library.as_ref(), library)?;
        }
    }

    let pack = "find . | cpio --quiet -o -H newc -R 0:0 >../initramfs";
    run(Command::new("sh").args(["-c", pack]).current_dir(&root))?;
    Ok(work.join("initramfs"))
}
