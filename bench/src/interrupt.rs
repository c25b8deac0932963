//! Ctrl-C: the first asks for an orderly end, the second ends the process.

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

use crate::failure::{Failure, Result};

/// A request to end early. Once raised, it stays raised.
#[derive(Clone, Default)]
pub(crate) struct Interrupt(watch::Sender<bool>);

impl Interrupt {
    /// Takes over SIGINT for the rest of the process's life.
    pub(crate) fn on_ctrl_c() -> Result<Self> {
        let mut signals: Signal = signal(SignalKind::interrupt())
            .map_err(|cause| Failure::run(format!("cannot catch Ctrl-C: {cause}")))?;
        let interrupt: Self = Self::default();
        let raised: Self = interrupt.clone();
        tokio::spawn(async move {
            signals.recv().await;
            raised.raise();
            signals.recv().await;
            std::process::exit(130);
        });
        Ok(interrupt)
    }

    pub(crate) fn raise(&self) {
        self.0.send_replace(true);
    }

    pub(crate) fn is_raised(&self) -> bool {
        *self.0.borrow()
    }

    pub(crate) async fn raised(&self) {
        // This fails only when every sender is gone, and `self` is one.
        let _ = self.0.subscribe().wait_for(|raised| *raised).await;
    }
}
