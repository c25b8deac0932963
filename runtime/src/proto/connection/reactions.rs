//! What a connection does with the peer's frames and the link's completions. An error ends it.

use super::Connection;
use super::lifecycle::Stage;
use crate::proto::event::Events;
use crate::proto::output::{Charge, Piece};
use crate::transport::{Gather, Work};
use crate::wire::frame::{FetchMode, Frame, Header, Lane, Seq, Space};
use crate::{Error, Result};

impl Connection {
    /// Checks the header of a message with `eager` bytes of credit, and returns its number.
    #[inline(always)]
    pub(in crate::proto) fn on_header(&mut self, space: Space, eager: usize) -> Result<Seq> {
        if !self.lifecycle.expects(space) {
            return Err(Error::protocol("a message after the close"));
        }
        self.arrivals.credit.spend(space, eager)?;
        Ok(self.arrivals.next_seq())
    }

    /// Whether the stream's next frame may be a message of the user's with `eager` bytes of credit, which is
    /// taken without being read.
    #[inline(always)]
    pub(in crate::proto) fn admits_directly(&self, eager: usize) -> bool {
        self.lifecycle.is_open()
            && !self.reader.is_in_mid_frame()
            && self.reader.fault.is_none()
            && self.arrivals.credit.covers_message(eager)
    }

    /// Counts such a message.
    #[inline(always)]
    pub(in crate::proto) fn on_taken_directly(&mut self, eager: usize) {
        self.arrivals.credit.spend_on_message(eager);
        self.arrivals.next_seq();
        self.arrivals.tally.taken += 1;
        self.reader.last_payload_len = 0;
        self.keepalive.heard = true;
        self.keepalive.heard_payload |= eager > 0;
    }

    /// How many more of the user's messages the peer may send.
    #[inline(always)]
    pub(in crate::proto) fn messages_allowed(&self) -> u64 {
        if self.lifecycle.expects(Space::USER) {
            self.arrivals.credit.messages_promised()
        } else {
            0
        }
    }

    /// Renumbers a byte stream's message, and returns whether anything can still read the message.
    pub(in crate::proto) fn is_wanted(&mut self, header: &mut Header) -> bool {
        header.space < Space::FIRST_STREAM || self.streams.on_message(header)
    }

    /// Acts on a frame that concerns neither the mailbox nor the regions.
    pub(in crate::proto) fn on_control(&mut self, frame: Frame, events: &mut Events) -> Result<()> {
        match frame {
            Frame::Go { mode: FetchMode::Placed, .. } if !self.parameters.placement => {
                return Err(Error::protocol("placement on a link without it"));
            }
            Frame::Go { seq, mode } => self.sends.on_go(seq, mode, &mut self.output, events)?,
            Frame::Credit { headers, bytes, full } => {
                self.sends.allowance(Lane::Messages).on_credit(headers, bytes, full);
            }
            Frame::LaneCredit { lane, headers, bytes, full, blocked } => {
                let allowance = self.sends.allowance(lane);
                allowance.on_credit(headers, bytes, full);
                allowance.is_blocked = blocked;
            }
            Frame::Flush { count } => self.arrivals.on_flush(count),
            Frame::Ack { count } => self.sends.on_ack(count)?,
            Frame::Matched { seq } => {
                // The worker of a dropped endpoint may begin to receive after its `StopSending`.
                if !self.sends.on_matched(seq, events) && self.lifecycle.stop_error().is_none() {
                    return Err(Error::protocol("a match that was not asked about"));
                }
            }
            Frame::Closing {} => self.on_close(Stage::RepliesOnly)?,
            Frame::Close {} => self.on_close(Stage::Closed)?,
            Frame::StopReplies {} => self.lifecycle.on_stop_replies()?,
            Frame::StopSending {} => {
                self.lifecycle.on_stop_sending();
                let error = self.lifecycle.stop_error().expect("it was just stopped");
                self.sends.fail_waiting(&error, &mut self.output, events)?;
            }
            Frame::Ping {} => self.output.emit(Frame::Pong {}),
            Frame::Pong {} => {}
            Frame::Mark {} => self.output.emit(Frame::Reached {}),
            Frame::Reached {} => self.window.on_reached(self.sends.is_streaming())?,
            Frame::Done { status, value } => {
                let piece = self.initiator.on_done(status, events)?;
                self.finish_piece(piece, status.outcome(value), events);
            }
            Frame::Locked { claim, status, holder_died } => {
                let outcome =
                    status.outcome(holder_died.into()).map_err(|error| self.blame(&error));
                self.claims.answer(claim, outcome, events);
            }
            other => unreachable!("{other:?} is for the mailbox or the regions"),
        }
        Ok(())
    }

    fn on_close(&mut self, stage: Stage) -> Result<()> {
        self.lifecycle.on_close(stage)?;
        self.arrivals.next_seq();
        Ok(())
    }

    /// Returns the piece that a `Got` frame answers, and where its bytes go.
    pub(in crate::proto) fn on_got(&mut self, len: usize) -> Result<(Piece, Gather)> {
        self.initiator.on_got(len)
    }

    /// Takes back the part of a piece that the link could not do. The piece is finished afterwards.
    #[cold]
    pub(in crate::proto) fn redo_as_frames(
        &mut self,
        piece: Piece,
        undone: Vec<Work>,
        events: &mut Events,
    ) {
        self.initiator.redo_as_frames(piece, undone, events);
    }

    pub(in crate::proto) fn finish_piece(
        &mut self,
        piece: Piece,
        outcome: Result<u64>,
        events: &mut Events,
    ) {
        let outcome = outcome.map_err(|error| self.blame(&error));
        self.initiator.finish_piece(piece, outcome, events);
    }

    /// The link has sent a placed payload.
    pub(in crate::proto) fn on_sent(&mut self, charge: Charge, events: &mut Events) {
        self.sends.refund(charge, &mut self.output, events);
    }
}
