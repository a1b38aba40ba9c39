//! Asks NSS, which has no timeout and no way to cancel a lookup. Nothing else of ours calls it.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use nix::errno::Errno;
use nix::unistd::{self, Group, User};

use crate::domain::ids::{Time, Uid};
use crate::kernel::bounded::{Bounded, Hung};
use crate::kernel::now;

/// Names come from the config, and much is spared while one is unknown, so they get more time.
static BY_NAME: Bounded = Bounded::occasional(Duration::from_secs(5));
static BY_UID: Bounded = Bounded::new(Duration::from_secs(1));

/// How long an answer that came too late is given to those who ask again. Without that, a directory
/// that is always slow would never be heard.
const LATE_ANSWER_LIFETIME: Duration = Duration::from_mins(1);

/// The lookups that were given up. Each is not made again while it goes on.
static LATE: Mutex<BTreeMap<Question, Arc<OnceLock<TimedAnswer>>>> = Mutex::new(BTreeMap::new());

type Answer = Result<Record, LookupFailure>;
type TimedAnswer = (Time, Answer);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Question {
    User(Uid),
    UserWithGroups(Uid),
    UserNamed(String),
    GroupNamed(String),
}

/// A user or a group.
#[derive(Clone, Debug)]
pub struct Record {
    pub name: String,
    pub id: u32,
    /// This is empty for a group.
    pub home: PathBuf,
    /// This is empty unless the groups were asked for.
    pub groups: Vec<u32>,
}

/// Why a name has no current uid or gid, or a uid no name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LookupFailure {
    NotAskedYet,
    NotFound,
    Unanswered(String),
}

pub fn ask(question: Question) -> Answer {
    if let Some(answer) = late_answer(&question) {
        return answer;
    }
    let source = match question {
        Question::User(_) | Question::UserWithGroups(_) => &BY_UID,
        Question::UserNamed(_) | Question::GroupNamed(_) => &BY_NAME,
    };
    let slot = Arc::new(OnceLock::new());
    let (asked, filled) = (question.clone(), slot.clone());
    let answer = source.call(move || {
        let answer = ask_nss(asked);
        filled.get_or_init(|| (now(), answer.clone()));
        Ok(answer)
    });
    answer.unwrap_or_else(|error| {
        LATE.lock().unwrap_or_else(PoisonError::into_inner).insert(question, slot);
        Err(LookupFailure::Unanswered(error.to_string()))
    })
}

fn late_answer(question: &Question) -> Option<Answer> {
    let mut late = LATE.lock().unwrap_or_else(PoisonError::into_inner);
    late.retain(|_, slot| match slot.get() {
        Some((time, answer)) => answer.is_ok() && now().since(*time) < LATE_ANSWER_LIFETIME,
        // The lookup's thread has the other reference.
        None => Arc::strong_count(slot) > 1,
    });
    Some(match late.get(question)?.get() {
        Some((_, answer)) => answer.clone(),
        None => Err(LookupFailure::Unanswered(Hung.to_string())),
    })
}

fn ask_nss(question: Question) -> Answer {
    let record = |name, id| Record { name, id, home: PathBuf::new(), groups: Vec::new() };
    let of_user = |user: User| Record { home: user.dir, ..record(user.name, user.uid.into()) };
    match question {
        Question::User(uid) => found(User::from_uid(uid.0.into())).map(of_user),
        Question::UserNamed(name) => found(User::from_name(&name)).map(of_user),
        Question::GroupNamed(name) => {
            found(Group::from_name(&name)).map(|group| record(group.name, group.gid.into()))
        }
        Question::UserWithGroups(uid) => {
            let user = found(User::from_uid(uid.0.into()))?;
            let name = CString::new(user.name.as_str()).map_err(|_| LookupFailure::NotFound)?;
            let groups = found(unistd::getgrouplist(&name, user.gid).map(Some))?;
            Ok(Record { groups: groups.into_iter().map(u32::from).collect(), ..of_user(user) })
        }
    }
}

fn found<T>(result: nix::Result<Option<T>>) -> Result<T, LookupFailure> {
    match result {
        Ok(Some(found)) => Ok(found),
        // getpwnam(3) lists these errors as ways to say that there is no such entry.
        Ok(None) | Err(Errno::ENOENT | Errno::ESRCH | Errno::EBADF | Errno::EPERM) => {
            Err(LookupFailure::NotFound)
        }
        Err(error) => Err(LookupFailure::Unanswered(error.desc().to_owned())),
    }
}
