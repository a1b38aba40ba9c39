//! Answers the control socket's requests, and passes the allocator's notices on to the metrics.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use tokio::sync::{Mutex, mpsc, watch};
use tokio::task::spawn_blocking;
use tracing::warn;

use super::epilog::{self, MainLoop};
use super::settings::Reloader;
use crate::allocator::{Allocator, Notice};
use crate::domain::ids::Pid;
use crate::domain::job::JobKey;
use crate::domain::model::Model;
use crate::domain::outcome::Outcome;
use crate::domain::text::printable;
use crate::kernel::{mounts, now};
use crate::node::Node;
use crate::serve::control::{Call, Request, Response};
use crate::serve::metrics::Metrics;

/// Any user can have the history read, so that is done for one at a time.
static HISTORY_READER: Mutex<()> = Mutex::const_new(());
/// The same for a listing of all tmpfs files, and for the hooks of jobs that start together.
static LEFTOVERS_READER: Mutex<()> = Mutex::const_new(());
static HOOK: Mutex<()> = Mutex::const_new(());

/// `unreleased` gets each job that could not be released, which no cgroup event shows.
pub fn start_allocator(
    nodes: &watch::Receiver<Arc<Node>>,
    metrics: Arc<Metrics>,
    unreleased: mpsc::UnboundedSender<JobKey>,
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
            if let Some(job) = action.subject.job().filter(|_| *outcome != Outcome::Done) {
                // The loop has ended if the daemon is stopping.
                unreleased.send(job.clone()).ok();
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

/// A hook's failure can name any user's job, so its cause goes to the log. A caller who is not a
/// hook is told so, and cannot fill the log.
fn hide_from_hook(node: &Node, caller: Pid, error: &anyhow::Error) -> anyhow::Error {
    if let Err(not_a_hook) = node.registry.find_hook(caller, &node.supervisors()) {
        return not_a_hook;
    }
    warn!("cannot clean up for a hook: {}", printable(&format!("{error:#}")));
    anyhow!("the daemon cannot clean up after the earlier jobs, and its log says why")
}

/// Any waiting is left to a new task.
pub fn answer(
    call: Call,
    allocator: &Result<Arc<Allocator>, String>,
    reloader: Reloader,
    (node, model, main_loop): (Arc<Node>, &Model, MainLoop),
) {
    let Call { request, caller, hung_up, reply } = call;
    let wants_report = matches!(request, Request::Status) && model.is_ready();
    let report = wants_report.then(|| model.report(now()));
    let lineages = matches!(request, Request::Descent).then(|| model.lineages());
    let creators = matches!(request, Request::Leftovers).then(|| model.creators(now()));
    let roots = model.roots().clone();
    // The reason can name any user's job.
    let allocator = allocator.clone().map_err(|reason| match caller.reads_all {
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
                let (pid, until) = (caller.pid.context("cannot see the caller")?, now() + timeout);
                let run = move || epilog::run(&node, main_loop, Some(job), pid, until);
                Response::Epilog(spawn_blocking(run).await??)
            }
            Request::EarlierJobs { timeout } => {
                let (pid, until) = (caller.pid.context("cannot see the caller")?, now() + timeout);
                let _turn = HOOK.lock().await;
                let run = move || match epilog::run(&node, main_loop, None, pid, until) {
                    Err(error) if !caller.reads_all => Err(hide_from_hook(&node, pid, &error)),
                    result => result,
                };
                let report = spawn_blocking(run).await??;
                Response::Epilog(if caller.reads_all { report } else { report.without_names() })
            }
            Request::Leftovers => {
                let _turn = LEFTOVERS_READER.lock().await;
                let list = move || node.list_leftovers(&roots, &creators.unwrap_or_default());
                Response::Leftovers(spawn_blocking(list).await??)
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
