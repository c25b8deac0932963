//! Makes a queue pair and connects it to the peer's: the first of a new link, or a later one.
//!
//! Neither side gets its queue pair before a probe has crossed it.

mod attempt;
mod manual;
mod out_of_band;
mod probe;
mod rdma_cm;

use std::sync::Arc;

use tagwire_runtime::Result;

pub(crate) use self::attempt::Attempt;
pub(crate) use self::out_of_band::OutOfBand;
use self::out_of_band::wait_for_ready;
pub(crate) use self::probe::{Patience, SAFE_MTU};
use crate::background;
use crate::ibv::{CmChannel, QueuePairSpec};
use crate::path::Path;
use crate::queues::RoutedPair;

pub(crate) async fn connect_queue_pair(
    path: &Arc<Path>,
    out_of_band: &mut impl OutOfBand,
    spec: QueuePairSpec,
    patience: Patience,
) -> Result<RoutedPair> {
    let (member, rdma_cm) = (Arc::clone(&path.member), path.rdma_cm);
    let create = move || Ok((member.create_pair(spec)?, rdma_cm.then(CmChannel::new).transpose()?));
    let (pair, channel) = path.host.blocking(create).await?;
    let pair = Arc::new(pair);
    let connect = async {
        match &channel {
            Some(channel) if path.initiator => {
                rdma_cm::connect(path, channel, out_of_band, &pair, patience).await?;
            }
            Some(channel) => rdma_cm::accept(path, channel, out_of_band, &pair).await?,
            None => manual::connect(path, out_of_band, &pair, patience).await?,
        }
        // iWARP requires the initiator to send first.
        if path.initiator {
            probe::probe(path, &pair, patience).await?;
            out_of_band.send(Vec::new()).await
        } else {
            wait_for_ready(out_of_band).await
        }
    };
    match connect.await {
        Ok(()) => Ok(Arc::into_inner(pair).expect("every blocking call has ended")),
        Err(error) => {
            background::drop_later(pair);
            Err(error)
        }
    }
}
