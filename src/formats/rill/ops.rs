//! The JSON form of each op: its attributes, and its name as `op`.

use serde_json::{Value as Json, json};

use super::wire::{Reader, Wire, Writer, field, unexpected};
use crate::error::Result;
use crate::ir::Op;
use crate::ir::ops::*;

/// Enums that are saved as one of some words.
macro_rules! words {
    ($($type:ident { $($word:literal => [$($value:tt)+]),+ $(,)? })+) => {$(
        impl Wire for $type {
            fn write(&self, _: &mut Writer<'_>) -> Json {
                match self { $($type::$($value)+ => $word.into(),)+ }
            }

            fn read(json: &Json, _: &Reader<'_>) -> Result<Self> {
                match json.as_str() {
                    $(Some($word) => Ok($type::$($value)+),)+
                    _ => Err(unexpected(concat!("one of", $(" ", $word),+), json)),
                }
            }
        }
    )+};
}

words! {
    Reduction { "sum" => [Sum], "max" => [Max] }
    Pooling { "sum" => [Sum], "max" => [Max], "first" => [First], "last" => [Last] }
    Distribution { "keys" => [Keys], "uniform" => [Uniform], "normal" => [Normal] }
    Measure { "sequences" => [Sequences], "unique" => [Unique], "count" => [Count] }
    Factor { "input" => [Input], "weight" => [Weight], "output" => [Output] }
    Role { "step" => [Step], "static" => [Static], "carry" => [Carry], "invariant" => [Invariant] }
    Control {
        "while" => [While],
        "when" => [When],
        "forward" => [Counted { reverse: false }],
        "reverse" => [Counted { reverse: true }],
    }
}

/// Structs that are saved as objects, with a key for each field. A field after a semicolon is set only by passes.
macro_rules! records {
    ($($type:ident { $($key:literal => $field:tt),* $(; $unsaved:ident)? })+) => {$(
        impl Wire for $type {
            fn write(&self, _cx: &mut Writer<'_>) -> Json {
                json!({ $($key: self.$field.write(_cx)),* })
            }

            fn read(_json: &Json, _cx: &Reader<'_>) -> Result<Self> {
                Ok(Self { $($field: field(_json, $key, _cx)?,)* $($unsaved: Default::default())? })
            }
        }
    )+};
}

records! {
    WindowAxis { "size" => size, "stride" => stride, "dilation" => dilation, "padding" => padding }
    Span { "level" => level, "reverse" => reverse, "step_levels" => step_levels }
    Rounds { "control" => control, "count" => count, "locals" => locals }
}

/// The ops that are records. Those of the elementwise tables go by the names that the IR's text has.
macro_rules! ops {
    ($($name:literal $op:ident $fields:tt)+) => {
        records! { $($op $fields)+ }

        impl Wire for Op {
            fn write(&self, cx: &mut Writer<'_>) -> Json {
                let (name, mut json) = match self {
                    $(Op::$op(op) => ($name, op.write(cx)),)+
                    Op::Unary(_) | Op::Binary(_) | Op::Compare(_) => (self.name(), json!({})),
                    Op::Fused(_) | Op::Pack(_) | Op::Im2col(_) | Op::Col2im(_) | Op::Convolve(_) | Op::Depthwise(_) | Op::NanCheck(_) | Op::Collective(_) => {
                        unreachable!("only the compiler makes {}", self.name())
                    }
                };
                json["op"] = name.into();
                json
            }

            fn read(json: &Json, cx: &Reader<'_>) -> Result<Self> {
                match json["op"].as_str().unwrap_or_default() {
                    $($name => $op::read(json, cx).map(Op::from),)+
                    name => elementwise(name).ok_or_else(|| unexpected("a known op", &json["op"])),
                }
            }
        }
    };
}

ops! {
    "constant" Constant { "tensor" => 0 }
    "fill" Fill { "type" => ty, "value" => value }
    "size" Size { "size" => dim, "dtype" => dtype }
    "lengths" Lengths { "level" => level, "dtype" => dtype }
    "iota" Iota { "size" => size, "restarts" => restarts }
    "training" Training {}
    "random" Random { "distribution" => distribution, "each" => each }
    "sizing" Sizing { "measure" => measure, "size" => size }
    "select" Select {}
    "cast" Cast { "dtype" => 0 }
    "stop_gradient" StopGradient {}
    "reshape" Reshape { "shape" => shape }
    "conform" Conform { "shape" => shape, "reason" => reason }
    "broadcast" Broadcast { "shape" => shape }
    "sum_to" SumTo { "shape" => shape }
    "transpose" Transpose { "order" => order }
    "slice" Slice { "axis" => axis, "bounds" => bounds }
    "concat" Concat { "axis" => axis }
    "gather" Gather {}
    "scatter_add" ScatterAdd { "rows" => rows }
    "scatter" Scatter {}
    "one_hot" OneHot { "classes" => classes }
    "take" Take { "depths" => depths, "checked" => is_checked }
    "spread" Spread { "depths" => depths, "shape" => shape }
    "argsort" ArgSort {}
    "reduce" Reduce { "reduction" => reduction, "axes" => axes, "keep" => keep }
    "argmax" ArgMax { "axis" => axis }
    "cumulative" Cumulative { "axis" => axis, "product" => multiplies, "reverse" => reverse }
    "softmax" Softmax { "axis" => axis, "log" => log }
    "normalize" Normalize { "axis" => axis, "epsilon" => epsilon }
    "orthonormalize" Orthonormalize {}
    "matmul" MatMul { "transpose_left" => transpose_left, "transpose_right" => right }
    "attention" Attention { "scale" => scale, "causal" => is_causal; is_strict }
    "attention_gradient" AttentionGrad { "of" => 0 }
    "conv" Conv { "gives" => gives, "slides" => window_axes, "groups" => groups, "spatial" => spatial }
    "window_pool" WindowPool { "reduction" => reduction, "slides" => window_axes, "axis" => axis }
    "unpool" Unpool { "of" => 0 }
    "sequence_pool" SegmentReduce { "pooling" => 0 }
    "sequence_choice" SegmentMask { "pooling" => 0 }
    "sequence_expand" SegmentExpand { "level" => level }
    "scan" Scan { "span" => span, "body" => body, "roles" => roles, "yields" => yields }
    "while" While { "rounds" => span, "body" => body, "roles" => roles, "yields" => yields }
}

fn elementwise(name: &str) -> Option<Op> {
    let unary = Unary::ALL.iter().map(|&op| Op::from(op));
    let binary = Binary::ALL.iter().map(|&op| op.into()).chain(Compare::ALL.iter().map(|&op| op.into()));
    unary.chain(binary).find(|op| op.name() == name)
}

/// Whether it is transposed. Only the compiler packs.
impl Wire for RightLayout {
    fn write(&self, _: &mut Writer<'_>) -> Json {
        (*self == RightLayout::Transposed).into()
    }

    fn read(json: &Json, cx: &Reader<'_>) -> Result<Self> {
        Ok(MatMul::new(false, bool::read(json, cx)?).right)
    }
}

/// A word, or the number of a carry's operand.
impl Wire for Yield {
    fn write(&self, _: &mut Writer<'_>) -> Json {
        match *self {
            Yield::Carry(operand) => operand.into(),
            Yield::Stack => "stack".into(),
            Yield::Sum => "sum".into(),
        }
    }

    fn read(json: &Json, cx: &Reader<'_>) -> Result<Self> {
        match json.as_str() {
            Some("stack") => Ok(Yield::Stack),
            Some("sum") => Ok(Yield::Sum),
            _ => usize::read(json, cx).map(Yield::Carry),
        }
    }
}
