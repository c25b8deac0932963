//! Shares a connection's link between messages and bulk transfers.

use super::Connection;
use crate::proto::event::Events;
use crate::proto::rma::Regions;
use crate::wire::frame::Frame;
use crate::wire::hello::Features;

/// Messages send this much before waiting pieces of bulk transfers have a turn.
const MESSAGES_TURN: usize = 256 << 10;

impl Connection {
    /// Moves what is due into the outbox. Returns whether more waits for room there.
    #[inline]
    pub(in crate::proto) fn transmit(
        &mut self,
        regions: &mut Regions,
        events: &mut Events,
    ) -> bool {
        debug_assert!(!self.has_ended());
        while let Some(message) = self.sends.next_message(&mut self.output)
            && self.is_messages_turn()
        {
            self.since_bulk += self.sends.emit_message(message, &mut self.output, events);
        }
        if !self.initiator.is_idle() {
            self.initiator.submit(&mut self.output);
        }
        let more = self.has_bulk() && self.transmit_bulk(regions, events);
        while let Some(&(serial, claim)) = self.unlocks.front()
            && serial <= self.initiator.oldest()
        {
            self.unlocks.pop_front();
            self.output.emit(Frame::Unlock { claim, used: true });
        }
        // While closing, the peer hears of everything unasked, since this side may soon be gone.
        if let Some(ack) = self.arrivals.next_ack(!self.lifecycle.is_open()) {
            self.output.emit(ack);
        }
        if self.sends.has_flushes() {
            self.finish_flushes(events);
        }
        if !self.lifecycle.is_open() {
            self.transmit_close(events);
        }
        self.output.transmitted();
        more || self.sends.next_message(&mut self.output).is_some()
    }

    #[inline(always)]
    fn outbox_has_room(&self) -> bool {
        self.output.outbox.len() < self.outbox_limit && !self.output.outbox.is_packed_full()
    }

    #[inline(always)]
    pub(super) fn is_messages_turn(&self) -> bool {
        self.outbox_has_room() && (self.since_bulk < MESSAGES_TURN || !self.has_bulk())
    }

    #[inline(always)]
    fn has_bulk(&self) -> bool {
        self.may_stream() || self.responder.has_response() || self.initiator.has_piece()
    }

    #[inline(always)]
    fn may_stream(&self) -> bool {
        self.sends.is_streaming() && self.window.has_room()
    }

    /// Gives pieces of payloads, answers and accesses their turns while the outbox is short, so that a
    /// small message never waits behind much. Returns whether more waits.
    fn transmit_bulk(&mut self, regions: &mut Regions, events: &mut Events) -> bool {
        let piece_len = self.parameters.piece_len;
        while self.has_bulk() {
            let messages_first =
                self.since_bulk == 0 && self.sends.next_message(&mut self.output).is_some();
            if messages_first
                || self.output.outbox.len() >= 2 * piece_len
                || !self.outbox_has_room()
            {
                return true;
            }
            self.since_bulk = 0;
            if self.responder.has_response() {
                self.responder.emit(regions, &mut self.output);
            }
            if self.initiator.has_piece() {
                let takes_blocks = self.parameters.features.has(Features::BLOCKS);
                self.initiator.emit(piece_len, takes_blocks, &mut self.output);
            }
            if self.may_stream() {
                let len = self.sends.emit_data(piece_len, &mut self.output, events);
                if self.window.on_piece(len, !self.sends.is_streaming()) {
                    self.output.emit(Frame::Mark {});
                }
            }
        }
        false
    }

    pub(super) fn finish_flushes(&mut self, events: &mut Events) {
        let failure = self.lifecycle.stop_error();
        self.sends.finish_flushes(self.initiator.oldest(), failure.as_ref(), events);
    }
}
