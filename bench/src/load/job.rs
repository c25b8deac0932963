//! What one task of a round works on: its connection, the test and the size, and its payloads.

use std::sync::Arc;

use bytes::Bytes;
use tagwire::{Access, Buffer, Datagrams, Endpoint, Region, Worker};
use tokio::runtime::Handle;

use super::pattern::DataPattern;
use crate::failure::{Failure, Result};
use crate::plan::{OperationKind, Plan, Point};

/// One connection of a test.
#[derive(Clone)]
pub(crate) struct TestConnection {
    /// Both sides give a connection the same number, which goes into the bytes of `--verify`.
    pub(crate) number: u16,
    /// The runtime of the thread that owns `worker`. The connection's tasks must run there.
    pub(crate) runtime: Handle,
    pub(crate) worker: Worker,
    pub(crate) endpoint: Endpoint,
    pub(crate) datagrams: Option<Arc<Datagrams>>,
}

/// What a task does in one round.
#[derive(Clone)]
pub(crate) struct Job {
    pub(crate) connection: TestConnection,
    pub(crate) plan: Plan,
    pub(crate) point: Point,
}

impl Job {
    pub(super) fn size(&self) -> usize {
        self.point.size
    }

    pub(super) fn depth(&self) -> u64 {
        self.plan.depth(self.size())
    }

    pub(super) fn pattern(&self) -> DataPattern {
        DataPattern::new(self.connection.number, self.size())
    }

    /// A buffer whose pages have all been written. Untouched ones would share one page of zeros,
    /// which stays in the cache and flatters the result.
    pub(super) async fn buffer(&self, len: usize) -> Result<Buffer> {
        let mut buffer = self.connection.worker.alloc(len).await?;
        for piece in buffer.chunks_mut(4 << 20) {
            piece.fill(FILLER);
            // The worker must go on answering its peer while gigabytes are filled.
            tokio::task::yield_now().await;
        }
        Ok(buffer)
    }

    /// Exposes `buffer`, and fails if the link cannot reach it directly. Otherwise a test of RDMA
    /// writes or reads would measure sends, and not say so.
    pub(super) async fn open_to_peer(&self, buffer: Buffer, access: Access) -> Result<Region> {
        let relaxed = self.plan.options.relaxed_ordering && !self.plan.verify;
        let order = if relaxed { Access::RELAXED_ORDERING } else { Access::empty() };
        let region = self.connection.worker.expose(buffer, access | order | Access::MAPPED).await?;
        let link = self.connection.endpoint.transport().name();
        if let Some(fallback) = region.fallbacks().iter().find(|it| it.transport() == link)
            && self.plan.test.operation() != OperationKind::FetchAdd
        {
            let (len, reason) = (region.len(), fallback.reason());
            return Err(Failure::run(format!(
                "{link} cannot open {len} bytes to the peer: {reason}"
            )));
        }
        Ok(region)
    }

    /// What an unverified message carries.
    pub(super) async fn payload(&self) -> Result<Bytes> {
        // Static bytes are cloned without an atomic operation, and small ones are copied anyway.
        static SMALL: [u8; 1024] = [FILLER; 1024];
        Ok(match SMALL.get(..self.size()) {
            Some(small) => Bytes::from_static(small),
            None => self.buffer(self.size()).await?.into(),
        })
    }

    /// What operation `sequence` carries under `--verify`.
    pub(super) async fn patterned(&self, sequence: u64) -> Result<Bytes> {
        let mut buffer = self.connection.worker.alloc(self.size()).await?;
        self.pattern().fill(sequence, &mut buffer);
        Ok(buffer.into())
    }
}

/// The byte that unverified payloads are made of.
pub(super) const FILLER: u8 = 0xa5;
/// A payload up to this long is passed by reference, since sharing it would cost more than its copy.
pub(super) const BORROWED_UP_TO: usize = 4 << 10;
