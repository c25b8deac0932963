//! The bytes that wait for a link.

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::{Span, copy};

const MOST_PARTS: usize = 256;
/// What an outbox keeps of a burst's allocation, from the first short write after the burst on.
const KEPT_CAPACITY: usize = 128 << 10;
/// With this much packed, it is cheaper to let the outbox run empty than to move its rest up.
const PACKED_FULL: usize = 256 << 10;

/// The bytes that wait for a link: headers and small payloads packed together, with large payloads
/// between them by reference.
#[derive(Debug, Default)]
pub struct Outbox {
    packed: Vec<u8>,
    /// How much of `packed` is gone.
    head: usize,
    /// Each span, with the number of packed bytes between it and the span before.
    spans: VecDeque<(usize, Span)>,
    /// The sum of those numbers.
    gaps: usize,
    span_bytes: usize,
    /// Set in the runtime's own outboxes, which are used under the worker's lock.
    kept: Option<Kept>,
}

/// Spans that have left an outbox. Dropping a payload can run the application's code, so they stay
/// here until the runtime [reclaims](Outbox::reclaim) them and drops them outside its lock.
#[derive(Debug, Default)]
struct Kept {
    sent: Vec<Span>,
    /// A clone of each span that the link has taken, so that the link's is never the last.
    lent: Vec<Span>,
}

impl Outbox {
    /// A shorter payload is cheaper to copy than to carry as a part of its own.
    pub(crate) const COPY_BELOW: usize = 1024;

    /// An outbox that never drops a span by itself.
    pub(crate) fn keeping_spans() -> Self {
        Self { kept: Some(Kept::default()), ..Self::default() }
    }

    /// Hands over the spans that the link has no more use for.
    #[inline]
    pub(crate) fn reclaim(&mut self, mut take: impl FnMut(Span)) {
        if let Some(Kept { sent, lent }) = &mut self.kept
            && !(sent.is_empty() && lent.is_empty())
        {
            sent.drain(..).for_each(&mut take);
            lent.extract_if(.., |span| span.is_returned()).for_each(take);
        }
    }

    /// Whether the link may still have a span that it [took](Self::take_span).
    pub(crate) fn has_loans(&self) -> bool {
        self.kept.as_ref().is_some_and(|kept| !kept.lent.is_empty())
    }

    #[inline]
    fn retire(kept: &mut Option<Kept>, span: Span) {
        if let Some(kept) = kept {
            kept.sent.push(span);
        }
    }

    /// The number of bytes that wait.
    #[inline]
    pub fn len(&self) -> usize {
        self.packed_len() + self.span_bytes
    }

    /// Whether no bytes wait.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Appends a copy of `bytes`.
    #[inline(always)]
    pub fn extend(&mut self, bytes: &[u8]) {
        self.packed.extend_from_slice(bytes);
    }

    /// Appends `span`, by reference unless it is short.
    #[inline]
    pub fn push(&mut self, span: Span) {
        if span.len() < Self::COPY_BELOW {
            span.append_to(&mut self.packed);
            return Self::retire(&mut self.kept, span);
        }
        let gap = self.packed_len() - self.gaps;
        self.gaps += gap;
        self.span_bytes += span.len();
        self.spans.push_back((gap, span));
    }

    /// The next contiguous bytes, valid for reads until the outbox changes. A peer may be writing
    /// them, so copy them and make no slice. Follow with [`advance`](Self::advance).
    #[inline]
    pub fn chunk(&self) -> *const [u8] {
        match self.spans.front() {
            Some((0, span)) => std::ptr::slice_from_raw_parts(span.as_ptr(), span.len()),
            Some((gap, _)) => &self.packed[self.head..][..*gap],
            None => &self.packed[self.head..],
        }
    }

    /// Removes the first `count` bytes.
    ///
    /// # Panics
    /// If there are fewer.
    #[inline]
    pub fn advance(&mut self, mut count: usize) {
        assert!(count <= self.len(), "advanced past the end of an outbox");
        while let Some((gap, span)) = self.spans.front_mut() {
            let packed = count.min(*gap);
            let spanned = (count - packed).min(span.len());
            *gap -= packed;
            self.gaps -= packed;
            self.head += packed;
            span.advance(spanned);
            self.span_bytes -= spanned;
            count -= packed + spanned;
            if !span.is_empty() {
                break;
            }
            let (_, span) = self.spans.pop_front().expect("it was just seen");
            Self::retire(&mut self.kept, span);
        }
        self.head += count;
        if self.head == self.packed.len() {
            self.packed.clear();
            // Shrinking in mid-burst would have each round fault its pages in again.
            let quiet = std::mem::take(&mut self.head) < Self::COPY_BELOW;
            if quiet || self.packed.capacity() > 4 * PACKED_FULL {
                self.packed.shrink_to(KEPT_CAPACITY);
            }
        } else if self.head > (2 * PACKED_FULL).max(self.packed_len()) {
            self.packed.drain(..std::mem::take(&mut self.head));
        }
    }

    /// Removes the next bytes if they are a payload of at least `least` bytes, held by reference.
    /// A link that lets the peer copy from this process keeps the span until the peer is done.
    pub fn take_span(&mut self, least: usize) -> Option<Span> {
        self.spans.front().filter(|(gap, span)| *gap == 0 && span.len() >= least)?;
        let (_, span) = self.spans.pop_front()?;
        self.span_bytes -= span.len();
        let Some(kept) = &mut self.kept else { return Some(span) };
        let span = span.lent();
        kept.lent.push(span.clone());
        Some(span)
    }

    /// The number of bytes before the next payload that [`take_span`](Self::take_span) would give.
    #[inline]
    pub(crate) fn len_before_span(&self, least: usize) -> usize {
        let mut len = 0;
        for (gap, span) in &self.spans {
            len += gap;
            if span.len() >= least {
                return len;
            }
            len += span.len();
        }
        self.len()
    }

    /// Moves bytes into `to` until it is full or none are left, and returns their number.
    #[inline]
    pub fn copy_to(&mut self, to: &mut [u8]) -> usize {
        let mut done = 0;
        while done < to.len() && !self.is_empty() {
            let chunk: *const [u8] = self.chunk();
            let step = chunk.len().min(to.len() - done);
            // SAFETY: the outbox keeps the chunk alive, and `step` fits both sides.
            unsafe { copy(chunk.cast(), to[done..].as_mut_ptr(), step) };
            self.advance(step);
            done += step;
        }
        done
    }

    /// Moves bytes into a socket with one vectored write, and returns their number.
    pub fn write_to(&mut self, socket: BorrowedFd<'_>) -> io::Result<usize> {
        let count = if self.spans.is_empty() {
            let bytes = &self.packed[self.head..];
            // SAFETY: the kernel reads a live slice.
            unsafe {
                libc::send(
                    socket.as_raw_fd(),
                    bytes.as_ptr().cast(),
                    bytes.len(),
                    libc::MSG_NOSIGNAL,
                )
            }
        } else {
            let mut parts = [const { MaybeUninit::<libc::iovec>::uninit() }; MOST_PARTS];
            let mut used = 0;
            for (slot, chunk) in parts.iter_mut().zip(self.chunks()) {
                slot.write(libc::iovec { iov_base: chunk.cast_mut().cast(), iov_len: chunk.len() });
                used += 1;
            }
            // SAFETY: the first `used` parts are set, to memory that the outbox keeps alive, and a
            // zeroed header is a valid one.
            unsafe {
                let mut header: libc::msghdr = std::mem::zeroed();
                header.msg_iov = parts.as_mut_ptr().cast();
                header.msg_iovlen = used as _;
                libc::sendmsg(socket.as_raw_fd(), &header, libc::MSG_NOSIGNAL)
            }
        };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        self.advance(count);
        Ok(count)
    }

    /// All of the bytes, from [`chunk`](Self::chunk) on and under the same rules. None is empty.
    pub fn chunks(&self) -> impl Iterator<Item = *const [u8]> {
        let (mut before, after) = self.packed[self.head..].split_at(self.gaps);
        let pairs = self.spans.iter().flat_map(move |(gap, span)| {
            let packed: &[u8];
            (packed, before) = before.split_at(*gap);
            [std::ptr::from_ref(packed), std::ptr::slice_from_raw_parts(span.as_ptr(), span.len())]
        });
        pairs.chain([std::ptr::from_ref(after)]).filter(|chunk| !chunk.is_empty())
    }

    #[inline]
    pub(crate) fn packed_len(&self) -> usize {
        self.packed.len() - self.head
    }

    /// Whether only control frames should be added until the packed bytes are gone.
    #[inline]
    pub(crate) fn is_packed_full(&self) -> bool {
        self.packed.len() >= PACKED_FULL
    }

    /// The packed bytes, to append a frame to.
    #[inline]
    pub(crate) fn tail(&mut self) -> &mut Vec<u8> {
        &mut self.packed
    }

    /// Replaces what refers to `region` with copies, so that a slow peer cannot hold it.
    pub(crate) fn detach(&mut self, region: &Span) {
        for (_, span) in self.spans.iter_mut().filter(|(_, span)| span.shares_owner(region)) {
            let copy = span.copied();
            Self::retire(&mut self.kept, std::mem::replace(span, copy));
        }
    }
}
