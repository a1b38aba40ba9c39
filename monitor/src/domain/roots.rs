//! The subtrees that cgsteward may read and act in, and where each is mounted.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::ids::HierarchyId;
use super::path::CgroupPath;
use super::text::Printable;

/// Where a cgroup is. Over time, many cgroups can have the same place.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CgroupRef {
    pub hierarchy: HierarchyId,
    pub path: CgroupPath,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Root {
    pub hierarchy: HierarchyId,
    /// `unified`, `copy`, or a v1 hierarchy's controllers, such as `cpu,cpuacct`.
    pub label: String,
    /// The subtree that is in scope.
    pub top: CgroupPath,
    pub mount_point: PathBuf,
    /// The cgroup that appears at the mount point. It is not `/` for a bind mount.
    pub mount_root: CgroupPath,
    pub device: u64,
    /// Ordinary files that mirror some node's cgroups. They are never changed.
    pub is_copy: bool,
    /// Mounted with `memory_recursiveprot`: a cgroup's `memory.min` covers its descendants.
    pub recursive_protection: bool,
}

impl Root {
    pub fn is_unified(&self) -> bool {
        self.hierarchy == HierarchyId::UNIFIED
    }

    /// Whether this is a v1 hierarchy with that controller.
    pub fn has_v1(&self, controller: &str) -> bool {
        self.label.split(',').any(|name| name == controller)
    }

    pub fn cgroup(&self, path: CgroupPath) -> CgroupRef {
        CgroupRef { hierarchy: self.hierarchy, path }
    }

    /// A cgroup's directory as the administrator would type it, escaped.
    pub fn show(&self, path: &CgroupPath) -> String {
        let directory = match path.below(&self.mount_root) {
            Some([]) => self.mount_point.clone(),
            Some(rest) => self.mount_point.join(OsStr::from_bytes(rest)),
            None => return format!("{}:{path}", self.label),
        };
        Printable(directory.as_os_str().as_bytes()).to_string()
    }
}

/// No root lies within another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roots(Vec<Root>);

impl Roots {
    /// Drops each root that another covers, so that no cgroup is seen twice.
    pub fn new(mut candidates: Vec<Root>) -> Self {
        candidates.sort_by_key(|root| (root.hierarchy, root.top.components().count()));
        let mut roots = Self::default();
        for root in candidates {
            if roots.holding(root.hierarchy, &root.top).is_none() {
                roots.0.push(root);
            }
        }
        roots
    }

    pub fn iter(&self) -> impl Iterator<Item = &Root> {
        self.0.iter()
    }

    pub fn holding(&self, hierarchy: HierarchyId, path: &CgroupPath) -> Option<&Root> {
        self.iter().find(|root| root.hierarchy == hierarchy && path.is_within(&root.top))
    }

    pub fn of(&self, cgroup: &CgroupRef) -> Option<&Root> {
        self.holding(cgroup.hierarchy, &cgroup.path)
    }

    pub fn label(&self, hierarchy: HierarchyId) -> &str {
        self.iter().find(|root| root.hierarchy == hierarchy).map_or("unmounted", |root| &root.label)
    }

    pub fn show(&self, cgroup: &CgroupRef) -> String {
        match self.iter().find(|root| root.hierarchy == cgroup.hierarchy) {
            Some(first) => self.of(cgroup).unwrap_or(first).show(&cgroup.path),
            None => cgroup.path.to_string(),
        }
    }
}
