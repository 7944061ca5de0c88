//! The axes of a streamed program: its batch of sequences, and their steps.

use crate::error::{Result, error};
use crate::ir::ops::Items;
use crate::ir::{Atom, Dim, Graph, Type, Value};

pub(super) struct Axes {
    /// The symbol that counts the sequences.
    pub(super) batch: Dim,
    /// The level of the steps.
    pub(super) time: Dim,
}

impl Axes {
    /// Reads them from the first axis of the outputs.
    pub(super) fn of_outputs(graph: &Graph, outputs: &[Value]) -> Result<Self> {
        let mut axes: Option<Self> = None;
        for &output in outputs {
            let ty = &graph.block.types[output];
            let name = graph.interface.name_of(output).map_or("an output".to_owned(), |name| format!("`{name}`"));
            let refusal = |why: String| error!(Unsupported, "cannot stream {name}, which is {ty}: {why}");
            let is_symbol = |dim: &&Dim| matches!(dim.atom(), Some(Atom::Symbol(_)));
            let Some((time, batch)) =
                ty.shape().first().and_then(|rows| Some((rows, rows.parent().filter(is_symbol)?)))
            else {
                let error = refusal("it must have a row for each step, as `[seqs/steps, ...]` has".to_owned());
                return Err(error
                    .hint("for the latest state of a sequence, stream the value of each step and ask for the last"));
            };
            if time.is_computed() {
                let error = refusal("the program computes the number of its steps".to_owned());
                return Err(error.hint("the steps must be those of an input"));
            }
            let known = axes.get_or_insert_with(|| Self { batch: batch.clone(), time: time.clone() });
            if known.time != *time {
                return Err(refusal(format!("the first output has the steps {}", known.time)));
            }
        }
        axes.ok_or_else(|| error!(Config, "a stream needs at least one output"))
    }

    pub(super) fn steps(&self) -> Items<'_> {
        Items(self.time.atom().expect("a level is an atom"))
    }

    pub(super) fn sequences(&self) -> Items<'_> {
        Items(self.batch.atom().expect("a symbol is an atom"))
    }

    /// Whether a size counts the sequences, or the entries of one of their levels other than the steps.
    pub(super) fn counts_sequences(&self, dim: &Dim) -> bool {
        let counts = |atom: &Atom| match atom {
            Atom::Active | Atom::Longest(_) => false,
            Atom::Apply(_, dims) => dims.iter().any(|dim| self.counts_sequences(dim)),
            Atom::Symbol(_) | Atom::Level { .. } => self.counts_sequences(&atom.clone().into()),
        };
        match dim.atom() {
            Some(Atom::Symbol(_) | Atom::Level { .. }) => self.sequences().own(dim) && !self.steps().own(dim),
            _ => dim.fixed().is_none() && dim.terms().iter().flat_map(|term| &term.factors).any(counts),
        }
    }

    pub(super) fn has_sequences(&self, ty: &Type) -> bool {
        ty.shape().iter().any(|dim| self.counts_sequences(dim))
    }

    /// Whether the values of single sequences can be joined into one of this type, along its first axis.
    pub(super) fn is_joinable(&self, ty: &Type) -> bool {
        ty.shape().first().is_some_and(|rows| rows.atom().is_some() && self.counts_sequences(rows))
            && self.sequences().have_rows_in(ty)
    }

    /// Whether a type has exactly one row for each step.
    pub(super) fn has_row_per_step(&self, ty: &Type) -> bool {
        ty.shape().first() == Some(&self.time) && self.steps().have_rows_in(ty)
    }
}
