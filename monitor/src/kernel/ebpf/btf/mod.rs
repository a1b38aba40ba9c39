//! Looks up, in the running kernel's BTF, where the fields are that the programs read.

mod fields;
#[cfg(test)]
mod rhel;
mod types;

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use cgsteward_ebpf::Field;

use self::fields::{FIELDS, Source};
use self::types::Types;

/// `None` for what this kernel lacks. Each program says what it cannot do without.
pub struct Layout([Option<u32>; Field::COUNT]);

impl Layout {
    pub fn read() -> Result<Self> {
        Self::parse(&std::fs::read("/sys/kernel/btf/vmlinux")?)
    }

    fn parse(btf: &[u8]) -> Result<Self> {
        let types = Types::new(btf)?;
        // Several types can have one name, where a driver has a private one.
        let mut owners: BTreeMap<_, _> = (FIELDS.iter().flat_map(|(_, _, names)| *names))
            .map(|name| (split(name).0.as_bytes(), Vec::new()))
            .collect();
        for (name, found) in types.named() {
            if let Some(namesakes) = owners.get_mut(name) {
                namesakes.push(found);
            }
        }
        let look_up = |source, (owner, path): (&str, &str)| {
            owners[owner.as_bytes()].iter().find_map(|&owner| match source {
                Source::Offset => Some(types.member(owner, path)?.0),
                Source::Size => types.size(types.member(owner, path)?.1),
                Source::Enumerator => types.enumerator(owner, path),
            })
        };
        let mut table = [None; Field::COUNT];
        for (field, source, names) in FIELDS {
            table[field as usize] = names.iter().find_map(|name| look_up(source, split(name)));
        }
        Ok(Self(table))
    }

    /// Fails with the kernel's own names for the first field that it lacks.
    pub fn require(&self, fields: &[&[Field]]) -> Result<()> {
        let lacks =
            |field| self.get(field).is_none() && fields.iter().any(|set| set.contains(&field));
        match FIELDS.iter().find(|(field, ..)| lacks(*field)) {
            Some((_, _, names)) => Err(anyhow!("the kernel's BTF has no {}", names.join(" or "))),
            None => Ok(()),
        }
    }

    pub fn get(&self, field: Field) -> Option<u32> {
        self.0[field as usize]
    }

    pub fn table(&self) -> [u32; Field::COUNT] {
        self.0.map(Option::unwrap_or_default)
    }
}

/// A type's name, and the path to a member of it.
fn split(name: &str) -> (&str, &str) {
    name.split_once('.').unwrap_or((name, ""))
}
