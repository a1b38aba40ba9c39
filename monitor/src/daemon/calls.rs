//! Passes the control socket's requests on to the allocator, and its notices on to the metrics.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use tokio::sync::{mpsc, watch};

use super::node::Node;
use crate::allocator::{Allocator, Notice};
use crate::domain::job::JobKey;
use crate::domain::outcome::Outcome;
use crate::domain::report::Report;
use crate::kernel::mounts;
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

/// `report` gives nothing until the first scan has finished. Any waiting is left to a new task.
pub fn answer(
    call: Call,
    allocator: &Result<Arc<Allocator>, String>,
    report: impl FnOnce() -> Option<Report>,
) {
    let Call { request, caller, hung_up, reply } = call;
    let report = matches!(request, Request::Status).then(report).flatten();
    let allocator =
        allocator.clone().map_err(|reason| anyhow!("this daemon cannot allocate: {reason}"));
    let respond = async move {
        Ok(match request {
            Request::Status => {
                Response::Status(report.ok_or_else(|| anyhow!("the first scan has not finished"))?)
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
