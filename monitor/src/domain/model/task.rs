//! What the model asks to have done, and what it is told.

use strum::EnumDiscriminants;

use crate::domain::action::{Action, ActionResult};
use crate::domain::checkpoint::FeedPosition;
use crate::domain::checks::{CheckInput, CheckResults};
use crate::domain::controller::{ControllerAnswer, ControllerQuery};
use crate::domain::descent::{DescentEvent, DescentRecord, JobInstance, RestoredDescent};
use crate::domain::devices::{DeviceNumber, FenceQuery, FenceReading, GpuMapping};
use crate::domain::epilog::{CallId, Epilog, EpilogAnswer, EpilogQuery, EpilogReading};
use crate::domain::error::TaskError;
use crate::domain::event::{Event, FailedMkdir, FinalUsage};
use crate::domain::evidence::{
    Blocked, InspectTarget, Inspection, JobSnapshot, JobTarget, Process, Scan,
};
use crate::domain::history::{Entry, JobDetails, When};
use crate::domain::ids::{ProcessId, Uid};
use crate::domain::job::JobKey;
use crate::domain::leftovers::by_user::{Deletion, UserQuery, UserSurvey};
use crate::domain::leftovers::{FileCreator, LeftoverSummary};
use crate::domain::memory::{KernelCount, MemcgReading};
use crate::domain::placement::{PlacementQuery, PlacementReport};
use crate::domain::processes::ProcessTable;
use crate::domain::ram::{Account, AccountQuery};
use crate::domain::repairs::{RecordResult, RecordTask};
use crate::domain::report::Finding;
use crate::domain::roots::CgroupRef;
use crate::domain::sample::{SampleQuery, Samples};
use crate::domain::supervisors::Supervisors;
use crate::domain::usage::Measurement;

#[derive(Debug, EnumDiscriminants)]
#[strum_discriminants(name(TaskKind), derive(PartialOrd, Ord, strum::EnumIter))]
pub enum Task {
    /// Carry out these repairs, which share their readings and their holds of a lock.
    Act(Vec<Action>),
    AskController(ControllerQuery),

    Scan,
    Inspect(Vec<InspectTarget>),
    InspectHuge(InspectTarget),
    /// Read the supervisors, since one can die without any cgroup event.
    ReadSupervisors,
    /// Check the settings of the node and its schedulers.
    CheckSettings(CheckInput),
    CheckPlacement(Vec<PlacementQuery>),
    FindBlocked(Vec<JobTarget>),
    FindEscaped(Vec<ProcessId>),

    Measure(Vec<JobTarget>),
    /// Each job comes with its user, if that is known.
    ReadDetails(Vec<(JobTarget, Option<Uid>)>),
    WriteHistory(Vec<(When, Entry)>),

    SampleJobs(Vec<SampleQuery>),

    ReadProcesses,
    RecordDescent(DescentRecord),

    ReadFences {
        jobs: Vec<FenceQuery>,
        devices: Vec<DeviceNumber>,
    },
    WriteGpuMapping(GpuMapping),

    ReadMemory {
        census: bool,
        bases: Vec<CgroupRef>,
    },
    /// Take only the kernel's own count of the memory cgroups.
    CountMemory,
    /// Read who has the node's memory.
    ReadAccount(AccountQuery),

    ReadLeftovers(Vec<(JobInstance, FileCreator)>),

    SurveyUsers(UserQuery),
    /// Go on, for a short time, with deleting what purges have taken out of sight.
    EmptyBins {
        looks_for_bins: bool,
    },

    ReadForEpilogs(Vec<EpilogQuery>),
    /// Survey the files of those of these jobs that have any.
    SurveyForEpilogs(Vec<(JobInstance, FileCreator)>),
    SurveyUsersForEpilogs(UserQuery),
    AnswerEpilogs(Vec<(CallId, EpilogAnswer)>),

    RecordRepairs(RecordTask),
}

#[derive(Debug)]
pub enum Input {
    Acted(Vec<ActionResult>),
    ControllerAnswered(ControllerAnswer),

    Event(Event),
    /// This comes after every event that preceded the loss.
    EventsLost,
    /// A hierarchy has been mounted or unmounted.
    Remounted,
    Scanned(Result<Scan, TaskError>),
    Inspected(Inspection),
    HugeInspected(Vec<JobSnapshot>),
    Supervisors(Supervisors),
    /// Something has changed about a job that no cgroup event shows.
    JobChanged(JobKey),
    SettingsChecked(CheckResults),
    PlacementChecked(Vec<PlacementReport>),
    Blocked(Vec<Blocked>),
    EscapedFound(Vec<(ProcessId, Option<Process>)>),

    Measured(Vec<Measurement>),
    FinalUsage(FinalUsage),
    Sampled(Samples),
    /// Each job comes with whether there is no more to learn of it.
    Details(Vec<(JobKey, JobDetails, bool)>),
    /// A failure hands the entries back.
    HistoryWritten(Result<(), (TaskError, Vec<(When, Entry)>)>),
    /// These findings have just been confirmed.
    Found(Vec<Finding>),

    Descent(DescentEvent),
    /// What an earlier daemon knew. It comes before the first reading of the processes.
    DescentRestored(Box<RestoredDescent>),
    /// Every event up to here has been given. This comes only if the probes are pinned.
    FeedRead(FeedPosition),
    DescentRecorded,
    Processes(Result<Box<ProcessTable>, TaskError>),

    Fences(Vec<FenceReading>),
    GpuMappingWritten(Result<(), TaskError>),

    Memory(Result<MemcgReading, TaskError>),
    MemoryCounted(Option<KernelCount>),
    Account(Result<Box<Account>, TaskError>),
    MkdirFailed(FailedMkdir),

    Leftovers(Result<Vec<(JobInstance, LeftoverSummary)>, TaskError>),

    UsersSurveyed(Result<UserSurvey, TaskError>),
    /// These deletions are still under way, or have stopped.
    BinsEmptied(Vec<Deletion>),

    EpilogCalled(Epilog),
    ReadForEpilogs(Vec<EpilogReading>),
    SurveyedForEpilogs(Result<Vec<(JobInstance, LeftoverSummary)>, TaskError>),
    UsersSurveyedForEpilogs(Result<UserSurvey, TaskError>),
    EpilogsAnswered,

    RepairsRecorded(RecordResult),
}

impl Input {
    /// What came of the actions that the input tells of.
    pub fn results(&self) -> &[ActionResult] {
        if let Self::Acted(results) = self { results } else { &[] }
    }
}
