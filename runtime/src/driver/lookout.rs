//! Spinning by a receive itself, which saves the trip through the scheduler when a reply comes.

use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use super::pass::Step;
use super::{Core, Slot, slot};
use crate::protocol::PeerId;

/// The longest that receives keep the executor between two passes of their endpoint's task.
const LONGEST: Duration = Duration::from_micros(100);

/// An endpoint's allowance for such spinning. Each pass of its task renews it.
#[derive(Default)]
pub(super) struct Lookout {
    /// The task's waker, while the task is spinning too and the allowance lasts.
    waker: Option<Waker>,
    looks: u32,
    since: Option<Instant>,
}

impl Lookout {
    #[inline]
    pub(super) fn renew(&mut self, spinning: bool, waker: &Waker) {
        self.since = None;
        if spinning != self.waker.is_some() {
            self.waker = spinning.then(|| waker.clone());
        }
    }
}

impl Core {
    /// Reads the link once for a receive that has found nothing, if a reply is to be expected: one
    /// operation has just left, and none is queued. Returns whether to try again rather than wait.
    #[inline]
    pub(crate) fn look_out(&mut self, id: PeerId) -> bool {
        let state: &mut Slot = slot(&mut self.slots, id);
        if !(state.bursting && state.queued == 0 && state.failure.is_none()) {
            return false;
        }
        let lookout: &mut Lookout = &mut state.lookout;
        let Some(waker) = lookout.waker.take() else { return false };
        lookout.looks = lookout.looks.wrapping_add(1);
        // Reading the clock costs more than a look.
        if lookout.looks.is_multiple_of(16)
            && lookout.since.get_or_insert_with(Instant::now).elapsed() > LONGEST
        {
            return false;
        }
        let step = self.read(id, &mut Context::from_waker(&waker), 1);
        let state: &mut Slot = slot(&mut self.slots, id);
        state.lookout.waker = Some(waker);
        match step {
            Ok(step) => state.bursting = step == Step::Idle,
            Err(cause) => self.fail(id, cause),
        }
        true
    }
}
