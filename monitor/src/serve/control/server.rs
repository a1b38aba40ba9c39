//! Answers on the control socket. Anyone may connect, and the peer's credentials decide the rest.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::StreamExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::failed_epilogs::FailedEpilogs;
use super::shares::{Connections, Turns};
use super::{Caller, Groups, Peer, Request, Response};
use crate::domain::ids::Uid;
use crate::domain::text::printable;
use crate::serve::ACCEPT_PAUSE;

const MAX_REQUEST_BYTES: usize = 4096;
/// Beyond each user's own few. Root's connections do not count, so they cannot be crowded out.
const SHARED_BY_MEMBERS: usize = 1024;
/// The same for users who are in neither group. Each slot of a node can call as a hook at once.
const SHARED_BY_OTHERS: usize = 256;
const CROWDED: &str = "the daemon has too many clients";
/// Lookups take their threads from the pool that the daemon's tasks use.
const MAX_LOOKUPS: usize = 2;
/// How long a request that needs a group waits for a slow directory, and how often it asks.
const GROUPS_TIMEOUT: Duration = Duration::from_secs(30);
const GROUPS_RETRY: Duration = Duration::from_millis(250);
const IO_TIMEOUT: Duration = Duration::from_secs(10);

/// A request from a client that may use the daemon.
pub struct Call {
    pub request: Request,
    pub caller: Caller,
    /// Completes if the client stops waiting.
    pub hung_up: oneshot::Receiver<()>,
    pub reply: oneshot::Sender<Result<Response>>,
}

/// Gives the groups of an account, or `None` if the directory does not answer soon.
type GroupLookup = fn(Uid) -> Option<Vec<u32>>;

pub(super) struct Server {
    calls: mpsc::Sender<Call>,
    groups: Box<dyn Fn() -> Groups + Send + Sync>,
    groups_of: GroupLookup,
    lookups: Semaphore,
    members: Connections,
    others: Connections,
    turns: Turns,
    failed_epilogs: FailedEpilogs,
}

/// Dropping this removes the socket.
pub struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

pub fn listen(
    path: &Path,
    calls: mpsc::Sender<Call>,
    groups: impl Fn() -> Groups + Send + Sync + 'static,
    groups_of: GroupLookup,
) -> Result<Socket> {
    let bind = || {
        ensure!(
            std::os::unix::net::UnixStream::connect(path).is_err(),
            "another daemon is using it"
        );
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
            fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        Ok(listener)
    };
    let listener = bind().with_context(|| format!("cannot listen on {path:?}"))?;
    let server = Arc::new(Server::new(calls, groups, groups_of));
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(server.clone().accept(stream))),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    });
    Ok(Socket(path.to_owned()))
}

impl Server {
    pub(super) fn new(
        calls: mpsc::Sender<Call>,
        groups: impl Fn() -> Groups + Send + Sync + 'static,
        groups_of: GroupLookup,
    ) -> Self {
        Self {
            calls,
            groups: Box::new(groups),
            groups_of,
            lookups: Semaphore::new(MAX_LOOKUPS),
            members: Connections::new(SHARED_BY_MEMBERS),
            others: Connections::new(SHARED_BY_OTHERS),
            turns: Turns::default(),
            failed_epilogs: FailedEpilogs::default(),
        }
    }

    async fn accept(self: Arc<Self>, stream: UnixStream) -> Result<()> {
        let peer = stream.peer_cred()?;
        self.serve(stream, Caller::new(Uid(peer.uid()), peer.gid(), peer.pid())).await
    }

    pub(super) async fn serve(
        self: Arc<Self>,
        stream: UnixStream,
        mut caller: Caller,
    ) -> Result<()> {
        let mut peer = Peer::new(stream, MAX_REQUEST_BYTES);
        // The place and the turn are held until the response has been sent.
        let (mut allocated, mut _place, mut _turn) = (None, None, None);
        let mut epilog_of = None;
        let serve = async {
            let mut knows_groups = true;
            if !caller.is_privileged {
                _place = Some(self.members.admit(caller.uid).context(CROWDED)?);
                knows_groups = self.look_up_groups(&mut caller).await?;
            }
            if !caller.is_in_a_group() {
                _place = Some(self.others.admit(caller.uid).context(CROWDED)?);
            }
            let request =
                timeout(IO_TIMEOUT, peer.receive()).await?.context("malformed request")?;
            if let Request::Epilog { job, .. } = &request {
                epilog_of = Some(job.clone());
            }
            let may_go_on = async {
                if !knows_groups && caller.check(&request).is_err() {
                    self.wait_for_groups(&mut caller).await?;
                }
                caller.check(&request)?;
                if !caller.is_privileged {
                    _turn = self.turns.take(caller.uid, &request).await;
                }
                anyhow::Ok(())
            };
            tokio::select! {
                biased;
                result = may_go_on => result?,
                _ = peer.0.next() => bail!("the client has stopped waiting"),
            }
            if let Request::Alloc { job, .. } = &request {
                allocated = Some(job.clone());
            }
            self.call(request, caller, async { drop(peer.0.next().await) }).await
        };
        let response =
            serve.await.unwrap_or_else(|error| Response::Error(printable(&format!("{error:#}"))));
        if let (Some(job), Response::Error(cause)) = (epilog_of, &response)
            && let Some(line) = self.failed_epilogs.warning(&caller, &job, cause, Instant::now())
        {
            warn!("{line}");
        }
        let delivered = matches!(timeout(IO_TIMEOUT, peer.send(&response)).await, Ok(Ok(())));
        // No one would ever release a job whose caller never learnt of it.
        if let (false, Response::Granted(_), Some(job)) = (delivered, response, allocated) {
            let release = Request::Release { job, owner: None, once_empty: false };
            self.call(release, caller, std::future::pending()).await?;
        }
        Ok(())
    }

    /// Gives the caller the rights of its groups. Returns false if the directory did not answer.
    async fn look_up_groups(&self, caller: &mut Caller) -> Result<bool> {
        let groups = (self.groups)();
        caller.grant(groups, &[]);
        if !caller.may_gain_from(groups) {
            return Ok(true);
        }
        let _permit = self.lookups.acquire().await?;
        let (groups_of, uid) = (self.groups_of, caller.uid);
        let Some(own) = spawn_blocking(move || groups_of(uid)).await? else { return Ok(false) };
        caller.grant(groups, &own);
        Ok(true)
    }

    async fn wait_for_groups(&self, caller: &mut Caller) -> Result<()> {
        let retry = async {
            while !self.look_up_groups(caller).await? {
                sleep(GROUPS_RETRY).await;
            }
            Ok(())
        };
        timeout(GROUPS_TIMEOUT, retry).await.ok().context("your groups cannot be looked up now")?
    }

    async fn call(
        &self,
        request: Request,
        caller: Caller,
        hang_up: impl Future<Output = ()>,
    ) -> Result<Response> {
        const STOPPING: &str = "the daemon is stopping";
        let ((reply, mut response), (tell, hung_up)) = (oneshot::channel(), oneshot::channel());
        self.calls.send(Call { request, caller, hung_up, reply }).await.ok().context(STOPPING)?;
        tokio::select! {
            response = &mut response => return response.context(STOPPING)?,
            () = hang_up => drop(tell),
        }
        response.await.context(STOPPING)?
    }
}
