//! Payloads in which a lost, repeated or misplaced piece shows.

use std::sync::LazyLock;

use bytes::Bytes;

/// A prime, so that no piece size is a multiple of it.
const PERIOD: usize = 65_521;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; PERIOD];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise.repeat(2)
});

fn period(seed: usize) -> &'static [u8] {
    &NOISE[seed % PERIOD * 7919 % PERIOD..][..PERIOD]
}

pub fn fill(seed: usize, bytes: &mut [u8]) {
    for piece in bytes.chunks_mut(PERIOD) {
        piece.copy_from_slice(&period(seed)[..piece.len()]);
    }
}

pub fn pattern(seed: usize, len: usize) -> Bytes {
    if len <= PERIOD {
        return Bytes::from_static(&period(seed)[..len]);
    }
    let mut bytes = vec![0; len];
    fill(seed, &mut bytes);
    bytes.into()
}

#[track_caller]
pub fn check(bytes: &[u8], seed: usize, len: usize) {
    assert_eq!(bytes.len(), len, "the length of payload {seed}");
    let wrong = bytes.chunks(PERIOD).position(|piece| piece != &period(seed)[..piece.len()]);
    assert_eq!(wrong, None, "this piece of payload {seed}, of {len} bytes, is wrong");
}
