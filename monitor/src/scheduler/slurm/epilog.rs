//! Proves that a process is part of the Epilog that Slurm runs for a job.
//!
//! slurmd starts that script, and with `PrologFlags=RunInJob` the job's extern stepd does. Each
//! builds the script's whole environment, which says what it is run for.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use super::layout::sluid;
use crate::domain::epilog::{Caller, Reach};
use crate::domain::ids::{Pid, Uid};
use crate::kernel::process::{self, Stat};
use crate::kernel::title::{self, Wait, variable};
use crate::scheduler::daemons::runs;

const NOT_AN_EPILOG: &str = "the caller is not part of an Epilog that Slurm runs";

pub fn prove(id: &str, pid: Pid, trusted: &BTreeSet<Uid>) -> Result<Caller> {
    let mut script = process::stat(pid)?;
    let caller = script.id;
    for parent in process::ancestors(pid) {
        let parent = parent?;
        // A pid that was reused between two reads is younger than its child.
        ensure!(parent.id.start_ticks <= script.id.start_ticks, NOT_AN_EPILOG);
        ensure!(trusted.contains(&process::real_uid(script.id.pid)?), NOT_AN_EPILOG);
        let supervisor = if runs(&parent, "slurmd", trusted)? {
            None
        } else if runs(&parent, "slurmstepd", trusted)? {
            // Any other step's children are tasks, whose environment is their user's.
            ensure!(is_extern_step(&parent, id)?, NOT_AN_EPILOG);
            Some(parent.id)
        } else {
            script = parent;
            continue;
        };
        let environment = title::environment(script.id)?.context("the Epilog is stuck")?;
        let value = |name| variable(&environment, name).unwrap_or_default();
        ensure!(value("SLURM_SCRIPT_CONTEXT") == b"epilog_slurmd", NOT_AN_EPILOG);
        ensure!(value("SLURM_JOB_ID") == id.as_bytes(), "the caller is another job's Epilog");
        let node = String::from_utf8_lossy(value("SLURMD_NODENAME")).into_owned();
        let own_cgroup = supervisor.map(|_| "step_extern");
        // An extern step runs the Epilog whenever it ends, though its allocation may live on.
        let reach = if supervisor.is_some() { Reach::Cgroups } else { Reach::Files };
        let (process, run_id) = (caller, sluid(value("SLURM_JOB_SLUID")));
        return Ok(Caller {
            process,
            user: super::job_user(&environment),
            run_id,
            runner: None,
            node,
            supervisor,
            own_cgroup,
            reach,
        });
    }
    bail!(NOT_AN_EPILOG)
}

fn is_extern_step(stepd: &Stat, id: &str) -> Result<bool> {
    let arguments = title::arguments(stepd.id, Wait::UntilStuck)?.unwrap_or_default();
    let title = String::from_utf8_lossy(arguments.first().map_or(&[], Vec::as_slice));
    Ok(title.contains(&format!(": [{id}.extern")))
}
