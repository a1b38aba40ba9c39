//! Deletes what a user owns who has left the node: IPC objects, or the entries of scratch directories.
//!
//! Each entry is looked at where it is, taken out of sight, checked in full, and only then deleted. The
//! first look keeps what others use from vanishing even for a moment. The full check is the proof.

mod background;
mod choose;
mod emptying;
mod system_v;

use std::cmp::Reverse;
use std::time::{Duration, SystemTime};

pub use self::background::Bins;
use self::choose::{Chooser, Chosen};
use self::emptying::Emptying;
use super::audit::{AuditRecord, Deleted};
use super::guard::Guard;
use super::kill_processes::FreshReading;
use super::{Attempt, Executor, Readers, targets};
use crate::domain::action::{Action, UserPurge};
use crate::domain::ids::Time;
use crate::domain::leftovers::by_user::Category;
use crate::domain::leftovers::{Kept, LeftoverObject, ObjectKind};
use crate::domain::outcome::{Outcome, Refusal};
use crate::domain::processes::ProcessTable;
use crate::domain::proof::job_end::{check_epilog, check_is_fresh};
use crate::domain::proof::user_gone::check_user_is_gone;
use crate::kernel::ipc::IpcObject;
use crate::kernel::scratch::{Directory, InUse};
use crate::kernel::{OrGone, now, process};
use crate::observe::process_table::ProcessReader;
use crate::observe::user_leftovers::{describe_ipc, read_in_use, show_path};

/// How many objects an audit record names.
const MAX_NAMED: usize = 100;
/// The time that our own checks take is added to the life of the controller's answer, up to this.
const MAX_EXTENSION: Duration = Duration::from_secs(30);

struct Purging<'a, 'g, 'r> {
    guard: &'a mut Guard<'g>,
    processes: ProcessReader<'r>,
    action: &'a Action,
    purge: &'a UserPurge,
    checks_took: Duration,
    unchanged_since: SystemTime,
    /// All that has been deleted, or is left to be.
    taken: Vec<LeftoverObject>,
    deleted: Deleted,
    /// Why something that was chosen has stayed after all.
    kept: Option<Kept>,
}

impl Executor {
    pub(super) fn purge_user(
        &self,
        guard: &mut Guard,
        readers: &Readers,
        action: &Action,
        category: Category,
        purge: &UserPurge,
    ) -> Attempt {
        let mut reader = (readers.users)()
            .map_err(|error| Outcome::failed("read", "the user's files", error))?;
        let age = now().since(purge.user_unlisted).saturating_add(purge.keep_for);
        let unchanged_since = SystemTime::now().checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH);
        let mut purging = Purging {
            guard,
            unchanged_since,
            processes: (readers.processes)(),
            action,
            purge,
            checks_took: Duration::ZERO,
            taken: Vec::new(),
            deleted: Deleted::default(),
            kept: None,
        };
        let (table, began) = (purging.check_user()?, now());

        let mut chooser =
            Chooser::new(purge, &table, unchanged_since, action.epilog.is_some(), &self.bins);
        let objects = match category {
            Category::Ipc => {
                system_v::choose(&mut reader, readers, purge, unchanged_since, &mut chooser.kept)?
            }
            Category::Scratch | Category::Mounts => Vec::new(),
        };
        let chosen = chooser.choose(&mut reader, category)?;
        purging.checks_took = now().since(began).min(MAX_EXTENSION);

        let entries = chosen.iter().flat_map(|chosen| &chosen.entries).map(|it| it.object.clone());
        let mut intent = AuditRecord::intent(action, purging.guard.roots);
        let all = Vec::from_iter(objects.iter().map(describe_ipc).chain(entries));
        purging.guard.effect.targets = Some(targets::of_user(purge.user, &all));
        intent.files = largest(all);
        if intent.files.is_empty() {
            return Err(chooser.kept.map_or(Refusal::NoFileLeft, Refusal::UserKept).into());
        }
        self.audited(action, intent, |result| {
            let attempt = purging.delete(self, &objects, chosen);
            purging.guard.effect.changed = !purging.taken.is_empty();
            (result.files, result.deleted) =
                (largest(std::mem::take(&mut purging.taken)), Some(purging.deleted));
            attempt?;
            if result.files.is_empty() {
                return Err(purging.kept.map_or(Refusal::NoFileLeft, Refusal::UserKept).into());
            }
            Ok(())
        })
    }
}

fn largest(mut objects: Vec<LeftoverObject>) -> Vec<LeftoverObject> {
    objects.sort_by_key(|object| Reverse(object.bytes));
    objects.truncate(MAX_NAMED);
    objects
}

impl Purging<'_, '_, '_> {
    /// Reads every process afresh, and fails unless the user is still gone.
    fn check_user(&mut self) -> Attempt<ProcessTable> {
        self.guard.shutdown.check()?;
        let FreshReading { mut table, jobs } = FreshReading::take(self.guard, &mut self.processes)?;
        self.processes.find_scripts(&mut table);
        check_user_is_gone(self.purge, &table, &jobs)?;
        Ok(table)
    }

    /// Call this right before anything vanishes.
    fn check_proof(&mut self) -> Attempt {
        self.check_user()?;
        if let Some(epilog) = &self.action.epilog {
            check_epilog(epilog, process::has_ended, now())?;
        }
        Ok(check_is_fresh(self.purge.user_unlisted + self.checks_took, now())?)
    }

    fn delete(
        &mut self,
        executor: &Executor,
        objects: &[IpcObject],
        chosen: Vec<Chosen>,
    ) -> Attempt {
        self.check_proof()?;
        let directories = Vec::from_iter(chosen.iter().map(|chosen| chosen.directory.clone()));
        // The filesystem of POSIX queues has no directories, and renames nothing.
        let (queues, files): (Vec<_>, Vec<_>) =
            chosen.into_iter().partition(|chosen| chosen.kind == ObjectKind::PosixQueue);
        for object in system_v::remove(objects)? {
            self.add_deleted(object);
        }
        for Chosen { directory, entries, .. } in queues {
            for entry in entries {
                let removed = directory.remove(&entry.name).or_gone();
                if removed
                    .map_err(|error| Outcome::failed("remove", &entry.object.name, error))?
                    .is_some()
                {
                    self.add_deleted(entry.object);
                }
            }
        }
        if files.is_empty() {
            return Ok(());
        }

        let mut bins = Vec::new();
        let in_use = match self.hide(files, &mut bins).and_then(|()| self.check_again(&directories))
        {
            Ok(in_use) => in_use,
            Err(outcome) => {
                // One that fails stays in its bin, where the next survey finds it.
                bins.into_iter().for_each(|(emptying, _)| emptying.undo());
                return Err(outcome);
            }
        };
        let mut attempt = Ok(());
        for (mut emptying, is_small) in bins {
            let finished = emptying.spare_what_is_in_use(&in_use).and_then(|()| {
                if is_small { emptying.advance(Time(Duration::MAX)) } else { Ok(false) }
            });
            emptying.replace_provided_directories();
            self.kept = self.kept.or(emptying.kept);
            self.taken.extend(emptying.objects().cloned());
            self.deleted.count += emptying.deleted.count;
            self.deleted.bytes += emptying.deleted.bytes;
            match finished {
                Ok(true) => executor.bins.remember_mixed(&emptying),
                Ok(false) => executor.bins.add(emptying),
                Err(error) => attempt = Err(Outcome::failed("empty", emptying.path(), error)),
            }
        }
        attempt
    }

    /// Adds a bin for each directory, with whether it is small enough to be emptied at once.
    fn hide(&self, chosen: Vec<Chosen>, bins: &mut Vec<(Emptying, bool)>) -> Attempt {
        for Chosen { directory, entries, is_small, .. } in chosen {
            let cannot =
                |error| Outcome::failed("hide entries of", show_path(&directory.path), error);
            let mut emptying = Emptying::new(
                &directory,
                self.purge.user,
                &self.purge.user_name,
                self.unchanged_since,
            )
            .map_err(cannot)?;
            entries.into_iter().for_each(|entry| emptying.hide(entry));
            bins.push((emptying, is_small));
        }
        Ok(())
    }

    /// Nothing can open an entry by its name any more, so what is not in use now stays so.
    fn check_again(&mut self, directories: &[Directory]) -> Attempt<InUse> {
        read_in_use(directories, &self.check_user()?).map_err(cannot_read_in_use)
    }

    fn add_deleted(&mut self, object: LeftoverObject) {
        self.deleted.count += 1;
        self.deleted.bytes += object.bytes;
        self.taken.push(object);
    }
}

/// Any user's process can be stuck, which is no fault of this purge's.
fn cannot_read_in_use(error: std::io::Error) -> Outcome {
    Refusal::UseUnknown(error.to_string()).into()
}
