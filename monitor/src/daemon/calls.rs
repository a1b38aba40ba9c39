//! Answers the control socket's requests, and passes the allocator's notices on to the metrics.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::{Mutex, Semaphore, mpsc, watch};
use tokio::task::spawn_blocking;
use tracing::warn;

use super::settings::Reloader;
use crate::allocator::{Allocator, Notice};
use crate::domain::epilog::{Epilog, EpilogAnswer};
use crate::domain::error::TaskError;
use crate::domain::model::{Input, Model};
use crate::domain::outcome::Outcome;
use crate::domain::text::printable;
use crate::kernel::{mounts, now};
use crate::node::{Node, unkillable};
use crate::serve::control::{Call, Caller, Request, Response};
use crate::serve::metrics::Metrics;

/// Any user can have the history read, so that is done for one at a time.
static HISTORY_READER: Mutex<()> = Mutex::const_new(());
/// The same for a listing of all tmpfs files, and for the account of the node's memory.
static LEFTOVERS_READER: Mutex<()> = Mutex::const_new(());
static MEMORY_READER: Mutex<()> = Mutex::const_new(());
/// Proving a call reads `/proc`, on a thread. Any user can call as a hook, so hooks have their own turns.
static EPILOG_PROOFS: Semaphore = Semaphore::const_new(4);
static HOOK_PROOFS: Semaphore = Semaphore::const_new(1);

/// The model is told of each job that could not be released, which no cgroup event shows.
pub fn start_allocator(
    nodes: &watch::Receiver<Arc<Node>>,
    metrics: Arc<Metrics>,
    inputs: mpsc::UnboundedSender<Input>,
) -> Result<Arc<Allocator>> {
    let (node, current, audited) = (nodes.borrow().clone(), nodes.clone(), nodes.clone());
    let settings = move || {
        let node = current.borrow();
        (node.config.allocator.clone(), node.executor.clone())
    };
    let observer = move |notice: Notice| match notice {
        Notice::Ledger { allocated, free, queued } => {
            metrics.publish_ledger(allocated, free, queued)
        }
        Notice::AuditFailed => {
            metrics.publish_audit_failures(audited.borrow().executor.audit_failures())
        }
        Notice::Release(action, outcome) => {
            metrics.count_action(action, outcome);
            if *outcome != Outcome::Done
                && let Some(job) = action.subject().job()
            {
                // The loop has ended if the daemon is stopping.
                inputs.send(Input::JobChanged(job.clone())).ok();
            }
        }
    };
    let roots = &node.config.cgroup_roots;
    Allocator::start(
        mounts::discover(roots)?,
        !roots.is_empty(),
        Box::new(settings),
        Box::new(observer),
    )
}

/// What the daemon has for answering calls, besides the node and the model.
#[derive(Clone)]
pub struct Services {
    pub allocator: Result<Arc<Allocator>, TaskError>,
    pub reloader: Reloader,
    /// The way into the model.
    pub inputs: mpsc::UnboundedSender<Input>,
}

/// Proves that the caller is the epilog of the job with this id, or with no id a hook. It then gives the
/// call to the model, and waits for the answer. The outer error means that the model never answered.
async fn call_as_epilog(
    node: Arc<Node>,
    inputs: &mpsc::UnboundedSender<Input>,
    caller: &Caller,
    job_id: Option<String>,
    timeout: Duration,
) -> Result<EpilogAnswer> {
    const STOPPING: &str = "the daemon is stopping";
    let (pid, until) = (caller.pid.context("cannot see the caller")?, now() + timeout);
    let proofs = if job_id.is_some() { &EPILOG_PROOFS } else { &HOOK_PROOFS };
    let permit = proofs.acquire().await?;
    let prove = move || {
        let (scheduler, caller) = match &job_id {
            Some(id) => node.registry.prove_epilog(id, pid)?,
            None => node.registry.find_hook(pid, &node.supervisors())?,
        };
        let (call, answer) = node.callers.add();
        anyhow::Ok((Epilog { call, scheduler, job_id, caller, until }, answer))
    };
    let (epilog, answer) = spawn_blocking(prove).await??;
    drop(permit);
    inputs.send(Input::EpilogCalled(epilog)).ok().context(STOPPING)?;
    answer.await.context(STOPPING)
}

/// Any waiting is left to a new task.
pub fn answer(call: Call, services: Services, node: Arc<Node>, model: &Model) {
    let Services { allocator, reloader, inputs } = services;
    let Call { request, caller, hung_up, reply } = call;
    let wants_report = matches!(request, Request::Status) && model.is_ready();
    let report = wants_report.then(|| model.report(now()));
    let lineages = matches!(request, Request::Descent).then(|| model.lineages());
    let creators = matches!(request, Request::Leftovers).then(|| model.creators(now()));
    let query =
        (matches!(request, Request::Memory) && model.is_ready()).then(|| model.account_query());
    let roots = model.roots().clone();
    // The reason can name any user's job.
    let allocator = allocator.map_err(|reason| match caller.reads_all {
        true => anyhow!("this daemon cannot allocate: {reason}"),
        false => anyhow!("this daemon cannot allocate, and its log says why"),
    });
    let respond = async move {
        Ok(match request {
            Request::Status => {
                let mut report =
                    report.ok_or_else(|| anyhow!("the first scan has not finished"))?;
                if caller.reads_all {
                    report.unchecked.splice(..0, reloader.problems());
                } else {
                    report = allocator?.keep_to_allocations_of(caller.uid, report);
                }
                Response::Status(report)
            }
            Request::Reload => match reloader.reload().await? {
                Ok(warnings) => Response::Reloaded { warnings },
                Err(reason) => Response::ConfigRefused(reason.to_string()),
            },
            Request::Descent => {
                let jobs = spawn_blocking(move || Some(node.descent.get()?.processes(lineages?)));
                Response::Descent(
                    jobs.await?.ok_or_else(|| anyhow!("the daemon lacks its probes"))?,
                )
            }
            Request::History { job } => {
                let _turn = HISTORY_READER.lock().await;
                let registry = node.registry.clone();
                let mut history = spawn_blocking(move || node.history(job.as_deref())).await??;
                if !caller.reads_all {
                    history.jobs.retain_mut(|job| job.keep_to_user(caller.uid, &registry));
                }
                Response::History(history)
            }
            Request::Epilog { job, timeout } => {
                let answer = call_as_epilog(node, &inputs, &caller, Some(job), timeout).await?;
                Response::Epilog(answer?)
            }
            Request::EarlierJobs { timeout } => {
                match call_as_epilog(node, &inputs, &caller, None, timeout).await? {
                    answer if caller.reads_all => Response::Epilog(answer?),
                    Ok(report) => Response::Epilog(report.without_names()),
                    // The cause can name any user's job.
                    Err(error) => {
                        warn!("cannot clean up for a hook: {}", printable(&error.to_string()));
                        bail!(
                            "the daemon cannot clean up after the earlier jobs, and its log says why"
                        )
                    }
                }
            }
            Request::Leftovers => {
                let _turn = LEFTOVERS_READER.lock().await;
                let list = move || node.list_leftovers(&roots, &creators.unwrap_or_default());
                Response::Leftovers(spawn_blocking(list).await??)
            }
            Request::Memory => {
                let query = query.context("the first scan has not finished")?;
                let _turn = MEMORY_READER.lock().await;
                Response::Memory(spawn_blocking(move || node.read_account(&roots, query)).await??)
            }
            Request::Unkillable { record, run_id } => {
                let list = move || unkillable::list(&node.config, record, run_id.as_deref());
                Response::Unkillable(spawn_blocking(list).await??)
            }
            Request::Alloc { job, demand, owner, wait, resumed } => {
                let (request, hang_up) =
                    ((&job, demand, wait, resumed), async { drop(hung_up.await) });
                Response::Granted(allocator?.allocate(request, (caller.uid, owner), hang_up).await?)
            }
            Request::Attach { job, pid } => {
                allocator?.attach(&job, pid, caller.uid).await.map(|()| Response::Attached)?
            }
            Request::Release { job, owner, once_empty } => {
                Response::Released(allocator?.release(&job, (caller.uid, owner), once_empty).await?)
            }
        })
    };
    tokio::spawn(async { drop(reply.send(respond.await)) });
}
