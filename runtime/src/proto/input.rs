//! Turns a link's bytes, however they are split, into frames and payloads, and hands each to its owner.

use super::connection::{Connection, Destination, PartialPayload};
use super::event::{Event, LockRequest};
use super::ids::ConnectionId;
use super::mailbox::{Mailbox, Payload, Peers, Tiny};
use super::rma::Regions;
use crate::memory::{Buffer, Gather, Peeked};
use crate::wire::abort;
use crate::wire::frame::{Frame, Header, LONGEST_FRAME, Seq, Status, TINY};
use crate::wire::short::short_header;
use crate::{Error, Result};

/// Only a peer that sends without reading can make this many control bytes wait.
const UNREAD_LIMIT: usize = 32 << 20;

/// An eager message shorter than this is taken only when all of it is here, which is much less work.
pub(crate) const SHORT: usize = 8 << 10;

/// One read's way from connection `id` into the worker. An error ends the connection.
pub(super) struct Input<'a> {
    pub(super) id: ConnectionId,
    pub(super) max_message_len: usize,
    pub(super) peers: &'a mut Peers,
    pub(super) mailbox: &'a mut Mailbox,
    pub(super) regions: &'a mut Regions,
}

impl Input<'_> {
    #[inline(always)]
    fn connection(&mut self) -> &mut Connection {
        &mut self.peers.connections[self.id]
    }

    /// Takes `direct` bytes that the link put at the reader's target, and then `bytes`.
    #[inline]
    pub(super) fn feed(&mut self, direct: usize, bytes: &[u8]) -> Result<()> {
        let connection = self.connection();
        if let Some(fault) = &connection.reader.fault {
            return Err(fault.clone());
        }
        connection.keepalive.heard = true;
        self.parse(direct, bytes)
            .inspect_err(|it| self.connection().reader.fault = Some(it.clone()))
    }

    /// Takes the short messages at the start of a link's `next` bytes, each with one copy. Returns how many bytes
    /// that has used up. Tiny ones, and faults, are left to [`feed`](Self::feed).
    #[inline]
    pub(super) fn feed_in_place(&mut self, next: Peeked<'_>) -> Result<usize> {
        let mut used = 0;
        while let Some(bytes) = next.after(used)
            && let Some((tag, len, start)) = short_header(bytes)
            && (TINY + 1..=self.max_message_len.min(bytes.len() - start)).contains(&len)
            && self.connection().admits_directly(len)
            && let header = (Header { tag, len, ..Header::default() })
            && (len < SHORT || !self.mailbox.has_room_for(self.id, &header))
            && let Ok(mut buffer) = self.mailbox.pool.take_for_copy(len)
        {
            bytes.read(start, &mut buffer);
            let connection = self.connection();
            (connection.keepalive.heard, connection.reader.last_payload_len) = (true, 0);
            self.on_copied(header, buffer)?;
            used += start + len;
        }
        Ok(used)
    }

    #[inline]
    fn parse(&mut self, direct: usize, mut bytes: &[u8]) -> Result<()> {
        if direct > 0 {
            self.advance_payload(direct)?;
        }
        while !bytes.is_empty() {
            let connection = self.connection();
            if let Some(payload) = &connection.reader.payload {
                let (part, rest) = bytes.split_at(payload.remaining.min(bytes.len()));
                if let Some(target) = &payload.target {
                    target.write(part);
                    connection.output.counters.bytes_copied += part.len() as u64;
                }
                self.advance_payload(part.len())?;
                bytes = rest;
            } else if !connection.reader.carry.is_empty() {
                bytes = self.finish_carried(bytes)?;
            } else if let Some(rest) = self.mailbox.on_tiny_run(self.id, bytes, self.peers)? {
                bytes = rest;
            } else if let Some(rest) = self.take_frame(bytes)? {
                bytes = rest;
            } else {
                self.connection().reader.carry.extend_from_slice(bytes);
                break;
            }
        }
        match self.connection().output.outbox.packed_len() > UNREAD_LIMIT {
            true => Err(Error::protocol("the peer sends but does not read")),
            false => Ok(()),
        }
    }

    /// Adds to a frame that an earlier read began, and returns the bytes that follow it.
    #[inline(never)]
    fn finish_carried<'a>(&mut self, bytes: &'a [u8]) -> Result<&'a [u8]> {
        let missing = self.connection().reader.rest_of_message().unwrap_or(LONGEST_FRAME);
        let mut joined = std::mem::take(&mut self.connection().reader.carry);
        let added = bytes.len().min(missing);
        joined.reserve_exact(added);
        joined.extend_from_slice(&bytes[..added]);
        let unused = self.take_frame(&joined)?.map(<[u8]>::len);
        if unused.is_some() {
            joined.clear();
        }
        self.connection().reader.carry = joined;
        Ok(&bytes[added - unused.unwrap_or(0)..])
    }

    /// Acts on the frame at the start of `bytes`, if it is all there, and returns what follows.
    #[inline(never)]
    fn take_frame<'a>(&mut self, bytes: &'a [u8]) -> Result<Option<&'a [u8]>> {
        let Some((header, rest)) = Header::decode_message(bytes).filter(|(it, _)| it.len < SHORT)
        else {
            return self.take_other(bytes);
        };
        if header.len > TINY {
            self.check_len(header)?;
        }
        let Some((payload, after)) = rest.split_at_checked(header.len) else { return Ok(None) };
        self.connection().reader.last_payload_len = 0;
        if header.len > TINY {
            return self.take_short(header, payload).map(|()| Some(after));
        }
        let tiny = Payload::Tiny(Tiny::new(rest, header.len));
        self.mailbox.on_whole(self.id, header, tiny, self.peers)?;
        Ok(Some(after))
    }

    /// Checks the length of a message whose payload takes a buffer.
    #[inline]
    fn check_len(&self, header: Header) -> Result<()> {
        if header.len > self.max_message_len || header.len <= TINY {
            return Err(Error::protocol(format_args!("a message of {} bytes", header.len)));
        }
        Ok(())
    }

    #[inline(never)]
    fn take_short(&mut self, header: Header, payload: &[u8]) -> Result<()> {
        let mut buffer = self.mailbox.pool.take_for_copy(payload.len())?;
        buffer.copy_from_slice(payload);
        self.on_copied(header, buffer)
    }

    #[inline(always)]
    fn on_copied(&mut self, header: Header, buffer: Buffer) -> Result<()> {
        let connection = self.connection();
        connection.output.counters.bytes_copied += header.len as u64;
        connection.keepalive.heard_payload = true;
        self.mailbox.on_whole(self.id, header, Payload::Buffer(buffer), self.peers)
    }

    #[inline(never)]
    fn take_other<'a>(&mut self, bytes: &'a [u8]) -> Result<Option<&'a [u8]>> {
        let Some((frame, rest)) = Frame::decode(bytes)? else { return Ok(None) };
        if let Frame::Abort { len } = frame {
            return abort::decode(len, rest).map_or(Ok(None), Err);
        }
        self.on_frame(frame).map(|()| Some(rest))
    }

    fn on_frame(&mut self, frame: Frame) -> Result<()> {
        let (id, Peers { connections, events }) = (self.id, &mut *self.peers);
        let connection = &mut connections[id];
        match frame {
            Frame::Message { header } => {
                self.check_len(header)?;
                let seq = self.mailbox.on_header(id, header, true, self.peers)?;
                self.expect_data(seq, header.len)
            }
            Frame::Offer { header } => {
                self.check_len(header)?;
                self.mailbox.on_header(id, header, false, self.peers).map(drop)
            }
            Frame::Data { seq, len } => self.expect_data(seq, len),
            Frame::Put { place, len } => {
                let (len, target) = connection.responder.on_put((place, len), self.regions, id);
                let status = target.as_ref().err().copied().unwrap_or(Status::Ok);
                self.expect(target.ok(), len, Destination::Put(status))
            }
            Frame::Block { offset, len } => connection.responder.on_block(offset, len),
            Frame::Get { place, len } => connection.responder.on_get(place, len),
            Frame::Atomic { place, atomic } => {
                connection.responder.done(self.regions.apply(place, atomic, id))
            }
            Frame::Got { len } => {
                let (piece, target) = connection.on_got(len)?;
                self.expect(Some(target), len, Destination::Get(piece))
            }
            Frame::Lock { claim, region, slot, exclusive } => {
                events.push(Event::Lock(
                    Some(id),
                    LockRequest::Acquire { claim, region, slot, exclusive },
                ));
                Ok(())
            }
            Frame::Unlock { claim, used } => {
                events.push(Event::Lock(Some(id), LockRequest::Release { claim, used }));
                Ok(())
            }
            control => connection.on_control(control, events),
        }
    }

    fn expect_data(&mut self, seq: Seq, len: usize) -> Result<()> {
        let (message, target) = self.mailbox.on_data(&self.peers.connections[self.id], seq, len)?;
        self.expect(Some(Gather::of_span(target)), len, Destination::Message(message))
    }

    fn expect(
        &mut self,
        target: Option<Gather>,
        len: usize,
        destination: Destination,
    ) -> Result<()> {
        if let Some(block) = target.as_ref().and_then(|it| it.front().block()) {
            block.backing.reservation.release(len);
        }
        let reader = &mut self.connection().reader;
        reader.last_payload_len = len;
        reader.payload = Some(PartialPayload { target, remaining: len, destination });
        if len == 0 { self.advance_payload(0) } else { Ok(()) }
    }

    #[inline(never)]
    fn advance_payload(&mut self, count: usize) -> Result<()> {
        let Peers { connections, events } = &mut *self.peers;
        let connection = &mut connections[self.id];
        let payload = connection.reader.payload.as_mut().expect("a payload is arriving");
        payload.remaining -= count;
        connection.keepalive.heard_payload = true;
        if payload.remaining > 0 {
            payload.target.iter_mut().for_each(|target| target.advance(count));
            return Ok(());
        }
        match connection.reader.take_payload(events).expect("it was just seen") {
            Destination::Message(id) => self.mailbox.on_landed(id, self.peers),
            Destination::Put(Status::Ok) => connection.responder.done(Ok(0)),
            Destination::Put(status) => connection.responder.done(Err(status)),
            Destination::Get(piece) => {
                connection.finish_piece(piece, Ok(0), events);
                Ok(())
            }
        }
    }
}
