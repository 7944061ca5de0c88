//! The state store.

use indexmap::IndexMap;

use crate::error::{Error, Result};
use crate::tensor::Tensor;
use crate::unique::unique;

/// Parameters and other state, by name. Programs that use one name share that state.
///
/// Cloning shares the data, until one of the two is written.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    entries: IndexMap<String, VersionedTensor>,
    /// Changes whenever an entry is set or removed, but not when a run writes one in place.
    revision: u64,
}

/// A tensor that the scope or a run holds, with a number that identifies its contents.
#[derive(Clone, Debug)]
pub(crate) struct VersionedTensor {
    pub(crate) tensor: Tensor,
    /// Changes with every write, so that values that were precomputed from the tensor can be seen to be stale.
    pub(crate) version: u64,
}

impl VersionedTensor {
    pub(crate) fn new(tensor: Tensor) -> Self {
        Self { tensor, version: unique() }
    }
}

impl Scope {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// The current value. State has none until it is set, or a run has needed it.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.find(name).ok_or_else(|| Error::unknown_name("stored value", name, self.iter().map(|(name, _)| name)))
    }

    /// Stores a value. A run checks it against the type that its program declares.
    pub fn set(&mut self, name: &str, tensor: Tensor) {
        let entry = VersionedTensor::new(tensor);
        self.revision = entry.version;
        match self.entries.get_mut(name) {
            Some(known) => *known = entry,
            None => _ = self.entries.insert(name.to_owned(), entry),
        }
    }

    /// Stores all the values of another scope, and keeps any others.
    pub fn set_all(&mut self, other: &Scope) {
        other.iter().for_each(|(name, tensor)| self.set(name, tensor.clone()));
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

    /// Like [`get`](Self::get), but does not search for similar names if there is no such value.
    pub(crate) fn find(&self, name: &str) -> Option<&Tensor> {
        self.entries.get(name).map(|entry| &entry.tensor)
    }

    /// Exchanges the value of a name with that in another scope. Links to either scope stay valid, so both must have the
    /// name, with the same type.
    pub(super) fn swap_value(&mut self, other: &mut Scope, name: &str) {
        std::mem::swap(&mut self.entries[name], &mut other.entries[name]);
    }

    pub(super) fn index_of(&self, name: &str) -> Option<usize> {
        self.entries.get_index_of(name)
    }

    pub(super) fn entry_at(&self, index: usize) -> &VersionedTensor {
        &self.entries[index]
    }

    /// The entries, to write their elements in place.
    pub(super) fn entries_mut(&mut self) -> impl Iterator<Item = &mut VersionedTensor> {
        self.entries.values_mut()
    }

    /// A number that changes whenever an entry is set or removed.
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

impl<Name: AsRef<str>> FromIterator<(Name, Tensor)> for Scope {
    fn from_iter<I: IntoIterator<Item = (Name, Tensor)>>(values: I) -> Self {
        let mut scope = Scope::new();
        values.into_iter().for_each(|(name, tensor)| scope.set(name.as_ref(), tensor));
        scope
    }
}

/// Compares the names and bits of all values, in any order.
impl PartialEq for Scope {
    fn eq(&self, other: &Self) -> bool {
        self.entries.len() == other.entries.len() && self.iter().all(|(name, tensor)| other.find(name) == Some(tensor))
    }
}

impl Eq for Scope {}
