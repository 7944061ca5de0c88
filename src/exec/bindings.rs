//! The sizes and offsets that a run's feeds, and its turns, give to symbols and levels.

use std::borrow::Cow;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Ranks;
use super::request::{Feeds, declaration};
use crate::error::{Result, ensure};
use crate::ir::ops::Requirement;
use crate::ir::{Atom, Block, Dim, Graph, Node, Op, Type};
use crate::origin::Origin;
use crate::passes::GlobalSize;
use crate::tensor::Tensor;

#[derive(Clone, Default)]
pub(super) struct Bindings<'a> {
    /// There are few, so a list beats a map.
    entries: Vec<Binding<'a>>,
    /// The sizes that turns have defined, with their offsets if they are levels.
    learnt: FxHashMap<Arc<str>, (usize, Vec<usize>)>,
    /// On a replica, the greatest length that any has in each sharded level.
    longest: Vec<(Arc<str>, usize)>,
}

#[derive(Clone)]
struct Binding<'a> {
    name: &'a str,
    size: usize,
    offsets: Option<&'a [usize]>,
    /// The input that gave it.
    input: &'a str,
}

pub(super) fn dtype_fits(ty: &Type, tensor: &Tensor, any_float: bool) -> bool {
    ty.dtype() == tensor.dtype() || (any_float && ty.dtype().is_float() && tensor.dtype().is_float())
}

/// The greatest length that these offsets give.
pub(super) fn longest(offsets: &[usize]) -> usize {
    offsets.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
}

impl<'a> Bindings<'a> {
    pub(super) fn new(graph: &'a Graph, feeds: &Feeds<'a>, any_float: bool) -> Result<Self> {
        let mut bindings = Self::default();
        for &(position, tensor) in feeds {
            let (name, ty, declared) = declaration(graph, position);
            bindings.bind_feed(name, ty, tensor, any_float).map_err(|error| {
                let error = error.context(format_args!("the feed for `{name}`")).at(declared.origin);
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
            let error = crate::error::error!(Feed, "has {given} sequence levels instead of {declared}");
            return Err(if given < declared { error.hint("add one with `Tensor::with_lengths`") } else { error });
        }
        for (axis, (dim, &size)) in ty.shape().iter().zip(tensor.shape()).enumerate() {
            self.bind_axis(input, dim, size, if axis == 0 { tensor.offsets() } else { &[] })?;
        }
        Ok(())
    }

    /// Binds an axis that has as many levels as `levels`, outermost first.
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
        let Some(known) = self.entries.iter_mut().find(|known| known.name == &**name) else {
            self.entries.push(Binding { name, size, offsets, input });
            return Ok(());
        };
        let (other, expected) = (known.input, known.size);
        ensure!(size == expected, Feed, "has {name} = {size}, but `{other}` has {name} = {expected}");
        let agree = offsets.zip(known.offsets).is_none_or(|(a, b)| a == b);
        ensure!(agree, Feed, "has other sequence lengths for `{name}` than `{other}` has");
        known.offsets = known.offsets.or(offsets);
        Ok(())
    }

    /// Records the size that a turn has defined.
    pub(super) fn learn(&mut self, dim: &Dim, size: usize, offsets: Option<&Vec<usize>>) {
        let name = dim.atom().and_then(Atom::name).expect("a turn defines a symbol or a level");
        self.learnt.insert(name.clone(), (size, offsets.cloned().unwrap_or_default()));
    }

    /// Tells each replica what the others, on any rank, have of some symbols or levels. The flag marks a level.
    pub(super) fn tally(replicas: &mut [&mut Self], names: &[(&Arc<str>, bool)], ranks: Option<&Ranks>) -> Result<()> {
        let local = |&(name, is_level): &(&Arc<str>, bool)| {
            let lengths = replicas.iter().filter(|_| is_level).map(|replica| longest(replica.named_offsets(name)));
            let size = replicas.iter().map(|replica| replica.named_size(name)).fold(0, usize::saturating_add);
            [size as u64, lengths.max().unwrap_or(0) as u64]
        };
        let own: Vec<u64> = names.iter().flat_map(local).collect();
        let each = if let Some(ranks) = ranks { ranks.sizes(&own)? } else { vec![own] };
        for (index, &(name, is_level)) in names.iter().enumerate() {
            let total =
                |ranks: &[Vec<u64>]| ranks.iter().map(|own| own[2 * index] as usize).fold(0, usize::saturating_add);
            let (whole, mut before) = (total(&each), total(&each[..ranks.map_or(0, Ranks::rank)]));
            let most = each.iter().filter(|_| is_level).map(|own| own[2 * index + 1] as usize).max();
            let symbols = [GlobalSize::Total, GlobalSize::Offset].map(|tally| tally.symbol(name));
            for replica in &mut *replicas {
                replica.learnt.extend(symbols.iter().cloned().zip([whole, before].map(|size| (size, Vec::new()))));
                replica.longest.retain(|(known, _)| known != name);
                replica.longest.extend(most.map(|most| (name.clone(), most)));
                before = before.saturating_add(replica.named_size(name));
            }
        }
        Ok(())
    }

    /// The greatest length in a level, over all replicas.
    pub(super) fn named_longest(&self, name: &str) -> usize {
        let tallied = self.longest.iter().find(|(known, _)| **known == *name);
        tallied.map_or_else(|| longest(self.named_offsets(name)), |&(_, most)| most)
    }

    fn find(&self, name: &str) -> &Binding<'a> {
        self.entries.iter().find(|known| known.name == name).expect("a task has feeds for all its sizes")
    }

    /// The size of a symbol or level.
    pub(super) fn named_size(&self, name: &str) -> usize {
        self.learnt.get(name).map_or_else(|| self.find(name).size, |(size, _)| *size)
    }

    pub(super) fn named_offsets(&self, name: &str) -> &[usize] {
        let learnt = self.learnt.get(name).map(|(_, offsets)| offsets.as_slice());
        learnt.or_else(|| self.find(name).offsets).expect("a task has feeds for all its levels")
    }

    /// The value of a size that is not of a loop.
    pub(super) fn size(&self, dim: &Dim) -> usize {
        dim.evaluate(&mut |atom| match atom {
            Atom::Symbol(name) | Atom::Level { name, .. } => self.named_size(name),
            Atom::Longest(level) => self.named_longest(level.level_name().expect("only levels have lengths")),
            Atom::Active | Atom::Apply(..) => unreachable!("{atom} is not fed"),
        })
    }

    /// The offsets of a level that is not of a loop.
    pub(super) fn offsets(&self, level: &Dim) -> &[usize] {
        self.named_offsets(level.level_name().expect("only levels have offsets"))
    }

    /// The offsets that a fetched tensor of type `ty` has.
    pub(super) fn levels(&self, ty: &Type) -> Vec<Vec<usize>> {
        let levels = ty.shape().first().filter(|rows| rows.is_ragged()).map(Dim::levels).unwrap_or_default();
        levels.into_iter().map(|level| self.offsets(level).to_vec()).collect()
    }
}

/// A requirement of a node, with what its error needs.
#[derive(Clone, Debug)]
pub(super) struct Check {
    pub(super) requirement: Requirement,
    op: Cow<'static, str>,
    origin: Origin,
}

impl Check {
    pub(super) fn all_of(block: &Block, node: &Node) -> impl Iterator<Item = Check> + use<> {
        let op = if let Op::Conform(conform) = &node.op { conform.reason.clone() } else { node.op.name().into() };
        let (requirements, origin) = (node.op.def().requirements(&block.types_of(&node.operands)), node.origin);
        let sizes: Vec<_> = node.op.dims().iter().filter_map(Requirement::not_negative).collect();
        sizes.into_iter().chain(requirements).map(move |requirement| Check { requirement, op: op.clone(), origin })
    }

    pub(super) fn run<'a>(&self, size: impl Fn(&Dim) -> usize, offsets: impl Fn(&Dim) -> &'a [usize]) -> Result<()> {
        let dims = &self.requirement.sizes;
        self.run_on(dims.each_ref().map(size), |side| offsets(&dims[side]))
    }

    /// Like [`run`](Self::run), given the sizes and offsets of the two sides.
    pub(super) fn run_on<'a>(&self, sizes: [usize; 2], offsets: impl Fn(usize) -> &'a [usize]) -> Result<()> {
        self.requirement.check(sizes, offsets).map_err(|error| error.in_op(&self.op, self.origin))
    }
}
