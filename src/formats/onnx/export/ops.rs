//! The ONNX form of each dense op.

use super::dtypes::Widening;
use super::graph::{Builder, float, int, ints, text};
use super::proto::Attribute;
use super::{functions, tensor, window};
use crate::erased::IteratorExt;
use crate::error::{Error, Result, error};
use crate::formats::dense::{BroadcastOperand, broadcast_operands};
use crate::ir::ops::{
    Binary, Compare, Conv, Distribution, Factor, Fourier, Normalize, Reduce, Reduction, RightLayout, Unary, WindowAxis,
};
use crate::ir::{Block, Dim, Guard, Node, Op, PerValue, Type, Value};
use crate::tensor::DType;

/// The values of one block. A fill or broadcast gets a node only once something needs it whole.
struct Values<'a> {
    block: &'a Block,
    producers: PerValue<Option<&'a Node>>,
    names: PerValue<Option<String>>,
}

fn window(window_axes: &[WindowAxis]) -> Vec<Attribute> {
    let each = |name, of: fn(&WindowAxis) -> usize| ints(name, window_axes.iter().map(of));
    let pads = ints(
        "pads",
        [0, 1].into_iter().flat_map(|end| window_axes.iter().map(move |window_axis| window_axis.padding[end])),
    );
    vec![each("kernel_shape", |it| it.size), each("strides", |it| it.stride), each("dilations", |it| it.dilation), pads]
}

fn refusal(node: &Node) -> Error {
    let error = error!(Unsupported, "{} has no ONNX form", node.origin.title(node.op.name()));
    if let Op::Dequantize(_) = node.op {
        error.hint("only a .rill file can hold these quantised weights")
    } else {
        error
    }
}

/// A block of other ops that computes a node, if that cannot be written as itself.
fn replacement(node: &Node, types: &[&Type]) -> Option<Result<Block>> {
    let function = functions::replacement(&node.op, types.first()?.dtype());
    (function.is_some() || window::is_replaced(&node.op, types)).then(|| {
        Guard::function(types.iter().copied(), true, |g, x| {
            let build = || function.map_or_else(|| window::replacement(&node.op, x), |function| Ok(function(x)));
            vec![g.at(&node.origin, || build().unwrap_or_else(|error| g.fail(error)))]
        })
    })
}

fn capitalised(name: &str) -> String {
    name[..1].to_uppercase() + &name[1..]
}

impl Builder<'_> {
    /// Adds a block on parameters of these names, and gives those of its results. `labels` name its values.
    pub(super) fn block(
        &mut self,
        block: &Block,
        params: Vec<String>,
        labels: Option<&PerValue<Option<String>>>,
    ) -> Result<Vec<String>> {
        let mut values = Values { block, producers: block.producers(), names: block.table(None) };
        for (&param, name) in block.params.iter().zip(params) {
            values.names[param] = Some(name);
        }
        for node in block.nodes.iter().filter(|node| !matches!(node.op, Op::Fill(_) | Op::Broadcast(_))) {
            let results = self.node(&mut values, node).map_err(|error| error.at(&node.origin))?;
            for (&result, mut name) in node.results.iter().zip(results) {
                if let Some(label) = labels.and_then(|labels| labels[result].as_ref()) {
                    let is_new = self.is_last(&name)
                        && !node.operands.iter().any(|&operand| values.names[operand].as_ref() == Some(&name));
                    if is_new {
                        self.name_last(label)
                    } else {
                        self.rename(&name, label)
                    }
                    name.clone_from(label);
                }
                values.names[result] = Some(name);
            }
        }
        Ok(block.results.iter().map(|&result| self.whole(&mut values, result)).collect_dyn())
    }

    fn whole(&mut self, values: &mut Values<'_>, value: Value) -> String {
        if let Some(known) = &values.names[value] {
            return known.clone();
        }
        let node = values.producers[value].expect("a parameter has a name");
        let ty = &values.block.types[value];
        let small = if let Op::Fill(fill) = &node.op {
            self.scalar(ty.dtype(), fill.value)
        } else {
            self.whole(values, node.operands[0])
        };
        values.names[value].insert(if ty.rank() == 0 { small } else { self.expand(&small, ty) }).clone()
    }

    fn node(&mut self, values: &mut Values<'_>, node: &Node) -> Result<Vec<String>> {
        let block = values.block;
        let operands = match node.op {
            Op::Binary(_) | Op::Compare(_) | Op::Select(_) => broadcast_operands(block, &values.producers, node),
            _ => node.operands.iter().copied().map(BroadcastOperand::Value).collect_dyn(),
        };
        let name = |operand| match operand {
            BroadcastOperand::Value(value) => self.whole(values, value),
            BroadcastOperand::Number(fill) => self.scalar(fill.ty.dtype(), fill.value),
        };
        let owned: Vec<String> = operands.into_iter().map(name).collect_dyn();
        if let Op::While(looped) = &node.op {
            return self.data_dependent_loop(looped, owned);
        }
        let (types, ty) = (block.types_of(&node.operands), &block.types[node.results[0]]);
        if types.iter().chain([&ty]).any(|ty| ty.dtype() == DType::Complex64) {
            return Err(refusal(node).note("it is of complex numbers"));
        }
        if let Some(replacement) = replacement(node, &types) {
            return self.block(&replacement?, owned, None);
        }

        // The condition of a select is not among the values that it works on.
        let first_value = usize::from(matches!(node.op, Op::Select(_)));
        let widening = Widening::of(&node.op, types.get(first_value).map_or(DType::I64, |ty| ty.dtype()));
        let mut operands = owned;
        let mut types: Vec<Type> = types.into_iter().cloned().collect_dyn();
        for (x, ty) in operands.iter_mut().zip(&mut types).skip(first_value).filter(|it| it.1.dtype() == widening.own) {
            *x = self.widen(x, widening);
            *ty = ty.with_dtype(widening.wide);
        }
        let x: Vec<&str> = operands.iter().map(String::as_str).collect_dyn();
        if widening.wide == widening.own || matches!(node.op, Op::Compare(_) | Op::ArgSort(_) | Op::ArgMax(_)) {
            return self.form(node, &x, &types, ty);
        }
        let mut results = self.form(node, &x, &types, &ty.with_dtype(widening.wide))?;
        if let Op::Reduce(Reduce { reduction: Reduction::Max, .. }) = node.op
            && widening.wide == DType::I32
        {
            // The maximum of nothing is the least value of the wide dtype, which the narrow one cannot hold.
            let least = self.scalar(DType::I32, Reduction::Max.identity(widening.own));
            results[0] = self.add("Max", &[&results[0], &least]);
        }
        Ok(results.into_iter().map(|result| self.narrow(result, widening)).collect_dyn())
    }

    /// Writes a node on the operands `x`, in dtypes that runtimes have it for. `ty` is the type of its first result.
    fn form(&mut self, node: &Node, x: &[&str], types: &[Type], ty: &Type) -> Result<Vec<String>> {
        let dtype = types.first().map_or(DType::I64, Type::dtype);
        Ok(vec![match &node.op {
            Op::Constant(constant) => self.constant(&constant.0),
            Op::Size(size) => {
                let vector = self.shape(std::slice::from_ref(&size.dim));
                let scalar = self.reshape(&vector, &[]);
                self.cast(&scalar, DType::I64, size.dtype)
            }
            Op::Random(random) => {
                let wide = ty.with_dtype(ty.dtype().widened());
                let zero = self.number(wide.dtype(), 0.0);
                let like = self.expand(&zero, &wide);
                let is_uniform = random.distribution == Distribution::Uniform;
                let draws = self.add(if is_uniform { "RandomUniformLike" } else { "RandomNormalLike" }, &[&like]);
                self.cast(&draws, wide.dtype(), ty.dtype())
            }
            Op::Iota(iota) => self.range(&iota.size),
            Op::Sizing(sizing) => {
                self.scope.shapes.insert(vec![sizing.size.clone()], x[0].to_owned());
                return Ok(Vec::new());
            }
            Op::Unary(unary) => self.unary(*unary, x[0], dtype),
            Op::Binary(binary) => self.binary(*binary, [x[0], x[1]], dtype),
            Op::Compare(compare) => {
                let op = match compare {
                    Compare::Equal | Compare::NotEqual => "Equal",
                    Compare::Less => "Less",
                    Compare::LessEqual => "LessOrEqual",
                };
                let truth = self.add(op, x);
                if *compare == Compare::NotEqual { self.add("Not", &[&truth]) } else { truth }
            }
            Op::Select(_) => self.add("Where", x),
            Op::Cast(cast) if dtype.is_float() && cast.0.is_integer() => self.saturating_cast(x[0], dtype, cast.0),
            Op::Cast(cast) => self.cast(x[0], dtype, cast.0),
            Op::BitCast(op) => {
                self.names.needs_recent_opset.set(true);
                self.add_with("BitCast", x, vec![int("to", tensor::code(op.0))])
            }
            Op::StopGradient(_) => x[0].to_owned(),
            Op::Reshape(_) | Op::Conform(_) => self.reshape(x[0], ty.shape()),
            Op::Transpose(transpose) => self.add_with("Transpose", x, vec![ints("perm", transpose.order.clone())]),
            Op::Slice(slice) => {
                let [start, end, axis] = [&slice.bounds[0], &slice.bounds[1], &slice.axis.into()]
                    .map(|dim| self.shape(std::slice::from_ref(dim)));
                self.add("Slice", &[x[0], &start, &end, &axis])
            }
            Op::Concat(concat) => self.add_with("Concat", x, vec![int("axis", concat.axis)]),
            Op::Gather(_) => {
                let indices = self.cast(x[1], types[1].dtype(), DType::I64);
                self.add("Gather", &[x[0], &indices])
            }
            Op::Scatter(_) => self.scatter([x[0], x[1], x[2]], [&types[1], ty], "none"),
            Op::ScatterAdd(_) => {
                let zero = self.number(dtype, 0.0);
                let zeros = self.expand(&zero, ty);
                self.scatter([&zeros, x[1], x[0]], [&types[1], ty], "add")
            }
            Op::OneHot(op) => {
                let indices = self.cast(x[0], dtype, DType::I64);
                let classes = self.range(&op.classes);
                let column = self.reshape(&indices, ty.with_dim(ty.rank() - 1, 1).shape());
                self.add("Equal", &[&column, &classes])
            }
            Op::ArgSort(_) => {
                let count = self.shape(&ty.shape()[ty.rank() - 1..]);
                self.add_many("TopK", &[x[0], &count], vec![int("largest", 0)], 2).remove(1)
            }
            Op::Suppression(_) => self.suppression([x[0], x[1], x[2], x[3]], ty),
            Op::ArgMax(op) => self.add_with("ArgMax", x, vec![int("axis", op.axis), int("keepdims", 0)]),
            Op::Reduce(reduce) => {
                let op = if reduce.reduction == Reduction::Sum { "ReduceSum" } else { "ReduceMax" };
                let axes = self.list(&reduce.axes);
                self.add_with(op, &[x[0], &axes], vec![int("keepdims", u8::from(reduce.keep))])
            }
            Op::Cumulative(op) => {
                self.names.needs_recent_opset.set(self.names.needs_recent_opset.get() || op.multiplies);
                let axis = self.number(DType::I64, op.axis as f64);
                let name = if op.multiplies { "CumProd" } else { "CumSum" };
                self.add_with(name, &[x[0], &axis], vec![int("reverse", u8::from(op.reverse))])
            }
            Op::Softmax(op) => {
                self.add_with(if op.log { "LogSoftmax" } else { "Softmax" }, x, vec![int("axis", op.axis)])
            }
            Op::Fourier(op) => self.fourier(*op, x[0], ty),
            Op::Normalize(op) => return Ok(self.normalize(op, x[0], ty)),
            Op::MatMul(matmul) => {
                let order = (0..ty.rank() - 2).chain([ty.rank() - 1, ty.rank() - 2]);
                let [a, b] = [(x[0], matmul.transpose_left), (x[1], matmul.right == RightLayout::Transposed)].map(
                    |(x, is_transposed)| {
                        if is_transposed {
                            self.add_with("Transpose", &[x], vec![ints("perm", order.clone())])
                        } else {
                            x.to_owned()
                        }
                    },
                );
                self.add("MatMul", &[&a, &b])
            }
            Op::Conv(conv) => self.conv(conv, x, &types[1]).ok_or_else(|| refusal(node))?,
            Op::WindowPool(pool) if pool.reduction == Reduction::Sum => {
                let means = self.add_with(
                    "AveragePool",
                    x,
                    [window(&pool.window_axes), vec![int("count_include_pad", 1)]].concat(),
                );
                let count =
                    self.number(dtype, pool.window_axes.iter().map(|window_axis| window_axis.size as f64).product());
                self.add("Mul", &[&means, &count])
            }
            Op::WindowPool(pool) => self.add_with("MaxPool", x, window(&pool.window_axes)),
            _ => return Err(refusal(node)),
        }])
    }

    /// `DFT` needs a batch axis before its own, and its inverse divides by the length.
    fn fourier(&mut self, op: Fourier, x: &str, ty: &Type) -> String {
        let batched = self.reshape(x, &[&[Dim::ONE], ty.shape()].concat());
        let attributes = vec![int("inverse", u8::from(op.is_inverse))];
        // The usual opset has the axis as an attribute, and the recent one as an input.
        self.names.needs_recent_opset.set(true);
        let axis = self.number(DType::I64, (op.axis + 1) as f64);
        let spectrum = self.add_with("DFT", &[&batched, "", &axis], attributes);
        let spectrum = self.reshape(&spectrum, ty.shape());
        if !op.is_inverse {
            return spectrum;
        }
        let len = self.shape(&ty.shape()[op.axis..=op.axis]);
        let len = self.cast(&len, DType::I64, ty.dtype());
        self.add("Mul", &[&spectrum, &len])
    }

    fn range(&mut self, size: &Dim) -> String {
        let vector = self.shape(std::slice::from_ref(size));
        let [start, limit, step] =
            [self.number(DType::I64, 0.0), self.reshape(&vector, &[]), self.number(DType::I64, 1.0)];
        self.add("Range", &[&start, &limit, &step])
    }

    fn unary(&mut self, op: Unary, x: &str, dtype: DType) -> String {
        match op {
            Unary::Relu | Unary::Neg if dtype.is_integer() => {
                let zero = self.number(dtype, 0.0);
                self.add(if op == Unary::Neg { "Sub" } else { "Max" }, &[&zero, x])
            }
            _ => self.add(&capitalised(Op::from(op).name()), &[x]),
        }
    }

    fn binary(&mut self, op: Binary, x: [&str; 2], dtype: DType) -> String {
        match (op, dtype == DType::Bool) {
            (Binary::Max, true) => self.add("Or", &x),
            (Binary::Min, true) => self.add("And", &x),
            (Binary::Max, _) => self.add("Max", &x),
            (Binary::Min, _) => self.add("Min", &x),
            (Binary::And | Binary::Or | Binary::Xor, false) => self.add(&format!("Bitwise{op:?}"), &x),
            // ONNX Runtime turns `1 / b * c` into `c / b`, for integers too, unless the quotient is read twice.
            (Binary::Div, _) if dtype.is_integer() => {
                let quotient = self.add("Div", &x);
                self.add("BitwiseOr", &[&quotient, &quotient])
            }
            (Binary::Rem, _) => self.add_with("Mod", &x, vec![int("fmod", 1)]),
            _ => self.add(&format!("{op:?}"), &x),
        }
    }

    /// Element by element, since runtimes spread whole rows over threads, which then race for equal indices.
    fn scatter(
        &mut self,
        [table, indices, rows]: [&str; 3],
        [of_indices, ty]: [&Type; 2],
        reduction: &'static str,
    ) -> String {
        let flat = ty.with_dim(0, of_indices.count());
        let indices = self.cast(indices, of_indices.dtype(), DType::I64);
        let column = self.reshape(&indices, &[vec![of_indices.count()], vec![Dim::ONE; ty.rank() - 1]].concat());
        let indices = self.expand(&column, &flat.with_dtype(DType::I64));
        let rows = self.reshape(rows, flat.shape());
        self.add_with("ScatterElements", &[table, &indices, &rows], vec![text("reduction", reduction)])
    }

    fn normalize(&mut self, op: &Normalize, x: &str, ty: &Type) -> Vec<String> {
        let one = self.number(ty.dtype(), 1.0);
        let row = &ty.shape()[op.axis..];
        if ty.dtype() == DType::F32 && matches!(row, [size] if size.fixed() > Some(0)) {
            let gain = self.expand(&one, &ty.with_shape(row));
            let mut results =
                self.add_many("LayerNormalization", &[x, &gain], vec![float("epsilon", op.epsilon.real())], 3);
            results.remove(1);
            return results;
        }
        let axes = self.list(&[op.axis]);
        let epsilon = self.number(ty.dtype(), op.epsilon.real());
        let mean = self.add("ReduceMean", &[x, &axes]);
        let centred = self.add("Sub", &[x, &mean]);
        let steps = [("Mul", &centred), ("ReduceMean", &axes), ("Add", &epsilon)];
        let variance = steps.into_iter().fold(centred.clone(), |x, (op, other)| self.add(op, &[&x, other]));
        let deviation = self.add("Sqrt", &[&variance]);
        let scale = self.add("Div", &[&one, &deviation]);
        vec![self.add("Mul", &[&centred, &scale]), scale]
    }

    /// `second` is the type of the second operand.
    fn conv(&mut self, conv: &Conv, x: &[&str], second: &Type) -> Option<String> {
        let attributes = [window(&conv.window_axes), vec![int("group", conv.groups)]].concat();
        match conv.gives {
            Factor::Output => Some(self.add_with("Conv", x, attributes)),
            Factor::Input => {
                let extra = ints("output_padding", conv.output_padding(second)?);
                Some(self.add_with("ConvTranspose", &[x[1], x[0]], [attributes, vec![extra]].concat()))
            }
            Factor::Weight => None,
        }
    }
}
