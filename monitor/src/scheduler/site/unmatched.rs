//! Finds cgroups that are named like jobs, and that no layout matches.

use std::collections::BTreeMap;

use crate::domain::layout::is_systemd_unit;
use crate::domain::path::CgroupPath;
use crate::domain::roots::Roots;
use crate::domain::scheduler::Schedulers;
use crate::domain::text::printable;
use crate::kernel::dir::Dir;
use crate::kernel::walk::Walk;

const MAX_DEPTH: usize = 6;
const MAX_NOTES: usize = 5;
/// What comes before the id in the names of jobs' cgroups.
const MARKERS: [&str; 6] = ["jobid_", "job_", "job-", "job.", "job", "-j"];

/// A note for each kind of them, with the `path` that would match it.
pub fn unmatched_trees(roots: &Roots, schedulers: &Schedulers) -> Vec<String> {
    let mut examples = BTreeMap::new();
    for root in roots.iter() {
        let Ok(mut walk) = Dir::open(root, &root.top).map(Walk::new) else { continue };
        // A copy's own place is no part of a cgroup's path, and nor is the name of a v1 hierarchy in it.
        let mut start = if root.is_copy { root.top.clone() } else { CgroupPath::root() };
        while let Some(entered) = walk.enter_next().map(|dir| dir.map(drop)).transpose() {
            let Ok(()) = entered else { continue };
            let path = walk.path(&root.top);
            let is_known = schedulers.classify(&path).is_some();
            if root.is_copy && walk.names().len() == 1 {
                start =
                    if walk.dir().has("release_agent") { path.clone() } else { root.top.clone() };
            }
            let own_path = String::from_utf8_lossy(path.below(&start).unwrap_or_default());
            let pattern = pattern(&own_path).filter(|_| !is_known);
            if is_known || pattern.is_some() || walk.names().len() >= MAX_DEPTH {
                walk.skip_children();
            }
            if let Some(pattern) = pattern.filter(|_| examples.len() < MAX_NOTES) {
                examples.entry(pattern).or_insert_with(|| root.show(&path));
            }
        }
    }
    let note = |(pattern, example): (String, String)| {
        format!(
            "{example} looks like a job, and matches no layout. If it is one, add a [[layout]] with path = '{}'",
            printable(&pattern)
        )
    };
    examples.into_iter().map(note).collect()
}

fn is_digit(character: char) -> bool {
    character.is_ascii_digit()
}

fn pattern(path: &str) -> Option<String> {
    let (parent, name) = path.trim_start_matches('/').rsplit_once('/')?;
    let after_id = name.trim_start_matches(is_digit);
    let is_bare_id = after_id.len() < name.len()
        && (after_id.is_empty() || after_id.starts_with(['.', '[']))
        && !is_systemd_unit(name.as_bytes());
    let marked = MARKERS.iter().find_map(|marker| {
        let (before, id) = name.rsplit_once(marker).filter(|(_, id)| id.starts_with(is_digit))?;
        Some((&name[..before.len() + marker.len()], id.trim_start_matches(is_digit)))
    });
    // Flux has a rank, and then an id that is not a number.
    let flux = name.split_once("shell-").filter(|(_, rest)| rest.starts_with(is_digit));
    let flux =
        flux.and_then(|_| Some((&name[..=name.strip_suffix(".service")?.rfind('-')?], ".service")));
    let (before, after) = is_bare_id.then_some(("", "")).or(marked).or(flux)?;
    Some(format!("{}{{job}}{after}", without_numbers(&format!("{parent}/{before}"))))
}

fn without_numbers(text: &str) -> String {
    let mut characters =
        Vec::from_iter(text.chars().map(|one| if is_digit(one) { '*' } else { one }));
    characters.dedup_by(|a, b| (*a, *b) == ('*', '*'));
    String::from_iter(characters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_a_job_id_gives_a_pattern_and_a_systems_own_gives_none() {
        for (path, expected) in [
            (
                "/oar.slice/oar-u1000.slice/oar-u1000-j7.slice",
                "oar.slice/oar-u*.slice/oar-u*-j{job}.slice",
            ),
            (
                "/user@9.service/imp-shell-0-fPY6.service",
                "user@*.service/imp-shell-*-{job}.service",
            ),
            ("/torque/12.head", "torque/{job}"),
            ("/lsf/cluster/job.12", "lsf/cluster/job.{job}"),
            ("/user.slice/user-1000.slice", ""),
            ("/user.slice/session-3.scope", ""),
            ("/system.slice/systemd-journald.service", ""),
            ("/system.slice/389.service", ""),
            ("/docker/0123abcd", ""),
        ] {
            assert_eq!(pattern(path).unwrap_or_default(), expected, "{path}");
        }
    }

    #[test]
    fn the_path_that_is_suggested_for_a_copy_starts_at_its_hierarchy() {
        let copy = tempfile::tempdir().unwrap();
        for job in ["oar.slice/oar-j7.slice", "memory/torque/12.head"] {
            std::fs::create_dir_all(copy.path().join(job)).unwrap();
        }
        std::fs::write(copy.path().join("memory/release_agent"), "").unwrap();
        let roots = crate::kernel::mounts::discover(&[copy.path().to_owned()]).unwrap();
        let notes = unmatched_trees(&roots, &crate::testing::schedulers());
        let paths = Vec::from_iter(notes.iter().map(|note| note.split_once("path = ").unwrap().1));
        assert_eq!(paths, ["'oar.slice/oar-j{job}.slice'", "'torque/{job}'"]);
    }
}
