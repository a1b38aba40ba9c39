//! The daemon: one loop that owns the model. Everything that can block runs on another thread.

mod calls;
mod logger;
mod probes;
mod settings;
mod systemd;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet, spawn_blocking};
use tracing::{info, warn};

use self::calls::Services;
use self::logger::Logger;
use self::probes::Sight;
pub use self::settings::Loader;
use self::settings::Settings;
use self::systemd::Notifier;

use crate::domain::error::TaskError;
use crate::domain::ids::Time;
use crate::domain::model::{DaemonPolicy, Input, Model, Policy, Task, TaskId};
use crate::domain::repairs::RecordResult;
use crate::execute::has_reclaim_records;
use crate::kernel::ebpf::Batch;
use crate::kernel::{self, now};
use crate::node::Node;
use crate::node::config::Config;
use crate::node::descent::launch_event;
use crate::observe::history::start_watch;
use crate::serve::control;
use crate::serve::http::{self, WebSettings};
use crate::serve::metrics::Metrics;

/// Without every kind of event, only scans find some changes.
const SCAN_INTERVAL_WITHOUT_EVENTS: Duration = Duration::from_secs(30);
/// Gauges are recounted at most this often.
const PUBLISH_INTERVAL: Duration = Duration::from_millis(200);
/// How long after some work its memory goes back to the kernel. More work may want it meanwhile.
const TRIM_DELAY: Duration = Duration::from_secs(2);
/// How long a stop waits for the tasks that have just ended, so that their results are logged.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a stop may take to put scratch files back, again to write the history, and again to save descent.
const SAVE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often to look for what a `reclaim` command that was killed has left.
const RECOVERY_INTERVAL: Duration = Duration::from_secs(2);

struct Daemon {
    node: Arc<Node>,
    model: Model,
    metrics: Arc<Metrics>,
    logger: Logger,
    tasks: JoinSet<(TaskId, Input)>,
    /// The model's warnings, as last published.
    warnings: Vec<String>,
    publish_due: Option<Time>,
    trim_due: Option<Time>,
    notifier: Notifier,
    recovery: Option<JoinHandle<()>>,
}

pub fn run(config: Config, web: WebSettings, load: Loader) -> Result<()> {
    // Where they are on for everyone, the kernel would fill our sparse heap back up to 50 MiB.
    kernel::system::disable_transparent_huge_pages()?;
    kernel::heap::use_one_arena();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(serve(config, web, load));
    runtime.shutdown_background();
    result
}

async fn serve(config: Config, web: WebSettings, load: Loader) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hang_up = signal(SignalKind::hangup())?;
    kernel::system::raise_file_limit()?;
    let settings = Settings::new(config, web, load)?;
    let (mut nodes, web) = (settings.node.subscribe(), settings.web.subscribe());
    let node = nodes.borrow().clone();
    let config = &node.config;

    let metrics = Arc::new(Metrics::new(&node.registry, kernel::system::own_usage)?);
    probes::publish_as_detached(&node, &metrics);
    metrics.publish_config(&config.enforce, true);
    let listener = http::bind(config.web.listen_address.0)?;
    info!("listening on {}://{}", web.borrow().scheme(), listener.local_addr()?);
    tokio::spawn(http::serve(listener, metrics.clone(), web));
    let published = metrics.clone();
    let reloader = settings.keep_current(hang_up, move |config, current| {
        published.publish_config(&config.enforce, current)
    });
    let (call_sender, mut calls) = mpsc::channel(16);
    let (input_sender, mut inputs) = mpsc::unbounded_channel();
    let mut remounts = watch_mounts(config);
    let current = nodes.clone();
    let groups = move || {
        let config = &current.borrow().config;
        let [allocators, readers] =
            [&config.allocator.group, &config.reader_group].map(|group| group.as_ref()?.gid());
        control::Groups { allocators, readers }
    };
    let socket =
        control::listen(&config.socket, call_sender, groups, kernel::accounts::groups_if_answered)
            .inspect_err(|error| warn!("no control socket: {error:#}"));
    // A daemon that cannot have the socket leaves the jobs to the one that has it.
    let allocator = match &socket {
        Ok(_) => calls::start_allocator(&nodes, metrics.clone(), input_sender.clone())
            .map_err(TaskError::new)
            .inspect_err(|reason| info!("not allocating: {reason}")),
        Err(error) => Err(TaskError::new(error)),
    };

    // The probes come first, so that nothing can happen unseen between them and the first scan.
    let (sender, mut batches) = mpsc::channel(4);
    let Sight { has_events, sees_oom_kills, restored, first_batch } =
        probes::attach(&node, &metrics, sender.clone(), socket.is_ok())
            .inspect_err(|error| warn!("running on scans alone, with no eBPF: {error:#}"))
            .unwrap_or_default();
    // Pinned probes know by now that our renames are no use of a file.
    if kernel::is_root()
        && let Err(error) = node.executor.recover_purges()
    {
        warn!("cannot look for purges that were cut short: {error}");
    }
    let watch = start_watch(sees_oom_kills);
    let mut model = node.model(policy(&node, has_events))?;
    model.apply(Input::DescentRestored(Box::new(restored)), now());
    if socket.is_ok() {
        model.record_history(watch);
    }
    let mut daemon = Daemon {
        node,
        model,
        metrics,
        logger: Logger::default(),
        tasks: JoinSet::new(),
        warnings: Vec::new(),
        publish_due: None,
        trim_due: None,
        notifier: Notifier::new(now()),
        recovery: None,
    };
    daemon.on_batch(first_batch);
    let services = Services { allocator, reloader, inputs: input_sender };
    let mut reclaims = watch_reclaims();

    let ending = loop {
        let pause = daemon.advance();
        tokio::select! {
            Some(batch) = batches.recv() => match batch {
                Ok(batch) => daemon.on_batch(batch),
                Err(error) => break Err(error.context("cannot read events")),
            },
            Some(done) = daemon.tasks.join_next() => match done {
                Ok(returned) => daemon.on_returned(returned),
                Err(panic) => break Err(panic.into()),
            },
            Some(call) = calls.recv() => calls::answer(call, services.clone(), daemon.node.clone(), &daemon.model),
            Some(input) = inputs.recv() => {
                daemon.apply(input);
                // The epilogs that have called meanwhile are planned for together.
                while let Ok(input) = inputs.try_recv() {
                    daemon.apply(input);
                }
            }
            Some(()) = remounts.recv() => daemon.apply(Input::Remounted),
            Some(()) = reclaims.recv() => daemon.recover(),
            Ok(()) = nodes.changed() => {
                daemon.node = nodes.borrow().clone();
                daemon.model.reconfigure(policy(&daemon.node, has_events), now());
                daemon.logger.request_review();
            }
            () = tokio::time::sleep(pause) => {}
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
        }
    };
    info!("stopping");
    let stopped = now();
    let executor = daemon.node.executor.clone();
    let shutdown = executor.shutdown.clone();
    spawn_blocking(move || shutdown.request()).await?;
    tokio::time::timeout(SAVE_TIMEOUT, spawn_blocking(move || executor.undo_unchecked_bins()))
        .await
        .ok();
    let finish = async {
        while let Some(Ok(returned)) = daemon.tasks.join_next().await {
            daemon.on_returned(returned);
        }
    };
    tokio::time::timeout(STOP_TIMEOUT, finish).await.ok();
    while let Ok(Ok(batch)) = batches.try_recv() {
        daemon.on_batch(batch);
    }

    let history = daemon.model.flush_history(stopped);
    let writes = [Some(history), daemon.model.flush_repairs()].into_iter().flatten();
    let writes = Vec::from_iter(writes.map(|task| daemon.perform(task)));
    let write = async {
        for write in writes {
            write.await.ok();
        }
    };
    tokio::time::timeout(SAVE_TIMEOUT, write).await.ok();
    tokio::time::timeout(SAVE_TIMEOUT, daemon.save_descent()).await.ok();
    ending
}

fn policy(node: &Node, has_events: bool) -> Policy {
    let config = &node.config;
    let longest = if has_events { Duration::MAX } else { SCAN_INTERVAL_WITHOUT_EVENTS };
    let daemon = DaemonPolicy {
        scan_interval: config.scan_interval.min(longest),
        has_events,
        budgets: config.budget.0.clone(),
        epilog_budget: config.epilog.budget,
        lacks: probes::lacks(node),
    };
    node.policy(Some(daemon), true)
}

fn watch_mounts(config: &Config) -> mpsc::Receiver<()> {
    let (sender, remounts) = mpsc::channel(1);
    let watch = kernel::mounts::Watch::new(&config.cgroup_roots);
    thread::spawn(move || {
        watch
            .and_then(|watch| watch.run(|| sender.blocking_send(()).is_ok()))
            .unwrap_or_else(|error| warn!("only the slow scan will notice new mounts: {error}"));
    });
    remounts
}

/// Wakes the daemon only while a reclaim has a record, so that an idle one sleeps.
fn watch_reclaims() -> mpsc::Receiver<()> {
    let (sender, reclaims) = mpsc::channel(1);
    thread::spawn(move || {
        while !has_reclaim_records() || sender.blocking_send(()).is_ok() {
            thread::sleep(RECOVERY_INTERVAL);
        }
    });
    reclaims
}

impl Daemon {
    /// Starts what is due, and returns how long nothing more will be.
    fn advance(&mut self) -> Duration {
        self.write_lineage_changes();
        let now = now();
        for task in self.model.plan(now) {
            let (node, roots) = (self.node.clone(), self.model.roots().clone());
            let id = self.model.on_started(&task, now);
            self.tasks.spawn_blocking(move || (id, node.perform(task, &roots)));
        }
        // No input tells that a task has become overdue.
        let warnings = self.model.warnings();
        if warnings != self.warnings {
            self.warnings = warnings;
            self.publish_due = Some(now);
        }
        if self.publish_due.take_if(|due| *due <= now).is_some() {
            self.metrics.publish(&self.model, &self.node.config.job_metrics, now);
            let found = self.logger.review(&self.model, now);
            self.model.apply(Input::Found(found), now);
            self.trim_due.get_or_insert(now + TRIM_DELAY);
        }
        if self.trim_due.take_if(|due| *due <= now).is_some() {
            kernel::heap::trim();
        }
        self.metrics.publish_audit_failures(self.node.executor.audit_failures());
        let sign_of_life = self.notifier.report(self.metrics.is_ready(), now);
        let wakes = [self.model.wake_at(), self.publish_due, self.trim_due, sign_of_life];
        wakes.into_iter().flatten().min().map_or(Duration::MAX, |wake| wake.since(now))
    }

    /// A failure is logged at the start and at each reload, and `doctor` reports what it leaves.
    fn recover(&mut self) {
        let (node, roots) = (self.node.clone(), self.model.roots().clone());
        if self.recovery.as_ref().is_none_or(JoinHandle::is_finished) {
            self.recovery = Some(spawn_blocking(move || drop(node.executor.recover(&roots))));
        }
    }

    fn perform(&self, task: Task) -> JoinHandle<Input> {
        let (node, roots) = (self.node.clone(), self.model.roots().clone());
        spawn_blocking(move || node.perform(task, &roots))
    }

    fn write_lineage_changes(&mut self) {
        for (lineage, first) in self.model.take_lineage_changes() {
            self.node.file_map().inspect(|files| files.set_job_lineage(lineage, first));
        }
    }

    /// The next daemon distrusts a lineage that the checkpoint has and the kernel lacks, so the kernel is told first.
    async fn save_descent(&mut self) {
        self.write_lineage_changes();
        let mut next = self.node.descent.get().map(|_| Task::ReadProcesses);
        while let Some(task) = next {
            let Ok(input) = self.perform(task).await else { return };
            self.model.apply(input, now());
            self.write_lineage_changes();
            next = self.model.record_descent();
        }
    }

    fn on_returned(&mut self, (id, input): (TaskId, Input)) {
        self.model.on_returned(id);
        self.apply(input);
    }

    fn on_batch(&mut self, batch: Batch) {
        let registry = self.node.registry.clone();
        let launches = batch.launches.into_iter().filter_map(|one| launch_event(&registry, one));
        launches.for_each(|event| self.apply(Input::Descent(event)));
        batch.events.into_iter().for_each(|event| self.apply(Input::Event(event)));
        batch.failed_mkdirs.into_iter().for_each(|mkdir| self.apply(Input::MkdirFailed(mkdir)));
        batch.final_usages.into_iter().for_each(|usage| self.apply(Input::FinalUsage(usage)));
        batch.descents.into_iter().for_each(|event| self.apply(Input::Descent(event)));
        if batch.lost > 0 {
            self.metrics.events_lost.inc_by(batch.lost);
            self.apply(Input::EventsLost);
        }
        if let Some(position) = batch.position {
            self.model.apply(Input::FeedRead(position), now());
        }
    }

    fn apply(&mut self, input: Input) {
        let now = now();
        self.metrics.count(&input, &self.model);
        self.logger.record(&self.model, &input, now);
        // These change no gauge and no finding. A reading of the supervisors only asks for other readings.
        if !matches!(
            input,
            Input::Supervisors(_)
                | Input::Sampled(_)
                | Input::EpilogsAnswered
                | Input::RepairsRecorded(RecordResult::Seen(_))
        ) {
            self.publish_due.get_or_insert(now + PUBLISH_INTERVAL);
        }
        self.model.apply(input, now);
    }
}
