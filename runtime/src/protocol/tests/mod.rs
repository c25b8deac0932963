//! Seeded property tests of the protocol, with no runtime and no I/O.

mod frames;
mod locks;
mod matcher;
mod pair;
mod traffic;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    let seed = std::env::var("PROPTEST_RNG_SEED").map_or(0x7a67, |seed| seed.parse().unwrap());
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    Config { cases, rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Config::default() }
}
