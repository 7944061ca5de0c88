//! Groups of ops that PyTorch has one call for.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::body::Body;
use super::ops::{keyword, reduction_args};
use super::python::{Expr, args, tuple};
use crate::erased::IteratorExt;
use crate::formats::dense::{BroadcastOperand, broadcast_operands};
use crate::ir::ops::{Binary, Compare, Distribution, MatMul, Normalize, Reduction, RightLayout, Select, Unary};
use crate::ir::{Dim, Node, Op, Value};
use crate::tensor::{DType, Scalar};

impl<'a> Body<'_, 'a> {
    /// Mentions no value unless it gives an expression.
    pub(super) fn idiom(&mut self, node: &'a Node, result: Value) -> Option<Expr> {
        let idioms = [
            Self::linear,
            Self::biased_conv,
            Self::affine_norm,
            Self::batch_norm,
            Self::mean,
            Self::activation,
            Self::dropout,
            Self::heads_first,
        ];
        self.ty(result).dtype().is_float().then_some(())?;
        idioms.into_iter().find_map(|idiom| idiom(self, node))
    }

    /// The operands of a node, if it is this op, without their broadcasts.
    fn split(&self, node: &Node, op: impl Into<Op>) -> Option<Vec<BroadcastOperand<'a>>> {
        (node.op == op.into()).then(|| broadcast_operands(self.block, &self.producers, node))
    }

    fn pair(&self, node: &Node, op: Binary) -> Option<[Value; 2]> {
        if let [BroadcastOperand::Value(a), BroadcastOperand::Value(b)] = self.split(node, op)?[..] {
            Some([a, b])
        } else {
            None
        }
    }

    fn with_number(&self, node: &Node, op: impl Into<Op>) -> Option<(Value, f64)> {
        if let [BroadcastOperand::Value(x), BroadcastOperand::Number(fill)] = self.split(node, op)?[..] {
            Some((x, fill.value.real()))
        } else {
            None
        }
    }

    /// The `x` of `x op number`, for a value that can vanish.
    fn without(&self, value: Value, op: Binary, number: f64) -> Option<Value> {
        let (x, found) = self.with_number(self.inner(value)?, op)?;
        (found == Scalar::of(self.ty(value).dtype(), number).real()).then_some(x)
    }

    fn argument_of(&self, value: Value, op: Unary) -> Option<Value> {
        self.inner(value).filter(|node| node.op == op.into()).map(|node| node.operands[0])
    }

    /// The vector that a value is a reshaped form of, with an element for each channel of `x`.
    fn per_channel(&self, value: Value, x: Value) -> Option<Value> {
        let [_, channels, spatial @ ..] = self.ty(x).shape() else { return None };
        let vector = self.producers[value]
            .filter(|node| matches!(node.op, Op::Reshape(_)))
            .map_or(value, |node| node.operands[0]);
        let is_placed = self.ty(value).shape() == [vec![channels.clone()], vec![Dim::ONE; spatial.len()]].concat();
        (is_placed && self.ty(vector).rank() == 1).then_some(vector)
    }

    fn is_row_of(&self, vector: Value, x: Value) -> bool {
        self.ty(vector).rank() == 1 && self.ty(x).shape().ends_with(self.ty(vector).shape())
    }

    /// Recognises a linear layer: a matmul with a matrix, whose rows may have been flattened from several axes, and any
    /// bias.
    fn linear(&mut self, node: &'a Node) -> Option<Expr> {
        let biased = self.pair(node, Binary::Add).filter(|&[y, bias]| self.is_row_of(bias, y));
        let top = biased.map_or(Some(node), |[y, _]| self.inner(y))?;
        let matmul = if matches!(top.op, Op::Reshape(_)) { self.inner(top.operands[0])? } else { top };
        let (Op::MatMul(MatMul { transpose_left: false, right, .. }), &[rows, weight]) =
            (&matmul.op, &matmul.operands[..])
        else {
            return None;
        };
        let ([_, depth], [_, width], [leading @ .., last]) =
            (self.ty(rows).shape(), self.ty(matmul.results[0]).shape(), self.ty(top.results[0]).shape())
        else {
            return None;
        };
        (last == width).then_some(())?;

        let shape = [leading, std::slice::from_ref(depth)].concat();
        let unmerged =
            self.producers[rows].filter(|it| matches!(it.op, Op::Reshape(_)) && self.ty(rows).shape() != shape);
        let x = self.reshaped(unmerged.map_or(rows, |it| it.operands[0]), &shape);
        let weight = self.get(weight);
        let bias = biased.map(|[_, bias]| self.get(bias));
        Some(match right {
            RightLayout::Transposed => {
                Expr::call("F.linear", [x, weight].into_iter().chain(bias).map(|it| it.to_string()))
            }
            _ => bias.into_iter().fold(x.infix("@", &weight), |y, bias| y.infix("+", &bias)),
        })
    }

    fn biased_conv(&mut self, node: &'a Node) -> Option<Expr> {
        let [y, bias] = self.pair(node, Binary::Add)?;
        let (bias, Node { op: Op::Conv(conv), operands, .. }) = (self.per_channel(bias, y)?, self.inner(y)?) else {
            return None;
        };
        self.conv(conv, operands, Some(bias))
    }

    /// `weights` are a gain and a bias, or nothing.
    pub(super) fn layer_norm(&mut self, x: Value, op: &Normalize, weights: Vec<Value>) -> Expr {
        let ty = self.ty(x);
        let last = self.ty(x).rank() - 1;
        let moved = |x: Expr| if op.axis == last { x } else { x.method("transpose", args![op.axis, last]) };
        let mut arguments = args![moved(self.get(x)), tuple([self.writer.size(&ty.shape()[op.axis])])].to_vec();
        arguments.extend(weights.into_iter().map(|weight| self.get(weight).to_string()).as_dyn());
        arguments.push(keyword("eps", Expr::number(op.epsilon, ty.dtype())));
        moved(Expr::call("F.layer_norm", arguments))
    }

    fn affine_norm(&mut self, node: &'a Node) -> Option<Expr> {
        let [scaled, bias] = self.pair(node, Binary::Add)?;
        let [normal, gain] = self.pair(self.inner(scaled)?, Binary::Mul)?;
        let Node { op: Op::Normalize(op), operands, results, .. } = self.inner(normal)? else { return None };
        let fits = results[0] == normal
            && op.axis + 1 == self.ty(normal).rank()
            && [gain, bias].iter().all(|&it| self.is_row_of(it, normal));
        fits.then(|| self.layer_norm(operands[0], op, vec![gain, bias]))
    }

    /// The `x` of `1 / sqrt(x)`.
    fn under_inverse_root(&self, node: &Node) -> Option<Value> {
        let [BroadcastOperand::Number(one), BroadcastOperand::Value(root)] = self.split(node, Binary::Div)?[..] else {
            return None;
        };
        self.argument_of(root, Unary::Sqrt).filter(|_| one.value.real() == 1.0)
    }

    /// By running statistics.
    fn batch_norm(&mut self, node: &'a Node) -> Option<Expr> {
        let [scaled, bias] = self.pair(node, Binary::Add)?;
        let [centred, scale] = self.pair(self.inner(scaled)?, Binary::Mul)?;
        let [x, mean] = self.pair(self.inner(centred)?, Binary::Sub)?;
        let [inverse, gain] = self.pair(self.producers[self.per_channel(scale, x)?]?, Binary::Mul)?;
        let (variance, epsilon) =
            self.with_number(self.producers[self.under_inverse_root(self.producers[inverse]?)?]?, Binary::Add)?;
        let all @ [_, mean, ..] = [x, self.per_channel(mean, x)?, variance, gain, self.per_channel(bias, x)?];
        let fits = [mean, variance].iter().all(|it| self.statistics.contains(it))
            && all[2..].iter().all(|&it| self.ty(it) == self.ty(mean));
        let epsilon = keyword("eps", Expr::number(Scalar::Real(epsilon), self.ty(x).dtype()));
        (fits && self.ty(x) == self.ty(node.results[0]))
            .then(|| Expr::call("F.batch_norm", all.map(|it| self.get(it).to_string()).into_iter().chain([epsilon])))
    }

    /// A sum over axes or windows, divided by the number of its terms.
    fn mean(&mut self, node: &'a Node) -> Option<Expr> {
        let sum = self.inner(*node.operands.first()?).filter(|_| matches!(node.op, Op::Binary(_)))?;
        let count = match &sum.op {
            Op::Reduce(op) if op.reduction == Reduction::Sum && !op.axes.is_empty() => {
                Dim::product(op.axes.iter().map(|&axis| &self.ty(sum.operands[0]).shape()[axis]))
            }
            Op::WindowPool(op) if op.reduction == Reduction::Sum => {
                op.window_axes.iter().map(|it| it.size).product::<usize>().into()
            }
            _ => return None,
        };
        let by_number = |op, number: fn(f64) -> f64| {
            self.with_number(node, op).zip(count.fixed()).is_some_and(|((_, it), count)| it == number(count as f64))
        };
        let by_size = self
            .pair(node, Binary::Div)
            .and_then(|[_, it]| self.producers[it])
            .is_some_and(|it| matches!(&it.op, Op::Size(it) if it.dim == count));
        (by_size || by_number(Binary::Div, |count| count) || by_number(Binary::Mul, f64::recip)).then_some(())?;
        match &sum.op {
            Op::Reduce(op) => Some(self.get(sum.operands[0]).method("mean", reduction_args(&op.axes, op.keep))),
            Op::WindowPool(op) => self.average_pool(&op.window_axes, sum.operands[0]),
            _ => None,
        }
    }

    fn activation(&mut self, node: &'a Node) -> Option<Expr> {
        if let Some(x) = self.under_inverse_root(node) {
            return Some(Expr::call("torch.rsqrt", args![self.get(x)]));
        }
        let [left, gate] = self.pair(node, Binary::Mul)?;
        if self.argument_of(gate, Unary::Sigmoid) == Some(left) {
            return Some(Expr::call("F.silu", args![self.get(left)]));
        }
        let x = self.without(left, Binary::Mul, 0.5)?;
        let curve = self.without(gate, Binary::Add, 1.0)?;
        if let Some(scaled) = self.argument_of(curve, Unary::Erf) {
            return (self.without(scaled, Binary::Mul, FRAC_1_SQRT_2)? == x)
                .then(|| Expr::call("F.gelu", args![self.get(x)]));
        }
        let cubic = self.without(self.argument_of(curve, Unary::Tanh)?, Binary::Mul, FRAC_2_PI.sqrt())?;
        let [factor, again] = self.pair(self.inner(cubic)?, Binary::Mul)?;
        let square = self.without(self.without(factor, Binary::Add, 1.0)?, Binary::Mul, 0.044715)?;
        let fits = again == x && self.pair(self.producers[square]?, Binary::Mul)? == [x, x];
        fits.then(|| Expr::call("F.gelu", args![self.get(x), r#"approximate="tanh""#]))
    }

    fn dropout(&mut self, node: &'a Node) -> Option<Expr> {
        let [BroadcastOperand::Value(mode), BroadcastOperand::Value(dropped), BroadcastOperand::Value(x)] =
            self.split(node, Select)?[..]
        else {
            return None;
        };
        let [BroadcastOperand::Value(drops), BroadcastOperand::Number(zero), BroadcastOperand::Value(scaled)] =
            self.split(self.inner(dropped)?, Select)?[..]
        else {
            return None;
        };
        let (draws, rate) = self.with_number(self.inner(drops)?, Compare::Less)?;
        let (same, scale) = self.with_number(self.producers[scaled]?, Binary::Mul)?;
        let fits = matches!(self.producers[mode]?.op, Op::Training(_))
            && matches!(&self.inner(draws)?.op, Op::Random(it) if it.distribution == Distribution::Uniform)
            && (same, zero.value.real(), self.ty(draws).shape()) == (x, 0.0, self.ty(x).shape())
            && (scale * (1.0 - rate) - 1.0).abs() < 1e-6;
        fits.then(|| {
            Expr::call("F.dropout", args![self.get(x), Expr::number(Scalar::Real(rate), DType::F32), "self.training"])
        })
    }

    /// Attention whose result is transposed to the layout that PyTorch gives.
    fn heads_first(&mut self, node: &'a Node) -> Option<Expr> {
        let (Op::Transpose(transpose), Some(Node { op: Op::Attention(op), operands, .. })) =
            (&node.op, self.inner(*node.operands.first()?))
        else {
            return None;
        };
        (transpose.order == [0, 2, 1, 3]).then(|| self.attention(op, operands))
    }
}
