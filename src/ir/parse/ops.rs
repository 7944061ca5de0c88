//! Reading the ops that have no body. This undoes [`OpDef::attributes`](crate::ir::ops::OpDef::attributes), and takes
//! from the types of the operands and results whatever the text does not repeat.

use super::cursor::Cursor;
use super::literals::Elements;
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::ir::ops::{
    ArgMax, ArgSort, Attention, AttentionGrad, Barrier, BitCast, Broadcast, Cast, Concat, Conform, Constant, Conv, Ctc,
    Cumulative, Custom, Dequantize, Distribution, ENCODINGS, Factor, Fill, Fourier, Gather, Iota, Lengths, MatMul,
    Measure, Normalize, Omitted, OneHot, Orthonormalize, Pooling, Random, Recompute, Reduce, Reduction, Reshape,
    Scatter, ScatterAdd, SegmentExpand, SegmentMask, SegmentReduce, Select, Size, Sizing, Slice, Softmax, Spread,
    StopGradient, SumTo, Suppression, Take, TopK, Training, Transpose, Unpool, WindowAxis, WindowPool,
};
use crate::ir::{Dim, Op, Type, registered};
use crate::tensor::Scalar;

/// Whether what follows the name of an op are its attributes, and not operands.
pub(super) fn has_no_operands(name: &str, cursor: Cursor<'_>) -> bool {
    let is_source = matches!(name, "constant" | "fill" | "size" | "lengths");
    is_source || cursor.is_at_line_end() || { cursor }.eat_key("attributes")
}

/// A node as far as it has been read, which is up to its attributes.
pub(super) struct Signature<'a, 't> {
    pub(super) name: &'a str,
    /// Where the name stands.
    pub(super) start: Cursor<'t>,
    pub(super) operands: &'a [&'a Type],
    /// There is at least one.
    pub(super) results: &'a [Type],
}

impl Signature<'_, '_> {
    /// The size of an axis of the first result.
    fn dim(&self, axis: isize) -> Result<Dim> {
        let ty = &self.results[0];
        let axis =
            ty.axis(axis).map_err(|error| self.start.locate(error.context(format_args!("in the result {ty}"))))?;
        Ok(ty.shape()[axis].clone())
    }

    /// Reads the attributes, and returns the op.
    pub(super) fn read_op(&self, cursor: &mut Cursor<'_>) -> Result<Op> {
        let name = self.name;
        let ty = &self.results[0];
        let dtype = ty.dtype();
        let shape = ty.shape().to_vec();
        let operand_shape = self.operands.first().map_or(&[][..], |operand| operand.shape());
        let reduction = if name.starts_with("sum") { Reduction::Sum } else { Reduction::Max };
        let random =
            |distribution| Random { distribution, each: ty.with_shape(shape.iter().skip(operand_shape.len())) };
        Ok(match name {
            "constant" => match cursor.elements(ty)? {
                Elements::Given(tensor) => Constant(tensor).into(),
                Elements::Omitted(checksum) => Omitted { ty: ty.clone(), checksum }.into(),
            },
            "fill" => Fill { ty: ty.clone(), value: cursor.element(dtype)? }.into(),
            "size" => Size { dim: cursor.size()?, dtype }.into(),
            "lengths" => Lengths { level: cursor.size()?, dtype }.into(),
            "arange" | "positions" => Iota { size: self.dim(0)?, restarts: name == "positions" }.into(),
            "training" => Training.into(),
            "keys" => random(Distribution::Keys).into(),
            "uniform" => random(Distribution::Uniform).into(),
            "normal" => random(Distribution::Normal).into(),
            "sequences" => Sizing { measure: Measure::Sequences, size: self.dim(0)? }.into(),
            "unique" => Sizing { measure: Measure::Unique, size: self.dim(0)? }.into(),
            "count" => Sizing { measure: Measure::Count, size: self.dim(0)? }.into(),

            "select" => Select.into(),
            "cast" => Cast(dtype).into(),
            "bitcast" => BitCast(dtype).into(),
            "stop_gradient" => StopGradient.into(),
            "recompute" => Recompute { results: self.results.len() }.into(),
            "barrier" => Barrier.into(),

            "reshape" => Reshape { shape }.into(),
            "conform" => Conform { shape, reason: "conform".into() }.into(),
            "broadcast" => Broadcast { shape }.into(),
            "sum_to" => SumTo { shape }.into(),
            "transpose" => Transpose { order: cursor.key("order")?.counts()? }.into(),
            "slice" => {
                let axis = cursor.axis()?;
                let start = cursor.size()?;
                cursor.require("..")?;
                Slice { axis, bounds: [start, cursor.size()?] }.into()
            }
            "concat" => Concat { axis: cursor.axis()? }.into(),

            "gather" => Gather.into(),
            "scatter_add" => ScatterAdd { rows: self.dim(0)? }.into(),
            "scatter" => Scatter.into(),
            "one_hot" => OneHot { classes: self.dim(-1)? }.into(),
            "take" => {
                let depths = cursor.depths()?;
                let is_checked = !cursor.eat_word("or");
                if !is_checked {
                    cursor.require_word("zero")?;
                }
                Take { depths, is_checked }.into()
            }
            "spread" => Spread { depths: cursor.depths()?, shape }.into(),
            "argsort" => ArgSort.into(),
            "top_k" => TopK { count: self.dim(-1)?, is_descending: !cursor.eat_word("ascending") }.into(),
            "non_max_suppression" => Suppression { count: self.dim(-1)? }.into(),

            "sum" | "max" => {
                Reduce { reduction, axes: cursor.key("axes")?.counts()?, keep: shape.len() == operand_shape.len() }
                    .into()
            }
            "argmax" => ArgMax { axis: cursor.axis()? }.into(),
            "cumsum" | "cumprod" => {
                Cumulative { axis: cursor.axis()?, multiplies: name == "cumprod", reverse: cursor.eat_word("reverse") }
                    .into()
            }
            "softmax" | "log_softmax" => Softmax { axis: cursor.axis()?, log: name == "log_softmax" }.into(),
            "normalize" => {
                Normalize { axis: cursor.axis()?, epsilon: Scalar::Real(cursor.key("epsilon")?.float()?) }.into()
            }
            "orthonormalize" => Orthonormalize.into(),
            "fft" => Fourier { axis: cursor.axis()?, is_inverse: cursor.eat_word("inverse") }.into(),

            "matmul" => cursor.matmul()?.into(),
            "dequantize" => Dequantize {
                encoding: cursor.key("encoding")?.one_of(&ENCODINGS)?,
                order: cursor.key("order")?.counts()?,
                shape: ty.fixed_shape().ok_or_else(|| self.start.locate(error!(Type, "{ty} has no fixed shape")))?,
            }
            .into(),
            "attention" => cursor.attention()?.into(),
            "attention_gradient" => AttentionGrad(cursor.attention()?).into(),
            "conv" => cursor.conv(Factor::Output, operand_shape)?.into(),
            "conv_weight" => cursor.conv(Factor::Weight, operand_shape)?.into(),
            "conv_transpose" => cursor.conv(Factor::Input, &shape)?.into(),
            "sum_pool" | "max_pool" => cursor.pool(reduction)?.into(),
            "sum_unpool" | "max_unpool" => Unpool(cursor.pool(reduction)?).into(),

            "sequence_pool" => SegmentReduce(cursor.pooling()?).into(),
            "sequence_choice" => SegmentMask(cursor.pooling()?).into(),
            "sequence_expand" => SegmentExpand { level: self.dim(0)? }.into(),
            "ctc" | "ctc_gradient" => Ctc { blank: cursor.key("blank")?.count()?, is_gradient: name != "ctc" }.into(),
            _ => match name.strip_prefix(Custom::PREFIX) {
                Some(name) => {
                    let attributes = if cursor.eat_key("attributes") { cursor.quoted()? } else { String::new() };
                    let op = registered(name, &attributes).map_err(|error| self.start.locate(error))?;
                    Custom { op, operands: self.operands.len(), results: self.results.len() }.into()
                }
                None => {
                    Op::elementwise(name).ok_or_else(|| self.start.locate(error!(Format, "there is no op `{name}`")))?
                }
            },
        })
    }
}

impl Cursor<'_> {
    /// Reads `key=`, if it comes next.
    pub(super) fn eat_key(&mut self, key: &str) -> bool {
        let mut after = *self;
        let is_next = after.eat_word(key) && after.eat("=");
        if is_next {
            *self = after;
        }
        is_next
    }

    pub(super) fn key(&mut self, key: &str) -> Result<&mut Self> {
        if self.eat_key(key) { Ok(self) } else { Err(self.expected(&format!("`{key}=`"))) }
    }

    fn axis(&mut self) -> Result<usize> {
        self.key("axis")?.count()
    }

    fn counts(&mut self) -> Result<Vec<usize>> {
        self.require("[")?;
        self.list("]", &mut Self::count)
    }

    fn depths(&mut self) -> Result<[usize; 2]> {
        let start = *self.key("levels")?;
        self.counts()?.try_into().map_err(|_| start.expected("two numbers of levels"))
    }

    fn pooling(&mut self) -> Result<Pooling> {
        self.one_of(&[("sum", Pooling::Sum), ("max", Pooling::Max), ("first", Pooling::First), ("last", Pooling::Last)])
    }

    fn attention(&mut self) -> Result<Attention> {
        let scale = Scalar::Real(self.key("scale")?.float()?);
        Ok(Attention { scale, is_causal: self.eat_word("causal"), form: Default::default() })
    }

    /// `input` is the shape of the convolution's input, whichever of the operands and the result that is.
    fn conv(&mut self, gives: Factor, input: &[Dim]) -> Result<Conv> {
        let window_axes = self.window()?;
        let groups = if self.eat_key("groups") { self.count()? } else { 1 };
        let spatial = input.iter().skip(2).cloned().collect_dyn();
        Ok(Conv { gives, window_axes, groups, spatial, allows_bf16: self.allows_bf16()? })
    }

    fn matmul(&mut self) -> Result<MatMul> {
        let sides = [("left", (true, false)), ("right", (false, true)), ("both", (true, true))];
        let (left, right) = if self.eat_key("transpose") { self.one_of(&sides)? } else { (false, false) };
        Ok(MatMul { allows_bf16: self.allows_bf16()?, ..MatMul::new(left, right) })
    }

    fn allows_bf16(&mut self) -> Result<bool> {
        if self.eat_key("precision") { self.one_of(&[("bf16", true)]) } else { Ok(false) }
    }

    fn pool(&mut self, reduction: Reduction) -> Result<WindowPool> {
        Ok(WindowPool {
            reduction,
            window_axes: self.window()?,
            axis: if self.eat_word("channels_last") { 1 } else { 2 },
        })
    }

    fn window(&mut self) -> Result<Vec<WindowAxis>> {
        type Read = fn(&mut Cursor<'_>, &mut WindowAxis) -> Result<()>;

        let sizes = self.key("window")?.counts()?;
        let mut axes: Vec<_> = sizes.into_iter().map(|size| WindowAxis { size, ..WindowAxis::UNIT }).collect_dyn();
        let optional: [(&str, Read); 3] = [
            ("stride", |cursor, axis| cursor.count().map(|stride| axis.stride = stride)),
            ("dilation", |cursor, axis| cursor.count().map(|dilation| axis.dilation = dilation)),
            ("padding", |cursor, axis| {
                let before = cursor.count()?;
                cursor.require("+")?;
                cursor.count().map(|after| axis.padding = [before, after])
            }),
        ];
        for (key, read) in optional {
            if self.eat_key(key) {
                self.require("[")?;
                for (index, axis) in axes.iter_mut().enumerate() {
                    self.require(if index == 0 { "" } else { "," })?;
                    read(self, axis)?;
                }
                self.require("]")?;
            }
        }
        Ok(axes)
    }
}
