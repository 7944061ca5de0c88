//! The old values of the rows that a run has replaced in its state, so that a failure can put them back.

use std::sync::{Mutex, PoisonError};

use super::raw_buffer::RawBuffer;

#[derive(Default)]
pub(super) struct UndoLog(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    /// The memory of each row, in the order in which the rows were logged.
    rows: Vec<RawBuffer>,
    /// Their contents, one after another.
    bytes: Vec<u8>,
}

impl UndoLog {
    pub(super) fn clear(&mut self) {
        let Entries { rows, bytes } = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        rows.clear();
        bytes.clear();
    }

    /// Notes the contents of rows that are about to be written.
    ///
    /// # Safety
    /// The rows must be alive, and nothing may write them meanwhile.
    pub(super) unsafe fn log(&self, about_to_change: impl Iterator<Item = RawBuffer>) {
        let Entries { rows, bytes } = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for row in about_to_change {
            rows.push(row);
            // SAFETY: the caller guarantees the memory.
            bytes.extend_from_slice(unsafe { row.read() });
        }
    }

    /// Puts back all that was logged, the latest first.
    ///
    /// # Safety
    /// The rows must still be alive, and nothing else may be using them.
    pub(super) unsafe fn undo(&self) {
        let Entries { rows, bytes } = &*self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut rest = &bytes[..];
        for row in rows.iter().rev() {
            let (earlier, old) = rest.split_at(rest.len() - row.len());
            // SAFETY: the caller guarantees the memory.
            unsafe { row.write() }.copy_from_slice(old);
            rest = earlier;
        }
    }
}
