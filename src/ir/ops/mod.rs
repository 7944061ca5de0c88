//! The primitive ops. Each states its type rule, its [`Description`] and its gradient, and knows nothing of kernels.
//!
//! To add one, implement [`OpDef`] for a struct and list that in `all_ops!` below. The compiler then asks for the rest.

mod annotation;
mod attention;
mod bitcast;
mod cache;
mod collective;
mod control;
mod ctc;
mod custom;
mod description;
mod elementwise;
mod fourier;
mod fused;
mod im2col;
mod index;
mod loops;
mod matmul;
mod movement;
mod nan;
mod narrow;
mod normalize;
mod order;
mod random;
mod reduce;
mod requirement;
mod rowwise;
mod scan;
mod segment;
mod sizing;
mod source;
mod suppression;
mod take;
mod window;

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

pub(crate) use self::annotation::{Barrier, CustomGradient, Recompute};
pub(crate) use self::attention::{Attention, AttentionGrad, CompiledForm};
pub(crate) use self::bitcast::BitCast;
pub(crate) use self::cache::{CacheAppend, CachedAttention};
pub(crate) use self::collective::{Collective, Merge};
pub(crate) use self::control::{Control, Rounds, While};
pub(crate) use self::ctc::Ctc;
pub(crate) use self::custom::Custom;
pub(crate) use self::description::{Description, Failure, Halves, Splitting, has_fast_kernels};
pub(crate) use self::elementwise::{Binary, Cast, Compare, Select, StopGradient, Unary};
pub(crate) use self::fourier::Fourier;
pub(crate) use self::fused::{Fused, Reading, Rowwise};
pub(crate) use self::im2col::{Col2im, Convolve, ConvolveTransposed, Depthwise, Im2col};
pub(crate) use self::index::{Gather, GatherAlong, OneHot, Scatter, ScatterAdd, checked_index};
pub(crate) use self::loops::{Loop, LoopKind, Role, Yield};
pub(crate) use self::matmul::{MatMul, Pack, RightLayout};
pub(crate) use self::movement::{Broadcast, Concat, Conform, Reshape, Slice, SumTo, Transpose};
pub(crate) use self::nan::NanCheck;
#[cfg(feature = "formats")]
pub(crate) use self::narrow::encoding_name;
pub(crate) use self::narrow::{DecodeRows, Dequantize, ENCODINGS, EncodeRows, PackNarrow};
pub(crate) use self::normalize::{Normalize, Orthonormalize, Softmax};
pub(crate) use self::order::{ArgSort, TopK};
pub(crate) use self::random::{Distribution, Random};
pub(crate) use self::reduce::{ArgMax, Cumulative, Reduce, Reduction};
pub(crate) use self::requirement::{Relation, Requirement};
pub(crate) use self::rowwise::Items;
pub(crate) use self::scan::{Scan, Span};
pub(crate) use self::segment::{Pooling, SegmentExpand, SegmentMask, SegmentReduce};
pub(crate) use self::sizing::{Measure, Sizing};
pub(crate) use self::source::{Constant, Fill, Iota, Lengths, Omitted, Size, Training};
pub(crate) use self::suppression::Suppression;
pub(crate) use self::take::{Spread, Take};
pub(crate) use self::window::{Conv, Factor, Unpool, WindowAxis, WindowPool};
use super::{Atom, Block, Dim, Guard, Type, Var, Vars};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::origin::Origin;

pub(crate) type Types = SmallVec<[Type; 1]>;

/// What every op says about itself.
pub(crate) trait OpDef {
    /// Its name in the IR's text.
    fn name(&self) -> &'static str;

    /// What the text form shows after the operands, beyond what the result types say.
    fn attributes(&self) -> String {
        String::new()
    }

    /// The facts that passes and the executor rely on.
    fn describe(&self) -> Description;

    /// The types of its results, or an error if it cannot take operands of these types.
    fn infer(&self, operands: &[&Type]) -> Result<Types>;

    /// What a run must check because the types cannot show it. The operands passed `infer`.
    fn requirements(&self, _operands: &[&Type]) -> Vec<Requirement> {
        Vec::new()
    }

    /// The sequence levels whose offsets its kernel is given. Each inner list has the levels of one ragged axis,
    /// outermost first.
    fn sequence_levels(&self, _operands: &[&Type]) -> Vec<Vec<Dim>> {
        Vec::new()
    }

    /// Its results in terms of other ops, for an op that exists only for speed. The definition gives its meaning, its
    /// exported form, the dtypes that it has no kernel for, and the gradients that it has no rule for.
    fn definition<'g>(&self, _operands: &[Var<'g>]) -> Option<Vars<'g>> {
        None
    }

    /// The gradient with respect to each operand, as far as it is `asked` for.
    fn vjps<'g>(&self, cx: &Vjp<'_, 'g>, asked: &[bool]) -> Vec<Grad<'g>> {
        (0..asked.len()).map(|operand| if asked[operand] { self.vjp(cx, operand) } else { Grad::Zero }).collect()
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

    /// The gradient of each result, with zeros for those that have none.
    pub(crate) fn grads_or_zeros(&self) -> Vars<'g> {
        let or_zeros = |(grad, result): (&Option<Var<'g>>, &Var<'g>)| grad.unwrap_or_else(|| result.fill_like(0.0));
        self.grads.iter().zip(self.results).map(or_zeros).collect_dyn()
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

impl<'g> Grad<'g> {
    /// The value of a whole gradient, or of a part.
    pub(crate) fn value(&self) -> Option<Var<'g>> {
        if let Grad::Whole(value) | Grad::Part { value, .. } = self { Some(*value) } else { None }
    }
}

impl<'g> From<Var<'g>> for Grad<'g> {
    fn from(value: Var<'g>) -> Self {
        Grad::Whole(value)
    }
}

/// The last `count` levels of an axis, outermost first.
fn innermost_levels(rows: &Dim, count: usize) -> Vec<Dim> {
    let levels = rows.levels();
    levels[levels.len() - count..].iter().copied().cloned().collect()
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

/// Defines the enum [`Op`].
macro_rules! define_op {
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

/// Hands the list of all ops to another macro. The `shared` ones have a body, and are held in an `Arc`.
macro_rules! all_ops {
    ($then:ident) => {
        $then! {
            Constant, Omitted, Fill, Size, Lengths, Iota, Training, Random, Sizing,
            Unary, Binary, Compare, Select, Cast, BitCast, StopGradient, NanCheck, Recompute, Barrier,
            Reshape, Conform, Broadcast, SumTo, Transpose, Slice, Concat,
            Gather, GatherAlong, ScatterAdd, Scatter, OneHot, Take, Spread, ArgSort, TopK, Suppression,
            Reduce, ArgMax, Cumulative, Softmax, Normalize, Orthonormalize, Fourier,
            MatMul, Pack, Dequantize, PackNarrow, DecodeRows, EncodeRows, Attention, AttentionGrad,
            CacheAppend, CachedAttention,
            Conv, WindowPool, Unpool, Im2col, Col2im, Convolve, ConvolveTransposed, Depthwise,
            SegmentReduce, SegmentMask, SegmentExpand, Ctc,
            Custom, Collective;
            shared Scan, While, Fused, CustomGradient
        }
    };
}

pub(crate) use all_ops;

all_ops!(define_op);

/// The ops whose attributes have a list of sizes, as a pattern that binds it.
macro_rules! with_sizes {
    ($sizes:ident) => {
        Op::Reshape(Reshape { shape: $sizes })
            | Op::Conform(Conform { shape: $sizes, .. })
            | Op::Broadcast(Broadcast { shape: $sizes })
            | Op::SumTo(SumTo { shape: $sizes })
            | Op::Spread(Spread { shape: $sizes, .. })
            | Op::Col2im(Col2im { shape: $sizes, .. })
            | Op::ConvolveTransposed(ConvolveTransposed { col2im: Col2im { shape: $sizes, .. }, .. })
            | Op::Conv(Conv { spatial: $sizes, .. })
            | Op::Depthwise(Depthwise(Conv { spatial: $sizes, .. }))
    };
}

/// The ops whose attributes have one size, as a pattern that binds it.
macro_rules! with_size {
    ($size:ident) => {
        Op::Size(Size { dim: $size, .. })
            | Op::Lengths(Lengths { level: $size, .. })
            | Op::Iota(Iota { size: $size, .. })
            | Op::Sizing(Sizing { size: $size, .. })
            | Op::ScatterAdd(ScatterAdd { rows: $size })
            | Op::TopK(TopK { count: $size, .. })
            | Op::Suppression(Suppression { count: $size })
            | Op::OneHot(OneHot { classes: $size })
            | Op::CachedAttention(CachedAttention { keys: $size, .. })
            | Op::SegmentExpand(SegmentExpand { level: $size })
    };
}

/// The ops whose attributes have no size, as a pattern. They are listed so that a new op must be put in a group.
macro_rules! without_sizes {
    () => {
        Op::Constant(_)
            | Op::Training(_)
            | Op::Unary(_)
            | Op::Binary(_)
            | Op::Compare(_)
            | Op::Select(_)
            | Op::Cast(_)
            | Op::BitCast(_)
            | Op::StopGradient(_)
            | Op::NanCheck(_)
            | Op::Transpose(_)
            | Op::Concat(_)
            | Op::Gather(_)
            | Op::GatherAlong(_)
            | Op::Scatter(_)
            | Op::Take(_)
            | Op::ArgSort(_)
            | Op::Reduce(_)
            | Op::ArgMax(_)
            | Op::Cumulative(_)
            | Op::Softmax(_)
            | Op::Normalize(_)
            | Op::Orthonormalize(_)
            | Op::Fourier(_)
            | Op::MatMul(_)
            | Op::Pack(_)
            | Op::Dequantize(_)
            | Op::PackNarrow(_)
            | Op::DecodeRows(_)
            | Op::EncodeRows(_)
            | Op::Attention(_)
            | Op::AttentionGrad(_)
            | Op::CacheAppend(_)
            | Op::WindowPool(_)
            | Op::Unpool(_)
            | Op::Im2col(_)
            | Op::Convolve(_)
            | Op::SegmentReduce(_)
            | Op::SegmentMask(_)
            | Op::Omitted(_)
            | Op::Recompute(_)
            | Op::Barrier(_)
            | Op::Ctc(_)
            | Op::Custom(_)
            | Op::CustomGradient(_)
            | Op::Collective(_)
            | Op::Fused(_)
    };
}

impl Block {
    /// The worst way in which any of its nodes can fail.
    fn failure(&self) -> Failure {
        self.nodes.iter().map(|node| node.op.describe().failure).max().unwrap_or(Failure::Never)
    }
}

impl Op {
    pub(crate) fn describe(&self) -> Description {
        self.def().describe()
    }

    pub(crate) fn name(&self) -> &'static str {
        self.def().name()
    }

    /// Its name in the IR's text, where a prefix keeps the names of users' ops apart from ours.
    pub(crate) fn printed_name(&self) -> Cow<'static, str> {
        if let Op::Custom(_) = self { [Custom::PREFIX, self.name()].concat().into() } else { self.name().into() }
    }

    pub(crate) fn body(&self) -> Option<&Block> {
        match self {
            Op::Scan(scan) => Some(&scan.body),
            Op::While(looped) => Some(&looped.body),
            Op::Fused(fused) => Some(&fused.body),
            Op::CustomGradient(custom) => Some(&custom.body),
            _ => None,
        }
    }

    pub(crate) fn body_mut(&mut self) -> Option<&mut Block> {
        match self {
            Op::Scan(scan) => Some(&mut Arc::make_mut(scan).body),
            Op::While(looped) => Some(&mut Arc::make_mut(looped).body),
            Op::Fused(fused) => Some(&mut Arc::make_mut(fused).body),
            Op::CustomGradient(custom) => Some(&mut Arc::make_mut(custom).body),
            _ => None,
        }
    }

    /// Its [definition](OpDef::definition) as a function of operands of these types.
    pub(crate) fn definition(&self, operands: &[&Type], origin: &Origin) -> Option<Block> {
        let block = Guard::function(operands.iter().copied(), false, |g, params| {
            g.at(origin, || self.def().definition(params)).unwrap_or_default().to_vec()
        });
        block.ok().filter(|block| !block.results.is_empty())
    }

    /// If it is a matmul or an im2col convolution: its layout, and its rows, depth and columns for these operands.
    pub(crate) fn as_matmul(&self, operands: &[&Type]) -> Option<(MatMul, [Dim; 3])> {
        let (layout, left) = match self {
            Op::MatMul(layout) => (*layout, operands[0].clone()),
            Op::Convolve(convolve) => (convolve.matmul, convolve.left(operands[0], operands[1]).ok()?),
            _ => return None,
        };
        let [[rows, depth], [_, cols]] = layout.shapes(&left, operands[1]);
        Some((layout, [rows, depth, cols]))
    }

    pub(crate) fn is_matmul(&self) -> bool {
        matches!(self, Op::MatMul(_) | Op::Convolve(_))
    }

    /// Whether it is a matmul or convolution that may round its operands to `bf16`.
    pub(crate) fn allows_bf16(&self) -> bool {
        matches!(self, Op::MatMul(MatMul { allows_bf16: true, .. }) | Op::Conv(Conv { allows_bf16: true, .. }))
    }

    /// This op, allowed to round its operands to `bf16` or not, if it is a matmul or convolution.
    pub(crate) fn allowing_bf16(&self, allows_bf16: bool) -> Op {
        match self {
            Op::MatMul(matmul) => MatMul { allows_bf16, ..*matmul }.into(),
            Op::Conv(conv) => Conv { allows_bf16, ..conv.clone() }.into(),
            other => other.clone(),
        }
    }

    /// How the operands and results of a loop cross the edge of its body.
    pub(crate) fn ports(&self) -> Option<(&[Role], &[Yield])> {
        match self {
            Op::Scan(scan) => Some((&scan.roles, &scan.yields)),
            Op::While(looped) => Some((&looped.roles, &looped.yields)),
            _ => None,
        }
    }

    /// Whether it is a *host op*, which the caller's thread runs between plans. After one, a run may know more
    /// sizes, take another branch, or have values from other replicas.
    pub(crate) fn is_host_op(&self) -> bool {
        matches!(self, Op::Sizing(_) | Op::While(_) | Op::Collective(_))
    }

    /// The size that it defines. Nodes that mention that depend on this one, even with no operand.
    pub(crate) fn defines(&self) -> Option<&Dim> {
        match self {
            Op::Sizing(sizing) => Some(&sizing.size),
            Op::While(looped) if looped.span.is_data_dependent() => Some(&looped.span.count),
            _ => None,
        }
    }

    pub(crate) fn result_count(&self) -> usize {
        self.describe().results
    }

    /// The sizes among the attributes, in the terms of the enclosing block.
    pub(crate) fn dims(&self) -> &[Dim] {
        use std::slice::from_ref;
        match self {
            Op::Fill(Fill { ty, .. }) | Op::Random(Random { each: ty, .. }) => ty.shape(),
            with_sizes!(sizes) => sizes,
            with_size!(size) => from_ref(size),
            Op::Slice(slice) => &slice.bounds,
            Op::Scan(scan) => from_ref(&scan.span.level),
            Op::While(looped) => from_ref(&looped.span.count),
            without_sizes!() => &[],
        }
    }

    /// Whether `test` holds for any atom of its sizes, or of those of the nodes in its body.
    pub(crate) fn any_atom(&self, test: &mut dyn FnMut(&Atom) -> bool) -> bool {
        self.dims().iter().any(|dim| dim.any_atom(test))
            || self.body().is_some_and(|body| body.nodes.iter().any(|node| node.op.any_atom(test)))
    }

    /// This op with `map` applied to each of its [`dims`](Self::dims).
    pub(crate) fn map_dims(&self, map: impl Fn(&Dim) -> Dim) -> Op {
        let mut op = self.clone();
        match &mut op {
            Op::Fill(Fill { ty, .. }) | Op::Random(Random { each: ty, .. }) => {
                *ty = ty.with_shape(ty.shape().iter().map(map));
            }
            with_sizes!(sizes) => *sizes = sizes.iter().map(map).collect(),
            with_size!(size) => *size = map(size),
            Op::Slice(slice) => slice.bounds = slice.bounds.each_ref().map(map),
            Op::Scan(scan) => Arc::make_mut(scan).span.level = map(&scan.span.level),
            Op::While(looped) => Arc::make_mut(looped).span.count = map(&looped.span.count),
            without_sizes!() => {}
        }
        op
    }
}
