//! The shortest way for a message: from where it lies in the link to the receive that asks for it.
//!
//! It is for the user's short messages, and only if the result is what queueing and matching would give. Anything
//! else, a fault included, is left in the link for [`Input`](crate::proto::input::Input).

use super::payload::buffer_len;
use super::{Delivery, Mailbox, Peers, Wanted, count_whole, label};
use crate::memory::Peeked;
use crate::proto::ids::ConnectionId;
use crate::proto::matching::Pattern;
use crate::wire::frame::{Header, TINY};
use crate::wire::short::{short_header, starts_run};

impl Mailbox {
    /// Whether no message that has been read can be the next for `pattern`.
    #[inline(always)]
    pub(in crate::proto) fn has_none_for(&mut self, pattern: &Pattern) -> bool {
        self.in_order.first(pattern.source).is_none()
            && self.tentative.is_empty()
            && self.matcher.first_message(pattern).is_none()
    }

    pub(in crate::proto) fn waiting_in_order(&self, source: ConnectionId) -> usize {
        self.in_order.len_of(source)
    }

    /// Whether the receive that would get a message has memory of its own for it.
    #[inline]
    pub(in crate::proto) fn has_room_for(&self, source: ConnectionId, header: &Header) -> bool {
        let receive = self.matcher.first_receive(label(source, header));
        receive.is_some_and(|id| self.matcher.receives[id].data.capacity.is_some())
    }

    /// Takes the message at the start of `bytes`, which are the next in the stream from `source`, and returns the
    /// length of its frame. The caller has checked [`has_none_for`](Self::has_none_for).
    #[inline(always)]
    pub(in crate::proto) fn take_direct(
        &mut self,
        (source, bytes): (ConnectionId, Peeked<'_>),
        Wanted { pattern, longest }: Wanted<'_>,
        to: &mut Delivery,
        peers: &mut Peers,
    ) -> Option<usize> {
        let (tag, len, start) = short_header(bytes)?;
        let header = Header { tag, len, ..Header::default() };
        let (connection, label) = (&mut peers.connections[source], label(source, &header));
        let is_ours = header.len <= longest.min(bytes.len() - start)
            && !starts_run(len, bytes)
            && pattern.accepts(label)
            && self.matcher.first_receive(label).is_none()
            && connection.admits_directly(buffer_len(header.len));
        if !is_ours {
            return None;
        }
        if header.len <= TINY {
            let words = to.payload.tiny_mut().0.as_chunks_mut::<8>().0;
            for (index, word) in words.iter_mut().enumerate().take_while(|it| 8 * it.0 < header.len)
            {
                *word = bytes.word(start + 8 * index)?.to_le_bytes();
            }
        } else {
            bytes.read(start, to.payload.buffer_mut(header.len, &self.pool)?);
            connection.output.counters.bytes_copied += header.len as u64;
        }
        (to.header, to.source) = (header, source);
        connection.on_taken_directly(buffer_len(header.len));
        count_whole(connection, header.len);
        if self.is_credit_awaited(connection) {
            self.credit_returned(source, peers);
        }
        Some(start + header.len)
    }
}
