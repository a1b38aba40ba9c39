//! What the model asks to have done, and what it is told.

use crate::domain::action::{Action, Subject};
use crate::domain::checks::{CheckInput, CheckResults};
use crate::domain::controller::{ControllerAnswer, ControllerQuery, UsersAnswer};
use crate::domain::descent::{DescentEvent, DescentRecord, JobInstance, RestoredDescent};
use crate::domain::event::{Event, FailedMkdir, FinalUsage};
use crate::domain::evidence::{Blocked, InspectTarget, Inspection, JobSnapshot, Process, Scan};
use crate::domain::history::{Entry, JobDetails, When};
use crate::domain::ids::ProcessId;
use crate::domain::job::JobKey;
use crate::domain::leftovers::{FileCreator, LeftoverSummary};
use crate::domain::memory::{KernelCount, MemcgReading};
use crate::domain::outcome::ActionResult;
use crate::domain::placement::{PlacementQuery, PlacementReport};
use crate::domain::processes::ProcessTable;
use crate::domain::report::Finding;
use crate::domain::roots::CgroupRef;
use crate::domain::supervisors::Supervisors;
use crate::domain::usage::Measurement;

#[derive(Debug)]
pub enum Task {
    Scan {
        /// Whether to keep each leak's descendants. A daemon has no memory to spare for them.
        keeps_descendants: bool,
    },
    Inspect(Vec<InspectTarget>),
    InspectHuge(InspectTarget),
    /// Read the supervisors, since one can die without any cgroup event.
    ReadSupervisors,
    AskController(ControllerQuery),
    Remove(Vec<Action>),
    Kill(Action),
    /// Check the settings of the node and its schedulers.
    CheckSettings(CheckInput),
    CheckPlacement(Vec<PlacementQuery>),
    Reattach(Action),
    ReadMemory {
        census: bool,
        bases: Vec<CgroupRef>,
    },
    /// Take only the kernel's own count of them.
    CountMemory,
    Reclaim(Action),
    Measure(Vec<Subject>),
    FindBlocked(Vec<Subject>),
    FindEscaped(Vec<ProcessId>),
    ReadProcesses,
    RecordDescent(DescentRecord),
    AskAboutOrphans(ControllerQuery),
    AskAboutUsers,
    /// Kill processes that are in no job's cgroups.
    KillProcesses(Action),
    ReadLeftovers(Vec<(JobInstance, FileCreator)>),
    AskAboutLeftovers(ControllerQuery),
    Purge(Action),
    ReadDetails(Vec<Subject>),
    WriteHistory(Vec<(When, Entry)>),
}

#[derive(Debug)]
pub enum Input {
    Event(Event),
    /// Comes after every event that preceded the loss.
    EventsLost,
    /// A hierarchy has been mounted or unmounted.
    Remounted,
    Scanned(Result<Scan, String>),
    Inspected(Inspection),
    HugeInspected(Vec<JobSnapshot>),
    Supervisors(Supervisors),
    ControllerAnswered(ControllerAnswer),
    /// Something has changed about a job that no cgroup event shows.
    JobChanged(JobKey),
    SettingsChecked(CheckResults),
    PlacementChecked(Vec<PlacementReport>),
    Memory(Result<MemcgReading, String>),
    MemoryCounted(Option<KernelCount>),
    MkdirFailed(FailedMkdir),
    Acted(Vec<ActionResult>),
    Blocked(Vec<Blocked>),
    EscapedFound(Vec<(ProcessId, Option<Process>)>),
    Measured(Vec<Measurement>),
    Descent(DescentEvent),
    /// What an earlier daemon knew. It comes before the first reading of the processes.
    DescentRestored(RestoredDescent),
    DescentRecorded,
    Processes(Result<ProcessTable, String>),
    OrphansAnswered(ControllerAnswer),
    UsersAnswered(UsersAnswer),
    /// A failure leaves each job that was asked about with nothing.
    Leftovers(Result<Vec<(JobInstance, LeftoverSummary)>, String>),
    LeftoversAnswered(ControllerAnswer),
    FinalUsage(FinalUsage),
    /// With each job, whether one of its tasks was there to be read.
    Details(Vec<(JobKey, JobDetails, bool)>),
    /// A failure hands the entries back.
    HistoryWritten(Result<(), (String, Vec<(When, Entry)>)>),
    /// These have just been confirmed.
    Found(Vec<Finding>),
    EpilogActed(ActionResult),
}

impl Input {
    /// What came of the actions that it tells of.
    pub fn results(&self) -> &[ActionResult] {
        match self {
            Self::Acted(results) => results,
            Self::EpilogActed(result) => std::slice::from_ref(result),
            _ => &[],
        }
    }
}
