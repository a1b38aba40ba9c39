//! Shares the maps between users, so that one user's excess leaves room for the others.
//!
//! Each entry is counted against a share. Whatever gets no room marks its lineage as untraced.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Uids that differ by a multiple of this have the same shares.
const USERS: u32 = 4093;
const SHARES: u32 = Share::FIRST_USER as u32 + 2 * USERS;
/// The length of each array of counts.
pub const COUNTS: u32 = SHARES * (Pool::Tallies as u32 + 1);
/// How many lineages can be marked at once.
pub const MAX_MARKS: u32 = 8192;

/// The index of the daemon's count of overflows. The programs have the one before it.
pub const DAEMON_OVERFLOWS: u32 = 1;

/// A map that is shared.
#[derive(Clone, Copy)]
pub enum Pool {
    Processes,
    Files,
    Tallies,
}

impl Pool {
    pub const COUNT: usize = 3;
}

/// Says that a process, a file or a tally of a lineage got no room.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Mark {
    /// The first [`Pool`] that had none.
    pub pool: u32,
    /// The real uid of the process concerned.
    pub uid: u32,
}

/// Each user has an odd one for their jobs, and an even one for their logins and all else.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Share(u16);

impl Share {
    const ALL_LOGINS: Self = Self(0);
    const ALL_JOBS: Self = Self(1);
    /// This is no share. Its place in the counts has the number of failed inserts.
    pub const FAILURES: Self = Self(2);
    /// The supervisors' own children, which start as root whoever their job's user is.
    pub const SUPERVISORS: Self = Self(3);
    const ROOT: u16 = 4;
    const FIRST_USER: u16 = 6;

    #[inline(always)]
    pub fn new(uid: u32, is_job: bool) -> Self {
        let user = if uid == 0 { Self::ROOT } else { Self::FIRST_USER + 2 * (uid % USERS) as u16 };
        Self(user | u16::from(is_job))
    }

    /// The share for what a process in this share makes. A user's processes stay in that user's share
    /// under other uids, such as a container's subordinate ones.
    #[inline(always)]
    pub fn inherited(self, uid: u32) -> Self {
        if self.0 < Self::FIRST_USER || uid == 0 { Self::new(uid, self.is_job()) } else { self }
    }

    #[inline(always)]
    pub fn for_jobs(self) -> Self {
        Self(self.0 | 1)
    }

    #[inline(always)]
    fn is_job(self) -> bool {
        self.0 & 1 == 1
    }

    /// The sum that this share is a part of.
    #[inline(always)]
    pub fn total(self) -> Self {
        Self(self.0 & 1)
    }

    #[inline(always)]
    pub fn index(self, pool: Pool) -> u32 {
        pool as u32 * SHARES + u32::from(self.0)
    }

    /// A share may grow to twice the room that is left, so some is always left. The last eighth of a map
    /// is for the users whose jobs have little in it, and all logins together get at most a half.
    #[inline(always)]
    pub fn has_room(self, capacity: u32, count: impl Fn(Self) -> i64) -> bool {
        let (own, logins) = (count(self), count(Self::ALL_LOGINS));
        let left = i64::from(capacity - capacity / 8) - count(Self::ALL_JOBS) - logins;
        if self.is_job() {
            own < 2 * left || own <= i64::from(capacity / 256) || self == Self::SUPERVISORS
        } else {
            own < 2 * left.min(i64::from(capacity / 2) - logins)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: u32 = 16_384;

    struct Map([i64; SHARES as usize]);

    impl Map {
        fn new() -> Self {
            Self([0; SHARES as usize])
        }

        /// Adds entries until there is no room, and returns how many that were.
        fn fill(&mut self, share: Share) -> i64 {
            let before = self.0[usize::from(share.0)];
            while self.0[0] + self.0[1] < CAPACITY.into()
                && share.has_room(CAPACITY, |share| self.0[usize::from(share.0)])
            {
                self.0[usize::from(share.0)] += 1;
                self.0[usize::from(share.total().0)] += 1;
            }
            self.0[usize::from(share.0)] - before
        }
    }

    #[test]
    fn thirty_users_who_take_all_that_they_can_leave_room_for_the_next_ones_job() {
        let mut map = Map::new();
        assert_eq!([1000, 1001].map(|uid| map.fill(Share::new(uid, true))), [9558, 3186]);
        for uid in 1002..1030 {
            map.fill(Share::new(uid, false));
            assert!(map.fill(Share::new(uid, true)) > 64);
        }
        assert!(map.fill(Share::new(2000, true)) > 64 && map.fill(Share::SUPERVISORS) > 64);
    }

    #[test]
    fn logins_share_a_half_and_leave_the_rest_to_jobs() {
        let mut map = Map::new();
        assert_eq!([1000, 1001].map(|uid| map.fill(Share::new(uid, false))), [5462, 1820]);
        let others: i64 = (1002..1500).map(|uid| map.fill(Share::new(uid, false))).sum();
        assert_eq!(5462 + 1820 + others, 8192);
        assert_eq!(map.fill(Share::new(1000, true)), 4096);
    }

    #[test]
    fn a_share_is_the_first_users_until_root_takes_over() {
        let (job, login) = (Share::new(1000, true), Share::new(1000, false));
        assert!(Share::SUPERVISORS.inherited(1000) == job && login.for_jobs() == job);
        assert!(Share::new(0, false).inherited(1000) == login);
        assert!(job.inherited(100_000) == job && job.inherited(0) == Share::new(0, true));
        assert!(Share::new(USERS - 1, true).index(Pool::Tallies) == COUNTS - 1);
    }
}
