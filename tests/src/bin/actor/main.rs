//! Plays the part that `$ACT` names. The tests copy it to whatever file name they need.
#![allow(unsafe_code, reason = "some parts fork")]

mod launcher;

use std::env;
use std::io::Write;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let part = env::var("ACT").unwrap_or_else(|_| "idle".to_owned());
    match part.split(' ').collect::<Vec<_>>()[..] {
        ["idle"] => idle(),
        ["thread"] => {
            std::thread::spawn(idle);
            idle()
        }
        ["launch", count, first_job, lock, base] => {
            launcher::run(count.parse()?, first_job.parse()?, lock, base)
        }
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
        // It joins the cgroup once it is loaded, so that only the file is charged there.
        ["write", cgroup, file, bytes] => {
            let block = vec![1; 4096];
            std::fs::write(format!("{cgroup}/cgroup.procs"), "0")?;
            let mut file = std::fs::File::create(file)?;
            Ok((0..bytes.parse::<usize>()? / block.len())
                .try_for_each(|_| file.write_all(&block))?)
        }
        ["eat", mebibytes] => {
            cue()?;
            let _meal = std::hint::black_box(vec![1_u8; mebibytes.parse::<usize>()? << 20]);
            idle()
        }
        _ => bail!("no such part: {part}"),
    }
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
