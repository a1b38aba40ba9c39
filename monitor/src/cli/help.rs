//! Lays out `cgsteward --help`, with the commands grouped by task.

use clap::Command;

/// Each heading with its commands. What a command does is said where the command is defined.
const GROUPS: [(&str, &[&str]); 7] = [
    ("Look at a node", &["top", "status", "scan", "ps", "memory", "devices", "history", "events"]),
    ("Find what jobs left behind", &["leftovers", "dying", "unkillable"]),
    ("Repair by hand", &["clean", "reclaim"]),
    ("Set up and roll out", &["doctor", "check-config", "daemon", "reload", "report"]),
    ("Call from a scheduler", &["check", "epilog"]),
    ("Run jobs under limits", &["run", "alloc", "attach", "release"]),
    ("Write files", &["bundle", "generate"]),
];

/// clap lists all commands under one heading, so this gives it a template that has the groups.
pub fn grouped(cli: Command) -> Command {
    let (header, literal) = (cli.get_styles().get_header(), cli.get_styles().get_literal());
    let width = cli.get_subcommands().map(|command| command.get_name().len()).max().unwrap_or(0);
    let mut template = "{about-with-newline}\n{usage-heading} {usage}\n".to_owned();
    for (heading, names) in GROUPS {
        template += &format!("\n{header}{heading}:{header:#}\n");
        for command in names.iter().filter_map(|name| cli.find_subcommand(name)) {
            let (name, about) = (command.get_name(), command.get_about());
            let about = about.map(ToString::to_string).unwrap_or_default();
            template += &format!("  {literal}{name:width$}{literal:#}  {about}\n");
        }
    }
    template += &format!("\n{header}Options:{header:#}\n{{options}}\n\n");
    template += "Run `cgsteward help COMMAND` for the options of one command.";
    cli.help_template(template)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Cli;

    #[test]
    fn every_command_is_in_exactly_one_group() {
        let cli = Cli::command();
        let mut defined = Vec::from_iter(cli.get_subcommands().map(Command::get_name));
        let mut listed = GROUPS.map(|(_, names)| names).concat();
        defined.sort_unstable();
        listed.sort_unstable();
        assert_eq!(listed, defined);
    }

    #[test]
    fn each_command_has_its_own_description_on_one_line_of_80_columns() {
        let help = grouped(Cli::command()).render_help().to_string();
        for command in Cli::command().get_subcommands() {
            let start = format!("  {} ", command.get_name());
            let lines = Vec::from_iter(help.lines().filter(|line| line.starts_with(&start)));
            let [line] = lines[..] else { panic!("{start} is not listed once in {help}") };
            assert!(line.ends_with(&command.get_about().unwrap().to_string()), "{line}");
            assert!(line.len() <= 80, "{line}");
        }
    }
}
