//! Finds, in what the model knows, where the jobs of some calls may have left something.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::domain::controller::Scope;
use crate::domain::epilog::{CgroupQuery, DescendantQuery, Epilog, EpilogQuery};
use crate::domain::model::jobs::NodeState;
use crate::domain::model::processes::ProcessState;
use crate::domain::scheduler::Scheduler;

/// Gives a query for each call. It goes through the node's jobs only once, however many calls there are.
/// No two of the calls may be for the same job, or be hooks of the same scheduler.
pub fn queries(
    node: &NodeState,
    processes: &ProcessState,
    epilogs: Vec<Arc<Epilog>>,
    max_directories: usize,
) -> Vec<EpilogQuery> {
    let new = |epilog: Arc<Epilog>| {
        let name = (epilog.scheduler, epilog.job_id.clone());
        (
            name,
            EpilogQuery { epilog, cgroups: Vec::new(), descendants: Vec::new(), max_directories },
        )
    };
    let mut queries: BTreeMap<_, _> = epilogs.into_iter().map(new).collect();
    // A job concerns its own epilog, and any hook of its scheduler.
    let callers =
        |scheduler: Scheduler, id: &str| [(scheduler, Some(id.to_owned())), (scheduler, None)];

    let descent = &processes.descent;
    for (instance, creator) in descent.creators(|_| true) {
        let id = descent.id(&instance);
        for name in callers(instance.job.scheduler, &id) {
            let Some(EpilogQuery { epilog, descendants, .. }) = queries.get_mut(&name) else {
                continue;
            };
            let is_covered = if epilog.is_hook() {
                instance.supervisor != epilog.caller.supervisor
            } else {
                descent
                    .question_about(node, &instance, Scope::Here)
                    .is_some_and(|it| epilog.covers(&it.nodes))
            };
            if is_covered {
                descendants.push(DescendantQuery {
                    instance: instance.clone(),
                    id: id.clone(),
                    user: creator.user,
                    lineages: creator.lineages.clone(),
                });
            }
        }
    }

    for (key, job) in &node.jobs {
        for name in callers(key.scheduler, &job.id(key)) {
            let Some(query) = queries.get_mut(&name) else { continue };
            // An epilog proves the end of its own run, and a requeued job has others.
            if key.is_run_id() && query.epilog.run().is_some_and(|own| own != *key) {
                continue;
            }
            let mut id = job.id(key);
            // A hook's own slot may already go by the id of the job that is starting.
            if query.epilog.is_hook() && job.supervisor() == query.epilog.caller.supervisor {
                let earlier =
                    query.descendants.iter().filter(|earlier| earlier.instance.job == *key);
                let last = earlier
                    .max_by_key(|earlier| earlier.instance.supervisor.map(|it| it.start_ticks));
                id = last.map_or_else(|| key.name.to_string(), |last| last.id.clone());
            }
            query.cgroups.push(CgroupQuery {
                key: key.clone(),
                id,
                paths: job.to_inspect(key).paths,
            });
        }
    }
    queries.into_values().collect()
}
