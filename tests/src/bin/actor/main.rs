//! Plays the part that `$ACT` names. The tests copy it to whatever file name they need.
#![allow(unsafe_code, reason = "some parts fork")]

mod launcher;
mod mom;
mod stepd;

use std::env;
use std::ffi::OsString;
use std::io::Write;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::process::{
    Resource, Rlimit, Signal, WaitOptions, set_parent_process_death_signal, setrlimit,
};

const HOSTILE: &[u8] = b"\x1b[2J\r\xff\"}$(reboot) ";

fn main() -> Result<()> {
    let part = env::var("ACT").unwrap_or_else(|_| "idle".to_owned());
    match part.split(' ').collect::<Vec<_>>()[..] {
        ["idle"] => idle(),
        ["parent"] => Ok(Command::new("sleep").arg("3601").status().map(drop)?),
        // It outlives its child.
        ["survivor"] => Command::new("sleep").arg("3601").status().map(|_| idle())?,
        ["thread"] => {
            std::thread::spawn(idle);
            idle()
        }
        ["launch", count, first_job, lock, base] => {
            launcher::run(count.parse()?, first_job.parse()?, lock, base)
        }
        ["mom", lock] => mom::run(lock),
        ["stepd", how, job] => stepd::run(how, job),
        // Its pid changes all the time.
        ["hop"] => {
            cue()?;
            while fork() == 0 {}
            Ok(())
        }
        ["swarm", count] => {
            cue()?;
            (0..count.parse::<u32>()?).take_while(|_| fork() != 0).count();
            idle()
        }
        // It forks whenever it has fewer than that many processes.
        ["bomb", count] => {
            let limit = Some(count.parse()?);
            setrlimit(Resource::Nproc, Rlimit { current: limit, maximum: limit })?;
            // SAFETY: no handler is installed. Its dead children then leave no zombies.
            unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
            cue()?;
            loop {
                if fork() < 0 {
                    sleep(Duration::from_millis(200));
                }
            }
        }
        // It exits with a deleted file open, which blocks for as long as that filesystem is frozen.
        ["linger", file] => {
            std::mem::forget(std::fs::File::create(file)?);
            std::fs::remove_file(file)?;
            println!("ready");
            cue()
        }
        // It joins the cgroup once it is loaded, so that only the file is charged there.
        ["write", cgroup, file, bytes] => {
            let block = vec![1; 4096];
            std::fs::write(format!("{cgroup}/cgroup.procs"), "0")?;
            let mut file = std::fs::File::options().create(true).append(true).open(file)?;
            Ok((0..bytes.parse::<usize>()? / block.len())
                .try_for_each(|_| file.write_all(&block))?)
        }
        // It dies of SIGIO if anyone else opens the file.
        ["lease", file] => {
            let file = std::fs::File::open(file)?;
            // SAFETY: this takes no pointer.
            ensure!(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) } == 0);
            idle()
        }
        ["eat", mebibytes] => {
            cue()?;
            let _meal = std::hint::black_box(vec![1_u8; mebibytes.parse::<usize>()? << 20]);
            idle()
        }
        // It fills a cgroup with children, and then makes and removes one more without pause.
        ["hoard", cgroup, count] => {
            env::set_current_dir(cgroup)?;
            let name = |id: u32| OsString::from_vec([HOSTILE, id.to_string().as_bytes()].concat());
            (1..=count.parse()?).try_for_each(|id| std::fs::create_dir(name(id)))?;
            println!("full");
            loop {
                std::fs::create_dir(name(0)).and_then(|()| std::fs::remove_dir(name(0))).ok();
            }
        }
        // It runs a command in a cgroup namespace of its own.
        ["unshare", program, ref arguments @ ..] => {
            // SAFETY: this namespace has no bearing on memory or on open files.
            unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWCGROUP) }?;
            Err(Command::new(program).args(arguments).exec().into())
        }
        // It runs each line of its input as alice, as a supervisor runs a job's tasks.
        ["supervise", user] => std::io::stdin().lines().try_for_each(|line| {
            let (mut task, user, line) = (Command::new("sh"), user.parse()?, line?);
            if let Some(cgroup) = line.strip_prefix("join ") {
                return stepd::join_from_a_thread(cgroup);
            }
            let status = task.args(["-c", &line]).env_remove("ACT").uid(user).gid(user).status()?;
            Ok(writeln!(std::io::stdout(), "{status}")?)
        }),
        // Its main thread exits, and another goes on to start this command.
        ["outlive", program, argument] => {
            let (mut command, main) = (Command::new(program), std::process::id());
            command.arg(argument);
            std::thread::spawn(move || {
                let stat = || std::fs::read_to_string(format!("/proc/{main}/stat"));
                while !stat()?.contains(") Z ") {
                    sleep(Duration::from_millis(10));
                }
                command.status()
            });
            // SAFETY: this ends only the calling thread, whose stack stays mapped.
            unsafe { libc::syscall(libc::SYS_exit, 0) };
            Ok(())
        }
        [how @ ("open" | "map"), file] => {
            let file = std::fs::File::open(file)?;
            if how == "map" {
                let (start, fd) = (std::ptr::null_mut(), file.as_raw_fd());
                // SAFETY: this maps a new page, which nothing touches.
                let page =
                    unsafe { libc::mmap(start, 1, libc::PROT_READ, libc::MAP_PRIVATE, fd, 0) };
                ensure!(page != libc::MAP_FAILED);
                drop(file);
            }
            idle()
        }
        // It makes a System V segment, or finds it, and fills it.
        [how @ ("segment" | "hold_segment"), key, mebibytes] => {
            let bytes = mebibytes.parse::<usize>()? << 20;
            // SAFETY: this maps a segment of at least that size, which nothing else here uses.
            unsafe {
                let shmid = libc::shmget(key.parse()?, bytes, libc::IPC_CREAT | 0o666);
                let start = libc::shmat(shmid, std::ptr::null(), 0);
                ensure!(start.addr() != usize::MAX, std::io::Error::last_os_error());
                start.write_bytes(1, bytes);
            }
            if how == "segment" { Ok(()) } else { idle() }
        }
        // It makes semaphore sets and message queues until the kernel has no more, and a POSIX queue.
        ["ipc"] => {
            // SAFETY: the name is a C string, and no other argument is a pointer that is read.
            unsafe {
                ensure!(
                    libc::semget(0, 1, 0o600) >= 0 && libc::msgget(0, 0o600) >= 0,
                    std::io::Error::last_os_error()
                );
                while libc::semget(0, 1, 0o600) >= 0 {}
                while libc::msgget(0, 0o600) >= 0 {}
                let queue = libc::mq_open(
                    c"/queue".as_ptr(),
                    libc::O_CREAT | libc::O_EXCL,
                    0o600,
                    std::ptr::null::<u8>(),
                );
                ensure!(queue >= 0, std::io::Error::last_os_error());
            }
            Ok(())
        }
        ["deep", directory, levels] => {
            env::set_current_dir(directory)?;
            for _ in 0..levels.parse::<u32>()? {
                std::fs::write(OsString::from_vec(HOSTILE.into()), "")?;
                std::fs::create_dir("down").and_then(|()| env::set_current_dir("down"))?;
            }
            Ok(())
        }
        // It exchanges each of some numbered directories with a link, without pause.
        ["swap", directory, count] => {
            for n in (0..count.parse::<u32>()?).cycle() {
                let [one, other] = ["", "link"].map(|name| format!("{directory}/{name}{n}"));
                renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE).ok();
            }
            Ok(())
        }
        // In a new user namespace, it takes the uid that it is given for 1 there, and runs a command.
        ["contain", program, argument] => {
            // SAFETY: this namespace has no bearing on memory or on open files.
            unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWUSER) }?;
            while std::fs::read("/proc/self/uid_map")?.is_empty() {
                sleep(Duration::from_millis(20));
            }
            Err(Command::new(program).arg(argument).uid(1).exec().into())
        }
        ["files", directory, count] => {
            env::set_current_dir(directory)?;
            Ok((0..count.parse::<u32>()?)
                .try_for_each(|n| std::fs::File::create(n.to_string()).map(drop))?)
        }
        // It runs a command as its child, and exits as that does.
        ["start", program, ref arguments @ ..] => {
            let status = Command::new(program).args(arguments).env_remove("ACT").status()?;
            std::process::exit(status.code().unwrap_or(1))
        }
        ["epilogs", first_job, end, program, ref arguments @ ..] => {
            epilogs(first_job.parse()?..end.parse()?, program, arguments)
        }
        ["reuse", pid] => reuse(pid.parse()?),
        ["wedge", file] => wedge(file),
        // It runs a command without CAP_SYS_ADMIN.
        ["humble", program, ref arguments @ ..] => {
            let capability = rustix::thread::CapabilitySet::SYS_ADMIN;
            rustix::thread::remove_capability_from_bounding_set(capability)?;
            Err(Command::new(program).args(arguments).exec().into())
        }
        _ => bail!("no such part: {part}"),
    }
}

/// Starts a command as the Epilog of each job, as slurmd does. Prints how many of them failed.
fn epilogs(jobs: Range<u32>, program: &str, arguments: &[&str]) -> Result<()> {
    let mut epilog = Command::new(program);
    epilog.args(arguments).env_remove("ACT").stdout(Stdio::null());
    epilog.envs([("SLURM_SCRIPT_CONTEXT", "epilog_slurmd"), ("SLURMD_NODENAME", "n1")]);
    let start = |job: u32| epilog.env("SLURM_JOB_ID", job.to_string()).spawn();
    let mut failed = 0;
    for mut child in jobs.map(start).collect::<Result<Vec<_>, _>>()? {
        failed += u32::from(!child.wait()?.success());
    }
    println!("{failed}");
    Ok(())
}

/// Runs an idle task under this pid.
fn reuse(pid: i32) -> Result<()> {
    // A `clone_args` with only `exit_signal`, `set_tid` and `set_tid_size`.
    let mut arguments = [0_u64; 10];
    arguments[4] = libc::SIGCHLD.try_into()?;
    (arguments[8], arguments[9]) = ((&raw const pid).expose_provenance().try_into()?, 1);
    // SAFETY: this is a fork, the arguments outlive it, and this program has one thread.
    let mut child =
        unsafe { libc::syscall(libc::SYS_clone3, arguments.as_ptr(), size_of_val(&arguments)) };
    // RHEL 8 has only this way, in which any other fork may take the pid first.
    if child < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOSYS) {
        std::fs::write("/proc/sys/kernel/ns_last_pid", (pid - 1).to_string())?;
        child = fork().into();
    }
    if child == 0 {
        let mut task = Command::new(env::current_exe()?);
        // SAFETY: this is one system call.
        unsafe { task.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        return Err(task.arg0("task").env_remove("ACT").uid(1000).exec().into());
    }
    ensure!(child == pid.into(), "got {child} for {pid}: {}", std::io::Error::last_os_error());
    Ok(rustix::process::wait(WaitOptions::empty()).map(drop)?)
}

/// Holds its own memory lock for as long as the file's filesystem is frozen: one thread blocks in
/// a write fault, and the other waits to unmap the page.
fn wedge(file: &str) -> Result<()> {
    let file = std::fs::File::options().read(true).write(true).open(file)?;
    let (fd, access) = (file.as_raw_fd(), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: this maps a new page, which the file backs.
    let page = unsafe { libc::mmap(std::ptr::null_mut(), 1, access, libc::MAP_SHARED, fd, 0) };
    let address = page.expose_provenance();
    // SAFETY: it is mapped. Read now, it needs no I/O later, which would let go of the lock.
    unsafe { page.cast::<u8>().read_volatile() };
    cue()?;
    // SAFETY: nothing else uses the page. At worst the program dies of SIGSEGV after the thaw.
    std::thread::spawn(move || unsafe {
        std::ptr::with_exposed_provenance_mut::<u8>(address).write_volatile(1);
    });
    let is_blocked = |task: std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("stat")).is_ok_and(|stat| stat.contains(") D "))
    };
    while !std::fs::read_dir("/proc/self/task")?.flatten().any(is_blocked) {
        sleep(Duration::from_millis(10));
    }
    // SAFETY: as above.
    unsafe { libc::munmap(page, 1) };
    idle()
}

/// Waits for a line or the end of the input, so that the test can first put us in a cgroup.
fn cue() -> Result<()> {
    Ok(std::io::stdin().read_line(&mut String::new()).map(drop)?)
}

fn idle() -> Result<()> {
    sleep(Duration::from_hours(1));
    Ok(())
}

fn fork() -> i32 {
    // SAFETY: this program has one thread.
    unsafe { libc::fork() }
}
