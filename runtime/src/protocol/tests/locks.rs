//! The lock table against one plain queue.

use proptest::prelude::*;

use crate::protocol::locks::{Claim, Locks};

proptest! {
    #![proptest_config(super::seeded(300))]

    #[test]
    fn grants_the_front_of_the_queue(steps in prop::collection::vec((0..8u8, 0..3u32, 0..100usize), 1..100)) {
        let mut locks = Locks::default();
        let (mut queue, mut told) = (Vec::<(Claim, bool)>::new(), Vec::new());
        for (number, (what, peer, pick)) in steps.into_iter().enumerate() {
            match what {
                0..4 => {
                    queue.push((Claim { peer: Some(peer), number: number as u64 }, what < 2));
                    locks.acquire(queue[queue.len() - 1].0, (1, 1), what < 2);
                }
                4..7 if !queue.is_empty() => prop_assert!(locks.release(queue.remove(pick % queue.len()).0, true)),
                _ => {
                    queue.retain(|(claim, _)| claim.peer != Some(peer));
                    locks.abandon(peer);
                }
            }
            told.extend(locks.granted.drain(..).map(|(claim, _)| claim));
            told.retain(|claim| queue.iter().any(|(each, _)| each == claim));
            let shared = queue.iter().take_while(|(_, exclusive)| !exclusive).count();
            let holders: Vec<Claim> = queue.iter().take(shared.max(1)).map(|(claim, _)| *claim).collect();
            prop_assert_eq!(&told, &holders);
        }
    }
}
