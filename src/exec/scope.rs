//! The state store.

use indexmap::IndexMap;

use crate::error::{Error, Result};
use crate::tensor::Tensor;
use crate::unique::unique;

/// Parameters and other state, by name. Programs that use one name share that state.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    entries: IndexMap<String, Entry>,
    /// Changes whenever an entry is set or removed, but not when a run writes one in place.
    revision: u64,
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) tensor: Tensor,
    /// Changes with every write, so that whatever was derived from the tensor can be dropped.
    pub(super) version: u64,
}

impl Scope {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// The current value. State has none until it is set, or a run has needed it.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        let tensor = self.entries.get(name).map(|entry| &entry.tensor);
        tensor.ok_or_else(|| Error::unknown_name("stored value", name, self.iter().map(|(name, _)| name)))
    }

    /// Stores a value. A run checks it against the type that its program declares.
    pub fn set(&mut self, name: &str, tensor: Tensor) {
        self.revision = unique();
        let entry = Entry { tensor, version: self.revision };
        match self.entries.get_mut(name) {
            Some(known) => *known = entry,
            None => _ = self.entries.insert(name.to_owned(), entry),
        }
    }

    /// Forgets a value, so that the next run that needs it initialises it again.
    pub fn remove(&mut self, name: &str) -> Option<Tensor> {
        self.revision = unique();
        self.entries.shift_remove(name).map(|entry| entry.tensor)
    }

    /// All values, in the order in which they were first stored.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.entries.iter().map(|(name, entry)| (name.as_str(), &entry.tensor))
    }

    pub(super) fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.get(name)
    }

    pub(super) fn index_of(&self, name: &str) -> Option<usize> {
        self.entries.get_index_of(name)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// The entries, to write their elements in place.
    pub(super) fn entries_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.entries.values_mut()
    }

    pub(super) fn revision(&self) -> u64 {
        self.revision
    }

    /// Runs `attempt`, and if it fails forgets the names that it added.
    pub(super) fn undo_additions_on_error<T>(&mut self, attempt: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let known = self.entries.len();
        attempt(self).inspect_err(|_| {
            self.entries.truncate(known);
            self.revision = unique();
        })
    }
}
