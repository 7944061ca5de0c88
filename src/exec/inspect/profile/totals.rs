//! Charging the time of each kernel call to kinds of op, name scopes and source lines.

use std::cmp::Reverse;
use std::time::Duration;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use crate::erased::{IteratorExt, SliceExt};
use crate::exec::compile::Label;
use crate::exec::cpu::{CallTotal, Recorder};
use crate::origin::{Origin, outer_scopes};

const COPIES: &str = "(copies)";
const NO_LINE: &str = "(no source line)";
const NO_SCOPE: &str = "(no scope)";
const OPTIMIZER: &str = "(optimizer)";

/// The time that a [`Profile`](crate::Profile) charges to one kind of op, name scope or source line.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ProfileRow {
    /// What the time is charged to.
    pub name: String,
    /// The time, summed over threads.
    pub time: Duration,
    /// How many kernel calls have added to it. A call in a loop counts once for each step.
    pub calls: usize,
}

/// The times of all kernel calls, over all threads.
#[derive(Clone, Debug)]
pub(super) struct Totals {
    /// The slowest first.
    pub(super) calls: Vec<CallTotal>,
    /// Whether lines of Rust are given as sources.
    pub(super) names_lines: bool,
}

impl Totals {
    pub(super) fn new(recorders: &[Recorder]) -> Self {
        let mut merged = IndexMap::<usize, CallTotal, FxBuildHasher>::default();
        for (&key, total) in recorders.iter().flat_map(|recorder| &recorder.totals) {
            merged.entry(key).and_modify(|sum| sum.add(total)).or_insert_with(|| total.clone());
        }
        let mut calls: Vec<_> = merged.into_values().collect_dyn();
        calls.sort_dyn_by_key(|call| Reverse(call.time));
        Self { calls, names_lines: true }
    }

    pub(super) fn time(&self) -> Duration {
        self.calls.iter().map(|call| call.own_time).sum()
    }

    pub(super) fn by_op(&self) -> Vec<ProfileRow> {
        self.rows(&|label, _| match label.charged_ops[..] {
            [(only, _)] => vec![only.to_owned()],
            _ => vec![label.op.to_owned()],
        })
    }

    pub(super) fn by_scope(&self) -> Vec<ProfileRow> {
        self.rows(&|label, origin| match origin.scope() {
            // A copy has the origin of the last node of its block. Only in a loop does that say where the copy is.
            _ if label.is_copy() && !label.in_loop => vec![NO_SCOPE.to_owned()],
            _ if origin.is_optimizer() => vec![OPTIMIZER.to_owned()],
            Some(scope) => outer_scopes(scope).chain([scope]).map(str::to_owned).collect_dyn(),
            None => vec![NO_SCOPE.to_owned()],
        })
    }

    pub(super) fn by_source(&self) -> Vec<ProfileRow> {
        self.rows(&|label, origin| vec![self.source(label, origin)])
    }

    /// The one source that stands for a whole call. That of a fused call is its matmul's, or else its last op's.
    pub(super) fn source_of_call(&self, label: &Label) -> String {
        self.source(label, &label.origin)
    }

    fn source(&self, label: &Label, origin: &Origin) -> String {
        match origin.imported_node() {
            _ if label.is_copy() => COPIES.to_owned(),
            Some(node) => node.to_owned(),
            None if self.names_lines && origin.has_users_line() => {
                format!("{}:{}", origin.location.file(), origin.location.line())
            }
            None => NO_LINE.to_owned(),
        }
    }

    /// Divides each call's own time between its ops, and adds each share to the rows that `names_of` gives for the op.
    fn rows(&self, names_of: &dyn Fn(&Label, &Origin) -> Vec<String>) -> Vec<ProfileRow> {
        let mut rows = IndexMap::<String, ProfileRow>::new();
        for CallTotal { label, calls, own_time, .. } in &self.calls {
            let mut origins: Vec<_> = label.charged_ops.iter().map(|(_, origin)| origin).collect_dyn();
            if label.is_copy() {
                origins.push(&label.origin);
            }
            let mut ops_in_row = IndexMap::<String, usize>::new();
            for name in origins.iter().flat_map(|origin| names_of(label, origin)) {
                *ops_in_row.entry(name).or_default() += 1;
            }
            for (name, ops) in ops_in_row {
                let empty = |name: &String| ProfileRow { name: name.clone(), time: Duration::ZERO, calls: 0 };
                let row = rows.entry(name).or_insert_with_key(empty);
                row.time += *own_time * ops as u32 / origins.len() as u32;
                row.calls += calls;
            }
        }
        let mut rows: Vec<_> = rows.into_values().collect_dyn();
        // A scope that has all its time from one inner scope comes before that one.
        rows.sort_dyn_by_key(|row| (Reverse(row.time), row.name.len()));
        rows
    }
}
