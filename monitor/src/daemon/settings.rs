//! The config in force, and how a new one replaces it: wholly, or not at all.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::signal::unix::Signal;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use crate::domain::action::Repair;
use crate::domain::text::printable;
use crate::kernel::{instance_lock, mounts};
use crate::node::Node;
use crate::node::acceptance::{Accepted, RELOAD_FAILED, WEB_REFRESH_FAILED, accept};
use crate::node::config::Config;
use crate::serve::http::WebSettings;

/// Certificates are renewed without anyone telling us.
const WEB_INTERVAL: Duration = Duration::from_mins(1);
/// How soon an account that was not found is looked up again. The others wait for `scan_interval`.
const ACCOUNT_RETRY_INTERVAL: Duration = Duration::from_secs(15);

/// Reads the config file and its drop-ins, and applies the flags to it.
pub type Loader = Arc<dyn Fn() -> Result<Config> + Send + Sync>;

/// The warnings of a reload that worked, or the reason why it did not.
pub type ReloadResult = Result<Vec<String>>;

/// What could not be put in force, and why.
#[derive(Default)]
struct Failures {
    /// Why the last reload failed.
    reload: Option<String>,
    /// Why the last periodic reading of the web config file failed.
    web: Option<String>,
}

/// Lets the control socket ask for a reload, and learn how the last one went.
#[derive(Clone)]
pub struct Reloader {
    requests: mpsc::Sender<oneshot::Sender<ReloadResult>>,
    failures: watch::Receiver<Failures>,
}

impl Reloader {
    /// Returns once the new config is in force, or has been refused.
    pub async fn reload(&self) -> Result<ReloadResult> {
        const STOPPING: &str = "the daemon is stopping";
        let (reply, result) = oneshot::channel();
        self.requests.send(reply).await.ok().context(STOPPING)?;
        result.await.context(STOPPING)
    }

    /// The entries for a report's `unchecked` list.
    pub fn problems(&self) -> Vec<String> {
        let failures = self.failures.borrow();
        let reload = failures.reload.iter().map(|reason| format!("{RELOAD_FAILED}: {reason}"));
        let web = failures.web.iter().map(|reason| format!("{WEB_REFRESH_FAILED}: {reason}"));
        reload.chain(web).collect()
    }
}

enum Work {
    /// Holds the channel that answers the client, unless a signal asked for the reload.
    Reload(Option<oneshot::Sender<ReloadResult>>),
    RefreshWeb,
    RefreshAccounts,
}

pub struct Settings {
    load: Loader,
    failures: watch::Sender<Failures>,
    pub node: watch::Sender<Arc<Node>>,
    pub web: watch::Sender<Arc<WebSettings>>,
    /// The instance locks, which are held while anything is enforced.
    locks: Option<Vec<File>>,
}

impl Settings {
    pub fn new(config: Config, web: WebSettings, load: Loader) -> Result<Self> {
        let node = Arc::new(Node::new(config));
        let mut settings = Self {
            load,
            failures: watch::Sender::default(),
            node: watch::Sender::new(node.clone()),
            web: watch::Sender::new(Arc::new(web)),
            locks: None,
        };
        settings.take_lock(&node)?;
        Ok(settings)
    }

    fn take_lock(&mut self, node: &Node) -> Result<()> {
        let roots = mounts::discover(&node.config.cgroup_roots)?;
        if node.config.enforce.is_empty() {
            info!("observing: nothing is changed until `enforce` names a repair");
            node.executor.recover(&roots).unwrap_or_else(|error| warn!("{error:#}"));
            self.locks = None;
            return Ok(());
        }
        node.prepare_to_act(&roots)?;
        if self.locks.is_none() {
            self.locks = Some(instance_lock::for_enforcing(&roots)?);
        }
        let enforced = node.config.enforce.iter().map(Repair::to_string);
        info!("enforcing {}", Vec::from_iter(enforced).join(", "));
        node.config.idle_repairs().iter().for_each(|warning| warn!("{warning}"));
        Ok(())
    }

    /// Returns the new config's warnings. This blocks, since looking up an account can wait on the network.
    fn reload(&mut self) -> Result<Vec<String>> {
        let running = self.node.borrow().clone();
        let Accepted { config, web, needs_restart } =
            accept((self.load)()?, Some(&running.config))?;
        let warnings = [config.account_problems(), config.idle_repairs()].concat();
        let node = running.reconfigured(config);
        self.take_lock(&node)?;
        self.node.send_replace(Arc::new(node));
        self.web.send_replace(Arc::new(web));
        let describe = |key| format!("the change to `{key}` needs a restart");
        let ignored = Vec::from_iter(needs_restart.into_iter().map(describe));
        ignored.iter().for_each(|warning| warn!("{warning}"));
        Ok([ignored, warnings].concat())
    }

    /// Starts a task that reloads at each signal or request, and tells `reloaded` whether that
    /// worked. Between reloads it follows the web config file and the accounts.
    pub fn keep_current(
        self,
        hang_up: Signal,
        reloaded: impl Fn(&Config, bool) + Send + 'static,
    ) -> Reloader {
        let (sender, requests) = mpsc::channel(1);
        let reloader = Reloader { requests: sender, failures: self.failures.subscribe() };
        tokio::spawn(self.serve(hang_up, requests, reloaded));
        reloader
    }

    async fn serve(
        mut self,
        mut hang_up: Signal,
        mut requests: mpsc::Receiver<oneshot::Sender<ReloadResult>>,
        mut reloaded: impl Fn(&Config, bool) + Send + 'static,
    ) -> Result<()> {
        let (mut web_read, mut accounts_read) = (Instant::now(), Instant::now());
        loop {
            let has_web_config = self.node.borrow().config.web.config_file.is_some();
            let accounts_due = accounts_read + self.account_interval();
            let work = tokio::select! {
                _ = hang_up.recv() => Work::Reload(None),
                Some(reply) = requests.recv() => Work::Reload(Some(reply)),
                () = sleep_until(web_read + WEB_INTERVAL), if has_web_config => Work::RefreshWeb,
                () = sleep_until(accounts_due) => Work::RefreshAccounts,
            };
            let last_read = match work {
                Work::Reload(_) => None,
                Work::RefreshWeb => Some(&mut web_read),
                Work::RefreshAccounts => Some(&mut accounts_read),
            };
            let perform = move || {
                self.perform(work, &reloaded);
                (self, reloaded)
            };
            (self, reloaded) = spawn_blocking(perform).await?;
            if let Some(time) = last_read {
                *time = Instant::now();
            }
        }
    }

    fn perform(&mut self, work: Work, reloaded: &impl Fn(&Config, bool)) {
        let log_failure = |error: anyhow::Error| {
            let reason = printable(&format!("{error:#}"));
            warn!("keeping the old config: {reason}");
            anyhow!(reason)
        };
        match work {
            Work::Reload(reply) => {
                let result = self.reload().map_err(log_failure);
                self.failures.send_modify(|failures| match &result {
                    Ok(_) => *failures = Failures::default(),
                    Err(reason) => failures.reload = Some(reason.to_string()),
                });
                reloaded(&self.node.borrow().config, result.is_ok());
                if result.is_ok() {
                    info!("reloaded the config");
                }
                if let Some(reply) = reply {
                    // The client may have left.
                    reply.send(result).ok();
                }
            }
            Work::RefreshWeb => {
                let failure = self.refresh_web().err().map(log_failure);
                self.failures.send_modify(|failures| {
                    failures.web = failure.map(|reason| reason.to_string())
                });
            }
            Work::RefreshAccounts => self.refresh_accounts(),
        }
    }

    fn account_interval(&self) -> Duration {
        let config = &self.node.borrow().config;
        if config.account_problems().is_empty() {
            config.scan_interval
        } else {
            config.scan_interval.min(ACCOUNT_RETRY_INTERVAL)
        }
    }

    /// The config file is not read, since an edit must wait for a reload.
    fn refresh_accounts(&self) {
        let running = self.node.borrow().clone();
        let mut config = running.config.clone();
        config.look_up_accounts();
        if config.has_same_accounts(&running.config) {
            return;
        }
        if config.account_problems().is_empty() {
            info!("every account that the config names has been found");
        }
        self.node.send_replace(Arc::new(running.reconfigured(config)));
    }

    fn refresh_web(&self) -> Result<()> {
        let node = self.node.borrow().clone();
        let web = WebSettings::load(&node.config.web)?;
        // We may have caught the file half written.
        ensure!(
            !web.is_more_open_than(&self.web.borrow()),
            "the web config file now lets in clients that it kept out; reload to confirm that"
        );
        self.web.send_replace(Arc::new(web));
        Ok(())
    }
}
