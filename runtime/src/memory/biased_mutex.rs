//! A mutex that costs a thread no atomic operation for as long as no other thread wants it.
//!
//! Two atomic operations are a third of what a short message costs. So a thread that has taken the lock many
//! times in a row becomes its *favourite*: it marks its seat as occupied, checks that it is still the favourite,
//! and goes ahead. Any other thread takes the inner mutex, ends the favour, and waits for the seat to be vacant.
//!
//! Each side stores one word and then loads the other's, which takes a full fence on both. The favourite has none of
//! its own. Instead, the other thread has the kernel run one on every thread of the process, with membarrier(2).

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, compiler_fence};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::thread::{MembarrierCommand, futex, membarrier};

/// The streak that makes a thread the favourite. Ending a favour interrupts other cores, so each short one doubles it,
/// and each that has lasted halves it.
const FIRST_STREAK: u32 = 1 << 10;
const LONGEST_STREAK: u32 = 1 << 20;
const LASTING: Duration = Duration::from_millis(4);

/// A kernel before 4.14, or a sandbox, may lack the call. No thread is favoured then.
static HAS_MEMBARRIER: LazyLock<bool> =
    LazyLock::new(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());

static NOBODY: Seat = Seat { thread: 0, occupied: AtomicU32::new(0) };

/// Only its own thread writes a seat, so a former favourite that comes late cannot disturb the present one.
struct Seat {
    thread: usize,
    occupied: AtomicU32,
}

/// A number above zero that no other living thread has.
#[inline(always)]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

struct History {
    /// The thread that took the inner mutex last, and how often in a row.
    thread: usize,
    streak: u32,
    needed: u32,
    favoured_since: Option<Instant>,
    /// One for each thread that has been the favourite. They stay until the lock is dropped.
    seats: Vec<Arc<Seat>>,
}

/// It is not reentrant, and a panic does not poison it.
pub(crate) struct BiasedMutex<T> {
    /// One of the history's seats, or `NOBODY`. It changes only under the inner mutex.
    favourite: AtomicPtr<Seat>,
    history: Mutex<History>,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time reaches the value, as with any mutex.
unsafe impl<T: Send> Sync for BiasedMutex<T> {}
impl<T> UnwindSafe for BiasedMutex<T> {}
impl<T> RefUnwindSafe for BiasedMutex<T> {}

enum Entry<'a> {
    Seated(&'a Seat),
    Locked(#[allow(dead_code, reason = "held for its drop")] MutexGuard<'a, History>),
}

pub(crate) struct BiasedGuard<'a, T> {
    lock: &'a BiasedMutex<T>,
    entry: Entry<'a>,
    value: PhantomData<&'a mut T>,
}

impl<T> BiasedMutex<T> {
    /// Unless it `favours`, it is a plain mutex. The first that does takes some milliseconds to make, in a process of
    /// several threads.
    pub(crate) fn new(value: T, favours: bool) -> Self {
        let needed = if favours && *HAS_MEMBARRIER { FIRST_STREAK } else { u32::MAX };
        Self {
            favourite: AtomicPtr::new(std::ptr::from_ref(&NOBODY).cast_mut()),
            history: Mutex::new(History {
                thread: 0,
                streak: 0,
                needed,
                favoured_since: None,
                seats: Vec::new(),
            }),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    fn favourite(&self) -> &Seat {
        // SAFETY: it is static, or the history keeps it for as long as `self` lives.
        unsafe { &*self.favourite.load(Acquire) }
    }

    fn favour(&self, seat: &Seat) {
        self.favourite.store(std::ptr::from_ref(seat).cast_mut(), Release);
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> BiasedGuard<'_, T> {
        let seat = self.favourite();
        if seat.thread == this_thread() && seat.occupied.load(Acquire) == 0 {
            seat.occupied.store(1, Relaxed);
            compiler_fence(SeqCst);
            if std::ptr::eq(self.favourite(), seat) {
                return BiasedGuard { lock: self, entry: Entry::Seated(seat), value: PhantomData };
            }
            self.vacate(seat);
        }
        let Some(guard) = self.take_mutex() else { return self.lock_again() };
        BiasedGuard { lock: self, entry: Entry::Locked(guard), value: PhantomData }
    }

    #[cold]
    #[inline(never)]
    fn lock_again(&self) -> BiasedGuard<'_, T> {
        self.lock()
    }

    #[inline(always)]
    fn vacate(&self, seat: &Seat) {
        seat.occupied.store(0, Release);
        compiler_fence(SeqCst);
        if !std::ptr::eq(self.favourite(), seat) {
            wake(seat);
        }
    }

    /// Returns `None` if it has made this thread the favourite instead. An `Entry` would come back through memory, which
    /// stalls the CPU for as long as the mutex takes.
    #[inline(never)]
    fn take_mutex(&self) -> Option<MutexGuard<'_, History>> {
        let mut history = self.history.lock().unwrap_or_else(PoisonError::into_inner);
        if self.favourite().thread != NOBODY.thread {
            self.end_favour();
            let has_lasted = history.favoured_since.is_some_and(|it| it.elapsed() >= LASTING);
            let needed = if has_lasted { history.needed / 2 } else { 2 * history.needed };
            (history.streak, history.needed) = (0, needed.clamp(FIRST_STREAK, LONGEST_STREAK));
        }
        let thread = this_thread();
        let goes_on = std::mem::replace(&mut history.thread, thread) == thread;
        history.streak = if goes_on { history.streak.saturating_add(1) } else { 1 };
        if history.streak <= history.needed {
            return Some(history);
        }
        self.begin_favour(&mut history);
        None
    }

    #[cold]
    fn begin_favour(&self, History { thread, seats, favoured_since, .. }: &mut History) {
        *favoured_since = Some(Instant::now());
        let index = seats.iter().position(|seat| seat.thread == *thread).unwrap_or(seats.len());
        if index == seats.len() {
            seats.push(Arc::new(Seat { thread: *thread, occupied: AtomicU32::new(0) }));
        }
        self.favour(&seats[index]);
    }

    /// Returns when the favourite is outside, and cannot come back but by the inner mutex.
    #[cold]
    fn end_favour(&self) {
        let seat = self.favourite();
        self.favour(&NOBODY);
        // The call fails only if memory is short, or a sandbox has forbidden it since it was registered.
        while let Err(cause) = membarrier(MembarrierCommand::PrivateExpedited) {
            if cause != rustix::io::Errno::NOMEM {
                self.favour(seat);
                panic!(
                    "membarrier failed: {cause}; allow it in the sandbox, or turn biased_lock off"
                );
            }
        }
        while seat.occupied.load(Acquire) != 0 {
            // It also returns if the seat is vacant already, or for a signal.
            let _ = futex::wait(&seat.occupied, futex::Flags::PRIVATE, 1, None);
        }
    }
}

#[cold]
fn wake(seat: &Seat) {
    // Waking a valid address cannot fail.
    let _ = futex::wake(&seat.occupied, futex::Flags::PRIVATE, 1);
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Entry::Seated(seat) = self.entry {
            self.lock.vacate(seat);
        }
    }
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: there is one guard at a time.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: there is one guard at a time.
        unsafe { &mut *self.lock.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::sync::atomic::AtomicBool;
    use std::thread;

    use super::*;

    fn is_seated<T>(guard: &BiasedGuard<'_, T>) -> bool {
        matches!(guard.entry, Entry::Seated(_))
    }

    #[test]
    fn a_streak_earns_the_favour_and_its_price_follows_how_soon_visitors_come() {
        let lock = BiasedMutex::new((), true);
        let streak = || (0..1 << 16).position(|_| is_seated(&lock.lock()));
        assert_eq!(streak(), Some(FIRST_STREAK as usize));
        assert_eq!(streak(), Some(0));
        let visit = |favoured_since| {
            lock.history.lock().unwrap().favoured_since = favoured_since;
            thread::scope(|scope| drop(scope.spawn(|| assert!(!is_seated(&lock.lock())))));
            streak().unwrap() as u32 / FIRST_STREAK
        };
        let long_ago = Some(Instant::now() - LASTING);
        assert_eq!([None, None, long_ago, long_ago, long_ago].map(visit), [2, 4, 2, 1, 1]);
    }

    #[test]
    fn one_that_does_not_favour_never_does() {
        let lock = BiasedMutex::new((), false);
        assert!(!(0..4 * FIRST_STREAK).any(|_| is_seated(&lock.lock())));
    }

    #[test]
    fn a_visitor_waits_until_the_favourite_leaves() {
        let lock = BiasedMutex::new(0, true);
        let mut guard = (0..1 << 16).map(|_| lock.lock()).find(is_seated).unwrap();
        thread::scope(|scope| {
            let visitor = scope.spawn(|| *lock.lock());
            while lock.favourite().thread != NOBODY.thread {
                thread::yield_now();
            }
            *guard = 7;
            drop(guard);
            assert_eq!(visitor.join().unwrap(), 7);
        });
    }

    /// With the membarrier left out, this loses counts.
    #[test]
    fn no_update_is_lost_while_the_favour_comes_and_goes() {
        let (lock, is_over) = (BiasedMutex::new(0u64, true), AtomicBool::new(false));
        let add = || {
            let mut guard = lock.lock();
            *guard = (0..20).fold(*guard, |count, _| black_box(count)) + 1;
        };
        let added = thread::scope(|scope| {
            let adders = [(); 2].map(|()| {
                scope.spawn(|| {
                    (0..).take_while(|_| !is_over.load(Relaxed)).map(|_: u64| add()).count()
                })
            });
            for _ in 0..300 {
                while lock.favourite().thread == NOBODY.thread {
                    // Each favour that this thread misses raises the price, in the end beyond any streak.
                    lock.history.lock().unwrap().needed = 0;
                    thread::yield_now();
                }
                add();
            }
            is_over.store(true, Relaxed);
            adders.map(|adder| adder.join().unwrap() as u64).iter().sum::<u64>()
        });
        assert_eq!(*lock.lock(), added + 300);
    }
}
