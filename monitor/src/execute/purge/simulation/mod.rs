//! Runs the real judgement and the real order of a purge against a simulated tmpfs. Jobs and logins
//! work on it at random, also in the middle of a purge, and the daemon crashes between any two steps.

mod tmpfs;

use std::cell::{RefCell, RefMut};
use std::collections::BTreeSet;

use proptest::prelude::*;

use self::tmpfs::{Actor, BIN, Object, ROOT, Tmpfs};
use super::protocol::{self, Evidence, Plan, SegmentState, Storage, TopEntry};
use crate::domain::ids::Uid;
use crate::domain::leftovers::{Kept, ObjectKind, Survey};
use crate::domain::outcome::{Outcome, PossibleJob, Refusal};
use crate::execute::Attempt;
use crate::testing::seeded;

/// Jobs 0 and 1 are one user's, and so is the login.
const JOBS: usize = 3;

/// Each index picks among the names or the directories that are in sight.
#[derive(Clone, Copy, Debug)]
enum Work {
    Make(ObjectKind, usize, u8),
    Read(usize),
    Write(usize),
    /// It becomes a working directory, which no probe sees.
    Hold(usize),
    Attach(usize),
    Rename(usize, usize, u8),
    Link(usize, usize, u8),
    Delete(usize),
}

#[derive(Clone, Debug)]
enum Step {
    /// A job that has not ended runs from its first work on.
    Work(Actor, Work),
    End(usize),
    Restart,
    Purge(usize, Mishaps),
}

#[derive(Clone, Debug, Default)]
struct Mishaps {
    /// Work that comes just before the purge's step with that number.
    work: Vec<(usize, Actor, Work)>,
    /// How many steps the daemon lives for, and then each of its successors.
    crashes: Vec<usize>,
}

fn work() -> impl Strategy<Value = Work> {
    let (index, name) = (|| 0..16_usize, || 0..12_u8);
    let kind = prop_oneof![
        4 => Just(ObjectKind::Tmpfs),
        2 => Just(ObjectKind::Directory),
        1 => Just(ObjectKind::Sysv),
    ];
    prop_oneof![
        12 => (kind, index(), name()).prop_map(|(kind, at, name)| Work::Make(kind, at, name)),
        2 => index().prop_map(Work::Read),
        1 => index().prop_map(Work::Write),
        1 => index().prop_map(Work::Hold),
        1 => index().prop_map(Work::Attach),
        2 => (index(), index(), name()).prop_map(|(from, to, name)| Work::Rename(from, to, name)),
        1 => (index(), index(), name()).prop_map(|(from, to, name)| Work::Link(from, to, name)),
        1 => index().prop_map(Work::Delete),
    ]
}

/// One job's work, with a little of others', and then its end and attempts to purge it.
fn episode(job: usize) -> impl Strategy<Value = Vec<Step>> {
    use prop::collection::vec;
    let anyone = || prop::option::of(0..JOBS);
    let step = prop_oneof![
        20 => work().prop_map(move |work| Step::Work(Some(job), work)),
        2 => work().prop_map(|work| Step::Work(None, work)),
        1 => (anyone(), work()).prop_map(|(actor, work)| Step::Work(actor, work)),
        1 => Just(Step::Restart),
    ];
    let mishaps = (vec((0..16_usize, anyone(), work()), 0..3), vec(0..24_usize, 0..3));
    let purge = (0..=job, mishaps)
        .prop_map(|(job, (work, crashes))| Step::Purge(job, Mishaps { work, crashes }));
    (vec(step, 0..10), vec(purge, 1..3))
        .prop_map(move |(work, purges)| [work, vec![Step::End(job)], purges].concat())
}

fn user(actor: Actor) -> Uid {
    Uid(if actor == Some(2) { 1001 } else { 1000 })
}

#[derive(Default)]
struct World {
    tmpfs: Tmpfs,
    running: BTreeSet<usize>,
    ended: BTreeSet<usize>,
    /// The jobs that were running when a daemon started.
    incomplete: BTreeSet<usize>,
    journal: Option<(Plan, bool)>,
    has_full_bin: bool,
    purge: Purge,
}

/// What is known of the purge under way.
#[derive(Default)]
struct Purge {
    job: usize,
    mishaps: Mishaps,
    steps: usize,
    /// `None` if the daemon does not crash.
    steps_left: Option<usize>,
    has_removed_segment: bool,
    /// A job of the same user ran while some of the files were in sight.
    had_witness: bool,
    has_collided: bool,
    deleted: BTreeSet<u64>,
}

fn pick<T: Copy>(all: &[T], index: usize) -> Option<T> {
    all.get(index.checked_rem(all.len())?).copied()
}

impl World {
    fn work(&mut self, actor: Actor, work: Work) -> Option<()> {
        if actor.is_some_and(|job| self.ended.contains(&job)) {
            return None;
        }
        self.running.extend(actor);
        let tmpfs = &mut self.tmpfs;
        let (names, directories) = (tmpfs.below(ROOT), tmpfs.directories());
        let inodes = Vec::from_iter(names.iter().map(|name| tmpfs.names[name]));
        let is_file = |inode: u64| !directories.contains(&inode);
        match work {
            Work::Make(kind, at, name) => {
                tmpfs.make(actor, user(actor), kind, (pick(&directories, at)?, name));
            }
            Work::Read(index) => tmpfs.note_use(actor, pick(&inodes, index)?),
            Work::Write(index) => tmpfs.note_change(actor, pick(&inodes, index)?),
            Work::Hold(index) => tmpfs.objects.get_mut(&pick(&inodes, index)?)?.holders += 1,
            // Segments cannot be hidden, so nothing can keep them together once the first has gone.
            Work::Attach(_) if self.purge.has_removed_segment => {}
            Work::Attach(index) => {
                let segment = pick(&tmpfs.segments(), index)?;
                tmpfs.note_use(actor, segment);
                tmpfs.objects.get_mut(&segment)?.changed = tmpfs.tick();
            }
            Work::Rename(from, to, name) | Work::Link(from, to, name) => {
                let (from, inode) = (pick(&names, from)?, pick(&inodes, from)?);
                let to = (pick(&directories, to)?, name);
                let replaced = tmpfs.names.get(&to).copied();
                let is_loop =
                    to.0 == inode || tmpfs.below(inode).iter().any(|it| tmpfs.names[it] == to.0);
                let is_allowed = match (work, replaced) {
                    (Work::Link(..), _) => is_file(inode) && replaced.is_none(),
                    (_, Some(old)) => is_file(inode) && is_file(old) && old != inode,
                    (_, None) => !is_loop,
                };
                is_allowed.then_some(())?;
                [inode].into_iter().chain(replaced).for_each(|it| tmpfs.note_change(actor, it));
                tmpfs.unlink(to);
                tmpfs.names.insert(to, inode);
                tmpfs.objects.get_mut(&inode)?.changed = tmpfs.tick();
                if let Work::Rename(..) = work {
                    tmpfs.names.remove(&from);
                }
            }
            Work::Delete(index) => {
                let inode = pick(&inodes, index).filter(|&it| tmpfs.below(it).is_empty())?;
                tmpfs.note_change(actor, inode);
                tmpfs.unlink(pick(&names, index)?);
            }
        }
        Some(())
    }

    fn restart(&mut self) {
        self.tmpfs.forget_records();
        self.incomplete.extend(self.running.iter().copied());
    }

    fn user_has_job(&self) -> bool {
        self.running.iter().any(|&job| user(Some(job)) == user(Some(self.purge.job)))
    }

    fn made_by(&self, job: usize) -> Vec<u64> {
        let made = self.tmpfs.objects.iter().filter(|(_, object)| object.creator == Some(job));
        made.map(|(&inode, _)| inode).collect()
    }

    /// The first half of the property: nothing goes that anyone else made or used.
    fn note_deleted(&mut self, (inode, object): (u64, Object)) {
        assert_eq!(object.creator, Some(self.purge.job), "another made it");
        assert!(!object.is_used_by_others && object.holders == 0, "another used it");
        assert!(!self.purge.had_witness, "a job of the user's may have seen it");
        self.purge.deleted.insert(inode);
    }
}

struct Daemon<'w>(&'w RefCell<World>);

impl Daemon<'_> {
    /// Lets others work first. A daemon that has crashed does nothing more.
    fn step(&self) -> Attempt<RefMut<'_, World>> {
        let mut world = self.0.borrow_mut();
        let number = world.purge.steps;
        world.purge.steps += 1;
        for (_, actor, work) in world.purge.mishaps.work.clone().iter().filter(|it| it.0 == number)
        {
            world.work(*actor, *work);
        }
        match &mut world.purge.steps_left {
            Some(0) => return Err(Outcome::failed("run", "the daemon", "it has crashed")),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(world)
    }
}

impl Evidence for Daemon<'_> {
    fn survey(&mut self) -> Attempt<Survey> {
        let world = self.step()?;
        let job = world.purge.job;
        let unseen = world.incomplete.contains(&job).then_some(Kept::Incomplete);
        Ok(Survey { user: Some(user(Some(job))), unseen, ..world.tmpfs.survey(job) })
    }

    fn check_jobs(&mut self) -> Attempt {
        if self.step()?.user_has_job() {
            Err(Refusal::from(PossibleJob::Listed).into())
        } else {
            Ok(())
        }
    }

    fn check_proof(&self) -> Attempt {
        self.step().map(drop)
    }
}

fn name_of(top: &TopEntry) -> u8 {
    top.names[0][0]
}

impl Storage for Daemon<'_> {
    fn change_time(&mut self, top: &TopEntry) -> Attempt<(i64, u64)> {
        let world = self.step()?;
        Ok((0, world.tmpfs.objects.get(&top.id.inode).ok_or(Refusal::FilesChanged)?.changed))
    }

    fn segments(&mut self) -> Attempt<Vec<SegmentState>> {
        let tmpfs = &self.step()?.tmpfs;
        let state = |inode: u64| SegmentState {
            shmid: inode.try_into().unwrap(),
            last_use: [tmpfs.objects[&inode].changed; 3],
        };
        Ok(tmpfs.segments().into_iter().map(state).collect())
    }

    fn open_journal(&mut self, plan: &Plan) -> Attempt {
        self.step()?.journal = Some((plan.clone(), false));
        Ok(())
    }

    fn set_committed(&mut self, is_committed: bool) -> Attempt {
        self.step()?.journal.as_mut().unwrap().1 = is_committed;
        Ok(())
    }

    fn close_journal(&mut self) -> Attempt {
        self.step()?.journal = None;
        Ok(())
    }

    fn hide(&mut self, top: &TopEntry) -> Attempt {
        let mut world = self.step()?;
        world.purge.had_witness |= world.user_has_job();
        let (names, from) = (&mut world.tmpfs.names, (top.parent.inode, name_of(top)));
        if names.get(&from) != Some(&top.id.inode) || names.contains_key(&(BIN, from.1)) {
            return Err(Refusal::FilesChanged.into());
        }
        names.remove(&from);
        names.insert((BIN, from.1), top.id.inode);
        Ok(())
    }

    fn put_back(&mut self, top: &TopEntry) -> Attempt<bool> {
        let mut world = self.step()?;
        let (hidden, place) = ((BIN, name_of(top)), (top.parent.inode, name_of(top)));
        let Some(&inode) = world.tmpfs.names.get(&hidden) else { return Ok(true) };
        if world.tmpfs.names.contains_key(&place) {
            world.purge.has_collided = true;
            return Ok(false);
        }
        world.tmpfs.names.remove(&hidden);
        world.tmpfs.names.insert(place, inode);
        Ok(true)
    }

    fn remove_segment(&mut self, shmid: i32) -> Attempt {
        // No call removes a segment only if it is unused, so no work comes between the look and this.
        self.0.borrow_mut().purge.mishaps.work.retain(|it| !matches!(it.2, Work::Attach(_)));
        let mut world = self.step()?;
        world.purge.has_removed_segment = true;
        let segment = world.tmpfs.objects.remove_entry(&shmid.try_into().unwrap()).unwrap();
        world.note_deleted(segment);
        Ok(())
    }

    fn empty_bins(&mut self, _: &Plan) -> Attempt {
        loop {
            let mut world = self.step()?;
            let Some(name) = world.tmpfs.below(BIN).pop() else { return Ok(()) };
            world.tmpfs.unlink(name).into_iter().for_each(|gone| world.note_deleted(gone));
        }
    }

    fn remove_bins(&mut self, _: &Plan) -> Attempt {
        self.step().map(drop)
    }
}

/// Runs a purge to its end, through as many daemons as that takes.
fn purge(world: &RefCell<World>, job: usize, mishaps: Mishaps) {
    let mut lives = mishaps.crashes.clone().into_iter();
    world.borrow_mut().purge = Purge { job, mishaps, steps_left: lives.next(), ..Purge::default() };
    protocol::purge(&mut Daemon(world), &mut Daemon(world)).ok();
    while world.borrow().purge.steps_left == Some(0) {
        let mut state = world.borrow_mut();
        state.restart();
        state.purge.steps_left = lives.next();
        let journal = state.journal.clone();
        drop(state);
        if let Some((plan, is_committed)) = journal {
            protocol::recover(&plan, is_committed, &mut Daemon(world)).ok();
        }
    }

    // The second half of the property: all that the job made is there, or all of it has gone.
    let mut world = world.borrow_mut();
    let (left, purge) = (world.made_by(job), std::mem::take(&mut world.purge));
    assert!(world.journal.is_none());
    assert!(purge.deleted.is_empty() || left.is_empty(), "{left:?} stay, and others have gone");
    if purge.has_collided {
        // What could not be put back is kept. The simulation has only one bin, so it purges no more.
        world.has_full_bin = true;
    } else {
        assert!(left.iter().all(|&inode| world.tmpfs.is_visible(inode)), "some are out of sight");
    }
}

fn after(story: impl IntoIterator<Item = Step>) -> World {
    let world = RefCell::new(World::default());
    for step in story {
        match step {
            Step::Work(actor, work) => drop(world.borrow_mut().work(actor, work)),
            Step::End(job) => {
                world.borrow_mut().running.remove(&job);
                world.borrow_mut().ended.insert(job);
            }
            Step::Restart => world.borrow_mut().restart(),
            Step::Purge(..) if world.borrow().has_full_bin => {}
            Step::Purge(job, mishaps) => purge(&world, job, mishaps),
        }
    }
    world.into_inner()
}

proptest! {
    #![proptest_config(seeded(20_000))]

    #[test]
    fn what_a_job_made_is_all_there_or_all_gone_and_nothing_of_anothers_goes(
        episodes in [episode(0), episode(1), episode(2)],
    ) {
        after(episodes.concat());
    }
}

/// Job 0 stages a directory with a part in it, a segment and a marker, and is purged.
fn staged_and_purged(mishaps: Mishaps) -> World {
    let made = [
        Work::Make(ObjectKind::Directory, 0, 0),
        Work::Make(ObjectKind::Tmpfs, 2, 0),
        Work::Make(ObjectKind::Sysv, 0, 0),
        Work::Make(ObjectKind::Tmpfs, 0, 1),
    ];
    let made = made.map(|work| Step::Work(Some(0), work));
    after(made.into_iter().chain([Step::End(0), Step::Purge(0, mishaps)]))
}

/// For a mishap at each of a purge's steps in turn, how many of the job's four things stay.
fn staying(mishap: impl Fn(usize) -> Mishaps) -> String {
    (0..14).map(|step| staged_and_purged(mishap(step)).made_by(0).len().to_string()).collect()
}

#[test]
fn a_purge_is_undone_after_a_crash_before_its_commit_and_finished_after_a_later_one() {
    let crash = |step| Mishaps { crashes: vec![step], ..Mishaps::default() };
    assert_eq!(staying(crash), "44444444444400");
}

#[test]
fn a_job_that_arrives_or_a_login_that_reads_while_the_files_are_hidden_gets_them_back() {
    let at = |actor, work| move |step| Mishaps { work: vec![(step, actor, work)], crashes: vec![] };
    assert_eq!(staying(at(Some(1), Work::Make(ObjectKind::Tmpfs, 0, 9))), "44444444444000");
    assert_eq!(staying(at(None, Work::Read(1))), "44444444400000");
    assert_eq!(staying(at(None, Work::Attach(0))), "44444444444440");
}

#[test]
fn the_marker_goes_first_and_does_not_return_to_a_directory_that_is_being_filled_anew() {
    let refill = Work::Make(ObjectKind::Directory, 0, 0);
    let world = staged_and_purged(Mishaps { work: vec![(9, Some(1), refill)], crashes: vec![] });
    assert_eq!((world.tmpfs.below(ROOT), world.made_by(0).len()), (vec![(ROOT, 0)], 4));
}
