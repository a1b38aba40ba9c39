//! The code blocks of a page of the manual, which a test must take in their order.

use std::collections::VecDeque;
use std::process::{Command, Output};
use std::time::Instant;

use cgsteward_tests::{require_guest, sh, try_sh};

/// Where the reader stands, with the package.
const DIRECTORY: &str = "/root/rollout";

pub struct Page {
    blocks: VecDeque<&'static str>,
}

impl Page {
    pub fn open(markdown: &'static str) -> Self {
        sh(&format!("mkdir {DIRECTORY} && cp /guest/cgsteward_*.deb {DIRECTORY}"));
        let fenced = markdown.split("```").skip(1).step_by(2);
        let blocks = fenced.map(|block| block.split_once('\n').expect("a fence has a line").1);
        Self { blocks: blocks.collect() }
    }

    /// The next block, which must have these words in it.
    #[track_caller]
    pub fn take(&mut self, words: &str) -> &'static str {
        let block = self.blocks.pop_front().expect("the page has another block");
        assert!(block.contains(words), "the test expects `{words}`, and the page has:\n{block}");
        block
    }

    #[track_caller]
    pub fn paste(&mut self, words: &str) -> String {
        paste(self.take(words))
    }

    #[track_caller]
    pub fn assert_finished(&self) {
        assert!(self.blocks.is_empty(), "no test has taken {:?}", self.blocks);
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        try_sh(&format!("rm -rf {DIRECTORY} /root/cgsteward_*.deb"));
    }
}

/// Runs a block in root's shell, which stops at the first failure and finds only the packaged binary.
pub fn try_paste(block: &str) -> Output {
    require_guest();
    let began = Instant::now();
    let mut shell = Command::new("bash");
    shell.args(["-e", "-c", block]).env("PATH", "/usr/sbin:/usr/bin").current_dir(DIRECTORY);
    let output = shell.output().expect("bash starts");
    println!("pasted in {:.0?}: {}", began.elapsed(), block.lines().next().unwrap_or_default());
    output
}

/// The output of a block that must succeed.
#[track_caller]
pub fn paste(block: &str) -> String {
    let output = try_paste(block);
    assert!(output.status.success(), "this block failed: {output:?}\n{block}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}
