//! Runs blocking calls on a helper thread, so that the process can be cancelled or shut down meanwhile.

use super::fault::{Fault, Reason, Result};
use super::lookout::Lookout;
use crate::arcadedb::Client;
use crate::pg::{faults, worker};
use std::cell::RefCell;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError, TryRecvError};
use std::time::Duration;

/// Well within the five idle seconds after which ArcadeDB ends a session.
pub const IDLE_INTERVAL: Duration = Duration::from_millis(1500);
pub const ATTEND_INTERVAL: Duration = Duration::from_millis(100);

/// What the helper thread owns. It is dropped there.
pub trait Cargo: Send + 'static {
    fn client(&mut self) -> &mut Client;

    /// Called now and then while there is no job.
    fn idle(&mut self) {}
}

type Job<C> = Box<dyn FnOnce(&mut C) + Send>;

pub struct Courier<C> {
    jobs: mpsc::Sender<Job<C>>,
    /// Readable once a job has finished.
    bell: UnixStream,
    is_dismissed: Arc<AtomicBool>,
    /// Called while waiting; an error ends the wait.
    attend: fn() -> Result<()>,
    /// Ends the wait for a request that was lost.
    lookout: RefCell<Option<Box<Lookout>>>,
}

/// The result of a job, once it has run.
pub struct Receipt<T>(mpsc::Receiver<Result<T>>);

impl<T> Receipt<T> {
    pub fn collect(&self) -> Option<Result<T>> {
        match self.0.try_recv() {
            Ok(result) => Some(result),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => Some(Err(Fault::from_sqlstate(None))),
        }
    }
}

impl<C: Cargo> Courier<C> {
    pub fn new(mut cargo: C, attend: fn() -> Result<()>) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job<C>>();
        let is_dismissed = Arc::new(AtomicBool::new(false));
        let must_stop = is_dismissed.clone();
        cargo.client().is_dismissed = is_dismissed.clone();
        let started = UnixStream::pair().and_then(|(bell, mut rope)| {
            bell.set_nonblocking(true)?;
            rope.set_nonblocking(true)?;
            worker::spawn_helper(move || {
                loop {
                    let job = match queue.recv_timeout(IDLE_INTERVAL) {
                        Ok(job) if !must_stop.load(SeqCst) => job,
                        Err(RecvTimeoutError::Timeout) => Box::new(C::idle),
                        _ => break,
                    };
                    let has_panicked = catch_unwind(AssertUnwindSafe(|| job(&mut cargo))).is_err();
                    _ = rope.write(b"!");
                    if has_panicked {
                        break;
                    }
                }
            })?;
            Ok(bell)
        });
        let bell = started.map_err(|_| Reason::SourceBusy)?;
        Ok(Self { jobs, bell, is_dismissed, attend, lookout: RefCell::default() })
    }

    /// Another thread, whose waits attend to the same.
    pub fn beside(&self, cargo: C) -> Result<Self> {
        Self::new(cargo, self.attend)
    }

    /// Returns the one that it had.
    pub fn set_lookout(&self, lookout: Option<Box<Lookout>>) -> Option<Box<Lookout>> {
        self.lookout.replace(lookout)
    }

    /// Jobs run one after the other, in the order given.
    pub fn submit<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut C) -> Result<T> + Send + 'static,
    ) -> Receipt<T> {
        let (sender, receiver) = mpsc::sync_channel(1);
        let must_panic = faults::switched_on("mirror_panic_in_helper");
        _ = self.jobs.send(Box::new(move |cargo| {
            assert!(!must_panic, "an injected panic, which the log must not show");
            _ = sender.send(job(cargo));
        }));
        Receipt(receiver)
    }

    pub fn wait<T>(&self, receipt: &Receipt<T>) -> Result<T> {
        loop {
            self.look_around()?;
            match receipt.collect() {
                Some(result) => return result,
                None => self.sleep(ATTEND_INTERVAL),
            }
        }
    }

    pub fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut C) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.wait(&self.submit(job))
    }

    /// Until a job finishes or the process is woken.
    pub fn sleep(&self, longest: Duration) {
        worker::sleep(longest, Some(self.bell.as_raw_fd()));
        _ = (&self.bell).read(&mut [0; 256]);
    }

    pub fn attend(&self) -> Result<()> {
        crate::pg::check_for_interrupts();
        self.look_around()
    }

    fn look_around(&self) -> Result<()> {
        (self.attend)()?;
        self.lookout.borrow_mut().as_mut().map_or(Ok(()), |lookout| lookout.look())
    }
}

impl<C> Drop for Courier<C> {
    /// The thread ends after the request that it is waiting for.
    fn drop(&mut self) {
        self.is_dismissed.store(true, SeqCst);
    }
}
