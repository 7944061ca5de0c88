//! The PyTorch form of convolution and pooling.

use super::body::Body;
use super::ops::keyword;
use super::python::{Expr, args, tuple};
use crate::erased::IteratorExt;
use crate::ir::ops::{Conv, Factor, Reduction, WindowAxis, WindowPool};
use crate::ir::{Dim, Type, Value};

/// An argument with a number for each axis, unless all are the usual one.
fn option(name: &str, numbers: impl Iterator<Item = usize>, usual: Option<usize>) -> Option<String> {
    let numbers: Vec<_> = numbers.collect_dyn();
    let are_alike = numbers.iter().all(|&number| number == numbers[0]);
    (!are_alike || Some(numbers[0]) != usual)
        .then(|| keyword(name, if are_alike { numbers[0].to_string() } else { tuple(numbers) }))
}

/// With the padding, if `pads`.
fn options(window_axes: &[WindowAxis], usual_stride: Option<usize>, pads: bool) -> Vec<String> {
    let each = |name, of: fn(&WindowAxis) -> usize, usual| option(name, window_axes.iter().map(of), usual);
    let padding = each("padding", |it| it.padding[0], Some(0)).filter(|_| pads);
    [each("stride", |it| it.stride, usual_stride), padding, each("dilation", |it| it.dilation, Some(1))]
        .into_iter()
        .flatten()
        .collect_dyn()
}

fn is_even(window_axis: &WindowAxis) -> bool {
    window_axis.padding[0] == window_axis.padding[1]
}

fn padded(x: Expr, window_axes: &[WindowAxis], value: Option<&str>) -> Expr {
    let amounts = tuple(window_axes.iter().rev().flat_map(|window_axis| window_axis.padding));
    Expr::call("F.pad", args![x, amounts].into_iter().chain(value.map(|value| keyword("value", value))))
}

impl Body<'_, '_> {
    /// None for the gradient of a weight.
    pub(super) fn conv(&mut self, conv: &Conv, x: &[Value], bias: Option<Value>) -> Option<Expr> {
        let window_axes = &conv.window_axes;
        let axes = conv.window_axes.len();
        let is_transposed = conv.gives == Factor::Input;
        let [input, weight] = match conv.gives {
            Factor::Output => [x[0], x[1]],
            Factor::Input => [x[1], x[0]],
            Factor::Weight => return None,
        };
        let extra = if is_transposed { conv.output_padding(self.ty(input)) } else { Some(vec![0; axes]) };
        let extra = extra.filter(|extra| {
            window_axes
                .iter()
                .zip(extra)
                .all(|(window_axis, &extra)| is_even(window_axis) && extra < window_axis.stride)
        });
        // Padding after the fact would leave the bias out.
        (bias.is_none() || extra.is_some() || !is_transposed).then_some(())?;

        let data =
            if extra.is_some() || is_transposed { self.get(input) } else { padded(self.get(input), window_axes, None) };
        let mut arguments = args![data, self.get(weight)].to_vec();
        arguments.extend(bias.map(|bias| self.get(bias).to_string()));
        arguments.extend(options(window_axes, Some(1), extra.is_some()));
        arguments.extend(extra.clone().and_then(|extra| option("output_padding", extra.into_iter(), Some(0))));
        arguments.extend((conv.groups > 1).then(|| keyword("groups", conv.groups)));
        let y = Expr::call(format_args!("F.conv{}{axes}d", if is_transposed { "_transpose" } else { "" }), arguments);
        if extra.is_some() || !is_transposed {
            return Some(y);
        }
        let amounts = window_axes.iter().zip(&conv.spatial).zip(&self.ty(input).shape()[2..]).rev().flat_map(
            |((window_axis, wanted), places)| {
                let whole = (places.clone() - 1) * window_axis.stride + window_axis.extent();
                [Dim::from(0) - window_axis.padding[0], wanted.clone() + window_axis.padding[0] - whole]
            },
        );
        Some(Expr::call("F.pad", args![y, self.writer.shape(&amounts.collect_dyn::<Vec<_>>())]))
    }

    /// The mean of each window, padding included. None if it is dilated.
    pub(super) fn average_pool(&mut self, window_axes: &[WindowAxis], x: Value) -> Option<Expr> {
        window_axes.iter().all(|window_axis| window_axis.dilation == 1).then_some(())?;
        let pads = window_axes
            .iter()
            .all(|window_axis| is_even(window_axis) && window_axis.padding[0] <= window_axis.size / 2)
            && window_axes.len() < 3;
        let x = if pads { self.get(x) } else { padded(self.get(x), window_axes, None) };
        Some(pool_call("avg", x, window_axes, pads, None))
    }

    pub(super) fn pool(
        &mut self,
        WindowPool { reduction, window_axes, .. }: &WindowPool,
        x: &[Value],
        ty: &Type,
    ) -> Option<Expr> {
        if *reduction == Reduction::Sum {
            let count: usize = window_axes.iter().map(|window_axis| window_axis.size).product();
            return Some(self.average_pool(window_axes, x[0])?.infix("*", &Expr::atom(count)));
        }
        let pads = window_axes
            .iter()
            .all(|window_axis| is_even(window_axis) && window_axis.padding[0] <= window_axis.size / 2);
        let mut whole =
            |value| if pads { self.get(value) } else { padded(self.get(value), window_axes, Some("-torch.inf")) };
        let Some(&labels) = x.get(1) else { return Some(pool_call("max", whole(x[0]), window_axes, pads, None)) };
        let indices =
            pool_call("max", whole(x[0]), window_axes, pads, Some("return_indices=True")).then("[1].flatten(2)");
        Some(
            whole(labels)
                .then(".flatten(2)")
                .method("gather", args![2, indices])
                .method("reshape", [self.writer.shape(ty.shape())]),
        )
    }
}

fn pool_call(kind: &str, x: Expr, window_axes: &[WindowAxis], pads: bool, more: Option<&str>) -> Expr {
    let sizes = option("kernel_size", window_axes.iter().map(|window_axis| window_axis.size), None);
    let arguments =
        args![x].into_iter().chain(sizes).chain(options(window_axes, None, pads)).chain(more.map(Into::into));
    Expr::call(format_args!("F.{kind}_pool{}d", window_axes.len()), arguments)
}
