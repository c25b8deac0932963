//! One-sided puts and gets.

use std::ops::Range;

use bytes::Bytes;

use super::operation::{Operation, Scope};
use crate::memory::Landing;
use crate::protocol::frame::Place;
use crate::protocol::{OpId, Request, Transfer, link_fault};
use crate::transport::{RemoteAddress, Span};
use crate::{Access, Buffer, Endpoint, Error, ErrorKind, Key, Region, Result, Tag};

impl Endpoint {
    /// Writes `data` into the peer's region at `offset`. The peer's application takes no part.
    ///
    /// It resolves when the target has the bytes, so a message sent afterwards sees them, unless
    /// the region has [`Access::RELAXED_ORDERING`]. Puts and gets that are in flight together are
    /// unordered.
    ///
    /// One that the key does not allow fails with
    /// [`ErrorKind::Refused`], and the endpoint goes on.
    ///
    /// # Cancel safety
    /// A dropped or failed put may write any part of its range, until a later
    /// [`flush`](Self::flush) resolves.
    pub async fn put(&self, key: &Key, offset: usize, data: impl Into<Bytes>) -> Result<()> {
        let request: Request = self.put_request(key, offset, data.into().into())?;
        self.access(key, [request])?.await.map(drop)
    }

    /// Reads `len` bytes at `offset` from the peer's region.
    ///
    /// # Cancel safety
    /// Dropping the future throws the bytes away.
    pub async fn get(&self, key: &Key, offset: usize, len: usize) -> Result<Buffer> {
        let place: Place = self.place(key, offset, len, Access::READ)?;
        let landing: Landing = Landing::new(self.shared().pool.take(len)?);
        self.access(key, [Request { place, transfer: Transfer::Get(landing.span()) }])?.await?;
        landing.finish().ok_or_else(link_fault)
    }

    /// Like [`put`](Self::put), from `range` of a local region.
    ///
    /// # Cancel safety
    /// As for `put`. The local range may be read for as long as the put runs on.
    pub async fn put_from<M>(
        &self,
        key: &Key,
        offset: usize,
        local: &Region<M>,
        range: Range<usize>,
    ) -> Result<()> {
        let request: Request = self.put_request(key, offset, local.slice(range)?)?;
        self.access(key, [request])?.await.map(drop)
    }

    /// Like [`get`](Self::get), into `range` of a local region.
    ///
    /// # Cancel safety
    /// A dropped or failed get may write any part of the local range, until a later
    /// [`flush`](Self::flush) resolves.
    pub async fn get_into<M>(
        &self,
        key: &Key,
        offset: usize,
        local: &Region<M>,
        range: Range<usize>,
    ) -> Result<()> {
        local.check_writable()?;
        let target: Span = local.slice(range)?;
        let place: Place = self.place(key, offset, target.len(), Access::READ)?;
        self.access(key, [Request { place, transfer: Transfer::Get(target) }])?.await.map(drop)
    }

    /// Puts `data`, and sends `notice` with `tag` once the data is visible at the peer.
    ///
    /// # Cancel safety
    /// If the future is dropped, the data may be written without a notice, but never the reverse.
    pub async fn put_notify(
        &self,
        key: &Key,
        offset: usize,
        data: impl Into<Bytes>,
        tag: Tag,
        notice: impl Into<Bytes>,
    ) -> Result<()> {
        self.put(key, offset, data).await?;
        self.send(tag, notice).await
    }

    /// Puts each block at its offset, as one batch. If the key rules out any block, none is written.
    ///
    /// # Cancel safety
    /// As for [`put`](Self::put), for every block.
    pub async fn put_many(
        &self,
        key: &Key,
        blocks: impl IntoIterator<Item = (usize, impl Into<Bytes>)>,
    ) -> Result<()> {
        let requests: Vec<Request> = blocks
            .into_iter()
            .map(|(offset, data)| self.put_request(key, offset, data.into().into()))
            .collect::<Result<_>>()?;
        self.access(key, requests)?.await.map(drop)
    }

    /// Gets each range, as one batch. The results are in the same order, and share one buffer.
    ///
    /// # Cancel safety
    /// Dropping the future throws the bytes away.
    pub async fn get_many(
        &self,
        key: &Key,
        ranges: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Vec<Bytes>> {
        let check = |range: Range<usize>| {
            let len: usize = length(&range)?;
            Ok((self.place(key, range.start, len, Access::READ)?, len))
        };
        let blocks: Vec<(Place, usize)> = ranges.into_iter().map(check).collect::<Result<_>>()?;
        let total: usize = blocks.iter().fold(0, |total, (_, len)| len.saturating_add(total));
        let landing: Landing = Landing::new(self.shared().pool.take(total)?);
        let mut room: Span = landing.span();
        let request = move |&(place, len): &(Place, usize)| Request {
            place,
            transfer: Transfer::Get(room.split_to(len)),
        };
        let batch: Operation<&Self> = self.access(key, blocks.iter().map(request))?;
        batch.await?;
        let mut all: Bytes = landing.finish().ok_or_else(link_fault)?.into();
        Ok(blocks.iter().map(|&(_, len)| all.split_to(len)).collect())
    }

    fn put_request(&self, key: &Key, offset: usize, data: Span) -> Result<Request> {
        Ok(Request {
            place: self.place(key, offset, data.len(), Access::WRITE)?,
            transfer: Transfer::Put(data),
        })
    }

    /// Checks an access here, since a device that refuses one also aborts those beside it.
    pub(super) fn place(
        &self,
        key: &Key,
        offset: usize,
        len: usize,
        needed: Access,
    ) -> Result<Place> {
        let why: String = if key.0.worker != self.0.facts.peer_worker {
            "the key is for a region of another worker".to_owned()
        } else if !key.access().contains(needed) {
            format!("the key grants {:?}, and this needs {needed:?}", key.access())
        } else if offset.checked_add(len).is_none_or(|end| end > key.len()) {
            format!(
                "{len} bytes at offset {offset} pass the end of a region of {} bytes",
                key.len()
            )
        } else {
            return Ok(Place { region: key.0.region, offset });
        };
        Err(self.blame(Error::new(ErrorKind::Refused, why)))
    }

    pub(super) fn access(
        &self,
        key: &Key,
        requests: impl IntoIterator<Item = Request>,
    ) -> Result<Operation<&Self>> {
        let (id, part) = (self.0.id, key.part(self.transport().name()));
        let op: OpId = self.shared().with(|core| {
            let remote: Option<RemoteAddress> = part.and_then(|part| core.link(id)?.resolve(part));
            let op: OpId =
                core.engine.peers[id as usize].access(requests, remote, &mut core.engine.ops)?;
            core.dispatch(id);
            Ok::<OpId, Error>(op)
        })?;
        Ok(Operation::committed(self, op))
    }
}

pub(super) fn length(range: &Range<usize>) -> Result<usize> {
    let backwards = || {
        Error::new(ErrorKind::InvalidInput, format!("the range {range:?} ends before it starts"))
    };
    range.end.checked_sub(range.start).ok_or_else(backwards)
}
