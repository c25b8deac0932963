//! Turns a link's bytes, however they are split, into frames and payloads.

use super::frame::{Frame, Header, LONGEST, Status, TINY};
use super::mailbox::{Payload, Tiny};
use super::peer::Peer;
use super::{Engine, PeerId};
use crate::transport::Span;
use crate::{Buffer, Error, Result};

/// Only a peer that sends without reading can make this many control bytes wait.
const UNREAD_LIMIT: usize = 32 << 20;

/// An eager message shorter than this is taken only when all of it is here, which is much less work.
const SHORT: usize = 8 << 10;

/// What a payload belongs to.
#[derive(Clone, Copy)]
enum Purpose {
    Message { key: u32 },
    Put { status: Status },
    Get { serial: u64 },
}

struct Arriving {
    /// Where the rest goes. Without one, it is thrown away.
    target: Option<Span>,
    remaining: usize,
    purpose: Purpose,
}

#[derive(Default)]
pub(super) struct Reader {
    /// The start of a frame or short message whose end has not come.
    carry: Vec<u8>,
    payload: Option<Arriving>,
    last_payload_len: usize,
}

impl Reader {
    /// Stops a put that is being written into `region`.
    pub(super) fn stop_put(&mut self, region: &Span) {
        if let Some(Arriving { target, purpose: Purpose::Put { status }, .. }) = &mut self.payload
            && target.take_if(|target| target.shares_owner(region)).is_some()
        {
            *status = Status::Revoked;
        }
    }
}

impl Peer {
    /// Where the link's next bytes belong, if they are part of a payload.
    #[inline]
    pub(crate) fn target(&self) -> Option<&Span> {
        self.reader.payload.as_ref()?.target.as_ref()
    }

    /// The length of the latest payload, as a hint of what comes next.
    #[inline]
    pub(crate) fn last_payload_len(&self) -> usize {
        self.reader.last_payload_len
    }
}

impl Engine {
    /// Takes `direct` bytes that the link put at the peer's [`target`](Peer::target), and then
    /// `bytes`. An error ends the endpoint.
    pub(crate) fn feed(&mut self, id: PeerId, direct: usize, mut bytes: &[u8]) -> Result<()> {
        self.peer(id).heard = true;
        if direct > 0 {
            self.advance_payload(id, direct)?;
        }
        while !bytes.is_empty() {
            let peer: &mut Peer = self.peer(id);
            if let Some(payload) = &peer.reader.payload {
                let (part, rest) = bytes.split_at(payload.remaining.min(bytes.len()));
                if let Some(target) = &payload.target {
                    target.write(0, part);
                    peer.counters.bytes_copied += part.len() as u64;
                }
                self.advance_payload(id, part.len())?;
                bytes = rest;
            } else if !peer.reader.carry.is_empty() {
                bytes = self.finish_carried(id, bytes)?;
            } else if let Some(rest) = self.take_frame(id, bytes)? {
                bytes = rest;
            } else {
                self.peer(id).reader.carry.extend_from_slice(bytes);
                break;
            }
        }
        match self.peer(id).outbox.packed_len() > UNREAD_LIMIT {
            true => Err(Error::protocol("the peer sends but does not read")),
            false => Ok(()),
        }
    }

    #[inline(never)]
    fn finish_carried<'a>(&mut self, id: PeerId, bytes: &'a [u8]) -> Result<&'a [u8]> {
        let mut joined: Vec<u8> = std::mem::take(&mut self.peer(id).reader.carry);
        let missing: usize = match Header::decode_message(&joined) {
            Some((header, begun)) => header.len - begun.len(),
            None => LONGEST,
        };
        let added: usize = bytes.len().min(missing);
        joined.reserve_exact(added);
        joined.extend_from_slice(&bytes[..added]);
        let unused: Option<usize> = self.take_frame(id, &joined)?.map(<[u8]>::len);
        if unused.is_some() {
            joined.clear();
        }
        self.peer(id).reader.carry = joined;
        Ok(&bytes[added - unused.unwrap_or(0)..])
    }

    /// Acts on the frame at the start of `bytes`, if it is all there, and returns what follows.
    #[inline(always)]
    fn take_frame<'a>(&mut self, id: PeerId, bytes: &'a [u8]) -> Result<Option<&'a [u8]>> {
        let Some((header, rest)) =
            Header::decode_message(bytes).filter(|(header, _)| header.len < SHORT)
        else {
            return self.take_other(id, bytes);
        };
        if header.len > TINY {
            self.check_len(header)?;
        }
        let Some((payload, after)) = rest.split_at_checked(header.len) else { return Ok(None) };
        self.peer(id).reader.last_payload_len = 0;
        if header.len > TINY {
            return self.take_short(id, header, payload).map(|()| Some(after));
        }
        // A copy of fixed length is faster. The bytes past the payload are never shown.
        let tiny: [u8; TINY] = rest.first_chunk().copied().unwrap_or_else(|| {
            let mut padded: [u8; TINY] = [0; TINY];
            padded[..payload.len()].copy_from_slice(payload);
            padded
        });
        self.on_whole(id, header, Payload::Tiny(Tiny(tiny))).map(|()| Some(after))
    }

    #[inline(never)]
    fn take_short(&mut self, id: PeerId, header: Header, payload: &[u8]) -> Result<()> {
        let mut buffer: Buffer = self.pool.take(payload.len())?;
        buffer.copy_from_slice(payload);
        let peer: &mut Peer = self.peer(id);
        peer.counters.bytes_copied += payload.len() as u64;
        peer.heard_payload = true;
        self.on_whole(id, header, Payload::Buffer(buffer))
    }

    #[inline(never)]
    fn take_other<'a>(&mut self, id: PeerId, bytes: &'a [u8]) -> Result<Option<&'a [u8]>> {
        let Some((frame, rest)) = Frame::decode(bytes)? else { return Ok(None) };
        self.on_frame(id, frame).map(|()| Some(rest))
    }

    fn on_frame(&mut self, id: PeerId, frame: Frame) -> Result<()> {
        let peer: &mut Peer = &mut self.peers[id as usize];
        match frame {
            Frame::Message { header } => {
                let seq: u64 = self.on_header(id, header, true)?;
                self.expect_data(id, seq, header.len)?;
            }
            Frame::Offer { header } => drop(self.on_header(id, header, false)?),
            Frame::Go { seq, lane } => peer.on_go(seq, lane, &mut self.ops)?,
            Frame::Data { seq, len } => self.expect_data(id, seq, len)?,
            Frame::Credit { headers, bytes, full } => peer.on_credit(headers, bytes, full),
            Frame::Flush { count } => peer.on_flush(count),
            Frame::Ack { count } => peer.on_ack(count, &mut self.ops)?,
            Frame::Matched { seq } => peer.on_matched(seq, &mut self.ops)?,
            Frame::Close {} => peer.on_close()?,
            Frame::Ping {} => peer.emit(Frame::Pong {}),
            Frame::Pong {} => {}
            Frame::Deaf {} => peer.on_deaf(&mut self.ops),
            Frame::Put { place, len } => {
                let target: Result<Span, Status> = self.regions.writable(place, len);
                let status: Status = target.as_ref().err().copied().unwrap_or(Status::Ok);
                self.expect(id, target.ok(), len, Purpose::Put { status })?;
            }
            Frame::Get { place, len } => peer.on_get(place, len)?,
            Frame::Atomic { place, atomic } => peer.reply(self.regions.apply(place, atomic))?,
            Frame::Done { status, value } => peer.on_done(status, value, &mut self.ops)?,
            Frame::Got { len } => {
                let (serial, target) = peer.on_got(len)?;
                self.expect(id, Some(target), len, Purpose::Get { serial })?;
            }
            Frame::Lock { claim, region, slot, exclusive } => {
                self.on_lock(id, claim, region, slot, exclusive)?
            }
            Frame::Unlock { claim, used } => self.on_unlock(id, claim, used),
            Frame::Locked { claim, status, holder_died } => {
                let outcome: Result<u64> = peer.outcome(status, holder_died.into());
                peer.claims.answer(claim, outcome, &mut self.ops);
            }
        }
        Ok(())
    }

    fn expect_data(&mut self, id: PeerId, seq: u64, len: usize) -> Result<()> {
        let (key, target) = self.on_data(id, seq, len)?;
        self.expect(id, Some(target), len, Purpose::Message { key })
    }

    fn expect(
        &mut self,
        id: PeerId,
        target: Option<Span>,
        len: usize,
        purpose: Purpose,
    ) -> Result<()> {
        let reader: &mut Reader = &mut self.peer(id).reader;
        reader.last_payload_len = len;
        reader.payload = Some(Arriving { target, remaining: len, purpose });
        if len == 0 { self.advance_payload(id, 0) } else { Ok(()) }
    }

    fn advance_payload(&mut self, id: PeerId, count: usize) -> Result<()> {
        let peer: &mut Peer = &mut self.peers[id as usize];
        let payload: &mut Arriving = peer.reader.payload.as_mut().expect("a payload is arriving");
        payload.remaining -= count;
        peer.heard_payload = true;
        if payload.remaining > 0 {
            payload.target.iter_mut().for_each(|target| target.advance(count));
            return Ok(());
        }
        let purpose: Purpose = payload.purpose;
        peer.reader.payload = None;
        match purpose {
            Purpose::Message { key } => self.on_data_end(key),
            Purpose::Put { status: Status::Ok } => peer.reply(Ok(0)),
            Purpose::Put { status } => peer.reply(Err(status)),
            Purpose::Get { serial } => peer.finish_piece(serial, Ok(0), &mut self.ops),
        }
    }
}
