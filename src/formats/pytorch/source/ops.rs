//! The PyTorch form of each dense op.

use super::body::Body;
use super::python::{self, Expr, args, joined, tuple};
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::formats::dense::{BroadcastOperand, broadcast_operands};
use crate::ir::ops::{Attention, Binary, Compare, Distribution, Reduction, Requirement, RightLayout, Unary};
use crate::ir::{Dim, Node, Op, Type, Value};
use crate::tensor::{DType, Tensor};

const AMAX: &str = r#"

def amax(x: Tensor, lowest: float, **over) -> Tensor:
    """Like `torch.amax`, but the maximum of nothing is `lowest`."""
    return x.amax(**over) if x.numel() else x.sum(**over, dtype=x.dtype) + x.new_tensor(lowest)
"#;

const SATURATE: &str = r#"

def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `x.to(dtype)` for an integer dtype, but limited to its range, and with zero for NaN."""
    limits, x = torch.iinfo(dtype), x.double().nan_to_num(0.0)
    whole = x.clamp(min=float(limits.min)).to(dtype)
    return torch.where(x < float(limits.max), whole, whole.new_tensor(limits.max))
"#;

/// An operand of an elementwise op.
struct Operand {
    expr: Expr,
    is_number: bool,
    dtype: DType,
}

impl Operand {
    fn tensor(&self) -> Expr {
        if self.is_number { make("tensor", args![self.expr], self.dtype) } else { self.expr.clone() }
    }
}

/// Calls a function that makes a tensor.
fn make(function: &str, arguments: impl IntoIterator<Item = String>, dtype: DType) -> Expr {
    Expr::call(
        format_args!("torch.{function}"),
        arguments.into_iter().chain([format!("dtype={}", python::dtype(dtype))]),
    )
}

pub(super) fn keyword(name: &str, value: impl std::fmt::Display) -> String {
    format!("{name}={value}")
}

/// The arguments that say what a reduction is over.
pub(super) fn reduction_args(axes: &[usize], keep: bool) -> Vec<String> {
    let axes = if let [only] = axes { only.to_string() } else { tuple(axes) };
    [keyword("dim", axes)].into_iter().chain(keep.then(|| keyword("keepdim", "True"))).collect_dyn()
}

impl<'a> Body<'_, 'a> {
    pub(super) fn ty(&self, value: Value) -> &'a Type {
        &self.block.types[value]
    }

    /// One of the results of a node.
    pub(super) fn expression(&mut self, node: &'a Node, result: Value) -> Result<Expr> {
        if let Some(idiom) = self.idiom(node, result) {
            return Ok(idiom);
        }
        let ty = self.ty(result);
        let x = &node.operands[..];
        let refusal = || error!(Unsupported, "{} has no PyTorch form", node.origin.title(node.op.name()));
        Ok(match &node.op {
            Op::Constant(constant) => self.constant(&constant.0),
            Op::Fill(fill) if ty.rank() == 0 => make("tensor", args![Expr::number(fill.value, ty.dtype())], ty.dtype()),
            Op::Fill(fill) => match (self.writer.shape(ty.shape()), fill.value.complex()) {
                (shape, zero) if zero.re.to_bits() == 0 && zero.im == 0.0 => make("zeros", [shape], ty.dtype()),
                (shape, _) => make("full", args![shape, Expr::number(fill.value, ty.dtype())], ty.dtype()),
            },
            Op::Size(size) => make("tensor", args![self.writer.size(&size.dim)], size.dtype),
            Op::Iota(iota) => Expr::call("torch.arange", args![self.writer.size(&iota.size)]),
            Op::Training(_) => Expr::atom("torch.tensor(self.training)"),
            Op::Random(random) => {
                let function = if random.distribution == Distribution::Uniform { "rand" } else { "randn" };
                make(function, [self.writer.shape(ty.shape())], ty.dtype())
            }
            Op::Unary(Unary::Neg) => self.get(x[0]).negated(),
            Op::Unary(_) => Expr::call(format_args!("torch.{}", node.op.name()), args![self.get(x[0])]),
            Op::Binary(_) | Op::Compare(_) | Op::Select(_) => self.elementwise(node),
            Op::Cast(cast) if self.ty(x[0]).dtype().is_float() && cast.0.is_integer() => {
                self.writer.helpers.insert(SATURATE);
                Expr::call("saturate", args![self.get(x[0]), python::dtype(cast.0)])
            }
            Op::Cast(cast) => self.get(x[0]).method("to", [python::dtype(cast.0)]),
            Op::BitCast(op) => self.get(x[0]).method("view", [python::dtype(op.0)]),
            Op::Fourier(op) => {
                let wide = self.get(x[0]).method("to", [python::dtype(ty.dtype().widened())]);
                let numbers = Expr::call("torch.complex", [format!("*{}", wide.method("unbind", args![-1]))]);
                let (name, norm) = if op.is_inverse { ("ifft", "forward") } else { ("fft", "backward") };
                let spectrum =
                    Expr::call(format_args!("torch.fft.{name}"), args![numbers, "None", op.axis, format!("{norm:?}")]);
                Expr::call("torch.view_as_real", args![spectrum]).method("to", [python::dtype(ty.dtype())])
            }
            Op::StopGradient(_) => self.get(x[0]).method("detach", []),
            Op::Conform(_) => self.get(x[0]),
            Op::Reshape(_) => self.reshaped(x[0], ty.shape()),
            Op::Broadcast(_) => self.get(x[0]).method("expand", [self.writer.shape(ty.shape())]),
            Op::SumTo(_) => self.get(x[0]).method("sum_to_size", [self.writer.shape(ty.shape())]),
            Op::Transpose(transpose) => {
                match Vec::from_iter((0..ty.rank()).filter(|&axis| transpose.order[axis] != axis))[..] {
                    [a, b] => self.get(x[0]).method("transpose", args![a, b]),
                    _ => self.get(x[0]).method("permute", [tuple(&transpose.order)]),
                }
            }
            Op::Slice(slice) => {
                let ends = [&0.into(), &self.ty(x[0]).shape()[slice.axis]];
                let [start, end] = [0, 1].map(|side| {
                    if slice.bounds[side] == *ends[side] {
                        String::new()
                    } else {
                        self.writer.size(&slice.bounds[side]).to_string()
                    }
                });
                self.get(x[0]).then(format_args!("[{}{start}:{end}]", ":, ".repeat(slice.axis)))
            }
            Op::Concat(concat) => {
                let parts = format!("[{}]", joined(x.iter().map(|&part| self.get(part))));
                Expr::call("torch.cat", [parts, keyword("dim", concat.axis)])
            }
            Op::Gather(_) => match (self.get(x[0]), self.indices(x[1])) {
                (table, indices) if table.is_member() && self.ty(x[0]).rank() == 2 && ty.dtype().is_float() => {
                    Expr::call("F.embedding", args![indices, table])
                }
                (table, indices) => table.then(format_args!("[{indices}]")),
            },
            Op::Scatter(_) => self.get(x[0]).method("index_copy", args![0, self.get(x[1]), self.get(x[2])]),
            Op::ScatterAdd(_) => {
                let zeros = make("zeros", [self.writer.shape(ty.shape())], ty.dtype());
                let indices = self.indices(x[1]);
                zeros.method("index_put", args![tuple([indices]), self.get(x[0]), "accumulate=True"])
            }
            Op::OneHot(op) => {
                Expr::call("F.one_hot", args![self.indices(x[0]), self.writer.size(&op.classes)]).method("bool", [])
            }
            Op::ArgSort(_) => self.get(x[0]).method("argsort", args!["dim=-1", "stable=True"]),
            Op::ArgMax(op) if self.ty(x[0]).dtype() == DType::Bool => {
                self.get(x[0]).then(".byte()").method("argmax", reduction_args(&[op.axis], false))
            }
            Op::ArgMax(op) => self.get(x[0]).method("argmax", reduction_args(&[op.axis], false)),
            Op::Reduce(reduce) if reduce.axes.is_empty() => self.get(x[0]),
            Op::Reduce(reduce) if reduce.reduction == Reduction::Max => {
                let operand = self.get(x[0]);
                let axes = reduction_args(&reduce.axes, reduce.keep);
                let may_be_zero = |size: &Dim| {
                    size.fixed() == Some(0) || Requirement::not_negative(&(size.clone() - &Dim::ONE)).is_some()
                };
                if !reduce.axes.iter().any(|&axis| may_be_zero(&self.ty(x[0]).shape()[axis])) {
                    return Ok(operand.method("amax", axes));
                }
                self.writer.helpers.insert(AMAX);
                let lowest = Expr::number(Reduction::Max.identity(ty.dtype()), ty.dtype());
                Expr::call("amax", args![operand, lowest].into_iter().chain(axes))
            }
            Op::Reduce(reduce) => self
                .get(x[0])
                .method("sum", reduction_args(&reduce.axes, reduce.keep).into_iter().chain(unpromoted(ty))),
            Op::Cumulative(op) => {
                let turned = |x: Expr| if op.reverse { x.method("flip", args![op.axis]) } else { x };
                turned(
                    turned(self.get(x[0]))
                        .method(node.op.name(), reduction_args(&[op.axis], false).into_iter().chain(unpromoted(ty))),
                )
            }
            Op::Softmax(op) => self.get(x[0]).method(node.op.name(), reduction_args(&[op.axis], false)),
            Op::Normalize(op) if result == node.results[0] => self.layer_norm(x[0], op, Vec::new()),
            Op::Normalize(op) => {
                let variance = self
                    .get(x[0])
                    .method("var", reduction_args(&[op.axis], true).into_iter().chain(args!["correction=0"]));
                Expr::call("torch.rsqrt", args![variance.infix("+", &Expr::number(op.epsilon, DType::F64))])
            }
            Op::MatMul(matmul) => {
                let is_transposed = [matmul.transpose_left, matmul.right == RightLayout::Transposed];
                let [a, b] = [0, 1]
                    .map(|side| if is_transposed[side] { self.get(x[side]).then(".mT") } else { self.get(x[side]) });
                a.infix("@", &b)
            }
            Op::Attention(op) => self.attention(op, x).method("transpose", args![1, 2]),
            Op::Conv(conv) => self.conv(conv, x, None).ok_or_else(refusal)?,
            Op::WindowPool(pool) => self.pool(pool, x, ty).ok_or_else(refusal)?,
            _ => return Err(refusal()),
        })
    }

    fn constant(&mut self, tensor: &Tensor) -> Expr {
        const MOST_WRITTEN: usize = 8;

        let numbers = || joined(tensor.scalars().map(|x| Expr::number(x, tensor.dtype())));
        match tensor.shape() {
            [] => make("tensor", [numbers()], tensor.dtype()),
            [..=MOST_WRITTEN] => make("tensor", [format!("[{}]", numbers())], tensor.dtype()),
            _ if self.is_counting() => Expr::atom("None"),
            _ => self.writer.weights.constant(tensor),
        }
    }

    fn indices(&mut self, value: Value) -> Expr {
        if self.ty(value).dtype() == DType::I64 { self.get(value) } else { self.get(value).method("long", []) }
    }

    pub(super) fn reshaped(&mut self, value: Value, to: &[Dim]) -> Expr {
        let from = self.ty(value).shape();
        let x = self.get(value);
        let extra_one = |long: &[Dim], short: &[Dim]| {
            (0..long.len()).find(|&axis| long[axis].is_one() && [&long[..axis], &long[axis + 1..]].concat() == short)
        };
        match (extra_one(to, from), extra_one(from, to)) {
            _ if from == to => x,
            (Some(axis), _) => x.method("unsqueeze", args![axis]),
            (_, Some(axis)) => x.method("squeeze", args![axis]),
            _ if to.is_empty() => x.method("reshape", args!["()"]),
            _ => x.method("reshape", to.iter().map(|dim| self.writer.size(dim).to_string())),
        }
    }

    /// Its result has the heads before the steps.
    pub(super) fn attention(&mut self, op: &Attention, x: &[Value]) -> Expr {
        let mut arguments = Vec::from_iter(x[..3].iter().map(|&value| match self.producers[value] {
            Some(source @ Node { op: Op::Transpose(it), .. }) if it.order == [0, 2, 1, 3] => {
                self.get(source.operands[0]).to_string()
            }
            _ => self.get(value).method("transpose", args![1, 2]).to_string(),
        }));
        arguments.extend(x.get(3).map(|&mask| keyword("attn_mask", self.get(mask))));
        arguments.extend(op.is_causal.then(|| keyword("is_causal", "True")));
        arguments.push(keyword("scale", Expr::number(op.scale, DType::F64)));
        Expr::call("F.scaled_dot_product_attention", arguments)
    }

    fn operands(&mut self, node: &Node) -> Vec<Operand> {
        let operands = broadcast_operands(self.block, &self.producers, node);
        let mut has_tensor = matches!(node.op, Op::Select(_));
        let size_of = |body: &Self, operand: &BroadcastOperand<'_>| match *operand {
            BroadcastOperand::Value(value) => body.producers[value]
                .and_then(|it| if let Op::Size(size) = &it.op { Some(size.dim.clone()) } else { None }),
            BroadcastOperand::Number(_) => None,
        };
        has_tensor |= operands
            .iter()
            .any(|operand| matches!(operand, BroadcastOperand::Value(_)) && size_of(self, operand).is_none());
        let operand = |(operand, &whole): (BroadcastOperand<'_>, &Value)| {
            let dtype = self.ty(whole).dtype();
            let (expr, is_number) =
                match (operand, size_of(self, &operand).filter(|_| has_tensor && dtype == DType::I64)) {
                    (_, Some(size)) => (self.writer.size(&size), true),
                    (BroadcastOperand::Value(value), _) => (self.get(value), false),
                    (BroadcastOperand::Number(fill), _) => (Expr::number(fill.value, dtype), true),
                };
            Operand { expr, is_number, dtype }
        };
        operands.into_iter().zip(&node.operands).map(operand).collect_dyn()
    }

    fn elementwise(&mut self, node: &Node) -> Expr {
        let operands = self.operands(node);
        let (a, b) = (&operands[0], &operands[1]);
        let on_tensors = |function: &str| Expr::call(format_args!("torch.{function}"), args![a.tensor(), b.tensor()]);
        let operator = match (&node.op, a.dtype) {
            (Op::Binary(Binary::Div), dtype) if dtype.is_integer() => {
                return Expr::call("torch.div", args![a.tensor(), b.expr, r#"rounding_mode="trunc""#]);
            }
            (Op::Binary(Binary::Rem), _) => return Expr::call("torch.fmod", args![a.tensor(), b.expr]),
            (Op::Binary(Binary::Max | Binary::Min | Binary::Atan2), _) => return on_tensors(node.op.name()),
            (Op::Binary(Binary::Add), _) => "+",
            (Op::Binary(Binary::Sub), _) => "-",
            (Op::Binary(Binary::Mul), _) => "*",
            (Op::Binary(Binary::Div), _) => "/",
            (Op::Binary(Binary::Pow), _) => "**",
            (Op::Binary(Binary::And), _) => "&",
            (Op::Binary(Binary::Or), _) => "|",
            (Op::Binary(Binary::Xor), _) => "^",
            (Op::Compare(Compare::Equal), _) => "==",
            (Op::Compare(Compare::NotEqual), _) => "!=",
            (Op::Compare(Compare::Less), _) => "<",
            (Op::Compare(Compare::LessEqual), _) => "<=",
            _ => {
                // Two numbers would give a default dtype.
                let no = &operands[2];
                let is_usual = matches!(b.dtype, DType::F32 | DType::I64 | DType::Bool);
                let yes = if no.is_number && !is_usual { b.tensor() } else { b.expr.clone() };
                return Expr::call("torch.where", args![a.tensor(), yes, no.expr]);
            }
        };
        a.expr.infix(operator, &b.expr)
    }
}

/// The argument that keeps a sum of integers from becoming `int64`.
fn unpromoted(ty: &Type) -> Option<String> {
    (ty.dtype().is_integer() && ty.dtype() != DType::I64).then(|| keyword("dtype", python::dtype(ty.dtype())))
}
