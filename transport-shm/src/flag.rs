//! The flag by which a side says that it sleeps.
//!
//! The sleeper raises the flag and then looks for work once more; the other side makes work and
//! then looks at the flag. Each has a full fence between its two steps, so at least one of them
//! sees what the other did.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::memory::{SharedWord, fence};

/// This side's flag, which it raises before it sleeps.
pub(crate) struct SleepFlag {
    word: SharedWord,
    /// Whether the flag was left raised. The peer may have taken it since.
    raised: bool,
}

impl SleepFlag {
    pub(crate) fn new(word: SharedWord) -> Self {
        Self { word, raised: false }
    }

    /// Asks to be woken. Look for work again before sleeping.
    pub(crate) fn raise(&mut self) {
        self.raised = true;
        self.word.swap(1, Relaxed);
        fence(SeqCst);
    }

    /// Withdraws the request to be woken, which saves the peer a system call.
    #[inline]
    pub(crate) fn lower(&mut self) {
        if self.raised {
            self.raised = false;
            self.word.swap(0, Relaxed);
        }
    }
}

/// The peer's flag, which this side checks after it has published something.
pub(crate) struct PeerSleepFlag(SharedWord);

impl PeerSleepFlag {
    pub(crate) fn new(word: SharedWord) -> Self {
        Self(word)
    }

    /// Whether the peer must be woken to see what was just published.
    #[inline]
    pub(crate) fn take(&self) -> bool {
        fence(SeqCst);
        // A plain load comes first, so that the cache line stays shared while the peer is awake.
        self.seems_raised() && self.0.swap(0, Relaxed) != 0
    }

    /// It may miss a flag that has just been raised.
    #[inline(always)]
    pub(crate) fn seems_raised(&self) -> bool {
        self.0.load(Relaxed) != 0
    }
}
