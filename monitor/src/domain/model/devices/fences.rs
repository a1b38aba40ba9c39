//! What each running job was allocated, going by its fence, and whether it has lost that fence.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::domain::descent::JobInstance;
use crate::domain::devices::{DeviceInventory, DeviceNumber, Fence};
use crate::domain::ids::Time;
use crate::domain::sample::RunNumber;

/// The fence of a job with no task may be half made, until it has stayed the same for this long.
const STEADY_AFTER: Duration = Duration::from_secs(2);

pub struct FencedJob {
    pub instance: JobInstance,
    /// The last reading, and since when each has been the same.
    last: Option<(Fence, Time)>,
    /// The last one that was whole.
    fence: Option<Fence>,
    /// What a whole fence gave the job, and since when. No scheduler adds to that.
    given: Option<(BTreeSet<DeviceNumber>, Time)>,
    /// When a reading last found each device open in the job.
    pub opened: BTreeMap<DeviceNumber, Time>,
    /// Why the job is unfenced, and since when.
    pub lapse: Option<(Lapse, Time)>,
    pub was_user_asked_for: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lapse {
    NoFence,
    /// Its fence now lets it reach these devices too.
    Widened(BTreeSet<DeviceNumber>),
    /// Its fence denies nothing, though another job has these.
    Overlaps(BTreeSet<DeviceNumber>),
}

impl FencedJob {
    pub fn new(instance: JobInstance) -> Self {
        Self {
            instance,
            last: None,
            fence: None,
            given: None,
            opened: BTreeMap::new(),
            lapse: None,
            was_user_asked_for: false,
        }
    }

    /// `None` while it is not known.
    pub fn allocation(&self) -> Option<(&BTreeSet<DeviceNumber>, Time)> {
        let (devices, since) = self.given.as_ref()?;
        (!matches!(self.lapse, Some((Lapse::Overlaps(_), _)))).then_some((devices, *since))
    }

    pub fn has(&self, device: &DeviceNumber) -> bool {
        self.allocation().is_some_and(|(devices, _)| devices.contains(device))
    }

    /// Why its allocation is not known, if a whole reading has left it so.
    pub fn why_unknown(&self) -> Option<&str> {
        match self.fence.as_ref().filter(|_| self.allocation().is_none())? {
            Fence::Unknown(reason) => Some(reason),
            Fence::Absent | Fence::Present { .. } => Some("no fence keeps them from any device"),
        }
    }

    pub fn is_unreadable(&self) -> bool {
        matches!(self.fence, Some(Fence::Unknown(_)))
    }

    pub fn is_settled(&self) -> bool {
        self.fence.is_some() && self.last.as_ref().map(|(fence, _)| fence) == self.fence.as_ref()
    }

    pub fn on_reading(&mut self, fence: Fence, is_whole: bool, now: Time) {
        let since =
            self.last.take().filter(|(last, _)| *last == fence).map_or(now, |(_, since)| since);
        // A reading can fail because the rules are being written.
        if is_whole && !matches!(fence, Fence::Unknown(_)) || now >= since + STEADY_AFTER {
            self.fence = Some(fence.clone());
        }
        self.last = Some((fence, since));
    }
}

/// Works out each job's allocation and lapse from the latest whole readings.
pub fn judge(jobs: &mut BTreeMap<RunNumber, FencedJob>, inventory: &DeviceInventory, now: Time) {
    let mut lapses = BTreeMap::new();
    for (&run, job) in jobs.iter_mut() {
        let (Some(fence), rule) = (&job.fence, inventory.rules.get(&job.instance.job.scheduler))
        else {
            continue;
        };
        let (reached, since) =
            (fence.allocation(rule.map(|rule| &rule.devices)), job.given.as_ref().map(|it| it.1));
        let more =
            reached.as_ref().zip(job.given.as_ref()).map(|(reached, (given, _))| reached - given);
        match (reached, more) {
            (_, Some(more)) if !more.is_empty() && rule.is_some() => {
                _ = lapses.insert(run, Lapse::Widened(more))
            }
            (Some(reached), _) => job.given = Some((reached, since.unwrap_or(now))),
            (None, _) if *fence == Fence::Absent && rule.is_some() => {
                _ = lapses.insert(run, Lapse::NoFence)
            }
            (None, _) => {}
        }
    }
    // On v1 a job with no fence looks like one that was given every device. Only another job tells them apart.
    for (&run, job) in jobs.iter() {
        let scheduler = job.instance.job.scheduler;
        if let Some(fence @ Fence::Present { only_denies: true, .. }) = &job.fence
            && !fence.denies_any()
            && inventory.rules.get(&scheduler).is_some_and(|rule| !rule.are_shared)
        {
            let others = jobs
                .iter()
                .filter(|(other, it)| **other != run && it.instance.job.scheduler == scheduler);
            let taken = BTreeSet::from_iter(
                others.filter_map(|(_, it)| it.given.as_ref()).flat_map(|it| it.0.clone()),
            );
            if !taken.is_empty() {
                lapses.entry(run).or_insert(Lapse::Overlaps(taken));
            }
        }
    }
    for (run, job) in jobs {
        let since = job.lapse.take().map_or(now, |(_, since)| since);
        job.lapse = lapses.remove(run).map(|lapse| (lapse, since));
    }
}
