//! Reading ahead on another thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, sync_channel};

use super::Stream;
use crate::error::{Result, error};
use crate::tensor::Record;

/// What the thread sends: a record, an error or the end.
type Message = Option<Result<Record>>;

struct Prefetched {
    receiver: Receiver<Vec<Message>>,
    block: std::vec::IntoIter<Message>,
    is_dropped: Arc<AtomicBool>,
}

/// The same stream, with two blocks of up to `block` records read ahead.
///
/// Nothing waits for the thread, whose source may be slow. It ends at its next record.
pub(super) fn prefetch(open: Box<dyn FnOnce() -> Stream + Send>, block: usize) -> Stream {
    /// A block is sent early once it has this many bytes.
    const BLOCK_BYTES: usize = 1 << 20;

    let (sender, receiver) = sync_channel(1);
    let is_dropped = Arc::new(AtomicBool::new(false));
    let prefetched = Prefetched { receiver, block: Vec::new().into_iter(), is_dropped: Arc::clone(&is_dropped) };
    let read = move || {
        let mut stream = open();
        let mut messages = Vec::new();
        let mut bytes = 0;
        while !is_dropped.load(Relaxed) {
            let message = stream.next();
            let is_last = !matches!(message, Some(Ok(_)));
            bytes += message.iter().flatten().flatten().map(|tensor| tensor.as_bytes().len()).sum::<usize>();
            messages.push(message);
            if is_last || messages.len() >= block || bytes >= BLOCK_BYTES {
                bytes = 0;
                if sender.send(std::mem::take(&mut messages)).is_err() || is_last {
                    return;
                }
            }
        }
    };
    match std::thread::Builder::new().name("rillgraph-reader".to_owned()).spawn(read) {
        Ok(_) => Box::new(prefetched.fuse()),
        Err(why) => Box::new(std::iter::once(Err(error!(Config, "cannot start a thread to read on: {why}")))),
    }
}

impl Iterator for Prefetched {
    type Item = Result<Record>;

    fn next(&mut self) -> Message {
        self.block.next().unwrap_or_else(|| match self.receiver.recv() {
            Ok(block) => {
                self.block = block.into_iter();
                self.block.next().flatten()
            }
            Err(_) => Some(Err(error!(Data, "the source of the reader has panicked"))),
        })
    }
}

impl Drop for Prefetched {
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
    }
}
