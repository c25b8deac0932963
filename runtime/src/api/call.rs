//! Request and reply.

use std::ops::Deref;
use std::sync::atomic::Ordering;

use bytes::Bytes;

use super::operation::Operation;
use super::receive::Receiver;
use crate::protocol::OpId;
use crate::protocol::frame::{Header, space};
use crate::{Endpoint, Error, ErrorKind, Message, Result, Tag};

impl Endpoint {
    /// Sends a request to the peer's `recv_request`, and waits for its reply. Any number of calls
    /// may be in flight, and be answered in any order.
    ///
    /// It fails with [`ErrorKind::Unanswered`] if the peer drops the request.
    ///
    /// # Cancel safety
    /// If the future is dropped, the request arrives whole or not at all, and its reply is thrown
    /// away.
    pub async fn call(&self, tag: Tag, payload: impl Into<Bytes>) -> Result<Message> {
        let call: u64 = self.0.facts.calls.fetch_add(1, Ordering::Relaxed);
        let mut receiver = Receiver::new(self, space::REPLY, Tag(call));
        receiver.post();
        let header: Header =
            Header { tag: tag.0, call, space: space::REQUEST, ..Header::default() };
        let admission: Option<OpId> = self.enqueue(header, payload.into())?;
        self.admitted(admission).await?;
        let mut reply: Message = receiver.next().await?;
        if receiver.call != 0 {
            return Err(self.blame(Error::new(
                ErrorKind::Unanswered,
                "the request was dropped without a reply",
            )));
        }
        reply.envelope.tag = tag;
        Ok(reply)
    }
}

/// A peer's [`call`](Endpoint::call). It dereferences to the message that came with it.
///
/// Dropping it without a [`reply`](Self::reply) fails the call.
#[derive(Debug)]
pub struct Request {
    message: Message,
    /// The call's number, until it is answered.
    call: Option<u64>,
}

impl Request {
    pub(super) fn new(message: Message, call: u64) -> Self {
        Self { message, call: Some(call) }
    }

    /// Answers the call. It resolves as [`Endpoint::send`] does.
    ///
    /// # Cancel safety
    /// Once polled, the reply is sent even if the future is dropped. Before that, the call fails.
    pub async fn reply(mut self, payload: impl Into<Bytes>) -> Result<()> {
        let header: Header =
            Header { tag: self.call.unwrap_or(0), space: space::REPLY, ..Header::default() };
        let admission: Option<OpId> = self.message.source().enqueue(header, payload.into())?;
        self.call = None;
        match admission {
            Some(op) => Operation::committed(self.message.source(), op).await.map(drop),
            None => Ok(()),
        }
    }
}

impl Deref for Request {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(call) = self.call {
            self.source().notify(Header {
                tag: call,
                call: 1,
                space: space::REPLY,
                ..Header::default()
            });
        }
    }
}
