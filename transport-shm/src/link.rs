//! The link: a reading half and a writing half, and the rule for when they sleep.
//!
//! Before a half returns `Pending` without spinning, it registers the waker, raises its flag, and
//! looks at the ring once more. The peer's departure is reported only after every record that it
//! wrote has been read.

use std::task::{Context, Poll};

use tagwire_runtime::Result;
use tagwire_runtime::transport::{
    DatagramPort, Inbox, Link, LinkCounters, Outbox, Peeked, Properties, Span,
};

use crate::doorbell::Doorbell;
use crate::layout::Direction;
use crate::memory::SharedMemory;
use crate::process::PeerProcess;
use crate::reader::{RingReader, peer_left};
use crate::sizes::{BATCH, CLAIMS_UP_TO, EAGER_LIMIT, FETCHES_UP_TO, FRAME};
use crate::writer::RingWriter;

/// What the two sides have agreed about cross-process copy.
pub(crate) struct CopyAgreement {
    /// The peer, if this side may read its memory.
    pub(crate) lender: Option<PeerProcess>,
    /// Whether the peer may read this side's.
    pub(crate) lends: bool,
    /// The secret that the peer reads along with each loan, to check that the pid still belongs to
    /// this process.
    pub(crate) proof: Box<[u8; 16]>,
    pub(crate) details: Vec<(&'static str, String)>,
}

pub(crate) struct RingLink {
    // Fields are dropped in this order, so a peer that the closing doorbell wakes sees the final
    // state of both rings.
    reader: RingReader,
    writer: RingWriter,
    doorbell: Doorbell,
    _proof: Box<[u8; 16]>,
    details: Vec<(&'static str, String)>,
    spinning: bool,
    /// Whether the settings allow it to wait for room without sleeping.
    pub(crate) may_spin: bool,
    /// Whether bytes have been read since the reading half last found none.
    delivered: bool,
    /// Whether a single message has left since the last came, as in a ping-pong.
    takes_turns: bool,
    /// The length of the last message that was taken where it lay.
    last_len: usize,
}

impl RingLink {
    pub(crate) fn new(
        memory: &SharedMemory,
        initiator: bool,
        doorbell: Doorbell,
        agreement: CopyAgreement,
    ) -> Self {
        Self {
            reader: RingReader::new(Direction::new(memory, !initiator), agreement.lender),
            writer: RingWriter::new(Direction::new(memory, initiator), agreement.lends),
            doorbell,
            _proof: agreement.proof,
            details: agreement.details,
            spinning: false,
            may_spin: false,
            delivered: false,
            takes_turns: false,
            last_len: 0,
        }
    }

    #[inline]
    fn peer_is_gone(&self) -> bool {
        self.doorbell.is_hung_up() || self.reader.is_closed()
    }

    /// Returns whether any bytes have come.
    #[inline(always)]
    fn read(&mut self, cx: &Context<'_>, inbox: &mut Inbox<'_>) -> Result<bool> {
        let has_read = self.reader.read(inbox, &mut self.doorbell)?;
        if self.doorbell.take_overheard() {
            cx.waker().wake_by_ref();
        }
        Ok(has_read)
    }

    /// Writes what fits, and arranges a wakeup if the peer's reader has yet to make room or to
    /// return a loan. Fails if the peer has left while `is_done` is still false.
    #[inline]
    fn drive(
        &mut self,
        cx: &mut Context<'_>,
        outbox: &mut Outbox,
        is_done: impl Fn(&RingWriter, &Outbox) -> bool,
    ) -> Poll<Result<()>> {
        self.writer.write(outbox, &mut self.doorbell)?;
        let mut gone = false;
        if !(outbox.is_empty() && self.writer.is_settled()) {
            if !self.spinning {
                self.doorbell.listen(cx)?;
                self.writer.flag.raise();
            }
            gone = self.peer_is_gone();
            if gone || !self.spinning {
                self.writer.write(outbox, &mut self.doorbell)?;
            }
        }
        if is_done(&self.writer, outbox) {
            Poll::Ready(Ok(()))
        } else if gone && !self.reader.has_unread()? {
            // With records unread the error is left to `poll_read`, so that they are not lost.
            Poll::Ready(Err(peer_left()))
        } else {
            Poll::Pending
        }
    }
}

impl Link for RingLink {
    fn properties(&self) -> Properties {
        let mut properties = Properties::default();
        properties.eager_limit = EAGER_LIMIT;
        properties.piece_len = FRAME;
        properties.batch_len = BATCH;
        properties.details = self.details.clone();
        properties
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, inbox: &mut Inbox<'_>) -> Poll<Result<()>> {
        if !self.read(cx, inbox)? {
            if !self.spinning {
                // Listening costs a system call, so after a delivery it waits until the application has answered.
                if std::mem::take(&mut self.delivered) {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                self.doorbell.listen(cx)?;
                self.reader.flag.raise();
            }
            let gone = self.peer_is_gone();
            if (self.spinning && !gone) || !self.read(cx, inbox)? {
                return if gone { Poll::Ready(Err(peer_left())) } else { Poll::Pending };
            }
        }
        self.reader.flag.lower();
        self.delivered = true;
        Poll::Ready(Ok(()))
    }

    fn peek(&mut self) -> Option<Peeked<'_>> {
        // An answer is likely as long as the last. Its other lines then come beside the first, and not after it.
        // With a longer one, this would take lines from the peer while it writes them.
        if self.takes_turns && self.last_len <= FETCHES_UP_TO {
            self.reader.fetch_next(self.last_len);
        }
        self.reader.peek()
    }

    fn consume(&mut self, count: usize) {
        // The peer spins on the line that an answer will take, and fetching that overlaps the work before the answer.
        // A longer answer takes so long that the peer would have the line back by then.
        if std::mem::take(&mut self.takes_turns) && count <= CLAIMS_UP_TO {
            self.writer.claim();
        }
        self.last_len = count;
        self.reader.consume(count, &mut self.doorbell);
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, outbox: &mut Outbox) -> Poll<Result<()>> {
        self.reader.return_loans(&mut self.doorbell);
        let outcome = self.drive(cx, outbox, |_, outbox| outbox.is_empty());
        // `poll_flush` must not do this: it cannot see whether an outbox still waits for room.
        if outbox.is_empty() && self.writer.is_settled() {
            self.writer.flag.lower();
        }
        outcome
    }

    fn try_write(&mut self, head: &[u8], payload: &[u8], more: bool) -> bool {
        if !self.writer.try_write(head, payload, self.spinning && self.may_spin) {
            return false;
        }
        match more {
            true => self.writer.announce_later(head.len() + payload.len(), &mut self.doorbell),
            false => self.writer.announce(&mut self.doorbell),
        }
        self.takes_turns = !more;
        true
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.drive(cx, &mut Outbox::default(), |writer, _| writer.is_settled())
    }

    fn set_spinning(&mut self, spinning: bool) {
        self.spinning = spinning;
        if spinning {
            self.reader.flag.lower();
            self.writer.flag.lower();
        }
    }

    fn detach(&mut self, region: &Span) {
        self.writer.detach(region);
    }

    fn open_datagrams(&mut self) -> Result<Box<dyn DatagramPort>> {
        crate::datagram::open(&self.doorbell)
    }

    fn counters(&self) -> LinkCounters {
        let mut counters = LinkCounters::default();
        counters.operations = self.doorbell.rings();
        counters
    }
}
