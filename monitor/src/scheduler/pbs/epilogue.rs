//! Proves that a process is part of an `execjob_epilogue` hook that pbs_mom runs for a job.
//!
//! A fork of pbs_mom runs `pbs_python --hook -i FILE`. The file's name has the event, and its first
//! line the job.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::conf::Conf;
use super::{Pbs, mom};
use crate::domain::epilog::{Caller, Reach};
use crate::domain::ids::{Pid, Uid};
use crate::kernel::file_lock;
use crate::kernel::process::{self, Stat};
use crate::kernel::title::{self, Wait};
use crate::scheduler::daemons::runs;

const NOT_AN_EPILOGUE: &str = "the caller is not part of an epilogue hook that pbs_mom runs";

pub fn prove(config: &Pbs, id: &str, pid: Pid) -> Result<Caller> {
    let mom = mom::find(&Conf::read(&config.conf)?)?.context("pbs_mom is not running")?;
    let mut child = process::stat(pid)?;
    let (caller, mut hook) = (child.id, None);
    for parent in process::ancestors(pid) {
        let parent = parent?;
        // A pid that was reused between two reads is younger than its child.
        ensure!(parent.id.start_ticks <= child.id.start_ticks, NOT_AN_EPILOGUE);
        ensure!(process::real_uid(child.id.pid)? == Uid::ROOT, NOT_AN_EPILOGUE);
        if parent.id == mom.id {
            let (hook, fork) = hook.unwrap_or((child, mom.id));
            check_hook(&hook, id)?;
            // A forced rerun kills that fork, and not the hook, and can then start the job again.
            let runner = Some(fork);
            // PBS stages files out after this hook.
            let reach = Reach::Orphans;
            return Ok(Caller {
                process: caller,
                user: None,
                run_id: None,
                runner,
                node: String::new(),
                supervisor: None,
                own_cgroup: None,
                reach,
            });
        }
        hook = if mom::is_mom(&parent)? { hook.or(Some((child, parent.id))) } else { None };
        child = parent;
    }
    anyhow::bail!(NOT_AN_EPILOGUE)
}

fn check_hook(hook: &Stat, id: &str) -> Result<()> {
    ensure!(runs(hook, "pbs_python", &[Uid::ROOT].into())?, NOT_AN_EPILOGUE);
    let arguments = title::arguments(hook.id, Wait::UntilStuck)?.context("the hook is stuck")?;
    let input = match &Vec::from_iter(arguments.iter().map(Vec::as_slice))[..] {
        [_, b"--hook", b"-i", input, ..] => Path::new(OsStr::from_bytes(input)),
        _ => anyhow::bail!(NOT_AN_EPILOGUE),
    };
    let name = input.file_name().unwrap_or_default().as_bytes();
    ensure!(name.starts_with(b"hook_execjob_epilogue_"), NOT_AN_EPILOGUE);
    let mut first_line = String::new();
    let file = file_lock::open(input).context("cannot read the hook's input")?;
    BufReader::new(file.take(1024)).read_line(&mut first_line)?;
    let job = first_line.trim_end().strip_prefix("pbs.event().job.id=");
    ensure!(job == Some(id), "the caller is another job's epilogue");
    Ok(())
}
