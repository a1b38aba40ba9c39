//! Lists every user's tmpfs file and segment, but for those of running jobs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::Result;

use super::{LeftoverReader, file, segment};
use crate::domain::ids::Uid;
use crate::domain::job::JobKey;
use crate::domain::leftovers::{
    Item, Kept, LeftoverObject, ListedJob, Listing, ObjectId, Owner, OwnerTotal,
};
use crate::domain::report::{SCHEMA, State};
use crate::domain::text::count;
use crate::kernel::host_files::Location;
use crate::kernel::{accounts, now, segments};

const MAX_ITEMS: usize = 10_000;
const TIME_LIMIT: Duration = Duration::from_secs(45);

/// A job's scheduler and id.
type JobId<'a> = (&'a str, String);

/// What is known of a file before the walk finds it.
#[derive(Clone, Copy)]
struct Known {
    /// Its place among the jobs.
    job: Option<usize>,
    in_use: Option<bool>,
    kept: Option<Kept>,
}

const UNTRACED: Known = Known { job: None, in_use: None, kept: Some(Kept::Untraced) };

#[derive(Default)]
struct Tally {
    largest: Vec<(LeftoverObject, Option<Location>, Known)>,
    /// The count and the bytes of each user and job.
    totals: BTreeMap<(Uid, Option<usize>), (usize, u64)>,
}

impl Tally {
    fn add(&mut self, object: LeftoverObject, location: Option<Location>, known: Known) {
        let (count, bytes) = self.totals.entry((object.uid, known.job)).or_default();
        (*count, *bytes) = (*count + 1, *bytes + object.bytes);
        self.largest.push((object, location, known));
        if self.largest.len() >= 2 * MAX_ITEMS {
            self.cut();
        }
    }

    fn cut(&mut self) {
        self.largest.sort_by_key(|(object, ..)| Reverse(object.bytes));
        self.largest.truncate(MAX_ITEMS);
    }
}

impl LeftoverReader<'_> {
    /// `charged` has, for files whose pages pin an ended job's cgroup, that job.
    pub fn list(&self, creators: &[ListedJob], charged: &[(ObjectId, JobKey)]) -> Result<Listing> {
        let mut jobs: Vec<JobId> = creators
            .iter()
            .map(|job| (job.label.scheduler.as_str(), job.label.id.clone()))
            .collect();
        let mut known = HashMap::new();
        for (id, job) in charged {
            let job = (job.scheduler.name, job.name.to_string());
            let place = jobs.iter().position(|other| *other == job).unwrap_or(jobs.len());
            jobs.extend((place == jobs.len()).then_some(job));
            known.insert(*id, Some(Known { job: Some(place), ..UNTRACED }));
        }
        let surveyed = Vec::from_iter(creators.iter().map(|job| &job.creator));
        for (place, (survey, job)) in self.surveys(&surveyed).zip(creators).enumerate() {
            let survey = survey?;
            let kept = match survey.kept() {
                // What a descendant uses is in use, but the descendant says more.
                Some(Kept::InUse) if job.waits_for == Some(Kept::Descendant) => job.waits_for,
                kept => kept.or(job.waits_for),
            };
            for made in survey.objects.iter().filter(|made| !made.is_directory()) {
                let kept = if made.is_exempt { Some(Kept::Exempt) } else { kept };
                let traced = Known { job: Some(place), in_use: Some(made.is_in_use()), kept };
                known.insert(made.id, (job.label.state != State::Running).then_some(traced));
            }
        }
        let look_up = |id, uid| {
            known
                .get(&id)
                .copied()
                .unwrap_or_else(|| Some(UNTRACED).filter(|_| !self.exemptions.is_system(uid)))
        };

        let (mut tally, mut notes, deadline) = (Tally::default(), Vec::new(), now() + TIME_LIMIT);
        let segments = segments::list()
            .inspect_err(|error| notes.push(format!("no System V segments are listed: {error}")));
        for one in segments.unwrap_or_default() {
            if let Some(known) = look_up(ObjectId::Segment(one.shmid), one.uid) {
                let known = Known { in_use: Some(one.is_attached), ..known };
                tally.add(segment(one.shmid, one.uid, one.bytes), None, known);
            }
        }
        let unread = self.host.walk_tmpfs(|one| {
            if let Some(known) = look_up(ObjectId::File(one.id), one.uid) {
                tally.add(
                    file(&one.location.path(), one.uid, one.bytes),
                    Some(one.location),
                    known,
                );
            }
            if now() < deadline {
                return ControlFlow::Continue(());
            }
            notes.push("there are too many files to list them all in time".to_owned());
            ControlFlow::Break(())
        });
        if unread > 0 {
            notes.push(format!("{} cannot be read", count(unread, "directory", "directories")));
        }
        Ok(Listing { notes, ..self.conclude(tally, &jobs) })
    }

    fn conclude(&self, mut tally: Tally, jobs: &[JobId]) -> Listing {
        let mut names = BTreeMap::new();
        let mut owner = |uid, job: Option<usize>| Owner {
            user: String::clone(names.entry(uid).or_insert_with(|| accounts::user_name(uid))),
            scheduler: job.map(|place| jobs[place].0.to_owned()),
            job: job.map(|place| jobs[place].1.clone()),
        };
        let totals = tally.totals.iter().map(|(&(uid, job), &(count, bytes))| OwnerTotal {
            owner: owner(uid, job),
            count,
            bytes,
        });
        let mut owners = Vec::from_iter(totals);
        owners.sort_by_key(|total| Reverse(total.bytes));
        tally.cut();
        let item = |(object, location, known): (LeftoverObject, Option<Location>, Known)| Item {
            owner: owner(object.uid, known.job),
            in_use: known.in_use.or_else(|| self.is_in_use(&location?)),
            kept: known.kept,
            command: None,
            object,
        };
        Listing {
            schema: SCHEMA,
            items: tally.largest.into_iter().map(item).collect(),
            owners,
            ..Listing::default()
        }
    }

    fn is_in_use(&self, file: &Location) -> Option<bool> {
        let described = file.with_descriptor(|file| (self.programs)()?.describe_open(file));
        let described = described.ok()?.ok()??;
        Some(described.is_open || described.references > 0)
    }
}
