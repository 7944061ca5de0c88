//! The values of symbolic sizes, and the offsets of sequence levels, in one run.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::declared::{Declared, dtype_fits};
use super::feeds::Feed;
use crate::error::{Result, ensure, error};
use crate::ir::{Atom, Dim, Graph, Type};
use crate::tensor::Tensor;

/// The value of each named size. The feeds bind most of them, and host ops define the rest as the run goes.
#[derive(Clone, Default)]
pub(crate) struct Bindings<'a> {
    /// There are few, so a list is faster than a map. The first of them are held inline, so that a run need not allocate.
    /// A `SmallVec` would make this type invariant in its lifetime.
    fed: [Option<FedSize<'a>>; 8],
    more_fed: Vec<FedSize<'a>>,
    defined: FxHashMap<Arc<str>, DefinedSize>,
    /// The levels whose greatest length does not follow from their offsets, because these cover only a part of a batch.
    longest_overrides: Vec<(Arc<str>, usize)>,
}

/// A symbol or level that a feed has bound.
#[derive(Clone)]
struct FedSize<'a> {
    name: &'a str,
    size: usize,
    offsets: Option<&'a [usize]>,
    /// The name of the input that bound it.
    input: &'a str,
}

/// A symbol or level that was defined during the run.
#[derive(Clone)]
struct DefinedSize {
    size: usize,
    /// Empty for a symbol.
    offsets: Vec<usize>,
}

/// The length of the longest sequence that these offsets describe.
pub(crate) fn longest_length(offsets: &[usize]) -> usize {
    offsets.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
}

impl<'a> Bindings<'a> {
    /// Checks each feed against its declared type, and binds the sizes that the type names.
    pub(crate) fn new(graph: &'a Graph, feeds: &[Feed<'a>]) -> Result<Self> {
        Self::with_any_float(graph, feeds, false)
    }

    /// Like [`new`](Self::new). With `any_float`, a feed of one float dtype may stand for another.
    pub(crate) fn with_any_float(graph: &'a Graph, feeds: &[Feed<'a>], any_float: bool) -> Result<Self> {
        let mut bindings = Self::default();
        for &Feed { position, tensor } in feeds {
            let Declared { name, ty, origin, .. } = Declared::at(graph, position);
            bindings.bind_feed(name, ty, tensor, any_float).map_err(|error| {
                let error = error.context(format_args!("the feed for `{name}`")).at(origin);
                error.note(format!("declared  {ty}")).note(format!("fed       {}", tensor.describe()))
            })?;
        }
        Ok(bindings)
    }

    fn bind_feed(&mut self, input: &'a str, ty: &'a Type, tensor: &'a Tensor, any_float: bool) -> Result<()> {
        ensure!(dtype_fits(ty, tensor, any_float), Feed, "has the wrong dtype");
        ensure!(ty.rank() == tensor.shape().len(), Feed, "has the wrong number of axes");
        let declared = std::iter::successors(ty.shape().first(), |dim| dim.parent()).skip(1).count();
        let given = tensor.offsets().len();
        if declared != given {
            let error = error!(Feed, "has {given} sequence levels instead of {declared}");
            return Err(if given < declared { error.hint("add one with `Tensor::with_lengths`") } else { error });
        }
        for (axis, (dim, &size)) in ty.shape().iter().zip(tensor.shape()).enumerate() {
            self.bind_axis(input, dim, size, if axis == 0 { tensor.offsets() } else { &[] })?;
        }
        Ok(())
    }

    /// Binds an axis. `levels` has the offsets of each of its levels, outermost first.
    fn bind_axis(&mut self, input: &'a str, dim: &'a Dim, size: usize, levels: &'a [Vec<usize>]) -> Result<()> {
        let (name, offsets) = match (dim.atom(), levels.split_last()) {
            (Some(Atom::Level { parent, name }), Some((offsets, outer))) => {
                self.bind_axis(input, parent, offsets.len() - 1, outer)?;
                (name, Some(offsets.as_slice()))
            }
            (Some(Atom::Symbol(name)), _) => (name, None),
            _ => {
                ensure!(dim.fixed() == Some(size), Feed, "has size {size} where {dim} is declared");
                return Ok(());
            }
        };
        let mut all = self.fed.iter_mut().flatten().chain(&mut self.more_fed);
        let Some(known) = all.find(|known| known.name == &**name) else {
            let new = FedSize { name, size, offsets, input };
            match self.fed.iter_mut().find(|slot| slot.is_none()) {
                Some(slot) => *slot = Some(new),
                None => self.more_fed.push(new),
            }
            return Ok(());
        };
        let FedSize { input: other, size: expected, .. } = *known;
        ensure!(size == expected, Feed, "has {name} = {size}, but `{other}` has {name} = {expected}");
        let agree = offsets.zip(known.offsets).is_none_or(|(a, b)| a == b);
        ensure!(agree, Feed, "has other sequence lengths for `{name}` than `{other}` has");
        known.offsets = known.offsets.or(offsets);
        Ok(())
    }

    /// Gives a symbol its value.
    pub(crate) fn define_symbol(&mut self, name: Arc<str>, size: usize) {
        self.defined.insert(name, DefinedSize { size, offsets: Vec::new() });
    }

    /// Records the number of rounds that a `while` has run.
    pub(crate) fn define_count(&mut self, dim: &Dim, count: usize) {
        self.define_symbol(name_of(dim), count);
    }

    /// Records the symbol or level that a sizing op has defined, which is the first axis of its `result`.
    pub(crate) fn define_from_rows(&mut self, dim: &Dim, result: &Tensor) {
        let offsets = result.offsets().first().cloned().unwrap_or_default();
        self.defined.insert(name_of(dim), DefinedSize { size: result.shape()[0], offsets });
    }

    /// Sets the greatest length of a level, in place of the one that its offsets give.
    pub(crate) fn override_longest(&mut self, level: &Arc<str>, length: usize) {
        self.longest_overrides.retain(|(known, _)| known != level);
        self.longest_overrides.push((level.clone(), length));
    }

    fn find_fed(&self, name: &str) -> &FedSize<'a> {
        let mut all = self.fed.iter().flatten().chain(&self.more_fed);
        all.find(|known| known.name == name).expect("a pruned program has feeds for all its sizes")
    }

    /// The value of a symbol, or the total length of a level.
    pub(crate) fn named_size(&self, name: &str) -> usize {
        self.defined.get(name).map_or_else(|| self.find_fed(name).size, |defined| defined.size)
    }

    /// The offsets of a level.
    pub(crate) fn named_offsets(&self, name: &str) -> &[usize] {
        let defined = self.defined.get(name).map(|defined| defined.offsets.as_slice());
        defined.or_else(|| self.find_fed(name).offsets).expect("a pruned program has feeds for all its levels")
    }

    /// The greatest length in a level.
    pub(crate) fn named_longest(&self, name: &str) -> usize {
        let overridden = self.longest_overrides.iter().find(|(known, _)| **known == *name);
        overridden.map_or_else(|| longest_length(self.named_offsets(name)), |&(_, length)| length)
    }

    /// The value of a size outside any scan.
    pub(crate) fn size(&self, dim: &Dim) -> usize {
        dim.evaluate(&mut |atom| match atom {
            Atom::Symbol(name) | Atom::Level { name, .. } => self.named_size(name),
            Atom::Longest(level) => self.named_longest(level.level_name().expect("only levels have lengths")),
            Atom::Active | Atom::Apply(..) => unreachable!("{atom} is not fed"),
        })
    }

    /// The offsets of a level outside any scan.
    pub(crate) fn offsets(&self, level: &Dim) -> &[usize] {
        self.named_offsets(level.level_name().expect("only levels have offsets"))
    }

    /// The offsets of each level of a tensor of type `ty`, outermost first.
    pub(crate) fn levels(&self, ty: &Type) -> Vec<Vec<usize>> {
        let inner_first = std::iter::successors(ty.shape().first(), |dim| dim.parent()).filter(|dim| dim.is_ragged());
        let mut levels: Vec<_> = inner_first.map(|level| self.offsets(level).to_vec()).collect();
        levels.reverse();
        levels
    }
}

fn name_of(dim: &Dim) -> Arc<str> {
    dim.atom().and_then(Atom::name).expect("a host op defines a symbol or a level").clone()
}
