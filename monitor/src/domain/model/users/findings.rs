//! Puts what users with no job still own into words.

use super::{Owner, UserLeftovers};
use crate::domain::action::Repair;
use crate::domain::blindness::Blindness;
use crate::domain::controller::ListedUsers;
use crate::domain::ids::Uid;
use crate::domain::leftovers::ObjectKind;
use crate::domain::leftovers::by_user::{Category, Holding};
use crate::domain::model::jobs::NodeState;
use crate::domain::report::Finding;
use crate::domain::text::{bytes, span};

impl UserLeftovers {
    pub fn findings(&self, node: &NodeState) -> Vec<Finding> {
        let Some(survey) = self.surveyed() else { return Vec::new() };
        let mut findings = Vec::new();
        for (&(user, category), holding) in &survey.holdings {
            let Some(owner) = self.owners.get(&user) else { continue };
            let is_listed = last_listing(node, owner).is_some_and(|it| it.all.contains(&user));
            if !owner.jobless.has_lasted(node.policy.grace) || is_listed || is_minor(node, holding)
            {
                continue;
            }
            let advice = advice(node, (user, owner), category, holding);
            findings.push(Finding {
                user: Some(survey.name_of(user)),
                provisional: owner.unlisted_since.is_none() && !node.controllers.are_absent,
                ..Finding::of_node(category.finding(), self.evidence(node, user, category), advice)
            });
        }
        findings
    }

    pub(super) fn evidence(&self, node: &NodeState, user: Uid, category: Category) -> String {
        let (Some(survey), Some(owner)) = (self.surveyed(), self.owners.get(&user)) else {
            return String::new();
        };
        let Some(holding) = survey.holdings.get(&(user, category)) else { return String::new() };
        let jobless = span(owner.jobless.last_seen.since(owner.jobless.since));
        let size =
            if holding.bytes > 0 { format!("{} in ", bytes(holding.bytes)) } else { String::new() };
        let objects = holding.describe(ToString::to_string);
        let mut facts = vec![format!("no job here for {jobless}, and {size}{objects}")];
        let limits = survey.context.limits.iter();
        facts.extend(
            limits.filter(|it| holding.counts.contains_key(&it.kind)).map(ToString::to_string),
        );
        match node.controllers.users(owner.jobless.since).map(|answer| &answer.users) {
            Some(Ok(_)) => facts.push("the controller lists no job of the user".to_owned()),
            Some(Err(error)) if !node.controllers.are_absent => {
                facts.push(format!("the controller gave no listing: {error}"))
            }
            _ => {}
        }
        facts.extend(owner.attempts.get(&category).and_then(|attempts| attempts.describe()));
        facts.join("; ")
    }

    /// The entries of `unchecked`. These can name paths and users.
    pub fn unchecked(&self, node: &NodeState) -> Vec<String> {
        let mut entries = Vec::new();
        match &self.last_survey {
            Some(Ok(survey)) => {
                entries.extend(survey.context.refusals.iter().map(|why| format!("config: {why}")));
                entries.extend(survey.context.gaps.iter().map(|why| format!("leftovers: {why}")));
            }
            Some(Err(error)) => entries.push(format!("leftovers: {error}")),
            None => {}
        }
        for deletion in self.deletions().iter().filter(|deletion| deletion.failure.is_some()) {
            entries.push(Blindness::Enforce.entry(format!("a purge has stopped at {deletion}")));
        }
        for repair in [Repair::PurgeIpc, Repair::PurgeScratch] {
            let lack = match &self.last_survey {
                _ if !node.policy.daemon_enforces(repair) => continue,
                _ if node.controllers.are_absent => "this node has no controller to ask",
                Some(Err(_)) => "what users own cannot be read",
                _ => continue,
            };
            entries.push(Blindness::Enforce.entry(format!("`{repair}` cannot work, since {lack}")));
        }
        entries
    }
}

fn last_listing<'n>(node: &'n NodeState, owner: &Owner) -> Option<&'n ListedUsers> {
    node.controllers.users(owner.jobless.since)?.users.as_ref().ok()
}

/// Segments alone take only memory, and so have the threshold that a job's memory has.
fn is_minor(node: &NodeState, holding: &Holding) -> bool {
    holding.counts.keys().eq(&[ObjectKind::Sysv])
        && (holding.bytes <= node.policy.leftovers.report_above || holding.deletable == 0)
}

fn advice(
    node: &NodeState,
    (user, owner): (Uid, &Owner),
    category: Category,
    holding: &Holding,
) -> String {
    let policy = &node.policy;
    let Some(repair) = category.repair() else {
        let commands = holding.largest.iter().filter_map(|owned| owned.command.as_ref());
        let commands = Vec::from_iter(commands.map(|command| format!("`{command}`")));
        return format!(
            "run {}; `cgsteward leftovers` has the command for each",
            commands.join(", ")
        );
    };
    let pending = last_listing(node, owner).and_then(|users| users.pending.as_ref());
    if holding.deletable == 0 {
        "ask the user to delete them: `cgsteward leftovers` says why no purge does".to_owned()
    } else if node.controllers.are_absent {
        "ask the user to delete them: no controller can say that the user has no job here"
            .to_owned()
    } else if !policy.daemon_enforces(repair) {
        format!("ask the user to delete them, or {}", policy.how_to_enforce(repair))
    } else if owner.absent_since.is_none() {
        "they stay while the user has a process here".to_owned()
    } else if pending.is_some_and(|it| it.awaiting.contains(&user))
        && !policy.leftovers.keep_for.is_zero()
    {
        "they stay while a pending job of the user asks for this node".to_owned()
    } else {
        format!(
            "the daemon deletes them once the user has had no job and no process here for {}",
            span(policy.leftovers.keep_for)
        )
    }
}
