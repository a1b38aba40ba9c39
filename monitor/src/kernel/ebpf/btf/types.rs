//! Reads BTF in place. A kernel has over 100,000 types and we want a few dozen, so decoding them
//! all, as libraries do, would be most of the time and the memory that a start takes.

use std::ffi::CStr;

use anyhow::{Context, Result, bail, ensure};

const MAGIC: u32 = 0xeb9f;
pub const INT: u32 = 1;
const POINTER: u32 = 2;
pub const ARRAY: u32 = 3;
pub const STRUCT: u32 = 4;
pub const UNION: u32 = 5;
pub const ENUM: u32 = 6;
/// typedef, volatile, const, restrict and a type tag.
const ALIASES: [u32; 5] = [8, 9, 10, 11, 18];

type Words<'a> = &'a [[u8; 4]];

pub struct Types<'a> {
    /// By id, from 1.
    types: Vec<Type<'a>>,
    strings: &'a [u8],
}

/// Its name, its kind and item count, its size or target, and then its items.
#[derive(Clone, Copy)]
pub struct Type<'a>(Words<'a>);

impl Type<'_> {
    fn word(self, index: usize) -> u32 {
        u32::from_ne_bytes(self.0[index])
    }

    fn kind(self) -> u32 {
        self.word(1) >> 24 & 0x7f
    }

    fn items(self) -> usize {
        self.word(1) as usize & 0xff_ffff
    }

    fn length(self) -> Result<usize> {
        Ok(3 + match self.kind() {
            // And var and decl_tag.
            INT | 14 | 17 => 1,
            ARRAY => 3,
            // And datasec and enum64.
            STRUCT | UNION | 15 | 19 => 3 * self.items(),
            // And func_proto.
            ENUM | 13 => 2 * self.items(),
            // And fwd, func and float.
            POINTER | 7 | 12 | 16 => 0,
            kind if ALIASES.contains(&kind) => 0,
            kind => bail!("it has a type of the unknown kind {kind}"),
        })
    }
}

impl<'a> Types<'a> {
    pub fn new(btf: &'a [u8]) -> Result<Self> {
        const SHORT: &str = "it is cut short";
        let header = btf.as_chunks().0.first_chunk::<6>().context(SHORT)?.map(u32::from_ne_bytes);
        ensure!(header[0] & 0xffff == MAGIC, "it is not BTF");
        let section = |offset: u32, length: u32| {
            let rest = btf.get(header[1] as usize + offset as usize..);
            rest.and_then(|rest| rest.get(..length as usize)).context(SHORT)
        };
        let (mut rest, mut types) = (section(header[2], header[3])?.as_chunks().0, Vec::new());
        while !rest.is_empty() {
            let length = Type(rest.get(..3).context(SHORT)?).length()?;
            types.push(Type(rest.split_off(..length).context(SHORT)?));
        }
        Ok(Self { types, strings: section(header[4], header[5])? })
    }

    /// Each struct and enum, with its name.
    pub fn named(&self) -> impl Iterator<Item = (&'a [u8], Type<'a>)> {
        let wanted = self.types.iter().filter(|found| matches!(found.kind(), STRUCT | ENUM));
        wanted.map(|&found| (self.string(found.word(0)), found))
    }

    /// The byte offset and the type of a member, given as `a.b`. An index selects from an array.
    pub fn member(&self, within: Type<'a>, path: &str) -> Option<(u32, Type<'a>)> {
        path.split('.').try_fold((0, within), |(offset, outer), name| {
            let (inner, found) = match name.parse::<u32>() {
                Ok(index) if outer.kind() == ARRAY => {
                    let element = self.resolve(outer.word(3))?;
                    (index * self.size(element)?, element)
                }
                _ => self.own_member(outer, name)?,
            };
            Some((offset + inner, found))
        })
    }

    /// Also looks into anonymous structs and unions.
    fn own_member(&self, outer: Type<'a>, name: &str) -> Option<(u32, Type<'a>)> {
        let members = if matches!(outer.kind(), STRUCT | UNION) { outer.items() } else { 0 };
        (1..=members).find_map(|index| {
            // The top byte is a bitfield's width.
            let offset = (outer.word(3 * index + 2) & 0xff_ffff) / 8;
            let found = || self.resolve(outer.word(3 * index + 1));
            match self.string(outer.word(3 * index)) {
                b"" => self.own_member(found()?, name).map(|(inner, it)| (offset + inner, it)),
                own if own == name.as_bytes() => Some((offset, found()?)),
                _ => None,
            }
        })
    }

    pub fn size(&self, of: Type) -> Option<u32> {
        match of.kind() {
            ARRAY => of.word(5).checked_mul(self.size(self.resolve(of.word(3))?)?),
            POINTER => Some(8),
            _ => Some(of.word(2)),
        }
    }

    pub fn enumerator(&self, of: Type, name: &str) -> Option<u32> {
        let mut items = (0..of.items()).map(|index| 3 + 2 * index).filter(|_| of.kind() == ENUM);
        items.find(|&at| self.string(of.word(at)) == name.as_bytes()).map(|at| of.word(at + 1))
    }

    fn resolve(&self, id: u32) -> Option<Type<'a>> {
        let found = *self.types.get((id as usize).checked_sub(1)?)?;
        if ALIASES.contains(&found.kind()) { self.resolve(found.word(2)) } else { Some(found) }
    }

    fn string(&self, offset: u32) -> &'a [u8] {
        let rest = self.strings.get(offset as usize..).unwrap_or_default();
        CStr::from_bytes_until_nul(rest).map_or(b"", CStr::to_bytes)
    }
}
