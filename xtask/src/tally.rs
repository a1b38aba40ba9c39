//! Adds up the results of the tests, here and in each guest.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::guest::Verdict;

/// What a test prints before the name of what the kernel lacks.
const NOT_RUN: &str = "NOT RUN without ";
const LINES_OF_A_PANIC: usize = 12;
const LINE_LENGTH: usize = 600;

#[derive(Default)]
pub struct Tally {
    passed: u32,
    failed: u32,
    problems: Vec<String>,
    not_run: Vec<String>,
    pub times: Vec<(String, Duration)>,
}

impl Tally {
    /// Reads libtest's `test result: ok. 3 passed; 0 failed; ...` lines.
    pub fn add(
        &mut self,
        place: &str,
        took: Duration,
        verdict: Result<Verdict>,
        may_lack: impl Fn(&str) -> bool,
    ) {
        self.times.push((place.to_owned(), took));
        let verdict = match verdict {
            Ok(verdict) => verdict,
            Err(error) => return self.problems.push(format!("{place}: {error:#}")),
        };
        for line in verdict.output.lines().filter(|line| line.starts_with("test result:")) {
            let mut numbers = line.split(' ').filter_map(|word| word.parse::<u32>().ok());
            self.passed += numbers.next().unwrap_or(0);
            self.failed += numbers.next().unwrap_or(0);
        }
        for (test, need) in verdict.output.lines().filter_map(|line| line.split_once(NOT_RUN)) {
            let line = format!("{place}: {test}{NOT_RUN}{need}");
            // libtest has counted it as passed.
            self.passed = self.passed.saturating_sub(1);
            if may_lack(need.trim()) { &mut self.not_run } else { &mut self.problems }.push(line);
        }
        if verdict.status != 0 {
            self.problems.push(format!("{place}: exit status {}", verdict.status));
            self.problems.extend(panics(&verdict.output).map(|lines| format!("{place}: {lines}")));
        }
    }

    pub fn conclude(self, began: Instant) -> Result<()> {
        println!();
        self.not_run.iter().for_each(|line| println!("{line}"));
        for (place, took) in self.times.iter().chain([&("in all".to_owned(), began.elapsed())]) {
            println!("{:>5} s  {place}", took.as_secs());
        }
        let not_run = match self.not_run.len() {
            0 => String::new(),
            count => format!(", {count} not run"),
        };
        println!("\n{} passed, {} failed{not_run}", self.passed, self.failed);
        ensure!(self.problems.is_empty(), "{}", self.problems.join("\n"));
        ensure!(self.passed > 0, "no test ran");
        Ok(())
    }
}

/// The first lines of each panic, since the end of a long run's output may be all that is kept of it.
fn panics(output: &str) -> impl Iterator<Item = String> {
    output.split("thread '").filter(|part| part.contains("panicked at")).map(|part| {
        let lines = part.lines().take(LINES_OF_A_PANIC);
        Vec::from_iter(lines.map(|line| String::from_iter(line.chars().take(LINE_LENGTH))))
            .join("\n")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_with_no_verdict_fails_the_run() {
        let output = "test result: ok. 3 passed; 0 failed; 0 ignored".to_owned();
        let mut tally = Tally::default();
        tally.add("a", Duration::ZERO, Ok(Verdict { status: 0, output }), |_| false);
        tally.add("b", Duration::ZERO, Err(anyhow::anyhow!("no verdict")), |_| false);
        assert_eq!(tally.passed, 3);
        assert_eq!(tally.conclude(Instant::now()).unwrap_err().to_string(), "b: no verdict");
    }

    #[test]
    fn the_verdict_repeats_why_each_test_failed() {
        let output = "test a ... \nthread 'a' panicked at a.rs:1:\nno finding".to_owned();
        let mut tally = Tally::default();
        tally.add("v2", Duration::ZERO, Ok(Verdict { status: 101, output }), |_| false);
        let said = tally.conclude(Instant::now()).unwrap_err().to_string();
        assert_eq!(said, "v2: exit status 101\nv2: a' panicked at a.rs:1:\nno finding");
    }

    #[test]
    fn a_test_that_did_not_run_has_not_passed_and_fails_the_run_unless_that_was_expected() {
        for expected in [true, false] {
            let output = "test a ... NOT RUN without X\nok\ntest result: ok. 3 passed".to_owned();
            let mut tally = Tally::default();
            tally.add("a", Duration::ZERO, Ok(Verdict { status: 0, output }), |_| expected);
            assert_eq!((tally.passed, tally.conclude(Instant::now()).is_ok()), (2, expected));
        }
    }
}
