//! The order of a purge's steps, which leaves all of a job's things or none wherever it is cut short.
//!
//! The top entries are renamed into bins, and everything is checked again. Only then does the journal
//! commit the purge. Before that point a refusal or a crash puts the entries back. After it, they are
//! deleted, if need be at the next start.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use crate::domain::ids::FileId;
use crate::domain::leftovers::{ObjectId, Survey};
use crate::domain::outcome::{Outcome, Refusal};
use crate::execute::Attempt;

/// What a purge asks about the job and its files.
pub trait Evidence {
    fn survey(&mut self) -> Attempt<Survey>;

    /// Fails if the job is back, a descendant of it lives, or its user may have another job.
    fn check_jobs(&mut self) -> Attempt;

    /// Fails if the proof that the job has ended has expired.
    fn check_proof(&self) -> Attempt;
}

/// Where the files, the segments and the journal are.
pub trait Storage {
    fn change_time(&mut self, top: &TopEntry) -> Attempt<(i64, u64)>;

    /// Each segment that exists.
    fn segments(&mut self) -> Attempt<Vec<SegmentState>>;

    fn open_journal(&mut self, plan: &Plan) -> Attempt;

    fn set_committed(&mut self, is_committed: bool) -> Attempt;

    fn close_journal(&mut self) -> Attempt;

    fn hide(&mut self, top: &TopEntry) -> Attempt;

    /// Returns false if another entry has taken its name. An entry that is not hidden stays as it is.
    fn put_back(&mut self, top: &TopEntry) -> Attempt<bool>;

    fn remove_segment(&mut self, shmid: i32) -> Attempt;

    fn empty_bins(&mut self, plan: &Plan) -> Attempt;

    /// Fails if one of the bins still holds something.
    fn remove_bins(&mut self, plan: &Plan) -> Attempt;
}

/// The field names of these three are the journal's stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The newest comes first. A job writes its marker last, so the marker goes first and returns last.
    pub tops: Vec<TopEntry>,
    pub segments: Vec<SegmentState>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TopEntry {
    pub id: FileId,
    pub parent: FileId,
    /// The names that lead to it from its filesystem's root.
    pub names: Vec<Vec<u8>>,
    pub is_directory: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentState {
    pub shmid: i32,
    /// It changes whenever the segment is attached.
    pub last_use: [u64; 3],
}

/// A survey of files that may all go.
pub fn purgeable(evidence: &mut impl Evidence) -> Attempt<Survey> {
    let survey = evidence.survey()?;
    if survey.targets().next().is_none() {
        return Err(Refusal::NoFileLeft.into());
    }
    survey.kept().map_or(Ok(survey), |reason| Err(Refusal::Kept(reason).into()))
}

/// Returns the survey of what it has deleted.
pub fn purge(evidence: &mut impl Evidence, storage: &mut impl Storage) -> Attempt<Survey> {
    let survey = purgeable(evidence)?;
    let plan = plan(&survey, storage)?;
    evidence.check_jobs()?;
    evidence.check_proof()?;
    storage.open_journal(&plan)?;
    let mut hide_and_commit = || {
        plan.tops.iter().try_for_each(|top| storage.hide(top))?;
        // Nobody can reach the files now, so this reading sees every use that they will ever have.
        if purgeable(evidence)?.targets().count() != survey.targets().count() {
            return Err(Refusal::FilesChanged.into());
        }
        evidence.check_jobs()?;
        storage.set_committed(true)
    };
    match hide_and_commit() {
        Ok(()) => finish(&plan, storage).map(|()| survey),
        Err(outcome) => Err(undo(&plan, storage, outcome)),
    }
}

/// Ends a purge whose journal an earlier daemon left.
pub fn recover(plan: &Plan, is_committed: bool, storage: &mut impl Storage) -> Attempt {
    if is_committed {
        finish(plan, storage)
    } else {
        Err(undo(plan, storage, Refusal::CutShort.into()))
    }
}

fn plan(survey: &Survey, storage: &mut impl Storage) -> Attempt<Plan> {
    let mut tops = Vec::new();
    for (made, parent) in survey.tops() {
        let ObjectId::File(id) = made.id else { continue };
        let (names, is_directory) = (made.names.clone(), made.is_directory());
        let top = TopEntry { id, parent: parent.id, names, is_directory };
        tops.push((storage.change_time(&top)?, top));
    }
    // A tmpfs numbers its inodes in order, which tells apart those of one clock tick.
    tops.sort_by_key(|(changed, top)| Reverse((*changed, top.id.inode)));
    let is_segment = |id: &ObjectId| matches!(id, ObjectId::Segment(_));
    let wanted = Vec::from_iter(survey.targets().map(|made| made.id).filter(is_segment));
    let mut segments = if wanted.is_empty() { Vec::new() } else { storage.segments()? };
    segments.retain(|segment| wanted.contains(&ObjectId::Segment(segment.shmid)));
    Ok(Plan { tops: tops.into_iter().map(|(_, top)| top).collect(), segments })
}

/// A segment cannot be hidden. So the segments go first, and only if none has been used meanwhile.
fn finish(plan: &Plan, storage: &mut impl Storage) -> Attempt {
    let mut left = if plan.segments.is_empty() { Vec::new() } else { storage.segments()? };
    left.retain(|now| plan.segments.iter().any(|then| then.shmid == now.shmid));
    let has_begun = left.len() < plan.segments.len();
    if !has_begun && left.iter().any(|now| !plan.segments.contains(now)) {
        return Err(undo(plan, storage, Refusal::FilesChanged.into()));
    }
    for unused in left.iter().filter(|now| plan.segments.contains(now)) {
        storage.remove_segment(unused.shmid)?;
    }
    storage.empty_bins(plan)?;
    storage.remove_bins(plan)?;
    storage.close_journal()
}

/// Puts back what was hidden. Returns the `reason` for that, or else why it failed.
fn undo(plan: &Plan, storage: &mut impl Storage, reason: Outcome) -> Outcome {
    let mut put_back = || {
        storage.set_committed(false)?;
        for top in plan.tops.iter().rev() {
            // Someone is filling that directory anew, and a newer marker must not vouch for it.
            if !storage.put_back(top)? && top.is_directory {
                break;
            }
        }
        let removed = storage.remove_bins(plan);
        storage.close_journal().and(removed)
    };
    put_back().err().unwrap_or(reason)
}
