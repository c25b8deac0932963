//! One-sided puts and gets.

use pyo3::prelude::*;
use tagwire::Tag;

use crate::arguments::{Items, Range};
use crate::buffer::Block;
use crate::endpoint::Endpoint;
use crate::error::{Result, invalid};
use crate::key::Key;
use crate::loan::{Returns, landing, snapshot};
use crate::operation::Object;
use crate::region::Region;
use crate::view::View;

#[pymethods]
impl Endpoint {
    /// Writes `data` into the peer's region at `offset`, and returns when the bytes are there.
    ///
    /// Puts and gets in flight together are unordered. A cancelled put may read `data` and write any part of
    /// its range until a later `flush` returns.
    fn put(&self, py: Python<'_>, key: Key, offset: usize, data: View) -> Result<Object> {
        let putting = self.0.start(async move |peer| {
            let mut returns = Returns::default();
            let outcome = peer.put(&key.0, offset, returns.payload(data)).await;
            returns.all().await;
            Ok(outcome?)
        });
        putting?.run(py)
    }

    /// Puts `data`, and sends `notice` with `tag` once the data is visible at the peer.
    fn put_notify(
        &self,
        py: Python<'_>,
        key: Key,
        offset: usize,
        data: View,
        tag: u64,
        notice: View,
    ) -> Result<Object> {
        let putting = self.0.start(async move |peer| {
            let mut returns = Returns::default();
            let (data, notice) = (returns.payload(data), snapshot(notice));
            let outcome = peer.put_notify(&key.0, offset, data, Tag(tag), notice).await;
            returns.all().await;
            Ok(outcome?)
        });
        putting?.run(py)
    }

    /// Puts each (offset, data) of `blocks`, as one batch. If the key rules out any, none is written.
    fn put_many(&self, py: Python<'_>, key: Key, blocks: Items<(usize, View)>) -> Result<Object> {
        let putting = self.0.start(async move |peer| {
            let mut returns = Returns::default();
            let blocks = blocks.0.into_iter().map(|(offset, data)| (offset, returns.payload(data)));
            let blocks = Vec::from_iter(blocks);
            let outcome = peer.put_many(&key.0, blocks).await;
            returns.all().await;
            Ok(outcome?)
        });
        putting?.run(py)
    }

    /// Like `put`, from `range` of a local region.
    fn put_from(
        &self,
        py: Python<'_>,
        key: Key,
        offset: usize,
        local: &Region,
        range: Range,
    ) -> Result<Object> {
        let local = local.0.get()?.clone();
        let putting = self.0.start(async move |peer| {
            local.using(async |local| peer.put_from(&key.0, offset, local, range.0).await).await
        });
        putting?.run(py)
    }

    /// Reads `len` bytes at `offset` from the peer's region.
    fn get(&self, py: Python<'_>, key: Key, offset: usize, len: usize) -> Result<Object> {
        self.0.start(async move |peer| Ok(peer.get(&key.0, offset, len).await?))?.run(py)
    }

    /// Gets each of `ranges`, as one batch. The results are in the same order, and share one allocation.
    fn get_many(&self, py: Python<'_>, key: Key, ranges: Items<Range>) -> Result<Object> {
        let ranges = Vec::from_iter(ranges.0.into_iter().map(|range| range.0));
        let getting = self.0.start(async move |peer| {
            Ok(Vec::from_iter(peer.get_many(&key.0, ranges).await?.into_iter().map(Block)))
        });
        getting?.run(py)
    }

    /// Like `get`, into all of a writable buffer, or into a local region or a `range` of it.
    ///
    /// If it is cancelled, it first waits until nothing more lands in a buffer. A region may be written until
    /// a later `flush` returns.
    #[pyo3(signature = (key, offset, local, range=None))]
    fn get_into(
        &self,
        py: Python<'_>,
        key: Key,
        offset: usize,
        local: Bound<'_, PyAny>,
        range: Option<Range>,
    ) -> Result<Object> {
        if let Ok(region) = local.cast::<Region>() {
            let range = range.map_or(0..local.len()?, |range| range.0);
            let local = region.get().writable()?.clone();
            let getting = self.0.start(async move |peer| {
                local.using(async |local| peer.get_into(&key.0, offset, local, range).await).await
            });
            return getting?.run(py);
        } else if range.is_some() {
            return Err(invalid("a range goes with a region; pass a slice of the buffer instead"));
        }
        let (room, writes) = landing(self.0.home, View::of(&local)?)?;
        let getting = self.0.start(async move |peer| {
            let outcome = peer.get_into(&key.0, offset, &room, 0..room.len()).await;
            // The thread that has finished the get may not have let go of the buffer yet.
            room.revoke().await;
            Ok(outcome?)
        });
        getting?.writing(writes)?.run(py)
    }
}
