//! The cache of compiled programs.

use std::sync::{Arc, Weak};

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use crate::error::Result;
use crate::exec::request::Request;
use crate::ir::{Graph, Program};

/// What has been compiled, by the revision of the program and by the request. Shapes are no part of the key.
pub(crate) struct PlanCache<T> {
    entries: IndexMap<Key, Entry<T>, FxBuildHasher>,
    compiled_count: usize,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    /// Every change to a program allocates a new graph, so the graph's address identifies a revision.
    graph_address: usize,
    request: Request,
}

struct Entry<T> {
    /// Keeps another graph from getting the same address, and tells whether any program still has this revision.
    graph: Weak<Graph>,
    value: T,
}

impl<T> Default for PlanCache<T> {
    fn default() -> Self {
        Self { entries: IndexMap::default(), compiled_count: 0 }
    }
}

impl<T> PlanCache<T> {
    /// The entry for a request, which `compile` makes if there is none.
    pub(crate) fn get_or_compile(
        &mut self,
        program: &Program,
        request: Request,
        compile: impl FnOnce(&Request) -> Result<T>,
    ) -> Result<&mut T> {
        let key = Key { graph_address: Arc::as_ptr(&program.graph).addr(), request };
        let index = match self.entries.get_index_of(&key) {
            Some(index) => index,
            None => {
                let entry = Entry { graph: Arc::downgrade(&program.graph), value: compile(&key.request)? };
                self.compiled_count += 1;
                // Revisions that no program has any more can never be asked for again.
                self.entries.retain(|_, entry| entry.graph.strong_count() > 0);
                self.entries.insert_full(key, entry).0
            }
        };
        Ok(&mut self.entries[index].value)
    }

    /// How many entries have ever been compiled.
    pub(crate) fn compiled_count(&self) -> usize {
        self.compiled_count
    }
}
