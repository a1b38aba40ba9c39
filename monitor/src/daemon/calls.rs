//! Passes the control socket's requests on to the allocator, and its notices on to the metrics.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;

use super::node::Node;
use crate::allocator::{Allocator, Notice};
use crate::domain::job::JobKey;
use crate::domain::model::Model;
use crate::domain::outcome::Outcome;
use crate::kernel::{mounts, now};
use crate::serve::control::{Call, Request, Response};
use crate::serve::metrics::Metrics;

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
        Notice::Ledger { allocated, free } => metrics.publish_ledger(allocated, free),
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

/// Any waiting is left to a new task.
pub fn answer(
    call: Call,
    allocator: &Result<Arc<Allocator>, String>,
    (node, model): (Arc<Node>, &Model),
) {
    let Call { request, caller, hung_up, reply } = call;
    let wants_report = matches!(request, Request::Status { .. }) && model.is_ready();
    let report = wants_report.then(|| model.report(now()));
    let lineages = matches!(request, Request::Descent).then(|| model.lineages());
    let allocator =
        allocator.clone().map_err(|reason| anyhow!("this daemon cannot allocate: {reason}"));
    let respond = async move {
        Ok(match request {
            Request::Status { kinds } => {
                let mut report =
                    report.ok_or_else(|| anyhow!("the first scan has not finished"))?;
                report.keep_to_kinds(&kinds);
                Response::Status(report)
            }
            Request::Descent => {
                let jobs = spawn_blocking(move || Some(node.descent.get()?.processes(lineages?)));
                Response::Descent(
                    jobs.await?.ok_or_else(|| anyhow!("the daemon lacks its probes"))?,
                )
            }
            Request::Alloc { job, demand, owner, wait, resumed } => {
                let (request, hang_up) =
                    ((&job, demand, wait, resumed), async { drop(hung_up.await) });
                Response::Granted(allocator?.allocate(request, (caller, owner), hang_up).await?)
            }
            Request::Attach { job, pid } => {
                allocator?.attach(&job, pid, caller).await.map(|()| Response::Attached)?
            }
            Request::Release { job, owner } => {
                Response::Released(allocator?.release(&job, (caller, owner)).await?)
            }
        })
    };
    tokio::spawn(async { drop(reply.send(respond.await)) });
}
