use std::sync::Arc;

use bytes::Bytes;

use super::*;
use crate::memory::Landing;
use crate::proto::event::{Event, Events};
use crate::proto::ids::{ConnectionId, Id, OpId};
use crate::proto::output::Output;
use crate::wire::frame::{Place, RegionId, Status};
use crate::{Access, ErrorKind};

const PLACE: Place = Place { region: RegionId(1), offset: 0 };

#[test]
fn a_refused_piece_fails_its_operation_and_withholds_the_rest() {
    let (mut initiator, mut events) = (Initiator::default(), Events::default());
    let mut output = Output::new(ConnectionId::default(), false);
    let put = RmaRequest { place: PLACE, action: Action::Put(Bytes::from(vec![1; 30]).into()) };
    initiator.start(OpId::default(), Blocks::from_iter([put]), None, &mut output, &mut events);
    initiator.emit(10, true, &mut output);
    let sent = output.outbox.len();
    let piece = initiator.on_done(Status::Revoked, &mut events).unwrap();
    initiator.finish_piece(piece, Status::Revoked.outcome(0), &mut events);
    initiator.emit(10, true, &mut output);
    assert!(initiator.is_idle() && output.outbox.len() == sent);
    let [Event::Finished(_, Err(error))] = &events.queue[..] else { panic!("{:?}", events.queue) };
    assert_eq!(error.kind(), ErrorKind::Refused);
    assert!(initiator.on_done(Status::Ok, &mut events).is_err(), "nothing more was asked");
}

#[test]
fn a_region_checks_rights_and_bounds_and_knows_who_used_it() {
    let table = Arc::new(RegionTable::default());
    let memory = Landing::new(vec![0; 16].into());
    table.insert(PLACE.region, Exposed::whole(memory.span().witnessed(()), Access::READ));
    let (mut regions, user) = (Regions::new(table.clone()), ConnectionId::from_index(5));
    let mut len =
        |len, access| regions.locate(&[], (PLACE, len), access, user).map(|span| span.len());
    assert_eq!(len(16, Access::READ), Ok(16));
    assert_eq!(len(17, Access::READ), Err(Status::OutOfBounds));
    assert_eq!(len(1, Access::WRITE), Err(Status::Forbidden));

    table.remove(PLACE.region);
    assert!(regions.forget(PLACE.region, &mut Events::default()).into_iter().eq([user]));
    assert_eq!(regions.locate(&[], (PLACE, 1), Access::READ, user).err(), Some(Status::Revoked));
    assert!(memory.finish().is_some());
}
