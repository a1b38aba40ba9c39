//! Looks up the accounts that the config names, and says what follows from each that is not found.

use super::config::Config;
use crate::kernel::accounts::{AccountName, UserName};

/// A key of the config file that names accounts.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
enum Key {
    #[strum(serialize = "kill.exempt_users")]
    ExemptUsers,
    #[strum(serialize = "outside.exempt_groups")]
    ExemptGroups,
    #[strum(serialize = "reader_group")]
    ReaderGroup,
    #[strum(serialize = "allocator.group")]
    AllocatorGroup,
    #[strum(serialize = "scheduler_accounts")]
    SchedulerAccounts,
    #[strum(serialize = "layout.account")]
    LayoutAccount,
}

impl Key {
    /// What we do while this name of the key cannot be looked up.
    fn consequence(self, name: &AccountName) -> &'static str {
        match self {
            Self::ExemptGroups => {
                "`kill_orphans`, `kill_containers` and `kill_outside` spare every user"
            }
            _ if !name.is_unknown() => "the id that it last had stands for it",
            Self::ReaderGroup | Self::AllocatorGroup => "the key grants nothing",
            Self::ExemptUsers => "every uid that has no name is spared",
            Self::SchedulerAccounts | Self::LayoutAccount => {
                "a job may go unseen, and the purges and the kills outside cgroups spare every user"
            }
        }
    }
}

struct ConfiguredName<'a> {
    key: Key,
    name: &'a AccountName,
}

impl Config {
    /// Looks every name up afresh. Each can wait on the network for a few seconds.
    pub fn look_up_accounts(&mut self) {
        self.add_usual_accounts();
        self.names_mut().for_each(AccountName::look_up);
        self.layouts.iter_mut().for_each(|layout| layout.follow_account());
    }

    /// Takes over what the running daemon has learnt of the names that both configs have.
    pub fn inherit_accounts(&mut self, running: &Self) {
        self.add_usual_accounts();
        for name in self.names_mut() {
            if let Some(known) = running.names().find(|known| known.name.has_same_name(name)) {
                name.clone_from(known.name);
            }
        }
    }

    /// An entry for a report's `unchecked` list, for each name that could not be looked up.
    pub fn account_problems(&self) -> Vec<String> {
        let describe = |ConfiguredName { key, name }| {
            let (problem, consequence) = (name.problem()?, key.consequence(name));
            Some(format!("config: {problem} for `{key}`, so {consequence}"))
        };
        self.names().filter_map(describe).collect()
    }

    pub fn has_same_accounts(&self, other: &Self) -> bool {
        self.names().map(|one| one.name).eq(other.names().map(|one| one.name))
    }

    /// Whether there may be jobs that we do not recognise, since we do not know who owns their
    /// cgroups or runs their supervisors.
    pub(super) fn may_overlook_jobs(&self) -> bool {
        self.names().any(|ConfiguredName { key, name }| {
            matches!(key, Key::SchedulerAccounts | Key::LayoutAccount) && name.is_unknown()
        })
    }

    /// Without `scheduler_accounts`, each scheduler's usual account is trusted if it exists.
    fn add_usual_accounts(&mut self) {
        if self.scheduler_accounts.is_none() {
            let drivers = self.built_in_drivers();
            let usual = drivers.iter().filter_map(|driver| driver.account());
            self.scheduler_accounts = Some(usual.map(UserName::optional).collect());
        }
    }

    fn names(&self) -> impl Iterator<Item = ConfiguredName<'_>> {
        let under = |key, name| ConfiguredName { key, name };
        let layouts = self.layouts.iter().flat_map(|layout| &layout.account);
        let schedulers = self.scheduler_accounts.iter().flatten();
        (self.kill.exempt_users.iter().map(move |user| under(Key::ExemptUsers, &user.0)))
            .chain(self.outside.exempt_groups.iter().map(move |it| under(Key::ExemptGroups, &it.0)))
            .chain(self.reader_group.iter().map(move |group| under(Key::ReaderGroup, &group.0)))
            .chain(self.allocator.group.iter().map(move |it| under(Key::AllocatorGroup, &it.0)))
            .chain(schedulers.map(move |user| under(Key::SchedulerAccounts, &user.0)))
            .chain(layouts.map(move |user| under(Key::LayoutAccount, &user.0)))
    }

    fn names_mut(&mut self) -> impl Iterator<Item = &mut AccountName> {
        let users = (self.kill.exempt_users.iter_mut())
            .chain(self.scheduler_accounts.iter_mut().flatten())
            .chain(self.layouts.iter_mut().flat_map(|layout| &mut layout.account));
        let groups = (self.outside.exempt_groups.iter_mut())
            .chain(&mut self.reader_group)
            .chain(&mut self.allocator.group);
        users.map(|user| &mut user.0).chain(groups.map(|group| &mut group.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::ids::Uid;

    const NAMELESS: Uid = Uid(4_000_000_123);
    const LAYOUT: &str = "[[layout]]\nname = 'own'\npath = 'own/{job}'\naccount";

    fn looked_up(text: &str) -> Config {
        let mut config = Config::parse(text.as_bytes()).unwrap();
        config.look_up_accounts();
        config
    }

    #[test]
    fn each_key_reports_a_name_that_is_not_found_and_none_that_is() {
        for (setting, key) in [
            ("kill.exempt_users = [NAME]".to_owned(), "kill.exempt_users"),
            ("outside.exempt_groups = [NAME]".to_owned(), "outside.exempt_groups"),
            ("reader_group = NAME".to_owned(), "reader_group"),
            ("allocator.group = NAME".to_owned(), "allocator.group"),
            ("scheduler_accounts = [NAME]".to_owned(), "scheduler_accounts"),
            (format!("{LAYOUT} = NAME"), "layout.account"),
        ] {
            let problems = |name| looked_up(&setting.replace("NAME", name)).account_problems();
            let found = problems("'no one'");
            let words = format!(" \"no one\" was found for `{key}`, so ");
            assert!(found.len() == 1 && found[0].starts_with("config: no "), "{found:?}");
            assert!(found[0].contains(&words), "{found:?}");
            for name in ["'root'", "4000000123", "'4000000123'"] {
                assert_eq!(problems(name), [""; 0], "{key} = {name}");
            }
        }
    }

    #[test]
    fn files_are_spared_while_their_owner_may_be_exempt_or_have_an_unseen_job() {
        let spares = |text: &str| looked_up(text).exemptions().covers_files_of(NAMELESS);
        assert!(spares("kill.exempt_users = ['no one']"));
        assert!(spares("scheduler_accounts = ['no one']"));
        assert!(spares(&format!("{LAYOUT} = 'no one'")));
        assert!(!spares("kill.exempt_users = ['root']\nreader_group = 'no one'"));
    }

    #[test]
    fn a_layout_follows_an_account_that_is_found_later() {
        let mut config = Config::parse(format!("{LAYOUT} = 'root'").as_bytes()).unwrap();
        let owner = |config: &Config| config.registry().named("own").unwrap().cgroup_owner;
        assert_eq!(owner(&config), None);
        config.look_up_accounts();
        assert_eq!(owner(&config), Some(Uid::ROOT));
    }
}
