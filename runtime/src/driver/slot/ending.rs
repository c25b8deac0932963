//! How a slot finds out that its connection has failed, and what it does last.

use std::io;
use std::task::{Context, Poll};

use super::{Progress, Slot};
use crate::Error;
use crate::driver::farewell::{self, Farewell};
use crate::driver::pace::Pace;
use crate::proto::{Connection, Engine};
use crate::wire::hello::Features;

/// The most steps that collect what a dead peer left behind.
const LAST_STEPS: usize = 1024;

impl Slot {
    /// Returns the cause to report. A peer's own reason says more than its link's end does.
    #[cold]
    pub(super) fn on_failure(
        &mut self,
        cause: Error,
        engine: &mut Engine,
        scratch: &mut Vec<u8>,
    ) -> Error {
        if self.abort_reason.is_some() {
            return cause;
        }
        self.drain(engine, scratch);
        let on_socket = || farewell::look_on_socket(&self.socket.as_ref()?.0);
        engine.connection(self.id).reader.abort_reason().or_else(on_socket).unwrap_or(cause)
    }

    /// Why the hello's socket has ended, if it has.
    #[cold]
    pub(super) fn poll_socket(&mut self) -> Option<Error> {
        let (socket, waker) = self.socket.as_ref()?;
        let mut bytes = [0; farewell::ROOM];
        let cause = loop {
            let Poll::Ready(ready) = socket.poll_read_ready(&mut Context::from_waker(waker)) else {
                return None;
            };
            match ready.and_then(|()| socket.try_read(&mut bytes)) {
                Ok(0) => return Some(Error::hung_up()),
                Ok(len) => {
                    let noise = || Error::protocol("bytes on the hello's socket after the hello");
                    return Some(farewell::parse(&bytes[..len]).unwrap_or_else(noise));
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                Err(cause) => break cause,
            }
        };
        Some(Error::broken(cause))
    }

    /// Takes in what the peer sent before the connection failed.
    #[cold]
    fn drain(&mut self, engine: &mut Engine, scratch: &mut Vec<u8>) {
        self.link.iter_mut().for_each(|link| link.set_spinning(true));
        for _ in 0..LAST_STEPS {
            match [self.read(engine, scratch), self.collect(engine)] {
                [Ok(read), Ok(collected)] if read.max(collected) > Progress::Idle => {}
                _ => break,
            }
        }
    }

    /// Takes what the caller must drop or send, outside the lock, before it ends the connection.
    pub(in crate::driver) fn retire(
        &mut self,
        engine: &mut Engine,
    ) -> (impl Sized + use<>, Option<Farewell>) {
        self.count_link(engine);
        self.signal.retire();
        (self.scheduled, self.pace) = (true, Pace::default());
        let farewell = self.tell_abort_reason(engine.connection(self.id));
        ((self.link.take(), self.socket.take(), self.mappings.take()), farewell)
    }

    /// The hello's socket is not encrypted, so the reason goes there only if the link is not either.
    fn tell_abort_reason(&mut self, connection: &mut Connection) -> Option<Farewell> {
        let understood = connection.parameters.features.has(Features::ABORT);
        let reason = self.abort_reason.take().filter(|_| understood)?;
        if let Some((socket, _)) = self.socket.as_ref().filter(|_| !self.context.config.encrypts())
        {
            farewell::tell_on_socket(socket, &reason);
            return None;
        }
        // The counters have just brought the board up to date.
        let encrypts = self.context.config.encrypts();
        if self.rails.as_ref().is_some_and(|board| board.takes_abort_reason(&reason, encrypts)) {
            return None;
        }
        let (output, signal) = (&mut connection.output, self.signal.clone());
        let (link, may_linger) = (self.link.take()?, !output.is_with_link());
        let socket = self.socket.take().map(|(socket, _)| socket);
        Some(Farewell::new((link, socket), signal, &mut output.outbox, &reason, may_linger))
    }
}
