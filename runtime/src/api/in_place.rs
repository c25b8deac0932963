//! Messages that are sent from, and received into, memory that the application keeps.

use std::ops::Range;

use bytes::Bytes;
use tokio::sync::oneshot;

use super::operation::Scope;
use super::receive::Receiver;
use crate::proto::{Payload, Room};
use crate::transport::{Gather, Span};
use crate::wire::frame::Space;
use crate::{
    Buffer, BufferError, Endpoint, Envelope, Filter, Message, Region, Result, Tag, Worker,
};

/// A payload that goes back to its sender when the runtime drops it.
struct Loan<B>(Option<(B, oneshot::Sender<B>)>);

impl<B: AsRef<[u8]>> AsRef<[u8]> for Loan<B> {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref().expect("only the drop takes it").0.as_ref()
    }
}

impl<B> Drop for Loan<B> {
    fn drop(&mut self) {
        if let Some((payload, sender)) = self.0.take() {
            // If the send was dropped, so is its payload.
            let _ = sender.send(payload);
        }
    }
}

impl Endpoint {
    /// Like [`send`](Self::send), but resolves when the runtime has let go of the payload, and hands it back.
    /// With [`Buffer::split_off`], that sends a part of a buffer in place.
    ///
    /// A payload that does not fit the peer's receive budget moves only once a receive has matched it, so two
    /// sides that both send such payloads must receive at the same time.
    ///
    /// ```no_run
    /// # use tagwire_runtime::*;
    /// # async fn example(peer: Endpoint, mut tensor: Buffer) -> Result<()> {
    /// let half = tensor.split_off(tensor.len() / 2);
    /// let half = peer.send_reclaim(Tag(1), half).await?;
    /// tensor.unsplit(half)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`send`](Self::send), also if the endpoint fails meanwhile, with the payload handed back.
    ///
    /// # Cancel safety
    /// If the future is dropped, the payload is lost, and the message arrives whole or not at all.
    pub async fn send_reclaim<B: AsRef<[u8]> + Send + 'static>(
        &self,
        tag: Tag,
        payload: B,
    ) -> Result<B, BufferError<B>> {
        if let Some(debt) = self.send_at_once(tag, payload.as_ref()) {
            debt.pay(self).await;
            return Ok(payload);
        }
        let (sender, returned) = oneshot::channel();
        let loan = Span::from(Bytes::from_owner(Loan(Some((payload, sender))))).witnessed(());
        let sent = self.send_spans(tag, Gather::of_span(loan)).await;
        let Ok(payload) = returned.await else {
            unreachable!("a loan is returned when it is dropped")
        };
        match sent.and_then(|()| self.check_not_lost()) {
            Ok(()) => Ok(payload),
            Err(error) => Err(BufferError::new(error, payload)),
        }
    }

    /// Like [`send_reclaim`](Self::send_reclaim), from `range` of a local region, which may be written again
    /// once this resolves.
    ///
    /// # Errors
    /// As for `send_reclaim`, and [`InvalidInput`](crate::ErrorKind::InvalidInput) if the range passes the
    /// region's end.
    ///
    /// # Cancel safety
    /// If the future is dropped, the message arrives whole or not at all, and the range may be read until a
    /// later [`flush`](Self::flush) resolves.
    pub async fn send_from<M>(
        &self,
        tag: Tag,
        local: &Region<M>,
        range: Range<usize>,
    ) -> Result<()> {
        let (witness, released) = oneshot::channel::<()>();
        let payload = Gather::of_span(local.slice(range)?.witnessed(witness));
        let sent = self.send_spans(tag, payload).await;
        let _ = released.await;
        sent.and_then(|()| self.check_not_lost())
    }

    /// The runtime also lets go of a payload that it could not send.
    fn check_not_lost(&self) -> Result<()> {
        self.with_connection(|connection| connection.check_delivery())
    }
}

/// Returns the message or the error, and the room unless the payload has arrived in it.
async fn receive(scope: impl Scope, filter: Filter, room: Room) -> (Result<Message>, Option<Room>) {
    let mut receiver = Receiver::new(scope, Space::USER, filter);
    receiver.room = Some(room);
    let (outcome, mut room) = (receiver.next().await, receiver.room.take());
    if let (Ok(message), Some(room)) = (&outcome, &mut room) {
        match room {
            Room::Buffer(buffer) => buffer[..message.len()].copy_from_slice(message),
            Room::Region(span) => span.write(0, message),
        }
        message
            .source()
            .with_connection(|it| it.output.counters.bytes_copied += message.len() as u64);
    }
    (outcome, room)
}

async fn recv_into(
    scope: impl Scope,
    filter: Filter,
    buffer: Buffer,
) -> Result<(Envelope, Buffer), BufferError> {
    let (outcome, room) = receive(scope, filter, Room::Buffer(buffer)).await;
    match (outcome.map(Message::into_parts), room) {
        (Ok((envelope, _)), Some(Room::Buffer(buffer)))
        | (Ok((envelope, Payload::Buffer(buffer))), _) => Ok((envelope, buffer)),
        (Ok(_), _) => unreachable!("a receive keeps its buffer unless the payload is in it"),
        (Err(error), Some(Room::Buffer(buffer))) => Err(BufferError::new(error, buffer)),
        // Only a transport that breaks its contract leaves no buffer to hand back.
        (Err(error), _) => Err(BufferError::new(error, Vec::new().into())),
    }
}

/// Gives endpoints and workers the same methods.
macro_rules! receiving_methods {
    ($type:ident) => {
        impl $type {
            /// Like [`recv`](Self::recv), but into the start of `buffer`, which keeps its length.
            /// A large payload that has not begun to arrive goes there without a copy. Even on a worker, the
            /// receive therefore stays with the message that it has matched while that sender stalls.
            ///
            /// # Errors
            /// As for `recv`, with the buffer handed back. If the message is longer than the buffer,
            /// the error has its [length](crate::Error::message_len), and the message stays queued.
            ///
            /// # Cancel safety
            /// If the future is dropped, the buffer is lost, but the message is not.
            pub async fn recv_into(
                &self,
                filter: impl Into<Filter>,
                buffer: impl Into<Buffer>,
            ) -> Result<(Envelope, Buffer), BufferError> {
                recv_into(self, filter.into(), buffer.into()).await
            }

            /// Like [`recv_into`](Self::recv_into), into the start of `range` of a local region.
            ///
            /// # Errors
            /// As for `recv_into`, and [`InvalidInput`](crate::ErrorKind::InvalidInput) if the region is
            /// read-only or the range passes its end.
            ///
            /// # Cancel safety
            /// If the future is dropped, its message is matched again. A payload that had begun to arrive
            /// goes on landing in the range and is copied out when it is whole, so leave the range alone
            /// until that message has been received.
            pub async fn recv_into_region<M>(
                &self,
                filter: impl Into<Filter>,
                local: &Region<M>,
                range: Range<usize>,
            ) -> Result<Envelope> {
                local.check_writable()?;
                let room = Room::Region(Box::new(local.slice(range)?));
                receive(self, filter.into(), room).await.0.map(|message| message.into_parts().0)
            }
        }
    };
}

receiving_methods!(Endpoint);
receiving_methods!(Worker);
