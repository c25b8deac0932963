//! Atomic operations on a peer's region.
//!
//! A CPU of the owner's host executes them: the owner's worker, or a peer that has mapped the region. A NIC's
//! are not atomic against the CPU or another NIC, and would be wrong as soon as peers came over two transports.

use self::sealed::Token;
use super::operation::Operation;
use super::turns::Debt;
use crate::memory::Effect;
use crate::proto::{Action, Blocks, RmaRequest, apply_atomic};
use crate::wire::frame::{Atomic, AtomicOp};
use crate::{Access, Endpoint, Error, ErrorKind, Key, Result};

/// The types that atomics work on: `u32` and `u64`, in the owner's byte order.
pub trait Word: sealed::Word {}

impl Word for u32 {}
impl Word for u64 {}

mod sealed {
    /// Other crates cannot make one, and so cannot call the methods through a bound on `Word`.
    pub struct Token;

    pub trait Word: Copy + Send + 'static {
        fn widen(self, _: Token) -> u64;
        fn truncate(value: u64, _: Token) -> Self;
    }

    impl Word for u32 {
        fn widen(self, _: Token) -> u64 {
            self.into()
        }

        fn truncate(value: u64, _: Token) -> Self {
            value as Self
        }
    }

    impl Word for u64 {
        fn widen(self, _: Token) -> u64 {
            self
        }

        fn truncate(value: u64, _: Token) -> Self {
            value
        }
    }
}

macro_rules! atomic_methods {
    ($($(#[$doc:meta])* $name:ident($($expected:ident)?) => $op:ident;)*) => {
        impl Endpoint {$(
            $(#[$doc])*
            ///
            /// It is atomic among all peers, on any transport, and the owner's
            /// [`Region::atomic_u64`](crate::Region::atomic_u64). The key must grant reading and
            /// writing, and `offset` must be a multiple of the word's size.
            ///
            /// # Errors
            /// As for [`put`](Self::put), and [`ErrorKind::InvalidInput`] for a misaligned offset.
            /// [`ErrorKind::Aborted`] if a mapped region was revoked meanwhile, so that it may have taken place.
            ///
            /// # Cancel safety
            /// Once polled, the operation takes place even if the future is dropped.
            pub async fn $name<W: Word>(&self, key: &Key, offset: usize, $($expected: W,)? value: W) -> Result<W> {
                self.atomic(key, offset, AtomicOp::$op, value, None$(.or(Some($expected)))?).await
            }
        )*}
    };
}

atomic_methods! {
    /// Adds `value` to the word at `offset`, wrapping around, and returns the old word.
    fetch_add() => Add;
    /// Ands `value` into the word at `offset`, and returns the old word.
    fetch_and() => And;
    /// Ors `value` into the word at `offset`, and returns the old word.
    fetch_or() => Or;
    /// Xors `value` into the word at `offset`, and returns the old word.
    fetch_xor() => Xor;
    /// Stores `value` at `offset`, and returns the old word.
    swap() => Swap;
    /// Stores `value` at `offset` if the word there is `expected`, and returns the old word.
    compare_swap(expected) => CompareSwap;
}

impl Endpoint {
    #[inline]
    async fn atomic<W: Word>(
        &self,
        key: &Key,
        offset: usize,
        op: AtomicOp,
        value: W,
        expected: Option<W>,
    ) -> Result<W> {
        let size = size_of::<W>();
        if !offset.is_multiple_of(size) {
            let text = format!("offset {offset} is misaligned for an atomic of {size} bytes");
            return Err(self.blame(Error::new(ErrorKind::InvalidInput, text)));
        }
        let place = self.place(key, offset, size, Access::READ | Access::WRITE)?;
        let atomic = Atomic {
            op,
            wide: size == 8,
            value: value.widen(Token),
            expected: expected.map_or(0, |word| word.widen(Token)),
        };
        let applied = self.at_once(key, Effect::Atomic, size, |data, counters| {
            counters.atomics += 1;
            apply_atomic(data, offset, atomic).expect("the word is aligned")
        });
        if let Some(old) = applied {
            Debt::now().pay(self).await;
            let overtaken =
                || Error::new(ErrorKind::Aborted, "the key was revoked during the atomic");
            return old.map(|old| W::truncate(old, Token)).ok_or_else(|| self.blame(overtaken()));
        }
        let request = RmaRequest { place, action: Action::Atomic(atomic) };
        let op = self.start(|connection, op, events| {
            _ = connection.access(op, Blocks::from_iter([request]), None, events)
        });
        Operation::committed(self, op).await.map(|old| W::truncate(old, Token))
    }
}
