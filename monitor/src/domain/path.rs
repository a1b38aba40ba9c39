//! The path of a cgroup within its hierarchy.

use std::fmt;

use bytes::Bytes;

use super::text::Printable;

/// A path from the root of a hierarchy, as `/proc/PID/cgroup` shows it: `/`, or `/a/b`.
///
/// It stays bytes, since users name the directories below their jobs. `Display` escapes it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CgroupPath(Bytes);

impl CgroupPath {
    /// Takes a path in the kernel's form.
    pub fn new(path: impl Into<Bytes>) -> Self {
        Self(path.into())
    }

    pub fn root() -> Self {
        Self::new("/")
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn components(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.0.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
    }

    /// The last component; empty for the root.
    pub fn name(&self) -> &[u8] {
        self.components().next_back().unwrap_or_default()
    }

    pub fn join(&self, name: &[u8]) -> Self {
        Self::new([self.stem(), b"/", name].concat())
    }

    pub fn parent(&self) -> Option<Self> {
        let cut = self.stem().iter().rposition(|&byte| byte == b'/')?;
        Some(Self(self.0.slice(..cut.max(1))))
    }

    /// The first `depth` components.
    pub fn truncate(&self, depth: usize) -> Self {
        let mut slashes = self.0.iter().enumerate().filter(|&(_, &byte)| byte == b'/');
        match slashes.nth(depth) {
            Some((cut, _)) => Self(self.0.slice(..cut.max(1))),
            None => self.clone(),
        }
    }

    /// What follows `ancestor`, with no leading slash; empty if the two are equal.
    pub fn below(&self, ancestor: &Self) -> Option<&[u8]> {
        match self.stem().strip_prefix(ancestor.stem())? {
            [] => Some(&[]),
            [b'/', rest @ ..] => Some(rest),
            _ => None,
        }
    }

    /// Whether this is `ancestor` or lies below it.
    pub fn is_within(&self, ancestor: &Self) -> bool {
        self.below(ancestor).is_some()
    }

    fn stem(&self) -> &[u8] {
        self.0.strip_suffix(b"/").unwrap_or(&self.0)
    }
}

impl fmt::Display for CgroupPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Printable(&self.0).fmt(f)
    }
}

impl fmt::Debug for CgroupPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &'static str) -> CgroupPath {
        CgroupPath::new(text)
    }

    #[test]
    fn a_shared_prefix_is_not_ancestry() {
        assert!(path("/job_1/a").is_within(&path("/job_1")));
        assert!(path("/job_1").is_within(&path("/")));
        assert!(!path("/job_10").is_within(&path("/job_1")));
    }

    #[test]
    fn the_root_has_one_spelling() {
        assert_eq!(path("/a").parent(), Some(CgroupPath::root()));
        assert_eq!(path("/a/b").truncate(0), CgroupPath::root());
        assert_eq!(CgroupPath::root().parent(), None);
        assert_eq!(CgroupPath::root().join(b"a"), path("/a"));
    }

    #[test]
    fn truncate_keeps_whole_components() {
        assert_eq!(path("/a/b/c").truncate(2), path("/a/b"));
        assert_eq!(path("/a/b").truncate(5), path("/a/b"));
    }
}
