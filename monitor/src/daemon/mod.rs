//! The daemon: one loop that owns the model. Everything that can block runs on another thread.

pub mod allocator;
mod journal;
mod settings;
mod systemd;
mod territory;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet, spawn_blocking};
use tracing::{info, warn};

use self::allocator::Allocator;
use self::journal::Journal;
pub use self::settings::Loader;
use self::settings::Settings;
use self::systemd::Supervisor;
use crate::config::Config;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::model::{Input, Model, Policy, Watch};
use crate::kernel::ebpf::Batch;
use crate::kernel::{self, now};
use crate::node::Node;
use crate::serve::control::{self, Services};
use crate::serve::http::{self, Site};
use crate::serve::metrics::Metrics;

/// With no events, scans are all that we have.
const SCAN_INTERVAL_WITHOUT_EVENTS: Duration = Duration::from_secs(30);
/// Gauges are recounted at most this often.
const PUBLISH_INTERVAL: Duration = Duration::from_millis(200);
/// How long a stop waits for the tasks that have just ended, so that their results are logged.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);
/// How often to look for what a `reclaim` command that was killed has left.
const RECOVERY_INTERVAL: Duration = Duration::from_secs(2);

struct Daemon {
    node: Arc<Node>,
    model: Model,
    metrics: Arc<Metrics>,
    journal: Journal,
    tasks: JoinSet<Input>,
    publish_due: Option<Time>,
    supervisor: Supervisor,
    recovery: Option<JoinHandle<()>>,
    recovery_due: Time,
}

pub fn run(config: Config, site: Site, load: Loader) -> Result<()> {
    // Where they are on for everyone, the kernel would fill our sparse heap back up to 50 MiB.
    rustix::thread::disable_transparent_huge_pages(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(serve(config, site, load));
    runtime.shutdown_background();
    result
}

async fn serve(config: Config, site: Site, load: Loader) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hang_up = signal(SignalKind::hangup())?;
    kernel::system::raise_file_limit()?;
    let settings = Settings::new(config, site, load)?;
    let (mut nodes, site) = (settings.node.subscribe(), settings.site.subscribe());
    let node = nodes.borrow().clone();
    let config = &node.config;

    let metrics = Arc::new(Metrics::new()?);
    metrics.publish_config(config, true);
    let listener = http::bind(config.web.listen_address.0)?;
    info!("listening on {}://{}", site.borrow().scheme(), listener.local_addr()?);
    tokio::spawn(http::serve(listener, metrics.clone(), site));
    let published = metrics.clone();
    tokio::spawn(
        settings.keep_current(hang_up, move |config, current| {
            published.publish_config(config, current)
        }),
    );
    let (reports, mut questions) = mpsc::channel(16);
    let (troubled, mut troubles) = mpsc::channel(16);
    let mut remounts = watch_mounts(config);
    let services = || {
        let allocator = Allocator::start(nodes.clone(), metrics.clone(), troubled)
            .map_err(|error| format!("{error:#}"));
        let allocator = allocator.inspect_err(|reason| info!("not allocating: {reason}"));
        Services { reports, allocator, node: nodes.clone() }
    };
    let _socket = control::listen(&config.socket, services)
        .inspect_err(|error| warn!("no control socket: {error:#}"));

    // The probes come first, so that nothing can happen unseen between them and the first scan.
    let (sender, mut batches) = mpsc::channel(4);
    let probes = attach(&node, &metrics, sender.clone())
        .inspect_err(|error| warn!("running on scans alone, with no eBPF: {error:#}"));
    let model = node.model(policy(config, probes.is_ok()))?;
    let (journal, tasks, supervisor) = (Journal::default(), JoinSet::new(), Supervisor::new(now()));
    let mut daemon = Daemon {
        node,
        model,
        metrics,
        journal,
        tasks,
        publish_due: None,
        supervisor,
        recovery: None,
        recovery_due: now(),
    };

    let ending = loop {
        let pause = daemon.advance();
        tokio::select! {
            Some(batch) = batches.recv() => match batch {
                Ok(batch) => daemon.on_batch(batch),
                Err(error) => break Err(error.context("cannot read events")),
            },
            Some(done) = daemon.tasks.join_next() => match done {
                Ok(input) => daemon.apply(input),
                Err(panic) => break Err(panic.into()),
            },
            // The client may have left.
            Some(reply) = questions.recv() => drop(reply.send(daemon.model.is_ready().then(|| daemon.model.report(now())))),
            Some(job) = troubles.recv() => daemon.apply(Input::Touched(JobKey::Own(job))),
            Some(()) = remounts.recv() => daemon.apply(Input::Remounted),
            Ok(()) = nodes.changed() => {
                daemon.node = nodes.borrow().clone();
                daemon.model.reconfigure(policy(&daemon.node.config, probes.is_ok()));
            }
            () = tokio::time::sleep(pause) => {}
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
        }
    };
    info!("stopping");
    let shutdown = daemon.node.executor.shutdown.clone();
    spawn_blocking(move || shutdown.request()).await?;
    let finish = async {
        while let Some(Ok(input)) = daemon.tasks.join_next().await {
            daemon.apply(input);
        }
    };
    tokio::time::timeout(STOP_TIMEOUT, finish).await.ok();
    ending
}

fn policy(config: &Config, has_events: bool) -> Policy {
    let longest = if has_events { Duration::MAX } else { SCAN_INTERVAL_WITHOUT_EVENTS };
    let watch = Watch {
        scan_interval: config.scan_interval.min(longest),
        removals_per_minute: config.budget.remove,
        kills_per_minute: config.budget.kill,
        reattachments_per_minute: config.budget.reattach,
        reclaims_per_minute: config.budget.reclaim,
    };
    config.policy(Some(watch), true)
}

fn attach(node: &Node, metrics: &Metrics, sender: mpsc::Sender<Result<Batch>>) -> Result<()> {
    let mut attached = node.programs()?.attach()?;
    for (probe, error) in &attached.missing {
        warn!("this kernel does not take the optional probe {probe}: {error:#}");
    }
    metrics.set_probes(|probe| attached.missing.iter().all(|(missing, _)| *missing != probe));
    thread::spawn(move || while sender.blocking_send(attached.feed.wait()).is_ok() {});
    Ok(())
}

fn watch_mounts(config: &Config) -> mpsc::Receiver<()> {
    let ((sender, remounts), roots) = (mpsc::channel(1), config.cgroup_roots.clone());
    thread::spawn(move || {
        kernel::mounts::watch(&roots, || sender.blocking_send(()).is_ok())
            .unwrap_or_else(|error| warn!("only the slow scan will notice new mounts: {error}"));
    });
    remounts
}

impl Daemon {
    /// Starts what is due, and returns how long nothing more will be.
    fn advance(&mut self) -> Duration {
        let now = now();
        for task in self.model.plan(now) {
            let (node, roots) = (self.node.clone(), self.model.roots().clone());
            self.tasks.spawn_blocking(move || node.perform(task, &roots));
        }
        if self.recovery_due <= now {
            self.recover(now);
        }
        if self.publish_due.take_if(|due| *due <= now).is_some() {
            self.metrics.publish(&self.model, &self.node.config);
            self.journal.review(&self.model, now);
        }
        self.metrics.publish_audit_failures(self.node.executor.audit_failures());
        let sign_of_life = self.supervisor.report(self.metrics.is_ready(), now);
        let wakes = [self.model.wake_at(now), self.publish_due, sign_of_life];
        wakes.into_iter().flatten().fold(self.recovery_due, Time::min).since(now)
    }

    /// A failure is logged at the start and at each reload, and `doctor` reports what it leaves.
    fn recover(&mut self, now: Time) {
        let (node, roots) = (self.node.clone(), self.model.roots().clone());
        if self.recovery.as_ref().is_none_or(JoinHandle::is_finished) {
            self.recovery = Some(spawn_blocking(move || drop(node.executor.recover(&roots))));
        }
        self.recovery_due = now + RECOVERY_INTERVAL;
    }

    fn on_batch(&mut self, batch: Batch) {
        batch.events.into_iter().for_each(|event| self.apply(Input::Event(event)));
        batch.failed_mkdirs.into_iter().for_each(|mkdir| self.apply(Input::MkdirFailed(mkdir)));
        if batch.lost > 0 {
            self.metrics.events_lost.inc_by(batch.lost);
            self.apply(Input::EventsLost);
        }
    }

    fn apply(&mut self, input: Input) {
        let now = now();
        self.metrics.count(&input, self.model.roots());
        self.journal.record(&input, now);
        // A roll call changes nothing by itself: it asks for a look.
        if !matches!(input, Input::RollCalled(_)) {
            self.publish_due.get_or_insert(now + PUBLISH_INTERVAL);
        }
        self.model.apply(input, now);
    }
}
