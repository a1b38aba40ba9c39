//! The node's tasks that concern what users own, whichever job made it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use super::Node;
use crate::domain::error::TaskError;
use crate::domain::leftovers::by_user::{Category, OwnedObject, UserQuery, UserSurvey, Users};
use crate::domain::leftovers::{Item, Kept, Listing, ObjectKind, ObjectName, Owner};
use crate::domain::proof::user_jobs::PresentJobs;
use crate::domain::roots::Roots;
use crate::observe::user_leftovers::UserReader;

/// A listing has this many objects of each kind.
const MAX_OF_A_KIND: usize = 2000;

impl Node {
    pub(super) fn user_reader(&self) -> Result<UserReader<'_>> {
        let leftovers = &self.config.leftovers;
        UserReader::new(&leftovers.scratch_paths, &leftovers.exempt_paths, self.config.exemptions())
    }

    pub(super) fn survey_users(&self, query: &UserQuery) -> Result<UserSurvey, TaskError> {
        Ok(self.user_reader().map_err(TaskError::new)?.survey(query))
    }

    /// Why each directory of `scratch_paths` that is not used is not.
    pub fn scratch_refusals(&self) -> Result<Vec<String>> {
        let mut reader = self.user_reader()?;
        reader.directories(Category::Scratch);
        Ok(reader.context.refusals)
    }

    /// Adds the objects of the users who have no job here. The listing has their segments already.
    pub(super) fn add_what_users_own(&self, roots: &Roots, listing: &mut Listing) -> Result<()> {
        ensure!(
            self.config.cgroup_roots.is_empty(),
            "`--cgroup-root` hides which users have a job"
        );
        let (mut reader, table) =
            (self.user_reader()?, self.process_reader(roots).table(|_| self.supervisors())?);
        let users = Users::AllBut(PresentJobs::in_table(&table, &self.registry.trusted).users());
        let query = UserQuery { users, categories: Category::ALL.into(), reads_trees: true };
        let (mut found, mut counts) = (Vec::new(), BTreeMap::<_, usize>::new());
        reader.visit(&query, Some(&table), &mut |owned| {
            let count = counts.entry(owned.object.kind).or_default();
            *count += 1;
            if *count <= MAX_OF_A_KIND && owned.object.kind != ObjectKind::Sysv {
                found.push(owned);
            }
        });
        let with_process = BTreeSet::from_iter(table.entries.iter().map(|it| it.process.uid));
        let jobs = traced_jobs(listing);
        let item = |OwnedObject { object, kept, in_use, command, .. }| {
            let (scheduler, job) = job_of(&jobs, &object.name).cloned().unwrap_or_default();
            Item {
                owner: Owner { user: reader.rules_of(object.uid).name.clone(), scheduler, job },
                kept: kept.or(with_process.contains(&object.uid).then_some(Kept::UserHasProcess)),
                in_use,
                command,
                object,
            }
        };
        listing.items.extend(found.into_iter().map(item));
        listing.items.sort_by_key(|item| Reverse(item.object.bytes));
        for (kind, count) in counts
            .into_iter()
            .filter(|&(kind, count)| count > MAX_OF_A_KIND && kind != ObjectKind::Sysv)
        {
            listing
                .notes
                .push(format!("only {MAX_OF_A_KIND} of {count} {} are listed", kind.nouns().1));
        }
        listing.notes.extend(reader.context.refusals.into_iter().chain(reader.context.gaps));
        listing.limits = reader.context.limits;
        Ok(())
    }
}

/// The scheduler and the job of each listed tmpfs file, by its path.
type TracedJobs = BTreeMap<String, (Option<String>, Option<String>)>;

fn traced_jobs(listing: &Listing) -> TracedJobs {
    let job = |item: &Item| {
        (item.object.name.to_string(), (item.owner.scheduler.clone(), item.owner.job.clone()))
    };
    listing.items.iter().map(job).collect()
}

/// An entry in a tmpfs has a job if all of the listed files in it have the same one.
fn job_of<'j>(
    jobs: &'j TracedJobs,
    entry: &ObjectName,
) -> Option<&'j (Option<String>, Option<String>)> {
    let ObjectName::Path(path) = entry else { return None };
    // The character that follows `/` is `0`.
    let below = jobs.range(format!("{path}/")..format!("{path}0")).map(|(_, job)| job);
    let mut all = jobs.get(path).into_iter().chain(below);
    all.next().filter(|&first| all.all(|job| job == first))
}
