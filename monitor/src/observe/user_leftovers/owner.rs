//! What keeps a user's objects whatever they hold: the site's exemptions, and the user's home.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::domain::ids::Uid;
use crate::domain::leftovers::Kept;
use crate::kernel::accounts;
use crate::kernel::host_files::HostFiles;
use crate::kernel::scratch::Directory;
use crate::observe::leftovers::ExemptPaths;
use crate::observe::process_table::Exemptions;

pub struct OwnerRules {
    pub name: String,
    /// Why all that the user owns stays.
    pub kept: Option<Kept>,
    exempt_paths: Vec<PathBuf>,
    /// The home as the account has it, and with the links on the way to it resolved.
    homes: Vec<PathBuf>,
}

impl OwnerRules {
    pub fn of(user: Uid, host: &HostFiles, exemptions: &Exemptions, paths: &ExemptPaths) -> Self {
        // No controller lists a job under a subordinate uid, while a user's running container may have one.
        let Some((name, home)) = accounts::name_and_home(user) else {
            let (name, kept) = (user.0.to_string(), Some(Kept::NoAccount));
            return Self { name, kept, exempt_paths: Vec::new(), homes: Vec::new() };
        };
        let mut exempt_paths = paths.of(user, || Some(name.clone()));
        // The config's paths were resolved in our own mount namespace, and a link may be newer.
        exempt_paths.extend(Vec::from_iter(
            exempt_paths.iter().filter_map(|path| host.resolve_locally(path)),
        ));
        Self {
            kept: exemptions.covers_files_of(user).then_some(Kept::Exempt),
            exempt_paths,
            homes: host.resolve_locally(&home).into_iter().chain([home]).collect(),
            name,
        }
    }

    pub fn keeps(&self, directory: &Directory, name: &CStr) -> Option<Kept> {
        let name = Path::new(OsStr::from_bytes(name.to_bytes()));
        for top in &directory.host_paths {
            let entry = top.join(name);
            let holds = |path: &PathBuf| {
                path.starts_with(&entry)
                    && path.strip_prefix(top).is_ok_and(|names| directory.may_have(names))
            };
            if self.exempt_paths.iter().any(|path| entry.starts_with(path) || holds(path)) {
                return Some(Kept::Exempt);
            }
            if self.homes.iter().any(|home| home.starts_with(&entry)) {
                return Some(Kept::Home);
            }
        }
        self.kept
    }
}
