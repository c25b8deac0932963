//! The flag by which a side says that it sleeps.
//!
//! The sleeper raises the flag and then looks for work once more; the other side makes work and
//! then looks at the flag. Each has a full fence between its two steps, so at least one of them
//! sees what the other did.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::memory::{Word, fence};

/// The side of a flag that sleeps.
pub(crate) struct Sleeper {
    word: Word,
    /// Whether the flag was left raised. The peer may have taken it since.
    raised: bool,
}

impl Sleeper {
    pub(crate) fn new(word: Word) -> Self {
        Self { word, raised: false }
    }

    /// Asks to be woken. Look for work again before sleeping.
    pub(crate) fn raise(&mut self) {
        self.raised = true;
        self.word.swap(1, Relaxed);
        fence(SeqCst);
    }

    /// Spares the peer a system call.
    #[inline]
    pub(crate) fn lower(&mut self) {
        if self.raised {
            self.raised = false;
            self.word.swap(0, Relaxed);
        }
    }
}

/// The side of a flag that wakes.
pub(crate) struct Watcher(Word);

impl Watcher {
    pub(crate) fn new(word: Word) -> Self {
        Self(word)
    }

    /// Whether the peer must be woken to see what was just published.
    #[inline]
    pub(crate) fn take(&self) -> bool {
        fence(SeqCst);
        // The load keeps the line in both caches while the peer is awake.
        self.0.load(Relaxed) != 0 && self.0.swap(0, Relaxed) != 0
    }
}
