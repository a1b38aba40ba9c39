//! Records which lineage makes each tmpfs file and System V segment, which others use it, and which
//! lineages change a file that they did not make.

use aya_ebpf::bindings::{BPF_ANY, BPF_F_NO_PREALLOC, BPF_NOEXIST};
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::bpf_get_current_task;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use cgsteward_ebpf::Field;
use cgsteward_ebpf::files::{INITIAL_IPC_NAMESPACE, INODE, Record, SEGMENT, Settings, Tally};
use cgsteward_ebpf::shares::{Pool, Share};

use crate::descent::current_entry;
use crate::kernel::{add, is_tmpfs, member, real_uid, typed_member};
use crate::shares;

/// Stands for a process that has no lineage.
const UNKNOWN: u64 = u64::MAX;
const FMODE_WRITE: u32 = 1 << 1;
const FMODE_CREATED: u32 = 1 << 20;
const S_IFMT: u16 = 0o170_000;
const S_IFREG: u16 = 0o100_000;
const S_IWOTH: u16 = 0o002;

// The loader sets the sizes of these three.
#[map]
static FILES: HashMap<u64, Record> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
/// By lineage. The daemon remembers a lineage's job while its tally says anything.
#[map]
static TALLIES: HashMap<u64, Tally> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
/// From each lineage of a job to that job's first one. The daemon writes it.
#[map]
static FIRST: HashMap<u64, u64> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
static TRACING: Array<Settings> = Array::with_max_entries(1, 0);

/// Whom a record would name for the current task.
#[derive(Clone, Copy)]
struct Actor {
    /// Its job's first lineage, or else its own, or [`UNKNOWN`].
    lineage: u64,
    has_job: bool,
    /// The share that its process is in.
    own_share: Share,
}

impl Actor {
    #[inline(always)]
    fn current() -> Self {
        let entry = current_entry();
        let own = if entry.lineage == 0 { UNKNOWN } else { entry.lineage };
        let first = first_of(own);
        Self { lineage: first.unwrap_or(own), has_job: first.is_some(), own_share: entry.share }
    }

    /// What its records and its tally count against.
    #[inline(always)]
    fn share(self) -> Share {
        let share = self.own_share.inherited(real_uid());
        if self.has_job { share.for_jobs() } else { share }
    }

    #[inline(always)]
    fn is(self, lineage: u64) -> bool {
        lineage == self.lineage || first_of(lineage) == Some(self.lineage)
    }

    /// An administrator's look, a backup and a virus scan are no job's use.
    #[inline(always)]
    fn is_administrator(self) -> bool {
        !self.has_job && is_root()
    }
}

#[inline(always)]
pub fn on_new_inode(inode: u64, directory: u64) {
    let actor = Actor::current();
    if !is_roots(directory)
        && let Some(record) = FILES.get_ptr_mut(directory)
        && !actor.is(maker_of(record))
        && !actor.is_administrator()
    {
        note_use(record, actor);
    }
    if !is_roots(inode) {
        on_create(inode, INODE, actor);
    }
}

#[inline(always)]
pub fn on_open(file: u64) {
    let inode = typed_member(file, Field::FileInode);
    if !is_on_tmpfs(inode) || is_new(file, inode) {
        return;
    }
    on_use(inode);
    // Devices lie on a tmpfs too, and a memfd has no name.
    if typed_member::<u32>(file, Field::FileMode) & FMODE_WRITE != 0
        && typed_member::<u16>(inode, Field::InodeMode) & S_IFMT == S_IFREG
        && typed_member::<u32>(inode, Field::InodeLinks) != 0
        && !is_roots(inode)
        && !is_common_property(inode)
    {
        on_change(inode);
    }
}

#[inline(always)]
pub fn on_follow(link: u64) {
    if is_on_tmpfs(link) {
        on_use(link);
    }
}

#[inline(always)]
pub fn on_unlink(dentry: u64) {
    let inode = typed_member(dentry, Field::DentryInode);
    if inode != 0 && is_on_tmpfs(inode) {
        on_use(inode);
        on_change(inode);
    }
}

/// Takes a name that is about to be renamed, linked or replaced. Whoever does that means to keep the
/// file, so it counts as a use even when root does it.
#[inline(always)]
pub fn on_new_name(dentry: u64) -> Option<()> {
    let inode = typed_member(dentry, Field::DentryInode);
    if inode == 0 || !is_on_tmpfs(inode) {
        return None;
    }
    on_change(inode);
    let (record, actor) = (FILES.get_ptr_mut(inode)?, Actor::current());
    // While no daemon runs, its pid can go to a user's process.
    let is_purge =
        is_root() && bpf_get_current_pid_tgid() >> 32 == u64::from(TRACING.get(0)?.daemon);
    if !is_purge && !actor.is(maker_of(record)) {
        note_use(record, actor);
    }
    Some(())
}

/// In another IPC namespace the same shmid is another segment, which goes with that namespace.
#[inline(always)]
pub fn on_new_segment(segment: u64) {
    // SAFETY: this helper takes no argument and cannot fail.
    let task = unsafe { bpf_get_current_task() };
    let namespace = member(task, Field::TaskNamespaces)
        .and_then(|all| member(member(all, Field::NamespacesIpc)?, Field::IpcNumber));
    if namespace == Some(INITIAL_IPC_NAMESPACE) {
        on_create(segment, SEGMENT, Actor::current());
    }
}

#[inline(always)]
pub fn is_on_tmpfs(inode: u64) -> bool {
    is_tmpfs(typed_member(typed_member(inode, Field::InodeSuperblock), Field::SuperblockMagic))
}

#[inline(always)]
fn is_roots(inode: u64) -> bool {
    typed_member::<u32>(inode, Field::InodeOwner) == 0
}

/// Libraries such as ROCm SMI keep a lock in a file that the first user makes for all. Nothing that
/// another user's job makes takes its place.
#[inline(always)]
fn is_common_property(inode: u64) -> bool {
    typed_member::<u16>(inode, Field::InodeMode) & S_IWOTH != 0
        && typed_member::<u32>(inode, Field::InodeOwner) != real_uid()
}

#[inline(always)]
fn is_root() -> bool {
    real_uid() == 0
}

/// Whether this very open has made it. BTF does not give the flag's value, so the blocks vouch too.
#[inline(always)]
fn is_new(file: u64, inode: u64) -> bool {
    typed_member::<u32>(file, Field::FileMode) & FMODE_CREATED != 0
        && typed_member::<u64>(inode, Field::InodeBlocks) == 0
}

/// An overlay works in its upper directory with credentials of its own. Its mount's options would
/// not do, since they give that directory's path as it was before the root was switched.
#[inline(always)]
fn is_stacked() -> bool {
    // SAFETY: this helper takes no argument and cannot fail.
    let task = unsafe { bpf_get_current_task() };
    let credentials = |field| member::<u64>(task, field).unwrap_or_default();
    credentials(Field::TaskCredentials) != credentials(Field::TaskRealCredentials)
}

#[inline(always)]
fn on_create(address: u64, kind: u32, actor: Actor) -> Option<()> {
    let maker = actor.lineage;
    if maker == UNKNOWN {
        return None;
    }
    let (settings, tally, share) = (TRACING.get(0)?, tally_of(actor)?, actor.share());
    let record = Record { maker, user: 0, uses: 0, kind, is_stacked: is_stacked().into(), share };
    if tally.made < settings.quota.into()
        && shares::has_room(Pool::Files, share)
        && FILES.insert(address, record, BPF_ANY.into()).is_ok()
    {
        add(&raw mut tally.made, 1);
        shares::count(Pool::Files, share, 1);
    } else {
        shares::note_failure(Pool::Files, maker, real_uid());
    }
    Some(())
}

#[inline(always)]
pub fn on_use(address: u64) -> Option<()> {
    let (record, actor) = (FILES.get_ptr_mut(address)?, Actor::current());
    if !actor.is(maker_of(record)) && !actor.is_administrator() {
        note_use(record, actor);
    }
    Some(())
}

/// A task can open its job's file before the daemon has learnt which job the task is in. So the
/// first stranger is only noted, for the daemon to judge.
#[inline(always)]
fn note_use(record: *mut Record, actor: Actor) -> Option<()> {
    // SAFETY: the slot is valid until the program returns, and any bytes make a record.
    let record = unsafe { &mut *record };
    if actor.is(record.user) {
        return None;
    }
    // Two that come at once both count, though one name is lost.
    add((&raw mut record.uses).cast(), 1);
    if record.user == 0 {
        record.user = actor.lineage;
        add(&raw mut tally_of(actor)?.used, 1);
    }
    Some(())
}

/// What the task makes may take the place of this file, as with `sed -i` and `gzip`. A supervisor's
/// work on its spool files is not the job's.
#[inline(always)]
fn on_change(inode: u64) -> Option<()> {
    if is_root() {
        return None;
    }
    let (actor, maker) = (Actor::current(), FILES.get_ptr_mut(inode).map_or(UNKNOWN, maker_of));
    if actor.lineage == UNKNOWN || actor.is(maker) {
        return None;
    }
    let tally = tally_of(actor)?;
    if maker != UNKNOWN && tally.changed_maker == 0 {
        tally.changed_maker = maker;
    } else if tally.changed_maker != maker {
        tally.changed_older = 1;
    }
    Some(())
}

#[inline(always)]
pub fn on_free(address: u64) -> Option<()> {
    // SAFETY: the slot is valid, and any bytes make a record.
    let Record { maker, user, uses, share, .. } = unsafe { FILES.get_ptr(address)?.read() };
    let tally = existing_tally(maker);
    let job_of = |lineage| first_of(lineage).unwrap_or(lineage);
    if let Some(tally) = tally {
        // An editor uses a file and then replaces it, and the rest of the job's files must still stay.
        if uses > 1 || uses == 1 && job_of(user) != job_of(maker) {
            tally.was_shared = 1;
        }
        add(&raw mut tally.made, -1);
    }
    FILES.remove(address).ok()?;
    shares::count(Pool::Files, share, -1);
    if uses > 0 {
        add(&raw mut existing_tally(user)?.used, -1);
    }
    Some(())
}

#[inline(always)]
fn maker_of(record: *mut Record) -> u64 {
    // SAFETY: each caller has it from the map, where it is valid until the program returns.
    unsafe { (*record).maker }
}

#[inline(always)]
fn first_of(lineage: u64) -> Option<u64> {
    // SAFETY: the slot is valid until the program returns.
    FIRST.get_ptr(lineage).map(|first| unsafe { first.read() })
}

#[inline(always)]
fn existing_tally(lineage: u64) -> Option<&'static mut Tally> {
    // SAFETY: the slot is valid until the program returns, and any bytes make a tally.
    TALLIES.get_ptr_mut(lineage).map(|tally| unsafe { &mut *tally })
}

#[inline(always)]
fn tally_of(actor: Actor) -> Option<&'static mut Tally> {
    if let Some(tally) = existing_tally(actor.lineage) {
        return Some(tally);
    }
    let share = actor.share();
    let new = Tally { share, ..Tally::default() };
    if shares::has_room(Pool::Tallies, share)
        && TALLIES.insert(actor.lineage, new, BPF_NOEXIST.into()).is_ok()
    {
        shares::count(Pool::Tallies, share, 1);
    }
    // If that failed, another CPU may have come first.
    let tally = existing_tally(actor.lineage);
    if tally.is_none() {
        shares::note_failure(Pool::Tallies, actor.lineage, real_uid());
    }
    tally
}
