use proptest::prelude::*;

use super::*;
use crate::domain::job::JobName;
use crate::testing::{schedulers, seeded};

const MIB: u64 = 1 << 20;

fn job(id: u32) -> JobKey {
    JobKey { scheduler: schedulers().named("slurm").unwrap(), name: JobName::Number(id) }
}

fn held(mebibytes: u64) -> Charge {
    Charge { pages: mebibytes * MIB, ..Charge::default() }
}

/// A node of 3,000 MiB, whose kernel has 100, and whose cgroups have all its other pages.
fn account(hugetlb: u64, unaccounted: u64, charged: &[(Place, Charge)]) -> Account {
    let sum = charged.iter().fold(Charge::default(), |sum, (_, charge)| sum + *charge);
    let node = Meminfo {
        total: 3000 * MIB,
        free: (2900 - hugetlb - unaccounted) * MIB - sum.pages,
        hugetlb: hugetlb * MIB,
        anonymous: sum.pages - sum.tmpfs - sum.pages_reclaimable,
        tmpfs: sum.tmpfs,
        cache: sum.pages_reclaimable,
        cache_reclaimable: sum.pages_reclaimable,
        slab: 100 * MIB,
        ..Meminfo::default()
    };
    let query = AccountQuery {
        jobs: [(job(2), KnownJob { id: "2".to_owned(), has_ended: true })].into(),
        dying_tmpfs: [(job(3), 300 * MIB)].into(),
        ..AccountQuery::default()
    };
    Account::new(&node, &charged.iter().cloned().collect(), &query)
}

fn shortage(account: &Account, offered: u64) -> Option<Finding> {
    account.shortage(&MemoryOffer {
        scheduler: job(0).scheduler,
        bytes: offered * MIB,
        source: "it".to_owned(),
        reserved_bytes: 10 * MIB,
        setting: |bytes| (bytes / MIB).to_string(),
    })
}

#[test]
fn each_charge_has_its_owner_and_a_removed_jobs_tmpfs_is_its_leftover() {
    let removed = Charge { tmpfs: 500 * MIB, pages_reclaimable: 50 * MIB, ..held(550) };
    let account = account(
        0,
        0,
        &[
            (Place::Job(job(1)), held(700)),
            (Place::Job(job(2)), held(600)),
            (Place::Login("alice".to_owned()), held(20)),
            (Place::AboveJobs, removed),
        ],
    );
    let rows = account.by_owner.iter().map(|it| format!("{} {}", it.owner, it.bytes / MIB));
    let expected = "free 1030, slurm job 1 700, leftovers of slurm job 2 600, leftovers of slurm job 3 300, \
        leftovers of other ended jobs 200, kernel 100, dying cgroups 50, logins of alice 20";
    assert_eq!(Vec::from_iter(rows).join(", "), expected);

    let mut holders = account.holders();
    holders.keep_to_classes();
    let expected = "the largest holders of its 2.9 GiB were: leftovers of ended jobs 1.1 GiB, jobs 700.0 MiB, \
        kernel 100.0 MiB, logins 20.0 MiB";
    assert_eq!(holders.to_string(), expected);
    assert!(!format!("{holders:?}").contains("alice") && !format!("{holders:?}").contains("slurm"));
}

#[test]
fn only_what_jobs_do_not_hold_and_cannot_be_reclaimed_makes_a_node_short() {
    let service = |charge| [(Place::Service("a.service".to_owned()), charge)];
    let cache = Charge { pages_reclaimable: 2800 * MIB, ..held(2800) };
    for healthy in [
        account(0, 0, &[]),
        account(0, 0, &service(cache)),
        account(0, 0, &[(Place::Job(job(1)), held(2800))]),
        account(0, 2000, &[]),
    ] {
        assert_eq!(shortage(&healthy, 3000), None);
    }
    let finding = shortage(&account(2200, 0, &service(held(50))), 2500).unwrap();
    let evidence = "jobs can have 650.0 MiB of the 2.4 GiB that it offers; the rest is not reclaimable: \
        huge pages 2.1 GiB, kernel 100.0 MiB, a.service 50.0 MiB";
    assert_eq!((finding.evidence.as_str(), finding.critical), (evidence, false));
    assert!(finding.advice.ends_with("`vm.nr_hugepages`, or set 660"), "{}", finding.advice);
    assert!(shortage(&account(0, 0, &[(Place::Job(job(2)), held(900))]), 2500).is_some());
}

#[test]
fn a_job_with_no_memory_cgroup_is_noted_since_it_would_seem_to_be_a_service() {
    let mut account = account(0, 0, &[(Place::Job(job(1)), held(100))]);
    account.note_uncharged(["1".to_owned()].into_iter());
    assert_eq!(account.notes, [""; 0]);
    account.note_uncharged(["1", "7"].map(String::from).into_iter());
    assert!(account.notes[0].starts_with("1 job has no memory cgroup"));
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn both_tables_add_up_whatever_the_counters_say(numbers in any::<[u16; 14]>()) {
        let [total, free, hugetlb, anonymous, tmpfs, cache, slab, rest @ ..] = numbers.map(u64::from);
        let node = Meminfo { total: 4 * total, free, hugetlb, anonymous, tmpfs, cache, slab, ..Meminfo::default() };
        let charge = |at: usize| Charge { pages: rest[at], kernel: rest[at + 1], tmpfs: rest[at + 2], pages_reclaimable: rest[6], kernel_reclaimable: 0 };
        let charged = [(Place::Job(job(1)), charge(0)), (Place::AboveJobs, charge(3))].into();
        let account = Account::new(&node, &charged, &AccountQuery::default());
        prop_assert_eq!(account.by_owner.iter().map(|it| it.bytes).sum::<u64>(), node.total);
        prop_assert_eq!(account.by_kind.iter().map(|it| it.bytes).sum::<u64>(), node.total);
    }
}
