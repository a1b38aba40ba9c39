//! Turns a memory allocation into limits by Slurm's formula, so that a site's settings carry over.

use serde::Deserialize;

/// Each is named after its key in Slurm's `cgroup.conf`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemoryRules {
    pub constrain_ram_space: bool,
    pub constrain_swap_space: bool,
    pub allowed_ram_space: f32,
    pub allowed_swap_space: f32,
    pub max_ram_percent: f32,
    pub max_swap_percent: f32,
    pub min_ram_space: u32,
}

impl Default for MemoryRules {
    fn default() -> Self {
        Self {
            constrain_ram_space: true,
            constrain_swap_space: true,
            allowed_ram_space: 100.0,
            allowed_swap_space: 0.0,
            max_ram_percent: 100.0,
            max_swap_percent: 100.0,
            min_ram_space: 30,
        }
    }
}

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLimits {
    pub hard: u64,
    pub soft: u64,
    /// Memory and swap together.
    pub with_swap: Option<u64>,
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "the formula truncates"
)]
fn percent(mebibytes: u64, share: f32) -> u64 {
    ((mebibytes << 20) as f64 * (f64::from(share) / 100.0)) as u64
}

impl MemoryRules {
    /// Both amounts are in MiB. An allocation of zero stands for the whole node.
    pub fn limits(&self, allocation: u64, node: u64) -> Option<MemoryLimits> {
        let floor = u64::from(self.min_ram_space) << 20;
        let bound = |bytes: u64, cap: u64| if bytes < floor { floor } else { bytes.min(cap) };
        let ram_cap = percent(node, self.max_ram_percent);
        let ram = |share| {
            bound(if allocation == 0 { node << 20 } else { percent(allocation, share) }, ram_cap)
        };

        let hard = ram(if self.constrain_ram_space { self.allowed_ram_space } else { 100.0 });
        let swap =
            percent(if allocation == 0 { node } else { allocation }, self.allowed_swap_space);
        let with_swap = bound(
            hard.saturating_add(swap),
            ram_cap.saturating_add(percent(node, self.max_swap_percent)),
        );
        (self.constrain_ram_space || self.constrain_swap_space).then_some(MemoryLimits {
            hard: if self.constrain_ram_space { hard } else { with_swap },
            soft: hard.min(ram(100.0)),
            with_swap: self.constrain_swap_space.then_some(with_swap),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_the_limits_that_slurm_would() {
        let both = MemoryRules::default();
        let ram = MemoryRules { constrain_swap_space: false, ..both };
        for (allocation, rules, hard, soft, with_swap) in [
            (5000, both, 5_242_880_000, 5_242_880_000, Some(5_242_880_000)),
            (
                1000,
                MemoryRules { allowed_ram_space: 150.0, allowed_swap_space: 50.0, ..both },
                1_572_864_000,
                1_048_576_000,
                Some(2_097_152_000),
            ),
            (10, ram, 31_457_280, 31_457_280, None),
            (0, MemoryRules { max_ram_percent: 90.0, ..ram }, 60_397_977_600, 60_397_977_600, None),
            (
                1000,
                MemoryRules { constrain_ram_space: false, allowed_swap_space: 25.0, ..both },
                1_310_720_000,
                1_048_576_000,
                Some(1_310_720_000),
            ),
        ] {
            assert_eq!(
                rules.limits(allocation, 64_000),
                Some(MemoryLimits { hard, soft, with_swap })
            );
        }
    }
}
