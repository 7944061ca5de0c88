//! Ops that slide a window over the spatial axes of a batch: convolution and pooling.

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::matmul::ALLOWS_BF16;
use super::{Grad, OpDef, Reduction, Relation, Requirement, Types, Vjp, exactly, require_same_dtype};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::print::list;
use crate::ir::{Dim, Type};

/// How a window moves along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WindowAxis {
    /// How many elements it covers, each `dilation` after the last.
    pub(crate) size: usize,
    pub(crate) stride: usize,
    pub(crate) dilation: usize,
    /// The padding before and after the axis.
    pub(crate) padding: [usize; 2],
}

impl WindowAxis {
    pub(crate) const MAX_AXES: usize = 3;
    /// A window of one element, which changes nothing.
    pub(crate) const UNIT: WindowAxis = WindowAxis { size: 1, stride: 1, dilation: 1, padding: [0; 2] };

    /// How many elements the window spans, from its first tap to its last.
    pub(crate) fn extent(self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// How many positions the window takes along an axis of this size.
    pub(crate) fn positions(self, size: &Dim) -> Dim {
        (size.clone() + self.padding[0] + self.padding[1] + self.stride - self.extent()).quotient(self.stride)
    }

    /// Like [`positions`](Self::positions), for a known size.
    pub(crate) fn count(self, size: usize) -> usize {
        (size + self.padding[0] + self.padding[1] + self.stride).saturating_sub(self.extent()) / self.stride
    }

    /// The element under one of the window's taps at one of its positions, unless that is padding.
    pub(crate) fn element(self, position: usize, tap: usize, size: usize) -> Option<usize> {
        (position * self.stride + tap * self.dilation).checked_sub(self.padding[0]).filter(|&element| element < size)
    }

    pub(crate) fn check_all(window_axes: &[WindowAxis]) -> Result<()> {
        const LARGEST: usize = 1 << 20;

        let axes = window_axes.len();
        ensure!((1..=Self::MAX_AXES).contains(&axes), Type, "a window has 1 to {} axes, not {axes}", Self::MAX_AXES);
        for &WindowAxis { size, stride, dilation, padding } in window_axes {
            let valid = [size, stride, dilation].iter().all(|number| (1..=LARGEST).contains(number));
            ensure!(valid, Type, "the size, stride and dilation of a window must be 1 to {LARGEST}");
            ensure!(padding[0].max(padding[1]) <= LARGEST, Type, "the padding must be at most {LARGEST}");
        }
        Ok(())
    }
}

pub(super) fn describe(window_axes: &[WindowAxis]) -> String {
    let show = |name: &str, usual: &str, of: fn(&WindowAxis) -> String| {
        let shown = window_axes.iter().any(|window_axis| of(window_axis) != usual);
        shown.then(|| format!("{name}=[{}]", list(window_axes.iter().map(of))))
    };
    let parts = [
        show("window", "", |window_axis| window_axis.size.to_string()),
        show("stride", "1", |window_axis| window_axis.stride.to_string()),
        show("dilation", "1", |window_axis| window_axis.dilation.to_string()),
        show("padding", "0+0", |window_axis| format!("{}+{}", window_axis.padding[0], window_axis.padding[1])),
    ];
    parts.into_iter().flatten().collect_dyn::<Vec<_>>().join(" ")
}

/// The shape of a batch with each spatial axis, from `first` on, replaced by the number of the window's positions.
pub(super) fn windowed_shape(window_axes: &[WindowAxis], shape: &[Dim], first: usize) -> Result<Vec<Dim>> {
    WindowAxis::check_all(window_axes)?;
    let axes = window_axes.len();
    let fits = shape.len() == axes + 2 && (1..=2).contains(&first);
    ensure!(fits, Type, "expected a batch, channels and {axes} spatial axes, not {shape:?}");
    let mut shape = shape.to_vec();
    for (size, window_axis) in shape[first..].iter_mut().zip(window_axes) {
        let padded = size.clone() + window_axis.padding[0] + window_axis.padding[1];
        let extent = window_axis.extent();
        ensure!(
            padded.fixed().is_none_or(|padded| padded >= extent),
            Type,
            "a window of {extent} does not fit in {padded}"
        );
        *size = window_axis.positions(size);
    }
    Ok(shape)
}

/// What a run must check so that the window fits in each padded axis.
fn fit_requirements(window_axes: &[WindowAxis], spatial: &[Dim]) -> Vec<Requirement> {
    let requirement = |(window_axis, size): (&WindowAxis, &Dim)| {
        let padded = size.clone() + window_axis.padding[0] + window_axis.padding[1];
        Requirement::unless_evident(Relation::AtMost, &window_axis.extent().into(), &padded)
    };
    window_axes.iter().zip(spatial).filter_map(requirement).collect_dyn()
}

/// One of the three values that a convolution relates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Factor {
    /// `[batch, inputs, spatial...]`.
    Input,
    /// `[outputs, inputs / groups, window...]`.
    Weight,
    /// `[batch, outputs, positions...]`.
    Output,
}

impl Factor {
    const ALL: [Factor; 3] = [Factor::Input, Factor::Weight, Factor::Output];
}

/// The gradient of `sum(output * cross_correlate(input, weight))` with respect to one factor, from
/// the other two in order. That is a convolution, a transposed one, or the gradient of a weight.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Conv {
    pub(crate) gives: Factor,
    pub(crate) window_axes: Vec<WindowAxis>,
    pub(crate) groups: usize,
    /// The spatial sizes of the input.
    pub(crate) spatial: Vec<Dim>,
    /// As for a [matmul](super::MatMul::allows_bf16).
    pub(crate) allows_bf16: bool,
}

impl Conv {
    pub(crate) fn new(gives: Factor, window_axes: Vec<WindowAxis>, groups: usize, spatial: Vec<Dim>) -> Self {
        Self { gives, window_axes, groups, spatial, allows_bf16: false }
    }

    /// The input, weight and output, from the operands and the result.
    pub(crate) fn factors<T: Copy>(&self, operands: &[T], result: T) -> [T; 3] {
        let mut operands = operands.iter().copied();
        Factor::ALL.map(|factor| if factor == self.gives { result } else { operands.next().unwrap_or(result) })
    }
}

#[cfg(feature = "formats")]
impl Conv {
    /// How much longer each axis of its input is than an output of type `ty` needs, if that is fixed.
    pub(crate) fn output_padding(&self, ty: &Type) -> Option<Vec<usize>> {
        let spare = |((size, window_axis), positions): ((&Dim, &WindowAxis), &Dim)| {
            (size.clone() + window_axis.padding[0] + window_axis.padding[1]
                - window_axis.extent()
                - (positions.clone() - 1) * window_axis.stride)
                .fixed()
        };
        self.spatial.iter().zip(&self.window_axes).zip(&ty.shape()[2..]).map(spare).collect_dyn()
    }
}

impl OpDef for Conv {
    fn name(&self) -> &'static str {
        match self.gives {
            Factor::Input => "conv_transpose",
            Factor::Weight => "conv_weight",
            Factor::Output => "conv",
        }
    }

    fn attributes(&self) -> String {
        let groups = if self.groups == 1 { String::new() } else { format!(" groups={}", self.groups) };
        let precision = if self.allows_bf16 { format!(" {ALLOWS_BF16}") } else { String::new() };
        describe(&self.window_axes) + &groups + &precision
    }

    fn describe(&self) -> Description {
        // Only the batch can be divided, and a weight has no batch axis.
        let mixed = match self.gives {
            Factor::Input => vec![Mixed::InnerAxes, Mixed::Operand(0)],
            Factor::Weight => vec![Mixed::InnerAxes],
            Factor::Output => vec![Mixed::InnerAxes, Mixed::Operand(1)],
        };
        Description {
            axes: AxisFlow::mixes(mixed).and_reduces(Reduction::Sum),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [a, b] = exactly(operands)?;
        let groups = self.groups;
        require_same_dtype(a.require_float()?, b)?;
        let rank = self.window_axes.len() + 2;
        ensure!(a.rank() == rank && b.rank() == rank, Type, "a window of {} axes needs values of {rank}", rank - 2);
        let a = a.shape();
        let b = b.shape();
        let (batch, inputs, outputs) = match self.gives {
            Factor::Input => (&b[0], a[1].clone() * groups, &a[0]),
            Factor::Weight => (&a[0], a[1].clone(), &b[1]),
            Factor::Output => (&a[0], a[1].clone(), &b[0]),
        };
        let share = |channels: &Dim| {
            channels
                .divide(&groups.into())
                .ok_or_else(|| error!(Type, "cannot cut {channels} channels into {groups} groups"))
        };
        share(outputs)?;
        let input = [&[batch.clone(), inputs.clone()], &self.spatial[..]].concat();
        let sizes = self.window_axes.iter().map(|window_axis| window_axis.size.into());
        let weight: Vec<Dim> = [outputs.clone(), share(&inputs)?].into_iter().chain(sizes).collect_dyn();
        let mut output = windowed_shape(&self.window_axes, &input, 2)?;
        output[1] = outputs.clone();
        let expected = [&input[..], &weight, &output];
        let own = self.gives as usize;
        for (factor, (found, expected)) in
            Factor::ALL.iter().zip(self.factors(&[a, b], expected[own]).into_iter().zip(expected))
        {
            let factor = format!("{factor:?}").to_lowercase();
            ensure!(found == expected, Type, "the {factor} must have the shape {expected:?}, not {found:?}");
        }
        Ok([operands[0].with_shape(expected[own])].into())
    }

    fn requirements(&self, _: &[&Type]) -> Vec<Requirement> {
        fit_requirements(&self.window_axes, &self.spatial)
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, operand: usize) -> Grad<'g> {
        let gives = Factor::ALL[operand + usize::from(operand >= self.gives as usize)];
        let mut others = self.factors(cx.operands, cx.parts().2).to_vec();
        others.remove(gives as usize);
        others[0].apply_with(Conv { gives, ..self.clone() }, others[1]).into()
    }
}

/// Reduces the window over `x` at each of its positions, leaving out padding. The spatial axes start at `axis`.
///
/// A maximum can take a second operand, whose element at the first maximum it then gives.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WindowPool {
    pub(crate) reduction: Reduction,
    pub(crate) window_axes: Vec<WindowAxis>,
    pub(crate) axis: usize,
}

impl OpDef for WindowPool {
    fn name(&self) -> &'static str {
        if self.reduction == Reduction::Sum { "sum_pool" } else { "max_pool" }
    }

    fn attributes(&self) -> String {
        describe(&self.window_axes) + if self.axis == 1 { " channels_last" } else { "" }
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::InnerAxes]),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let x = match *operands {
            [x, values] if x == values && self.reduction == Reduction::Max => x,
            _ => exactly::<1>(operands)?[0],
        };
        Ok([x.require_float()?.with_shape(windowed_shape(&self.window_axes, x.shape(), self.axis)?)].into())
    }

    fn requirements(&self, operands: &[&Type]) -> Vec<Requirement> {
        fit_requirements(&self.window_axes, &operands[0].shape()[self.axis..])
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, operand: usize) -> Grad<'g> {
        let (x, _, dy) = cx.parts();
        if operand + 1 < cx.operands.len() { Grad::Zero } else { x.apply_with(Unpool(self.clone()), dy).into() }
    }
}

/// Adds each element of its second operand onto those elements of zeros that pooling the first took.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Unpool(pub(crate) WindowPool);

impl OpDef for Unpool {
    fn name(&self) -> &'static str {
        if self.0.reduction == Reduction::Sum { "sum_unpool" } else { "max_unpool" }
    }

    fn attributes(&self) -> String {
        self.0.attributes()
    }

    fn describe(&self) -> Description {
        self.0.describe()
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x, pooled] = exactly(operands)?;
        ensure!(self.0.infer(&[x])?[0] == *pooled, Type, "needs an element for each place of the window");
        Ok([x.clone()].into())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, operand: usize) -> Grad<'g> {
        let (x, _, dy) = cx.parts();
        match (operand, self.0.reduction) {
            (0, _) => Grad::Zero,
            (_, Reduction::Sum) => dy.apply(self.0.clone()).into(),
            (_, Reduction::Max) => x.apply_with(self.0.clone(), dy).into(),
        }
    }
}
