//! How each op is saved. A new primitive op needs a row in the last table here, and nothing else in this folder.
//!
//! Each table declares plain types of the [schema](super::schema), and their conversions from and to the IR types of
//! the same names. Left of each `=` stands a word of the file format, which must never change. Right of it stands the
//! IR's name for the same thing, which may.

use std::sync::Arc;

use rillgraph_kernels::quantize::Encoding;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::convert::{Reader, Saved, Writer, load_field};
use super::schema::{Block, CustomOp, DType, Dim, Scalar, TensorName, Type, Yield};
use crate::error::{Result, error};
use crate::formats::json::{SchemaError, typed};
use crate::ir::ops as ir;

/// Declares enums whose variants are saved as their names in lower case.
macro_rules! words {
    ($($type:ident { $($word:ident = [$($variant:tt)+]),+ $(,)? })+) => {$(
        #[derive(Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub(super) enum $type {
            $($word,)+
        }

        impl Saved for ir::$type {
            type Schema = $type;

            fn save(&self, _: &mut Writer<'_>) -> $type {
                match self { $(Self::$($variant)+ => $type::$word,)+ }
            }

            fn load(saved: &$type, _: &Reader<'_>) -> Result<Self> {
                Ok(match saved { $($type::$word => Self::$($variant)+,)+ })
            }
        }
    )+};
}

words! {
    Reduction { Sum = [Sum], Max = [Max] }
    Pooling { Sum = [Sum], Max = [Max], First = [First], Last = [Last] }
    Distribution { Keys = [Keys], Uniform = [Uniform], Normal = [Normal] }
    Measure { Sequences = [Sequences], Unique = [Unique], Count = [Count] }
    Factor { Input = [Input], Weight = [Weight], Output = [Output] }
    Role { Step = [Step], Static = [Static], Carry = [Carry], Invariant = [Invariant] }
    Control {
        While = [While],
        When = [When],
        Forward = [Counted { reverse: false }],
        Reverse = [Counted { reverse: true }],
    }
}

/// Declares structs from fields of the form `key: SchemaType = ir_field`. An IR field after a semicolon is not saved,
/// since only passes set it.
macro_rules! records {
    ($($type:ident { $($(#[$serde:meta])? $key:ident: $schema:ty = $field:tt),* $(; $unsaved:ident)? })+) => {$(
        #[derive(Serialize, Deserialize)]
        pub(super) struct $type {
            $($(#[$serde])? $key: $schema,)*
        }

        impl Saved for ir::$type {
            type Schema = $type;

            fn save(&self, _cx: &mut Writer<'_>) -> $type {
                $type { $($key: self.$field.save(_cx),)* }
            }

            fn load(_saved: &$type, _cx: &Reader<'_>) -> Result<Self> {
                Ok(Self {
                    $($field: load_field(stringify!($key), &_saved.$key, _cx)?,)*
                    $($unsaved: Default::default())?
                })
            }
        }
    )+};
}

records! {
    WindowAxis { size: usize = size, stride: usize = stride, dilation: usize = dilation, padding: [usize; 2] = padding }
    Span { level: Dim = level, reverse: bool = reverse, step_levels: Vec<String> = step_levels }
    Rounds { control: Control = control, count: Dim = count, locals: Vec<String> = locals }
}

/// Declares [`Op`] from rows of a saved name and a record. The match on the IR's ops has no wildcard, so an op that is
/// neither in a row nor listed as internal fails to compile. The row then serves for both writing and reading.
macro_rules! ops {
    (internal: $($internal:ident),+; $($name:literal $op:ident $fields:tt)+) => {
        records! { $($op $fields)+ }

        /// An op with its attributes. It serializes as the attributes alone.
        #[derive(Serialize)]
        #[serde(untagged)]
        pub(super) enum Op {
            $($op($op),)+
            /// An op without attributes from the IR's elementwise tables, under the name that the IR's text has.
            Elementwise {
                #[serde(skip)]
                name: String,
            },
        }

        impl Op {
            pub(super) fn name(&self) -> &str {
                match self {
                    $(Op::$op(_) => $name,)+
                    Op::Elementwise { name } => name,
                }
            }

            /// Reads the op called `name` from the object that has its attributes.
            pub(super) fn from_attributes(name: String, attributes: &Json) -> Result<Self, SchemaError> {
                match name.as_str() {
                    $($name => Ok(Op::$op(typed(attributes)?)),)+
                    _ => Ok(Op::Elementwise { name }),
                }
            }
        }

        impl Saved for ir::Op {
            type Schema = Op;

            fn save(&self, cx: &mut Writer<'_>) -> Op {
                match self {
                    $(Self::$op(op) => Op::$op(ir::$op::save(op, cx)),)+
                    Self::Unary(_) | Self::Binary(_) | Self::Compare(_) => {
                        Op::Elementwise { name: self.name().to_owned() }
                    }
                    $(Self::$internal(_))|+ => unreachable!("only the compiler makes {}", self.name()),
                }
            }

            fn load(saved: &Op, cx: &Reader<'_>) -> Result<Self> {
                match saved {
                    $(Op::$op(op) => Ok(ir::$op::load(op, cx)?.into()),)+
                    Op::Elementwise { name } => elementwise(name),
                }
            }
        }
    };
}

ops! {
    internal: Fused, Pack, PackNarrow, DecodeRows, EncodeRows, Im2col, Col2im, Convolve, ConvolveTransposed,
        Depthwise, GatherAlong, NanCheck, Collective, CacheAppend, CachedAttention;

    "constant" Constant { tensor: TensorName = 0 }
    "omitted" Omitted { r#type: Type = ty, checksum: u32 = checksum }
    "fill" Fill { r#type: Type = ty, value: Scalar = value }
    "size" Size { size: Dim = dim, dtype: DType = dtype }
    "lengths" Lengths { level: Dim = level, dtype: DType = dtype }
    "iota" Iota { size: Dim = size, restarts: bool = restarts }
    "training" Training {}
    "random" Random { distribution: Distribution = distribution, each: Type = each }
    "sizing" Sizing { measure: Measure = measure, size: Dim = size }
    "select" Select {}
    "cast" Cast { dtype: DType = 0 }
    "bitcast" BitCast { dtype: DType = 0 }
    "stop_gradient" StopGradient {}
    "recompute" Recompute { results: usize = results }
    "barrier" Barrier {}
    "custom_gradient" CustomGradient { results: usize = results, body: Block = body, targets: Vec<usize> = targets }
    "custom" Custom { definition: CustomOp = op, inputs: usize = operands, results: usize = results }
    "reshape" Reshape { shape: Vec<Dim> = shape }
    "conform" Conform { shape: Vec<Dim> = shape, reason: String = reason }
    "broadcast" Broadcast { shape: Vec<Dim> = shape }
    "sum_to" SumTo { shape: Vec<Dim> = shape }
    "transpose" Transpose { order: Vec<usize> = order }
    "slice" Slice { axis: usize = axis, bounds: [Dim; 2] = bounds }
    "concat" Concat { axis: usize = axis }
    "gather" Gather {}
    "scatter_add" ScatterAdd { rows: Dim = rows }
    "scatter" Scatter {}
    "one_hot" OneHot { classes: Dim = classes }
    "take" Take { depths: [usize; 2] = depths, checked: bool = is_checked }
    "spread" Spread { depths: [usize; 2] = depths, shape: Vec<Dim> = shape }
    "argsort" ArgSort {}
    "top_k" TopK { count: Dim = count, descending: bool = is_descending }
    "non_max_suppression" Suppression { count: Dim = count }
    "reduce" Reduce { reduction: Reduction = reduction, axes: Vec<usize> = axes, keep: bool = keep }
    "argmax" ArgMax { axis: usize = axis }
    "cumulative" Cumulative { axis: usize = axis, product: bool = multiplies, reverse: bool = reverse }
    "softmax" Softmax { axis: usize = axis, log: bool = log }
    "normalize" Normalize { axis: usize = axis, epsilon: Scalar = epsilon }
    "orthonormalize" Orthonormalize {}
    "fft" Fourier { axis: usize = axis, inverse: bool = is_inverse }
    "matmul" MatMul {
        transpose_left: bool = transpose_left, transpose_right: bool = right,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")] bf16: bool = allows_bf16
    }
    "dequantize" Dequantize { encoding: String = encoding, shape: Vec<usize> = shape, order: Vec<usize> = order }
    "attention" Attention { scale: Scalar = scale, causal: bool = is_causal; form }
    "attention_gradient" AttentionGrad { of: Attention = 0 }
    "conv" Conv {
        gives: Factor = gives, slides: Vec<WindowAxis> = window_axes, groups: usize = groups, spatial: Vec<Dim> = spatial,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")] bf16: bool = allows_bf16
    }
    "window_pool" WindowPool {
        reduction: Reduction = reduction, slides: Vec<WindowAxis> = window_axes, axis: usize = axis
    }
    "unpool" Unpool { of: WindowPool = 0 }
    "sequence_pool" SegmentReduce { pooling: Pooling = 0 }
    "sequence_choice" SegmentMask { pooling: Pooling = 0 }
    "sequence_expand" SegmentExpand { level: Dim = level }
    "ctc" Ctc { blank: usize = blank, gradient: bool = is_gradient }
    "scan" Scan { span: Span = span, body: Block = body, roles: Vec<Role> = roles, yields: Vec<Yield> = yields }
    "while" While { rounds: Rounds = span, body: Block = body, roles: Vec<Role> = roles, yields: Vec<Yield> = yields }
}

fn elementwise(name: &str) -> Result<ir::Op> {
    ir::Op::elementwise(name).ok_or_else(|| error!(Format, "`op`: expected a known op, not {name:?}"))
}

/// Saved as whether the operand is transposed. Only the compiler prepacks one.
impl Saved for ir::RightLayout {
    type Schema = bool;

    fn save(&self, _: &mut Writer<'_>) -> bool {
        *self == Self::Transposed
    }

    fn load(&is_transposed: &bool, _: &Reader<'_>) -> Result<Self> {
        Ok(if is_transposed { Self::Transposed } else { Self::Plain })
    }
}

impl Saved for Encoding {
    type Schema = String;

    fn save(&self, _: &mut Writer<'_>) -> String {
        ir::encoding_name(*self).to_owned()
    }

    fn load(saved: &String, _: &Reader<'_>) -> Result<Self> {
        let known = ir::ENCODINGS.iter().find(|(name, _)| name == saved);
        Ok(known.ok_or_else(|| error!(Format, "expected a known encoding, not {saved:?}"))?.1)
    }
}

impl Saved for Arc<dyn crate::ir::CustomOp> {
    type Schema = CustomOp;

    fn save(&self, _: &mut Writer<'_>) -> CustomOp {
        CustomOp { name: self.name().to_owned(), attributes: self.attributes() }
    }

    fn load(saved: &CustomOp, _: &Reader<'_>) -> Result<Self> {
        crate::ir::registered(&saved.name, &saved.attributes)
    }
}

impl Saved for ir::Yield {
    type Schema = Yield;

    fn save(&self, _: &mut Writer<'_>) -> Yield {
        match *self {
            Self::Carry(operand) => Yield::Carry(operand),
            Self::Stack => Yield::Stack,
            Self::Sum => Yield::Sum,
        }
    }

    fn load(saved: &Yield, _: &Reader<'_>) -> Result<Self> {
        Ok(match *saved {
            Yield::Carry(operand) => Self::Carry(operand),
            Yield::Stack => Self::Stack,
            Yield::Sum => Self::Sum,
        })
    }
}
