//! `cgsteward leftovers`

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};

use super::{output, progress};
use crate::domain::leftovers::{Item, Listing, Owner, OwnerTotal};
use crate::domain::text::{bytes, count, printable};
use crate::kernel::mounts;
use crate::node::Node;
use crate::node::config::Config;
use crate::serve::control;

/// `--json` has more.
const MAX_ROWS: usize = 50;

pub fn run(config: Config, json: bool) -> Result<()> {
    let listing = progress::during("listing leftovers", || list(config))?;
    if json { output::json(&listing) } else { print(&listing) }
}

fn list(config: Config) -> Result<Listing> {
    control::leftovers(&config.socket).or_else(|error| {
        let roots = mounts::discover(&config.cgroup_roots)?;
        let error = printable(&format!("{error:#}"));
        let alone = Node::new(config).list_leftovers(&roots, &[]);
        let mut listing = alone.map_err(|own| anyhow!("{error}; without the daemon, {own:#}"))?;
        listing.notes.push(format!("running jobs' files are listed too, and none is traced to the job that made it, since {error}"));
        Ok(listing)
    })
}

fn job(Owner { scheduler, job, .. }: &Owner) -> String {
    scheduler.as_ref().zip(job.as_ref()).map_or("-".to_owned(), |(name, id)| format!("{name} {id}"))
}

fn print(Listing { items, owners, limits, notes, .. }: &Listing) -> Result<()> {
    let item = |Item { object, owner, in_use, kept, .. }: &Item| {
        let in_use = in_use.map_or("?", |in_use| if in_use { "yes" } else { "no" }).to_owned();
        let kept = kept.map_or("-".to_owned(), |reason| reason.to_string());
        [job(owner), owner.user.clone(), bytes(object.bytes), in_use, kept, object.name.to_string()]
    };
    let total = |total: &OwnerTotal| {
        [job(&total.owner), total.owner.user.clone(), bytes(total.bytes), total.count.to_string()]
    };
    let all: usize = owners.iter().map(|total| total.count).sum();
    if !items.is_empty() {
        output::table(
            ["JOB", "USER", "SIZE", "IN USE", "KEPT", "NAME"],
            items.iter().take(MAX_ROWS).map(item),
        )?;
        output::line("")?;
    }
    if items.len() > MAX_ROWS && all == 0 {
        output::line(&format!("Those are the {MAX_ROWS} largest.\n"))?;
    } else if items.len() > MAX_ROWS {
        output::line(&format!(
            "Those are the {MAX_ROWS} largest. Of tmpfs files and segments there are:\n"
        ))?;
        output::table(["JOB", "USER", "SIZE", "COUNT"], owners.iter().map(total))?;
        output::line("")?;
    }
    for Item { object, command, .. } in items {
        command.iter().try_for_each(|command| {
            output::line(&format!("to clear {}: {command}", object.name))
        })?;
    }
    limits
        .iter()
        .filter(|limit| limit.used > 0)
        .try_for_each(|limit| output::line(&limit.to_string()))?;
    output::notes(notes)?;
    let size = bytes(owners.iter().map(|total| total.bytes).sum());
    let mut summary = format!("{size} in {}", count(all, "file or segment", "files and segments"));
    let mut others = BTreeMap::<_, usize>::new();
    for kind in items.iter().map(|item| item.object.kind).filter(|kind| !kind.is_traced()) {
        *others.entry(kind).or_default() += 1;
    }
    for (kind, number) in others {
        let (one, many) = kind.nouns();
        summary = format!("{summary}, {}", count(number, one, many));
    }
    output::line(&summary)
}
