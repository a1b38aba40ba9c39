//! Finds how much memory Slurm may hand out on this node.

use super::settings::Settings;
use crate::domain::checks::Status;
use crate::domain::ram::MemoryOffer;
use crate::domain::text::{bytes, printable};

use crate::scheduler::checks::Checker;
use crate::scheduler::slurm::{Slurm, nodes};

const NAME: &str = "Slurm memory";

pub fn find_offer(config: &Slurm, checker: &mut Checker, settings: &Settings) {
    let names = nodes::own_names(config);
    let mebibytes = |key| {
        let entry = names.iter().find_map(|name| nodes::setting(&settings.slurm, name, key))?;
        Some((u64::from(entry.value.parse::<u32>().ok()?), &entry.line))
    };
    let Some((real, line)) = mebibytes("RealMemory") else {
        let detail = format!("slurm.conf gives no RealMemory for {}", printable(&names[0]));
        return checker.result.note(NAME, Status::Skipped, detail);
    };
    let reserved = mebibytes("MemSpecLimit").map_or(0, |(reserved, _)| reserved.min(real));
    let offer = MemoryOffer {
        scheduler: checker.scheduler,
        bytes: (real - reserved) << 20,
        source: format!("RealMemory={real} in {line}"),
        reserved_bytes: reserved << 20,
        setting: |bytes| format!("`RealMemory={}` for this node", bytes >> 20),
    };
    checker.result.note(NAME, Status::Passed, format!("it may hand out {}", bytes(offer.bytes)));
    checker.result.memory_offers.push(offer);
}
