//! The thread that previews during the backward pass, and commits during the next forward one.

use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use super::host::{Bucket, Host};
use crate::error::bail;
use crate::runtime::exec::cpu::Ieee;
use crate::{Error, ErrorKind, Result};

/// A [`Host`], which is either here or with a thread. The only way to it leads through a wait for that thread.
pub struct Worker {
    host: Option<Box<Host>>,
    thread: Option<JoinHandle<(Box<Host>, Result<()>)>>,
    /// It is there while the thread serves a backward pass.
    buckets: Option<Sender<Bucket>>,
    /// The process that started the thread. A forked child does not have it.
    process: u32,
}

impl Worker {
    pub fn new(host: Host) -> Self {
        Self { host: Some(Box::new(host)), thread: None, buckets: None, process: 0 }
    }

    /// Waits for the thread, and gives its error if it had one. Previews that it has not begun are left out.
    pub fn host(&mut self) -> Result<&mut Host> {
        if let Some(thread) = self.thread.take() {
            if self.process == std::process::id() {
                self.buckets = None;
                if let Ok((host, result)) = thread.join() {
                    self.host = Some(host);
                    result?;
                }
            } else {
                std::mem::forget((thread, self.buckets.take()));
            }
        }
        match &mut self.host {
            Some(host) => Ok(host),
            None => bail!(Device, "the offload thread has been lost in the middle of its work, to a fork or a panic"),
        }
    }

    /// Waits for a commit. Previews write nothing that lasts, and go on.
    pub fn wait_for_commit(&mut self) -> Result<()> {
        if self.buckets.is_some() { Ok(()) } else { self.host().map(drop) }
    }

    /// Hands a bucket to the thread.
    ///
    /// # Safety
    ///
    /// The promises of [`Host`] must hold until the next call of [`host`](Self::host).
    pub unsafe fn send(&mut self, bucket: Bucket) -> Result<()> {
        if self.buckets.is_none() {
            let (sender, receiver) = channel();
            // SAFETY: the caller's promise.
            self.start(move |host| unsafe { host.serve(&receiver) })?;
            self.buckets = Some(sender);
        }
        // Only an error ends the thread early.
        let is_sent = self.buckets.as_ref().is_some_and(|buckets| buckets.send(bucket).is_ok());
        if is_sent { Ok(()) } else { self.host().map(drop) }
    }

    /// Has the thread run the last pass for these tensors.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send).
    pub unsafe fn commit(&mut self, tensors: Vec<usize>) -> Result<()> {
        self.start(move |host| {
            host.link.before_task();
            // SAFETY: the caller's promise.
            unsafe { host.commit(&tensors) }
        })
    }

    fn start(&mut self, task: impl FnOnce(&mut Host) -> Result<()> + Send + 'static) -> Result<()> {
        self.host()?;
        let mut host = self.host.take().expect("`host` has just found it");
        let work = move || {
            let _ieee = Ieee::enter();
            let result = task(&mut host);
            (host, result)
        };
        let thread = std::thread::Builder::new().name("recipe-offload".to_owned()).spawn(work);
        let failed = |cause| Error::new(ErrorKind::Device, format!("the offload thread could not start: {cause}"));
        (self.thread, self.process) = (Some(thread.map_err(failed)?), std::process::id());
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.host();
    }
}
