//! The server's side of a connection, with callers of any uid and a stand-in for the daemon.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use tokio::sync::mpsc;

use super::server::{Call, Server};
use super::*;
use crate::domain::history::JobHistory;
use crate::domain::ids::Uid;
use crate::kernel::accounts;
use crate::testing::stall::in_own_process;

const ALICE: Uid = Uid(4001);
const BOB: Uid = Uid(4002);
const READERS: u32 = 5000;

struct Daemon {
    server: Arc<Server>,
    /// The user of each call that has been answered.
    answered: Arc<Mutex<Vec<Uid>>>,
}

impl Daemon {
    /// It answers each call with a history that is too large for the socket's buffer.
    fn new(groups_of: fn(Uid) -> Option<Vec<u32>>) -> Self {
        let (sender, mut calls) = mpsc::channel::<Call>(1);
        let answered = Arc::new(Mutex::new(Vec::new()));
        let log = answered.clone();
        tokio::spawn(async move {
            while let Some(Call { caller, reply, .. }) = calls.recv().await {
                log.lock().unwrap().push(caller.uid);
                let jobs = vec![JobHistory { id: "1".repeat(1 << 20), ..JobHistory::default() }];
                reply.send(Ok(Response::History(History { jobs, unwatched: Vec::new() }))).ok();
            }
        });
        let groups = || Groups { allocators: None, readers: Some(READERS) };
        Self { server: Arc::new(Server::new(sender, groups, groups_of)), answered }
    }

    async fn connect(&self, uid: Uid) -> Peer {
        let (client, served) = UnixStream::pair().unwrap();
        tokio::spawn(self.server.clone().serve(served, Caller::new(uid, uid.0, None)));
        tokio::task::yield_now().await;
        Peer::new(client, MAX_RESPONSE_BYTES)
    }

    async fn send(&self, uid: Uid, request: &Request) -> Peer {
        let mut peer = self.connect(uid).await;
        // A refused connection has been closed.
        peer.send(request).await.ok();
        peer
    }

    async fn refusal(&self, uid: Uid, request: &Request) -> Option<String> {
        match self.send(uid, request).await.receive().await.unwrap() {
            Response::Error(refusal) => Some(refusal),
            _ => None,
        }
    }
}

fn run(test: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test);
}

const HISTORY: Request = Request::History { job: None };
const HOOK: Request = Request::EarlierJobs { timeout: Duration::ZERO };

#[test]
fn one_users_idle_connections_keep_out_only_that_user() {
    run(async {
        let (daemon, mut idle) = (Daemon::new(|_| Some(Vec::new())), Vec::new());
        for _ in 0..300 {
            idle.push(daemon.connect(ALICE).await);
        }
        assert!(daemon.refusal(ALICE, &HISTORY).await.unwrap().contains("too many"));
        assert_eq!(daemon.refusal(BOB, &HISTORY).await, None);
        assert_eq!(daemon.refusal(BOB, &HOOK).await, None);
    });
}

#[test]
fn a_user_who_leaves_an_answer_unread_gets_no_second_one_made() {
    run(async {
        let (daemon, mut unread) = (Daemon::new(|_| Some(Vec::new())), Vec::new());
        for _ in 0..16 {
            unread.push(daemon.send(ALICE, &HISTORY).await);
        }
        assert_eq!(daemon.refusal(BOB, &HISTORY).await, None);
        let of_alice = daemon.answered.lock().unwrap().iter().filter(|&&uid| uid == ALICE).count();
        assert_eq!(of_alice, 1);
        let read = |mut peer: Peer| tokio::spawn(async move { peer.receive().await.unwrap() });
        for answer in Vec::from_iter(unread.into_iter().map(read)) {
            assert!(matches!(answer.await.unwrap(), Response::History(_)));
        }
    });
}

#[test]
fn a_hung_directory_takes_few_threads_and_keeps_no_one_from_what_needs_no_group() {
    in_own_process(|stall| {
        stall.begin();
        run(async {
            let (daemon, mut calls) = (Daemon::new(accounts::groups_if_answered), Vec::new());
            for _ in 0..520 {
                calls.push(daemon.send(ALICE, &Request::Status).await);
                calls.drain(..calls.len().saturating_sub(100));
            }
            // The daemon's tasks need a thread from the same pool.
            tokio::task::spawn_blocking(|| ()).await.unwrap();
            assert_eq!(daemon.refusal(Uid::ROOT, &Request::Status).await, None);
            assert_eq!(daemon.refusal(BOB, &HOOK).await, None);
            assert!(std::fs::read_dir("/proc/self/task").unwrap().count() < 20);
        });
    });
}

#[test]
fn a_member_is_served_once_a_slow_directory_has_answered() {
    static LOOKUPS: AtomicUsize = AtomicUsize::new(0);
    run(async {
        let slow = |_| (LOOKUPS.fetch_add(1, Ordering::Relaxed) >= 2).then(|| vec![READERS]);
        assert_eq!(Daemon::new(slow).refusal(ALICE, &Request::Status).await, None);
    });
}

#[test]
fn a_field_that_a_request_does_not_have_is_ignored() {
    let request = serde_json::from_str(r#"{"request":"status","kinds":["leaked"]}"#);
    assert!(matches!(request, Ok(Request::Status)));
}
