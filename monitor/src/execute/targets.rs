//! Describes what an action is about to take, for the record of repairs.

use std::cmp::Reverse;
use std::time::SystemTime;

use crate::domain::evidence::Process;
use crate::domain::ids::Uid;
use crate::domain::leftovers::{LeftoverObject, Survey};
use crate::domain::processes::ProcessEntry;
use crate::domain::repairs::{
    Amount, MAX_OBJECTS, MAX_PROCESSES, Proposed, TargetProcess, Targets,
};
use crate::domain::text::shorten;
use crate::kernel::process;
use crate::observe::repairs::milliseconds;
use crate::observe::user_leftovers::show_path;

/// A user chooses a program's path, and must not fill the record with it.
const MAX_PROGRAM_LENGTH: usize = 400;

/// For the processes in a job's cgroups.
pub fn of_members(members: &[Process], resident_bytes: u64) -> Box<Targets> {
    of_processes(members.iter().collect(), resident_bytes)
}

pub fn of_entries(entries: &[&ProcessEntry]) -> Box<Targets> {
    let bytes = entries.iter().map(|entry| entry.resident_bytes).sum();
    of_processes(entries.iter().map(|entry| &entry.process).collect(), bytes)
}

/// A reattachment frees nothing.
pub fn of_moved(tasks: &[Process]) -> Box<Targets> {
    of_processes(tasks.iter().collect(), 0)
}

/// Names the oldest processes, since a server is older than its workers.
fn of_processes(mut all: Vec<&Process>, bytes: u64) -> Box<Targets> {
    all.sort_by_key(|process| (process.id.start_ticks, process.id.pid));
    all.dedup_by_key(|process| process.id);
    let describe = |process: &&Process| {
        let path = process::executable(process.id.pid).map(|path| show_path(&path));
        let program = shorten(path.as_ref().unwrap_or(&process.comm), MAX_PROGRAM_LENGTH);
        TargetProcess { id: process.id, program }
    };
    Box::new(Targets {
        // Slurm keeps a `sleep` of root's in each job's extern step.
        uid: all.iter().map(|process| process.uid).min_by_key(|&uid| uid == Uid::ROOT),
        amount: Amount { processes: all.len() as u64, bytes, ..Amount::default() },
        processes: all.iter().take(MAX_PROCESSES).map(describe).collect(),
        ..Targets::default()
    })
}

/// For a job's tmpfs files and segments.
pub fn of_survey(survey: &Survey) -> Box<Targets> {
    let segments = survey.targets().filter(|made| made.parent.is_none());
    let tops = survey.tops().map(|(made, _)| made).chain(segments);
    Box::new(Targets {
        amount: amount_of(survey.targets().map(|made| &made.object)),
        objects: largest(tops.map(|made| &made.object).collect()),
        ..Targets::default()
    })
}

/// For a user's IPC objects, or entries of scratch directories.
pub fn of_user(user: Uid, objects: &[LeftoverObject]) -> Box<Targets> {
    let now = milliseconds(SystemTime::now());
    Box::new(Targets {
        uid: Some(user),
        amount: amount_of(objects.iter()),
        objects: largest(objects.iter().collect()),
        proposed: Some(Proposed { first: now, last: now }),
        ..Targets::default()
    })
}

fn amount_of<'a>(objects: impl Iterator<Item = &'a LeftoverObject>) -> Amount {
    objects.fold(Amount::default(), |sum, object| Amount {
        objects: sum.objects + 1,
        bytes: sum.bytes + object.bytes,
        ..sum
    })
}

fn largest(mut objects: Vec<&LeftoverObject>) -> Vec<LeftoverObject> {
    objects.sort_by_key(|object| Reverse(object.bytes));
    objects.into_iter().take(MAX_OBJECTS).cloned().collect()
}
