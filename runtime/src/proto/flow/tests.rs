use super::*;
use crate::Config;
use crate::wire::frame::{Frame, Space};

/// Sends tiny messages that stay unmatched, for as long as the receiver gives credit.
fn flood(credit: &mut Credit, space: Space) -> Vec<Hold> {
    let (mut allowance, mut holds) = (Allowance::new(0), Vec::new());
    while let Some(protocol) = allowance.protocol(0) {
        allowance.spend(protocol, 0);
        credit.spend(space, 0).unwrap();
        holds.push(credit.hold(space, 0));
        credit.top_up(&mut false, |frame| {
            let Frame::LaneCredit { headers, bytes, full, blocked, .. } = frame else { panic!() };
            allowance.on_credit(headers, bytes, full);
            allowance.is_blocked = blocked;
        });
    }
    assert!(
        allowance.is_blocked && credit.spend(space, 0).is_err(),
        "both sides agree that the credit is spent"
    );
    holds
}

#[test]
fn dropped_holds_give_everything_back() {
    let budget = Budget::new(1 << 30);
    let config = Config::builder().header_budget(1000).build().unwrap();
    let mut credit = Credit::new(&config, true, budget.clone());
    let mut holds = flood(&mut credit, Space::USER);
    assert_eq!((holds.len(), budget.in_use()), (1000, 1000 * 192));
    holds[0].add_buffer(100);
    assert_eq!(credit.share(), 1000 * 192 + 100 + 256);
    drop(holds);
    assert_eq!((credit.share(), budget.in_use()), (0, 0));
}

#[test]
fn a_flooder_gets_half_of_the_budget_however_many_peers_are_idle() {
    for idle in [0, 10_000] {
        let (budget, config) = (Budget::new(1 << 20), Config::default());
        let _idle: Vec<_> = (0..idle).map(|_| Credit::new(&config, true, budget.clone())).collect();
        let _holds = flood(&mut Credit::new(&config, true, budget.clone()), Space::USER);
        assert!((500_000..540_000).contains(&budget.in_use()), "{}", budget.in_use());
    }
}

#[test]
fn a_short_payload_waits_for_credit_unless_the_receiver_is_full() {
    let mut allowance = Allowance::new(1 << 20);
    allowance.spend(SendProtocol::Eager, 64 << 10);
    let protocols = |allowance: &Allowance| [8, 1000, 100_000].map(|len| allowance.protocol(len));
    let (eager, rendezvous) = (Some(SendProtocol::Eager), Some(SendProtocol::Rendezvous));
    assert_eq!(protocols(&allowance), [eager, None, rendezvous]);
    allowance.on_credit(0, 0, true);
    assert_eq!(protocols(&allowance), [eager, rendezvous, rendezvous]);
}

#[test]
fn each_lane_has_headers_of_its_own() {
    let config = Config::builder().header_budget(1000).build().unwrap();
    let mut credit = Credit::new(&config, true, Budget::new(1 << 30));
    let holds = [Space::USER, Space::REQUEST, Space::FIRST_STREAM].map(|it| flood(&mut credit, it));
    assert_eq!(holds.each_ref().map(Vec::len), [1000, 1000, STREAM_HEADERS]);
    credit.spend(Space::REPLY, 1000).unwrap();
}

#[test]
fn a_sender_of_short_offers_gets_few_headers_while_the_application_catches_up() {
    let widest_grant = |len: usize, makes_room: bool| {
        let mut credit = Credit::new(&Config::default(), true, Budget::new(1 << 30));
        let mut widest = 0;
        for _ in 0..10_000 {
            credit.spend(Space::USER, 0).unwrap();
            credit.widen_for(Space::USER, len);
            if makes_room {
                credit.on_prefetch(Space::USER);
            }
            credit.top_up(&mut false, |frame| {
                let Frame::LaneCredit { headers, .. } = frame else { panic!() };
                widest = widest.max(headers);
            });
        }
        widest
    };
    assert!(widest_grant(4096, true) <= 64);
    assert!(widest_grant(4096, false) > 4096 && widest_grant(100_000, true) > 4096);
}
