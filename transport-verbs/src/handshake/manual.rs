//! Connects queue pairs by swapping their numbers, on RoCE and InfiniBand.

use std::sync::Arc;
use std::time::Duration;

use tagwire_runtime::Result;

use super::out_of_band::{OutOfBand, wait_for_ready};
use super::probe::Patience;
use crate::ibv::{NEIGHBOUR_LOOKS, NEIGHBOUR_WAIT, found_no_neighbour};
use crate::path::Path;
use crate::queues::RoutedPair;
use crate::random::random;
use crate::sys;
use crate::wire::{self, NUMBER_MASK, QueuePairAddress};

/// Each state, and the attributes that entering it requires.
const STEPS: [(sys::ibv_qp_state, u32); 3] = [
    (sys::IBV_QPS_INIT, sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS),
    (
        sys::IBV_QPS_RTR,
        sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER,
    ),
    (
        sys::IBV_QPS_RTS,
        sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_MAX_QP_RD_ATOMIC
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_TIMEOUT,
    ),
];

/// When this returns to the initiator, the queue pairs of both sides are ready.
pub(super) async fn connect(
    path: &Arc<Path>,
    out_of_band: &mut impl OutOfBand,
    pair: &Arc<RoutedPair>,
    patience: Patience,
) -> Result<()> {
    // Queue pair numbers are reused. A random first sequence number keeps late packets of an old
    // pair out of a new one.
    let ours = QueuePairAddress { number: pair.number, secret: random()? as u32 };
    out_of_band.send(wire::encode(&[ours])).await?;
    let theirs: QueuePairAddress = wire::decode_one(&out_of_band.recv().await?)?;

    let transition = |steps: &'static [(sys::ibv_qp_state, u32)]| {
        let (pair, own) = (Arc::clone(pair), Arc::clone(path));
        path.host.blocking(move || {
            let mut to = sys::ibv_qp_attr { dest_qp_num: theirs.number, ..own.attributes() };
            (to.sq_psn, to.rq_psn) = (ours.secret & NUMBER_MASK, theirs.secret & NUMBER_MASK);
            steps.iter().try_for_each(|&(qp_state, mask)| {
                pair.modify(sys::ibv_qp_attr { qp_state, ..to }, sys::IBV_QP_STATE | mask)
            })
        })
    };
    let mut outcome = transition(&STEPS).await;
    let left = patience.answer.map_or(Duration::MAX, |limit| limit.saturating_sub(NEIGHBOUR_WAIT));
    let look_again = async {
        for _ in 1..NEIGHBOUR_LOOKS {
            if found_no_neighbour(&outcome) && !left.is_zero() {
                // The queue pair has stayed in its first state.
                outcome = transition(&STEPS[1..]).await;
            }
        }
    };
    // If time runs out, the last failure stands.
    let _ = tokio::time::timeout(left, look_again).await;
    outcome?;
    if path.initiator {
        wait_for_ready(out_of_band).await
    } else {
        out_of_band.send(Vec::new()).await
    }
}
