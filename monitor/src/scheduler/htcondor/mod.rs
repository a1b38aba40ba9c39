//! HTCondor: the arguments of a condor_starter, and the job that it runs.

pub mod query;

use super::Claim;
use crate::domain::ids::Pid;
use crate::domain::job::{JobKey, decimal};
use crate::kernel::process;

/// Finds the slot in `condor_starter [-a2 TEXT] [-a NAME] [-slot-name SLOT] HOST`.
///
/// A job's owner has a say in TEXT, and NAME is a job id where `STARTER_LOG_NAME_APPEND` says so.
pub fn claim(arguments: &[Vec<u8>]) -> Option<Claim> {
    let (program, rest) = arguments.split_first()?;
    if !program.rsplit(|&byte| byte == b'/').next()?.starts_with(b"condor_starter") {
        return None;
    }
    let (mut appended, mut named) = (None, None);
    let mut words = rest.iter();
    while let Some(word) = words.next() {
        match word.as_slice() {
            b"-a2" | b"-local-name" => drop(words.next()),
            b"-a" => appended = words.next(),
            b"-slot-name" => named = words.next(),
            // The startd runs this to learn what the starter can do.
            b"-classad" => return None,
            _ => {}
        }
    }
    let name = named.or(appended).and_then(|name| name.split(|&byte| byte == b'@').next());
    Some(name.and_then(JobKey::slot).map_or(Claim::Unreadable, Claim::Supervises))
}

/// `Cluster.Proc`. The job's owner can rewrite the file that it comes from, so it is only a label.
pub fn job_id(starter: Pid) -> Option<String> {
    let ad = process::file_in_working_directory(starter, ".job.ad").ok()?;
    let number = |name: &[u8]| {
        let value = |line: &[u8]| decimal::<u32>(line.strip_prefix(name)?.strip_prefix(b" = ")?);
        ad.split(|&byte| byte == b'\n').find_map(value)
    };
    Some(format!("{}.{}", number(b"ClusterId")?, number(b"ProcId")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slot_comes_only_from_arguments_that_the_startd_chose() {
        let claim = |words: &str| claim(&words.split('|').map(Vec::from).collect::<Vec<_>>());
        let slot = Some(Claim::Supervises(JobKey::Slot("slot1_4".into())));
        assert_eq!(claim("condor_starter|-f|-local-name|slot_type_1|-a|slot1_4|host"), slot);
        assert_eq!(claim("/usr/sbin/condor_starter|-a|12.0|-slot-name|slot1_4|host"), slot);
        assert_eq!(claim("condor_starter|-a2|-slot-name|-a|slot1_4|host"), slot);
        assert_eq!(claim("condor_starter|-a2|x -a slot1_4|host"), Some(Claim::Unreadable));
        assert_eq!(claim("condor_starter|-a|12.0|host"), Some(Claim::Unreadable));
        assert_eq!(claim("condor_starter|-classad"), None);
        assert_eq!(claim("less|condor_starter|-a|slot1_4"), None);
    }
}
