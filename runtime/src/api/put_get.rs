//! One-sided puts and gets.

use std::ops::Range;

use bytes::Bytes;

use super::operation::{Operation, Scope};
use super::region::length;
use crate::memory::Landing;
use crate::proto::{Action, Blocks, RmaRequest};
use crate::transport::Span;
use crate::wire::frame::{Place, RegionId};
use crate::{Access, Buffer, Endpoint, Error, ErrorKind, Key, Region, Result, Tag};

impl Endpoint {
    /// Writes `data` into the peer's region at `offset`. The peer's device or worker does
    /// that, and its application makes no call.
    ///
    /// It resolves when the target has the bytes, so a message sent afterwards sees them, unless
    /// the region has [`Access::RELAXED_ORDERING`]. Puts and gets that are in flight together are
    /// unordered.
    ///
    /// ```no_run
    /// # use tagwire_runtime::*;
    /// # async fn example(peer: Endpoint) -> Result<()> {
    /// let key = Key::from_bytes(&peer.recv(Tag(1)).await?)?;
    /// peer.put(&key, 0, "hello").await?;
    /// peer.send(Tag(2), "it is there").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::Refused`] if the key does not allow it, and [`ErrorKind::Aborted`] if it was in
    /// flight beside one that was refused; the endpoint goes on after both.
    /// [`ErrorKind::Closed`] once either side has begun to close, or the error that ended the endpoint.
    ///
    /// # Cancel safety
    /// A dropped put may write any part of its range, until a later [`flush`](Self::flush) resolves, but
    /// what had not started never starts. One that has failed reads no local memory any more.
    pub async fn put(&self, key: &Key, offset: usize, data: impl Into<Bytes>) -> Result<()> {
        let data: Bytes = data.into();
        let place = self.place(key, offset, data.len(), Access::WRITE)?;
        if let Some(outcome) = self.put_at_once(key, data.len(), |to| to.write(offset, &data)) {
            return self.done_at_once(outcome).await;
        }
        let put =
            self.access_one(key, None, RmaRequest { place, action: Action::Put(data.into()) });
        put.await.map(drop)
    }

    /// Reads `len` bytes at `offset` from the peer's region.
    ///
    /// ```no_run
    /// # use tagwire_runtime::*;
    /// # async fn example(peer: Endpoint, key: Key) -> Result<()> {
    /// let page = peer.get(&key, 4096, 4096).await?;
    /// assert_eq!(page.len(), 4096);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`put`](Self::put), and [`ErrorKind::Exhausted`] if there is no memory for the bytes.
    ///
    /// # Cancel safety
    /// Dropping the future throws the bytes away.
    pub async fn get(&self, key: &Key, offset: usize, len: usize) -> Result<Buffer> {
        let place = self.place(key, offset, len, Access::READ)?;
        let landing = Landing::new(self.shared().pool.take(len)?);
        let target = landing.span();
        if let Some(outcome) = self.get_at_once(key, offset, &target, 0..len) {
            drop(target);
            self.done_at_once(outcome).await?;
        } else {
            self.access_one(key, None, RmaRequest { place, action: Action::Get(target) }).await?;
        }
        landing.finish().ok_or_else(Error::link_fault)
    }

    /// Like [`put`](Self::put), from `range` of a local region.
    ///
    /// # Errors
    /// As for [`put`](Self::put), and [`ErrorKind::InvalidInput`] if the local region does not allow it.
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
        let place = self.place(key, offset, local.check_range(&range)?, Access::WRITE)?;
        let done = self
            .put_at_once(key, range.len(), |to| to.copy_from(offset, &local.span, range.clone()));
        if let Some(outcome) = done {
            return self.done_at_once(outcome).await;
        }
        let source = Some(local.key().0.region);
        let put = self.access_one(
            key,
            source,
            RmaRequest { place, action: Action::Put(local.slice(range)?) },
        );
        put.await.map(drop)
    }

    /// Like [`get`](Self::get), into `range` of a local region.
    ///
    /// # Errors
    /// As for [`put`](Self::put), and [`ErrorKind::InvalidInput`] if the local region does not allow it.
    ///
    /// # Cancel safety
    /// A dropped get may write any part of the local range, until a later [`flush`](Self::flush)
    /// resolves, but what had not started never starts. One that has failed writes no more.
    pub async fn get_into<M>(
        &self,
        key: &Key,
        offset: usize,
        local: &Region<M>,
        range: Range<usize>,
    ) -> Result<()> {
        local.check_writable()?;
        let place = self.place(key, offset, local.check_range(&range)?, Access::READ)?;
        if let Some(outcome) = self.get_at_once(key, offset, &local.span, range.clone()) {
            return self.done_at_once(outcome).await;
        }
        let get = self.access_one(
            key,
            None,
            RmaRequest { place, action: Action::Get(local.slice(range)?) },
        );
        get.await.map(drop)
    }

    /// Puts `data`, and sends `notice` with `tag` once the data is visible at the peer.
    ///
    /// # Errors
    /// As for [`put`](Self::put).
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
    /// # Errors
    /// As for [`put`](Self::put).
    ///
    /// # Cancel safety
    /// As for [`put`](Self::put), for every block.
    pub async fn put_many(
        &self,
        key: &Key,
        blocks: impl IntoIterator<Item = (usize, impl Into<Bytes>)>,
    ) -> Result<()> {
        let blocks = blocks
            .into_iter()
            .enumerate()
            .map(|(index, (offset, data))| {
                in_block(index, self.put_request(key, offset, data.into().into()))
            })
            .collect::<Result<_>>()?;
        access(self, key, None, blocks).await.map(drop)
    }

    /// Gets each range, as one batch. The results are in the same order, and share one buffer.
    ///
    /// # Errors
    /// As for [`get`](Self::get).
    ///
    /// # Cancel safety
    /// Dropping the future throws the bytes away.
    pub async fn get_many(
        &self,
        key: &Key,
        ranges: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Vec<Bytes>> {
        let check = |range: Range<usize>| {
            let len = length(&range)?;
            Ok((self.place(key, range.start, len, Access::READ)?, len))
        };
        let blocks: Vec<(Place, usize)> = ranges
            .into_iter()
            .map(check)
            .enumerate()
            .map(|(index, it)| in_block(index, it))
            .collect::<Result<_>>()?;
        let total: usize = blocks.iter().fold(0, |total, (_, len)| len.saturating_add(total));
        let landing = Landing::new(self.shared().pool.take(total)?);
        let mut room = landing.span();
        let request = move |&(place, len): &(Place, usize)| RmaRequest {
            place,
            action: Action::Get(room.split_to(len)),
        };
        let batch = access(self, key, None, blocks.iter().map(request).collect());
        batch.await?;
        let mut all: Bytes = landing.finish().ok_or_else(Error::link_fault)?.into();
        Ok(blocks.iter().map(|&(_, len)| all.split_to(len)).collect())
    }

    #[inline(never)]
    fn access_one(
        &self,
        key: &Key,
        source: Option<RegionId>,
        request: RmaRequest,
    ) -> Operation<&Self> {
        access(self, key, source, Blocks::from_iter([request]))
    }

    fn put_request(&self, key: &Key, offset: usize, data: Span) -> Result<RmaRequest> {
        Ok(RmaRequest {
            place: self.place(key, offset, data.len(), Access::WRITE)?,
            action: Action::Put(data),
        })
    }

    /// Checks an access here, since a device that refuses one also aborts those beside it.
    #[inline]
    pub(super) fn place(
        &self,
        key: &Key,
        offset: usize,
        len: usize,
        needed: Access,
    ) -> Result<Place> {
        let allowed = key.0.context == self.0.info.peer_context
            && key.0.access.contains(needed)
            && offset.checked_add(len).is_some_and(|end| end <= key.0.len);
        if allowed {
            Ok(Place { region: key.0.region, offset })
        } else {
            Err(self.refusal(key, offset, len, needed))
        }
    }

    #[cold]
    fn refusal(&self, key: &Key, offset: usize, len: usize, needed: Access) -> Error {
        let why = if key.0.context != self.0.info.peer_context {
            "the key is for a region of another worker's context".to_owned()
        } else if !key.access().contains(needed) {
            format!("the key grants {:?}, and this needs {needed:?}", key.access())
        } else {
            format!(
                "{len} bytes at offset {offset} pass the end of a region of {} bytes",
                key.len()
            )
        };
        self.blame(Error::new(ErrorKind::Refused, why))
    }
}

/// Names the block of a batch that an error is about.
#[inline]
pub(super) fn in_block<T>(index: usize, outcome: Result<T>) -> Result<T> {
    outcome.map_err(|error| error.context(format_args!("block {index}")))
}

/// Starts a put or get. `source` is the local region that it sends from, if any.
#[inline]
pub(super) fn access<S: Scope>(
    endpoint: S,
    key: &Key,
    source: Option<RegionId>,
    blocks: Blocks,
) -> Operation<S> {
    let handle = endpoint.handle().expect("it is an endpoint");
    let (id, mut serial) = (handle.id, None);
    let op = handle.shared.with(|core| {
        source.into_iter().for_each(|region| core.engine.lend_region(id, region));
        let remote = core.resolve(id, key, handle.info.transport.name());
        core.start(id, |connection, op, events| {
            serial = connection.access(op, blocks, remote, events);
        })
    });
    Operation::access(endpoint, op, serial)
}
