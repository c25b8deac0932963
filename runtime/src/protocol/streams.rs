//! Which byte streams are open, so that what comes for a dropped one is not kept.

use foldhash::{HashMap, HashSet};

use super::frame::space::FIRST_STREAM;
use super::matcher::{Label, Pattern};
use super::{Engine, PeerId};

#[derive(Default)]
pub(super) struct Streams {
    /// For each tag that has had a stream, the data space of the next.
    next: HashMap<u64, u32>,
    /// Tags and data spaces.
    open: HashSet<(u64, u32)>,
}

impl Streams {
    #[inline]
    pub(super) fn is_over(&self, label: Label) -> bool {
        label.space >= FIRST_STREAM
            && self.next.get(&label.tag).is_some_and(|&next| label.space < next)
            && !self.open.contains(&(label.tag, label.space & !1))
    }
}

impl Engine {
    /// Returns the space for the stream's data. The next one says that its reader is gone.
    pub(crate) fn open_stream(&mut self, id: PeerId, tag: u64) -> u32 {
        let streams: &mut Streams = &mut self.peer(id).streams;
        let next: &mut u32 = streams.next.entry(tag).or_insert(FIRST_STREAM);
        let space: u32 = std::mem::replace(next, next.checked_add(2).unwrap_or(FIRST_STREAM));
        streams.open.insert((tag, space));
        space
    }

    pub(crate) fn close_stream(&mut self, id: PeerId, tag: u64, space: u32) {
        self.peer(id).streams.open.remove(&(tag, space));
        for space in [space, space + 1] {
            self.discard_matching(&Pattern { tag, mask: u64::MAX, space, source: Some(id) });
        }
    }
}
