//! The encoding, and what an engine makes of frames that no honest peer sends.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::frame::*;

/// The settings of every property test in this crate.
pub(crate) fn seeded(cases: u32) -> Config {
    let seed = std::env::var("PROPTEST_RNG_SEED").map_or(0x7a67, |seed| seed.parse().unwrap());
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    Config { cases, rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Config::default() }
}

fn number() -> impl Strategy<Value = u64> + Clone {
    prop_oneof![6 => 0..6u64, 2 => 0..100u64, 1 => 0..100_000u64, 1 => any::<u64>(), 1 => Just(u64::MAX)]
}

fn frame() -> impl Strategy<Value = Frame> {
    (0..27usize, [number(), number(), number(), number()], any::<bool>()).prop_map(
        |(kind, [a, b, c, d], flag)| {
            let (len, space) = (b as usize, [0, 0, 1, 2, 16, u32::MAX][c as usize % 6]);
            let call = if space == 0 { 0 } else { d };
            let header = Header { tag: a, len, call, space: Space(space), confirm: flag };
            let place = Place { region: RegionId(a), offset: c as usize };
            let status = if flag { Status::Ok } else { Status::Revoked };
            let atomic = Atomic { op: AtomicOp::CompareSwap, wide: flag, value: b, expected: d };
            [
                Frame::Message { header },
                Frame::Offer { header },
                Frame::Go {
                    seq: Seq(a),
                    mode: [FetchMode::Stream, FetchMode::Placed, FetchMode::Discard][len % 3],
                },
                Frame::Data { seq: Seq(a), len },
                Frame::Credit { headers: a, bytes: b, full: flag },
                Frame::Flush { count: a },
                Frame::Ack { count: a },
                Frame::Matched { seq: Seq(a) },
                Frame::Close {},
                Frame::Ping {},
                Frame::Pong {},
                Frame::Put { place, len },
                Frame::Get { place, len },
                Frame::Atomic { place, atomic },
                Frame::Done { status, value: a },
                Frame::Got { len },
                Frame::Lock { claim: ClaimId(b), region: RegionId(a), slot: c, exclusive: flag },
                Frame::Unlock { claim: ClaimId(b), used: flag },
                Frame::Locked { claim: ClaimId(a), status, holder_died: flag },
                Frame::StopSending {},
                Frame::Closing {},
                Frame::StopReplies {},
                Frame::Abort { len },
                Frame::Block { offset: c as usize, len },
                Frame::LaneCredit {
                    lane: Lane::ALL[len % 4],
                    headers: a,
                    bytes: c,
                    full: flag,
                    blocked: d == 0,
                },
                Frame::Mark {},
                Frame::Reached {},
            ][kind]
        },
    )
}

fn encoded(frame: Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.encode(&mut bytes);
    bytes
}

#[test]
fn version_one_keeps_its_bytes() {
    let header = Header { tag: 7, len: 300, ..Header::default() };
    assert_eq!(encoded(Frame::Offer { header }), [2, 0, 7, 0, 0, 0, 0, 0, 0, 0, 0xac, 2]);
    assert_eq!(encoded(Frame::Credit { headers: 1, bytes: 128, full: true }), [5, 1, 0x80, 1, 1]);
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn a_frame_decodes_only_when_it_is_whole(frame in frame()) {
        let bytes = encoded(frame);
        let tiny = matches!(frame, Frame::Message { header } if header.len <= TINY);
        prop_assert!(bytes.len() + usize::from(tiny) * TINY <= LONGEST_FRAME);
        prop_assert_eq!(Frame::decode(&bytes).unwrap(), Some((frame, &[][..])));
        for len in 0..bytes.len() {
            prop_assert_eq!(Frame::decode(&bytes[..len]).unwrap(), None);
        }
    }

    #[test]
    fn the_short_ways_for_a_message_agree_with_the_long_way(frame in frame(), len in 0..20_000usize, tag in any::<u64>()) {
        let of_frame = if let Frame::Message { header } = frame { Some(header) } else { None };
        for header in of_frame.into_iter().chain([Header { tag, len, ..Header::default() }]) {
            let mut bytes = Vec::new();
            header.encode_message(&mut bytes);
            prop_assert_eq!(&bytes, &encoded(Frame::Message { header }));
            let is_short = header.space == Space::USER && !header.confirm && header.len < 16 << 10;
            let expected = is_short.then_some((header.tag, header.len, bytes.len()));
            bytes.resize(16, 0xff);
            let words = [0, 1].map(|index| u64::from_le_bytes(bytes.as_chunks().0[index]));
            prop_assert_eq!(Header::decode_short(words), expected);
        }
    }

    #[test]
    fn senseless_frames_harm_only_their_endpoint(start in any::<u8>(), frames in prop::collection::vec(frame(), 0..12)) {
        let mut input = vec![start];
        for frame in frames {
            input.extend(encoded(frame));
            match frame {
                Frame::Message { header: Header { len, .. } } | Frame::Data { len, .. } | Frame::Put { len, .. } | Frame::Got { len } => {
                    input.extend(std::iter::repeat_n(0xee, len.min(100)));
                }
                _ => {}
            }
        }
        crate::fuzzing::frames(&input);
    }
}
