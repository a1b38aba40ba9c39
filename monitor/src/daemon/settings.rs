//! The config in force, and how a new one replaces it: wholly, or not at all.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::signal::unix::Signal;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use super::config::Config;
use super::node::Node;
use crate::domain::action::Repair;
use crate::domain::text::printable;
use crate::kernel::{instance_lock, mounts};
use crate::serve::http::WebSettings;

/// Certificates are renewed without anyone telling us.
const WEB_INTERVAL: Duration = Duration::from_mins(1);

/// Reads the config file, and applies the flags to it.
pub type Loader = Arc<dyn Fn() -> Result<Config> + Send + Sync>;

pub struct Settings {
    load: Loader,
    pub node: watch::Sender<Arc<Node>>,
    pub web: watch::Sender<Arc<WebSettings>>,
    /// Held while anything is enforced.
    locks: Option<Vec<File>>,
}

impl Settings {
    pub fn new(config: Config, web: WebSettings, load: Loader) -> Result<Self> {
        let node = Arc::new(Node::new(config));
        let mut settings = Self {
            load,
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
            info!("observing: nothing is changed without --enforce");
            node.executor.recover(&roots).unwrap_or_else(|error| warn!("{error:#}"));
            self.locks = None;
            return Ok(());
        }
        node.prepare_to_act(&roots)?;
        if self.locks.is_none() {
            self.locks = Some(instance_lock::for_enforcing(&roots)?);
        }
        let enforced =
            Repair::NAMED.iter().filter(|(repair, _)| node.config.enforce.contains(repair));
        info!("enforcing {}", Vec::from_iter(enforced.map(|(_, name)| *name)).join(", "));
        if node.config.enforce.contains(&Repair::KillOutside) && !node.config.outside.enabled {
            warn!("kill_outside does nothing without `enabled = true` under [outside]");
        }
        Ok(())
    }

    /// It blocks: looking up an account can wait on the network.
    fn reload(&mut self) -> Result<()> {
        let (mut config, running) = ((self.load)()?, self.node.borrow().clone());
        let fixed = config.keep_fixed_keys(&running.config);
        let (web, node) = (WebSettings::load(&config.web)?, running.reconfigured(config));
        self.take_lock(&node)?;
        self.node.send_replace(Arc::new(node));
        self.web.send_replace(Arc::new(web));
        for key in fixed {
            warn!("the change to `{key}` needs a restart");
        }
        Ok(())
    }

    /// Reloads at each signal, and tells `reloaded` whether that worked.
    pub async fn keep_current(
        mut self,
        mut hang_up: Signal,
        reloaded: impl Fn(&Config, bool),
    ) -> Result<()> {
        loop {
            let signalled = tokio::select! {
                _ = hang_up.recv() => true,
                () = tokio::time::sleep(WEB_INTERVAL), if self.node.borrow().config.web.config_file.is_some() => false,
            };
            let work = move || {
                let result = if signalled { self.reload() } else { self.refresh_web() };
                (self, result)
            };
            let result;
            (self, result) = spawn_blocking(work).await?;
            match &result {
                Ok(()) if signalled => info!("reloaded the config"),
                Ok(()) => {}
                Err(error) => warn!("keeping the old config: {}", printable(&format!("{error:#}"))),
            }
            if signalled {
                reloaded(&self.node.borrow().config, result.is_ok());
            }
        }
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
