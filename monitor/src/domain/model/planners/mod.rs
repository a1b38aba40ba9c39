//! Decides what to do next, and when. There is a planner for each repair and each kind of reading.
//!
//! Each has one task under way at a time, so that a long scan, a hung controller or a job that will
//! not die holds up nothing else. Huge jobs are inspected and removed in tasks of their own.

mod census;
mod controller;
mod escaped;
mod history;
mod inspect;
mod instances;
mod kill;
mod leftovers;
mod locks;
mod orphans;
mod outside;
mod pacing;
mod placement;
mod processes;
mod purge;
mod queue;
mod reattach;
mod reclaim;
mod remove;
mod scan;
mod settings;
mod stuck;
mod usage;
mod users;

pub use self::census::CensusPlanner;
pub use self::escaped::EscapedTask;
pub use self::history::DetailsPlanner;
pub use self::inspect::InspectionQueue;
pub use self::placement::{PlacementPlanner, PlacementQueue};
pub use self::reclaim::ReclaimPlanner;
pub use self::stuck::{BlockedProcesses, StuckPlanner};
pub use self::users::UserQuestion;
use super::node::NodeState;
use super::{Policy, Task};
use crate::domain::ids::Time;

/// A command that makes one pass gives up on a job after this many, about 8 s in all.
const MAX_RETRIES: u32 = 5;

pub trait Planner {
    /// When it next has work. `None` if it has none, or is waiting for a result.
    fn due(&self, node: &NodeState, now: Time) -> Option<Time>;

    /// Called only when it is due. It must then start a task or move its deadline.
    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task>;

    /// Called after the policy has changed.
    fn reconfigure(&mut self, _node: &mut NodeState, _now: Time) {}
}

pub struct Planners {
    pub scan: scan::ScanPlanner,
    pub inspect: inspect::InspectPlanner,
    pub inspect_huge: inspect::HugeInspectPlanner,
    pub remove: remove::RemovePlanner,
    pub kill: kill::KillPlanner,
    pub controller: controller::ControllerPlanner,
    pub placement: PlacementPlanner,
    pub reattach: reattach::ReattachPlanner,
    pub settings: settings::SettingsPlanner,
    pub census: CensusPlanner,
    pub reclaim: ReclaimPlanner,
    pub usage: usage::UsagePlanner,
    pub stuck: StuckPlanner,
    pub escaped: escaped::EscapedPlanner,
    pub processes: processes::ProcessPlanner,
    pub orphans: orphans::OrphanPlanner,
    pub outside: outside::OutsidePlanner,
    pub leftovers: leftovers::LeftoversPlanner,
    pub purge: purge::PurgePlanner,
    pub details: DetailsPlanner,
    pub history: history::HistoryPlanner,
}

impl Planners {
    pub fn new(policy: &Policy, now: Time) -> Self {
        Self {
            scan: scan::ScanPlanner::new(now),
            inspect: inspect::InspectPlanner::new(now),
            inspect_huge: inspect::HugeInspectPlanner::default(),
            remove: remove::RemovePlanner::new(policy),
            kill: kill::KillPlanner::new(policy),
            controller: controller::ControllerPlanner::default(),
            placement: PlacementPlanner::new(now),
            reattach: reattach::ReattachPlanner::new(policy),
            settings: settings::SettingsPlanner::new(policy, now),
            census: CensusPlanner::new(policy, now),
            reclaim: ReclaimPlanner::new(policy),
            usage: usage::UsagePlanner::new(now),
            stuck: StuckPlanner::new(policy, now),
            escaped: escaped::EscapedPlanner::default(),
            processes: processes::ProcessPlanner::new(now),
            orphans: orphans::OrphanPlanner::new(policy),
            outside: outside::OutsidePlanner::new(policy),
            leftovers: leftovers::LeftoversPlanner::new(now),
            purge: purge::PurgePlanner::new(policy),
            details: DetailsPlanner::default(),
            history: history::HistoryPlanner::new(now),
        }
    }

    /// The pattern has no `..`, so a planner cannot be left out.
    pub fn all(&mut self) -> [&mut dyn Planner; 21] {
        let Self {
            scan,
            inspect,
            inspect_huge,
            remove,
            kill,
            controller,
            placement,
            reattach,
            settings,
            census,
            reclaim,
            usage,
            stuck,
            escaped,
            processes,
            orphans,
            outside,
            leftovers,
            purge,
            details,
            history,
        } = self;
        [
            scan,
            inspect,
            inspect_huge,
            remove,
            kill,
            controller,
            placement,
            reattach,
            settings,
            census,
            reclaim,
            usage,
            stuck,
            escaped,
            processes,
            orphans,
            outside,
            leftovers,
            purge,
            details,
            history,
        ]
    }
}
