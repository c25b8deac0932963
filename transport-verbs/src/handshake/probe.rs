//! Proves that RDMA packets get through, which the TCP connection does not show.

use std::future::poll_fn;
use std::time::Duration;

use tagwire_runtime::{Error, ErrorKind, Result};

use crate::ibv::{SendBatch, WorkRequest, status_text};
use crate::path::Path;
use crate::queues::RoutedPair;
use crate::sys;
use crate::work_kind::WorkKind;

/// The largest RDMA MTU whose packets fit Ethernet's usual 1,500 bytes.
pub(crate) const SAFE_MTU: u32 = 1024;

/// How long a side waits for the network. By default that is until the device gives up. The accepting side waits only
/// for its neighbour.
#[derive(Clone, Copy, Default)]
pub(crate) struct Patience {
    /// For each answer to a small packet.
    pub(crate) answer: Option<Duration>,
    /// For packets of the full MTU. If unset, none is tried.
    pub(crate) full_packet: Option<Duration>,
}

impl Patience {
    /// Waits for something that needs an answer over `path`.
    pub(super) async fn wait<T>(
        self,
        path: &Path,
        on: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let Some(limit) = self.answer else { return on.await };
        let answered = tokio::time::timeout(limit, on).await;
        answered.unwrap_or_else(|_| Err(no_answer(path, &format!("nothing within {limit:?}"))))
    }
}

fn no_answer(path: &Path, cause: &str) -> Error {
    let text = format!(
        "no answer over {path} ({cause}); check the cable, routes and firewall (RoCE v2 is UDP port \
         4791), or name the device to use"
    );
    Error::new(ErrorKind::Unreachable, text)
}

/// Sends a fence. Then it writes and reads one full packet, because a switch with a smaller MTU than
/// both NICs lets small ones pass. That failure has the kind [`ErrorKind::TooLarge`].
pub(super) async fn probe(path: &Path, pair: &RoutedPair, patience: Patience) -> Result<()> {
    let (id, (address, rkey)) = (WorkKind::Probe.id(0), path.parameters.probe_target);
    let mut batch = SendBatch::default();
    batch.push(path.device.fence(id, (address, rkey)));
    patience.wait(path, complete(path, pair, &mut batch, 1)).await?;

    let mtu = path.parameters.mtu;
    // iWARP runs over TCP, which finds the path's MTU by itself.
    let is_in_doubt = mtu > SAFE_MTU && !path.device.is_iwarp();
    let Some(limit) = patience.full_packet.filter(|_| is_in_doubt) else { return Ok(()) };
    let entry = path.device.probe_page()?.entry(0, mtu as usize);
    for write in [true, false] {
        batch.push(WorkRequest::send(id, entry).one_sided(write, address, rkey));
        batch.signal_last();
    }
    match tokio::time::timeout(limit, complete(path, pair, &mut batch, 2)).await {
        Ok(Err(error)) if error.kind() != ErrorKind::Unreachable => Err(error),
        Ok(Ok(())) => Ok(()),
        _ => {
            let text = format!(
                "small packets pass over {path} and those of {mtu} bytes do not; raise the MTU of the \
                 switches, or set mtu to {SAFE_MTU}"
            );
            Err(Error::new(ErrorKind::TooLarge, text))
        }
    }
}

/// Posts a batch of `count` signalled requests that name only the probe pages, and waits for them.
async fn complete(path: &Path, pair: &RoutedPair, batch: &mut SendBatch, count: u32) -> Result<()> {
    // SAFETY: the device keeps its probe page, and nothing reads that.
    unsafe { pair.post(batch) }?;
    for _ in 0..count {
        match poll_fn(|cx| path.member.poll_probe(cx, pair)).await? {
            sys::IBV_WC_SUCCESS => {}
            status => return Err(no_answer(path, &status_text(status))),
        }
    }
    Ok(())
}
