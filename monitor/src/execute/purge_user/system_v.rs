//! Chooses and removes a user's System V semaphore sets, message queues and segments.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::time::SystemTime;

use crate::domain::action::UserPurge;
use crate::domain::leftovers::{Kept, LeftoverObject, ObjectId};
use crate::domain::outcome::Outcome;
use crate::execute::{Attempt, Readers};
use crate::kernel::ipc::{self, IpcKind, IpcObject};
use crate::observe::user_leftovers::{UserReader, describe_ipc};

fn list() -> Attempt<Vec<IpcObject>> {
    ipc::list().map_err(|error| Outcome::failed("list", "the System V objects", error))
}

/// A program's segments, semaphores and queues work only together, so one that stays keeps them all.
pub fn choose(
    reader: &mut UserReader,
    readers: &Readers,
    purge: &UserPurge,
    unchanged_since: SystemTime,
    kept: &mut Option<Kept>,
) -> Attempt<Vec<IpcObject>> {
    let mut objects = list()?;
    objects.retain(|object| object.uid == purge.user);
    if objects.is_empty() {
        return Ok(objects);
    }
    let since =
        unchanged_since.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    *kept = (reader.rules_of(purge.user).kept)
        .or(objects.iter().any(IpcObject::is_in_use).then_some(Kept::InUse))
        .or(objects.iter().any(|object| object.last_used > since).then_some(Kept::KeepFor));
    if kept.is_some() {
        return Ok(Vec::new());
    }
    if objects.iter().any(|it| it.kind == IpcKind::Segment) && has_shared_segment(readers, purge)? {
        *kept = Some(Kept::Shared);
        objects.clear();
    }
    Ok(objects)
}

/// Whether one job has loaded a segment and another has used it, as an aligner does with a genome.
fn has_shared_segment(readers: &Readers, purge: &UserPurge) -> Attempt<bool> {
    let survey = (readers.leftovers)().and_then(|mut files| files.survey_now(&purge.creators));
    let objects = survey
        .map_err(|error| Outcome::failed("read", "who has used its segments", error))?
        .objects;
    Ok(objects.iter().any(|made| made.is_used_by_others && matches!(made.id, ObjectId::Segment(_))))
}

/// Gives what it has removed. That is nothing if any of the objects has been used or has gone since it was chosen.
pub fn remove(chosen: &[IpcObject]) -> Attempt<Vec<LeftoverObject>> {
    if chosen.is_empty() {
        return Ok(Vec::new());
    }
    let current = HashSet::<_>::from_iter(list()?);
    if !chosen.iter().all(|object| current.contains(object)) {
        return Ok(Vec::new());
    }
    let mut removed = Vec::new();
    for object in chosen {
        match object.remove() {
            Ok(()) => removed.push(describe_ipc(object)),
            // EINVAL says that it has gone.
            Err(error) if error.kind() == ErrorKind::InvalidInput => {}
            Err(error) => return Err(Outcome::failed("remove", describe_ipc(object).name, error)),
        }
    }
    Ok(removed)
}
