//! The receiving half of a link. It copies bytes out of the ring, and loans out of the peer's
//! memory.
//!
//! Bytes of a loan reach the runtime only if the loan had the same address before and after the
//! copy, so memory that the writer has freed is never delivered.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Release};

use tagwire_runtime::transport::{Inbox, Peeked};
use tagwire_runtime::{Error, ErrorKind, Result};

use crate::doorbell::Doorbell;
use crate::flag::{PeerSleepFlag, SleepFlag};
use crate::layout::Direction;
use crate::memory::{self, SharedWord};
use crate::process::PeerProcess;
use crate::ring::{Consumer, Kind, RingRecord, corruption};
use crate::sizes::{ENOUGH, LARGE_RECORD, LOANS_AT_ONCE, PIECE};
use crate::width::ReaderWidth;

/// A writer may offer a ring, move there and move back without any bytes between.
const SIGNALS_IN_A_ROW: usize = 3;

#[cold]
pub(crate) fn peer_left() -> Error {
    Error::new(ErrorKind::PeerLost, "the peer left the shared-memory link")
}

enum LoanSource {
    /// The two sides agreed that the peer makes no loans.
    Nowhere,
    PeerProcess(PeerProcess),
    /// A copy failed, so the bytes of that loan and of any behind it come through the spare ring.
    Spare,
}

pub(crate) struct RingReader {
    ring: Consumer,
    width: ReaderWidth,
    spare: Consumer,
    pub(crate) flag: SleepFlag,
    writer: PeerSleepFlag,
    closed: SharedWord,
    refused: SharedWord,
    loans: LoanSource,
    /// The bytes that were copied from loans since the read position was last published.
    borrowed: usize,
}

impl RingReader {
    pub(crate) fn new(direction: Direction, lender: Option<PeerProcess>) -> Self {
        Self {
            ring: Consumer::new(direction.ring),
            width: ReaderWidth::new(direction.wide),
            spare: Consumer::new(direction.spare),
            flag: SleepFlag::new(direction.reader_sleeps),
            writer: PeerSleepFlag::new(direction.writer_sleeps),
            closed: direction.closed,
            refused: direction.refused,
            loans: lender.map_or(LoanSource::Nowhere, LoanSource::PeerProcess),
            borrowed: 0,
        }
    }

    /// Whether the writer has gone. Whatever it wrote is visible once this is true.
    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Acquire) != 0
    }

    pub(crate) fn has_unread(&mut self) -> Result<bool> {
        Ok(self.ring.peek()?.is_some())
    }

    /// Shows the next bytes, unless it takes a [`read`](Self::read) to copy or return a loan, or to report a fault.
    #[inline(always)]
    pub(crate) fn peek(&mut self) -> Option<Peeked<'_>> {
        self.ring.view().filter(|bytes| !bytes.is_empty() || self.borrowed == 0)
    }

    #[inline(always)]
    pub(crate) fn fetch_next(&self, len: usize) {
        self.ring.fetch_next(len);
    }

    #[inline(always)]
    pub(crate) fn consume(&mut self, count: usize, doorbell: &mut Doorbell) {
        self.ring.skip(count);
        if self.ring.is_due() {
            self.publish(doorbell);
        }
    }

    /// Takes what has arrived, and returns whether that was anything.
    #[inline(always)]
    pub(crate) fn read(&mut self, inbox: &mut Inbox<'_>, doorbell: &mut Doorbell) -> Result<bool> {
        // A side that spins finds this many times for each message.
        if self.ring.is_empty() && self.borrowed == 0 {
            return Ok(false);
        }
        self.read_records(inbox, doorbell)
    }

    fn read_records(&mut self, inbox: &mut Inbox<'_>, doorbell: &mut Doorbell) -> Result<bool> {
        let (before, mut signals) = (inbox.filled(), 0);
        while inbox.room() > 0 && inbox.filled() - before < ENOUGH && !self.ring.is_empty() {
            let inbox_untouched = inbox.filled() == before;
            let record = match self.ring.peek() {
                Ok(Some(record)) => record,
                Err(error) if inbox_untouched => return Err(error),
                _ => break,
            };
            if let Kind::Signal(signal) = record.kind {
                if !inbox_untouched {
                    break;
                }
                signals += 1;
                if signals > SIGNALS_IN_A_ROW {
                    return Err(corruption("changes of ring without bytes"));
                }
                self.width.follow(signal, &mut self.ring, doorbell)?;
                self.announce(doorbell);
                continue;
            }
            // Stop in front of a large payload. Once the runtime has parsed the header before it,
            // the next inbox starts with the payload's final buffer.
            if !inbox_untouched
                && (record.kind == Kind::Loan || (record.taken == 0 && record.left >= LARGE_RECORD))
            {
                break;
            }
            if record.kind == Kind::Loan {
                if !self.borrow_run(record, inbox) {
                    self.borrow(record, inbox, doorbell)?;
                }
                break;
            }
            pop(&mut self.ring, record, record.left, inbox);
        }
        let progress = inbox.filled() > before;
        if self.ring.is_due() || self.borrowed >= PIECE || (!progress && self.borrowed > 0) {
            self.publish(doorbell);
        }
        Ok(progress)
    }

    /// Tells the writer at once which loans have been copied. Otherwise they are reported in
    /// batches.
    #[inline]
    pub(crate) fn return_loans(&mut self, doorbell: &mut Doorbell) {
        if self.borrowed > 0 {
            self.publish(doorbell);
        }
    }

    #[inline(never)]
    fn publish(&mut self, doorbell: &mut Doorbell) {
        self.ring.publish();
        let (has_news, borrowed) = (self.ring.take_news(), std::mem::take(&mut self.borrowed));
        if has_news || borrowed > 0 {
            self.announce(doorbell);
        }
    }

    fn announce(&self, doorbell: &mut Doorbell) {
        if self.writer.take() {
            doorbell.ring();
        }
    }

    /// Copies several whole loans with one call, if `first` starts a run of them, and returns whether it did.
    /// Anything unusual is left to [`borrow`](Self::borrow), which takes them one by one.
    #[inline(never)]
    fn borrow_run(&mut self, first: RingRecord, inbox: &mut Inbox<'_>) -> bool {
        let LoanSource::PeerProcess(process) = &self.loans else { return false };
        if first.taken > 0 || first.left >= PIECE.min(inbox.room()) {
            return false;
        }
        let chunks: Vec<_> = inbox.chunks().take(LOANS_AT_ONCE).collect();
        let (room, mut len) = (chunks.iter().map(|chunk| chunk.len()).sum::<usize>().min(PIECE), 0);
        let fits = |&(address, next): &(u64, usize)| {
            let fits = address != 0 && (1..=room - len).contains(&next);
            len += if fits { next } else { 0 };
            fits
        };
        let loans: Vec<_> = self.ring.loans().take(LOANS_AT_ONCE).take_while(fits).collect();
        if loans.len() < 2 {
            return false;
        }
        // SAFETY: the inbox lends the chunks for writing.
        let copied = unsafe { process.read_scattered(&loans, &chunks) };
        if copied.is_ok() && self.ring.loans().take(loans.len()).eq(loans.iter().copied()) {
            inbox.advance(len);
            self.ring.pass_loans(loans.len());
            self.borrowed += len;
            return true;
        }
        for chunk in chunks {
            let wiped = chunk.len().min(len);
            // SAFETY: the inbox lends the chunk for writing, and `wiped` fits it.
            unsafe { memory::zero(chunk.cast(), wiped) };
            len -= wiped;
        }
        false
    }

    /// Copies the next part of `loan` from the peer's memory into `inbox`.
    #[inline(never)]
    fn borrow(
        &mut self,
        loan: RingRecord,
        inbox: &mut Inbox<'_>,
        bell: &mut Doorbell,
    ) -> Result<()> {
        let process = match &self.loans {
            LoanSource::PeerProcess(process) => process,
            LoanSource::Spare => return self.read_spare(loan, inbox, bell),
            LoanSource::Nowhere => return Err(corruption("a loan, although none was agreed")),
        };
        let chunk = inbox.chunk();
        let len = chunk.len().min(loan.left).min(PIECE);
        let mut address = self.ring.loan_address();
        // A correct writer changes a loan's address at most twice: once to move it, and once to
        // withdraw it.
        for _ in 0..3 {
            if address == 0 {
                return Err(peer_left());
            }
            let from = address.wrapping_add(loan.taken as u64);
            // SAFETY: the inbox lends the chunk for writing, and `len` fits it.
            let copied = unsafe { process.read(from, chunk.cast(), len) };
            let moved = std::mem::replace(&mut address, self.ring.loan_address()) != address;
            if copied.is_ok() && !moved {
                inbox.advance(len);
                self.ring.advance(len);
                self.borrowed += len;
                return Ok(());
            }
            // What was copied may be memory that the writer has reused, and the chunk may be part
            // of a region that others can read, so it is wiped.
            // SAFETY: the inbox lends the chunk for writing, and `len` fits it.
            unsafe { memory::zero(chunk.cast(), len) };
            match copied {
                Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => return Err(peer_left()),
                Err(cause) if !moved => {
                    self.refuse(loan, &cause, bell);
                    return self.read_spare(loan, inbox, bell);
                }
                _ => {}
            }
        }
        Err(corruption("a loan that keeps moving"))
    }

    #[cold]
    fn refuse(&mut self, loan: RingRecord, cause: &io::Error, doorbell: &mut Doorbell) {
        tracing::warn!(%cause, "cross-process copy failed; large payloads now go through the ring");
        self.loans = LoanSource::Spare;
        self.ring.publish();
        self.refused.store(loan.taken as u64 + 1, Release);
        self.announce(doorbell);
    }

    #[cold]
    fn read_spare(
        &mut self,
        loan: RingRecord,
        inbox: &mut Inbox<'_>,
        doorbell: &mut Doorbell,
    ) -> Result<()> {
        let Some(record) = self.spare.peek()? else { return Ok(()) };
        if record.kind != Kind::Bytes {
            return Err(corruption("a loan in place of a refused one"));
        }
        let len = pop(&mut self.spare, record, loan.left, inbox);
        self.ring.advance(len);
        self.spare.publish();
        self.announce(doorbell);
        Ok(())
    }
}

impl Drop for RingReader {
    fn drop(&mut self) {
        // This tells a peer that is flushing that its loans did arrive.
        self.ring.publish();
    }
}

/// Moves up to `most` bytes of `record` into the inbox's next chunk, and returns their number.
#[inline]
fn pop(ring: &mut Consumer, record: RingRecord, most: usize, inbox: &mut Inbox<'_>) -> usize {
    let chunk = inbox.chunk();
    let len = chunk.len().min(record.left).min(most);
    // SAFETY: the inbox lends the chunk for writing, and `len` fits it.
    unsafe { ring.pop(chunk.cast(), len) };
    inbox.advance(len);
    len
}
