//! Keeps the commits of two connections in order.

use crate::arcadedb::Error;
use crate::mirror::courier::IDLE_INTERVAL;
use crate::mirror::fault::Result;
use std::sync::mpsc::{self, RecvTimeoutError};

/// Comes when the commit before has succeeded.
pub struct Turn(mpsc::Receiver<()>);

/// If it is dropped instead of passed, the next commit fails, and so all after it.
pub struct Baton(mpsc::Sender<()>);

pub fn next() -> (Baton, Turn) {
    let (sender, receiver) = mpsc::channel();
    (Baton(sender), Turn(receiver))
}

impl Baton {
    pub fn pass(self) {
        _ = self.0.send(());
    }
}

impl Turn {
    pub fn wait(self, mut now_and_then: impl FnMut()) -> Result<()> {
        loop {
            match self.0.recv_timeout(IDLE_INTERVAL) {
                Ok(()) => return Ok(()),
                Err(RecvTimeoutError::Timeout) => now_and_then(),
                Err(RecvTimeoutError::Disconnected) => return Err(Error::SessionExpired.into()),
            }
        }
    }
}
