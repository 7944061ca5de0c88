//! The primitive ops. Each states its type rule and its gradient, and knows nothing of kernels.

mod elementwise;
mod fused;
mod index;
mod matmul;
mod movement;
mod normalize;
mod reduce;
mod scan;
mod segment;
mod source;

use std::sync::Arc;

use smallvec::SmallVec;

pub(crate) use self::elementwise::{Binary, Cast, Compare, Select, StopGradient, Unary};
pub(crate) use self::fused::{Fused, Reading, Rowwise};
pub(crate) use self::index::{Gather, OneHot, ScatterAdd, checked_index};
pub(crate) use self::matmul::{MatMul, Pack, RightLayout};
pub(crate) use self::movement::{Broadcast, Concat, Conform, Reshape, Slice, SumTo, Transpose};
pub(crate) use self::normalize::{Normalize, Orthonormalize, Softmax};
pub(crate) use self::reduce::{ArgMax, Reduce, Reduction};
pub(crate) use self::scan::{Role, Scan, Span, Yield};
pub(crate) use self::segment::{Pooling, SegmentExpand, SegmentMask, SegmentReduce};
pub(crate) use self::source::{Constant, Distribution, Fill, Lengths, Random, Size};
use super::{Block, Dim, Type, Var};
use crate::error::{Error, Result, ensure, error};

pub(crate) type Types = SmallVec<[Type; 1]>;

/// What every op says about itself.
pub(crate) trait OpDef {
    fn name(&self) -> &'static str;

    /// What the text form shows after the operands, beyond what the result types say.
    fn attributes(&self) -> String {
        String::new()
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types>;

    /// What a run must check because the types cannot show it. The operands passed `infer`.
    fn requirements(&self, _operands: &[&Type]) -> Vec<Requirement> {
        Vec::new()
    }

    /// Whether a row of a result can depend on other rows of an operand, even though the types
    /// keep the row axis. Ops that drop or move that axis need not say so.
    fn mixes_rows(&self, _operands: &[&Type]) -> bool {
        false
    }

    /// The gradient with respect to one float operand.
    fn vjp<'g>(&self, _cx: &Vjp<'_, 'g>, _operand: usize) -> Grad<'g> {
        Grad::NoRule
    }
}

/// A node as its gradient rule sees it.
pub(crate) struct Vjp<'a, 'g> {
    pub(crate) operands: &'a [Var<'g>],
    pub(crate) results: &'a [Var<'g>],
    /// The gradient of each result. At least one is present.
    pub(crate) grads: &'a [Option<Var<'g>>],
}

impl<'g> Vjp<'_, 'g> {
    /// The first operand, the only result, and that result's gradient.
    fn parts(&self) -> (Var<'g>, Var<'g>, Var<'g>) {
        (self.operands[0], self.results[0], self.grads[0].expect("the only result has a gradient"))
    }
}

/// What a gradient rule gives.
#[derive(Clone)]
pub(crate) enum Grad<'g> {
    Whole(Var<'g>),
    /// Zero, but for a range of one axis. Adjacent parts are joined rather than added.
    Part {
        axis: usize,
        start: Dim,
        value: Var<'g>,
    },
    Zero,
    NoRule,
}

impl<'g> From<Var<'g>> for Grad<'g> {
    fn from(value: Var<'g>) -> Self {
        Grad::Whole(value)
    }
}

/// A relation between two sizes that a run must check.
#[derive(Clone, Debug)]
pub(crate) struct Requirement {
    pub(crate) relation: Relation,
    pub(crate) sizes: [Dim; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Relation {
    Equal,
    /// Both are levels, with the same offsets.
    SameLengths,
    /// The first is 1 or equals the second.
    Stretches,
    AtMost,
    /// The two are what a size adds and what it takes away, which must be no more.
    Covers,
}

impl Requirement {
    /// The requirement, unless it holds in every run.
    fn unless_evident(relation: Relation, a: &Dim, b: &Dim) -> Option<Self> {
        let evident = a == b
            || match relation {
                Relation::Equal | Relation::SameLengths | Relation::Covers => false,
                Relation::Stretches => a.is_one(),
                Relation::AtMost => (b.clone() - a).terms().iter().all(|term| term.coefficient >= 0),
            };
        (!evident).then(|| Self { relation, sizes: [a.clone(), b.clone()] })
    }

    /// That a size is not negative, unless it cannot be.
    pub(crate) fn not_negative(size: &Dim) -> Option<Self> {
        let taken = size.negative_part()?;
        Some(Self { relation: Relation::Covers, sizes: [size.clone() + &taken, taken] })
    }

    /// Checks the requirement, given the two sizes and a way to get the two levels' offsets.
    pub(crate) fn check<'a>(&self, [a, b]: [usize; 2], offsets: impl Fn(usize) -> &'a [usize]) -> Result<()> {
        let show = |side: usize, size: usize| match &self.sizes[side] {
            dim if dim.fixed().is_some() => size.to_string(),
            dim => format!("{dim} = {size}"),
        };
        let (left, right) = (|| show(0, a), || show(1, b));
        let failure: Error = match self.relation {
            Relation::Equal if a != b => error!(Run, "sizes {} and {} differ", left(), right()),
            Relation::SameLengths if offsets(0) != offsets(1) => {
                let [a, b] = &self.sizes;
                error!(Run, "{a} and {b} have different sequence lengths")
            }
            Relation::Stretches if a != 1 && a != b => {
                error!(Run, "cannot stretch size {} to {}", left(), right())
            }
            Relation::AtMost if a > b => {
                error!(Run, "needs a size of {}, but has {}", left(), right())
            }
            Relation::Covers if a < b => error!(Run, "a size is negative, since {} is less than {}", left(), right()),
            _ => return Ok(()),
        };
        Err(failure)
    }
}

/// The operands as an array, or an error if there are not `N`.
fn exactly<'a, const N: usize>(operands: &[&'a Type]) -> Result<[&'a Type; N]> {
    operands.try_into().map_err(|_| error!(Type, "takes {N} operands, not {}", operands.len()))
}

fn require_same_dtype(a: &Type, b: &Type) -> Result<()> {
    if a.dtype() == b.dtype() {
        return Ok(());
    }
    let error = error!(Type, "dtypes {} and {} differ", a.dtype(), b.dtype());
    Err(error.hint("there is no implicit conversion; use `cast`"))
}

fn require_same_shape(a: &Type, b: &Type) -> Result<()> {
    ensure!(a.shape() == b.shape(), Type, "shapes {:?} and {:?} differ", a.shape(), b.shape());
    Ok(())
}

macro_rules! ops {
    ($($op:ident),+; shared $($shared:ident),+) => {
        /// A primitive op with its attributes.
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Op {
            $($op($op),)+
            $($shared(Arc<$shared>),)+
        }

        impl Op {
            pub(crate) fn def(&self) -> &dyn OpDef {
                match self {
                    $(Op::$op(op) => op,)+
                    $(Op::$shared(op) => &**op,)+
                }
            }
        }

        $(impl From<$op> for Op {
            fn from(op: $op) -> Op {
                Op::$op(op)
            }
        })+

        $(impl From<$shared> for Op {
            fn from(op: $shared) -> Op {
                Op::$shared(Arc::new(op))
            }
        })+
    };
}

ops! {
    Constant, Fill, Size, Lengths, Random,
    Unary, Binary, Compare, Select, Cast, StopGradient,
    Reshape, Conform, Broadcast, SumTo, Transpose, Slice, Concat,
    Gather, ScatterAdd, OneHot,
    Reduce, ArgMax, Softmax, Normalize, Orthonormalize,
    MatMul, Pack,
    SegmentReduce, SegmentMask, SegmentExpand;
    shared Scan, Fused
}

impl Op {
    pub(crate) fn name(&self) -> &'static str {
        self.def().name()
    }

    pub(crate) fn body(&self) -> Option<&Block> {
        match self {
            Op::Scan(scan) => Some(&scan.body),
            Op::Fused(fused) => Some(&fused.body),
            _ => None,
        }
    }

    /// Whether some values of its operands, as opposed to their sizes, would fail the run.
    pub(crate) fn checks_values(&self) -> bool {
        matches!(self, Op::Gather(_) | Op::ScatterAdd(_) | Op::OneHot(_))
            || self.body().is_some_and(|body| body.nodes.iter().any(|node| node.op.checks_values()))
    }

    pub(crate) fn result_count(&self) -> usize {
        let own = if matches!(self, Op::Normalize(_)) { 2 } else { 1 };
        self.body().map_or(own, |body| body.results.len())
    }

    /// The sizes among the attributes, in the terms of the enclosing block.
    pub(crate) fn dims(&self) -> &[Dim] {
        use std::slice::from_ref;
        match self {
            Op::Fill(Fill { ty, .. }) | Op::Random(Random { ty, .. }) => ty.shape(),
            Op::Reshape(Reshape { shape })
            | Op::Conform(Conform { shape, .. })
            | Op::Broadcast(Broadcast { shape })
            | Op::SumTo(SumTo { shape }) => shape,
            Op::Size(Size { dim, .. })
            | Op::Lengths(Lengths { level: dim, .. })
            | Op::ScatterAdd(ScatterAdd { rows: dim })
            | Op::OneHot(OneHot { classes: dim })
            | Op::SegmentExpand(SegmentExpand { level: dim }) => from_ref(dim),
            Op::Slice(slice) => &slice.bounds,
            Op::Scan(scan) => from_ref(&scan.span.level),
            _ => &[],
        }
    }

    /// This op with `map` applied to each of its [`dims`](Self::dims).
    pub(crate) fn map_dims(&self, map: impl Fn(&Dim) -> Dim) -> Op {
        let mut op = self.clone();
        match &mut op {
            Op::Fill(Fill { ty, .. }) | Op::Random(Random { ty, .. }) => {
                *ty = ty.with_shape(ty.shape().iter().map(map));
            }
            Op::Reshape(Reshape { shape })
            | Op::Conform(Conform { shape, .. })
            | Op::Broadcast(Broadcast { shape })
            | Op::SumTo(SumTo { shape }) => *shape = shape.iter().map(map).collect(),
            Op::Size(Size { dim, .. })
            | Op::Lengths(Lengths { level: dim, .. })
            | Op::ScatterAdd(ScatterAdd { rows: dim })
            | Op::OneHot(OneHot { classes: dim })
            | Op::SegmentExpand(SegmentExpand { level: dim }) => *dim = map(dim),
            Op::Slice(slice) => slice.bounds = slice.bounds.each_ref().map(map),
            Op::Scan(scan) => Arc::make_mut(scan).span.level = map(&scan.span.level),
            _ => debug_assert!(self.dims().is_empty()),
        }
        op
    }
}
