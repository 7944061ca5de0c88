//! Finding the weights of a program, and deciding which can be narrow.

use indexmap::IndexMap;
use rillgraph_kernels::quantize::{BLOCK, MAX_DEPTH};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Narrowing, Precision};
use crate::ir::ops::{Conv, Factor, RightLayout};
use crate::ir::view::{Node, Value};
use crate::ir::{Interface, Kind, Op, Program};
use crate::tensor::{DType, Tensor};

/// A sum of fewer terms gains nothing from `bf16`, and is often one of positions and frequencies, which need every bit.
const MIN_BF16_DEPTH: usize = 16;

/// A value that does not depend on the inputs, and that a matmul, a convolution or a lookup reads. It is stored state, or
/// is computed from that, as the matrices of an imported LSTM are.
pub(super) struct Weight<'p> {
    pub(super) value: Value<'p>,
    /// The names of the state that it is computed from.
    pub(super) sources: Vec<&'p str>,
    /// The first of those.
    pub(super) name: &'p str,
    /// Its axes as its first reader takes them: that of its outputs, and then those that are summed over.
    pub(super) order: Vec<usize>,
    pub(super) is_looked_up: bool,
    pub(super) is_multiplied: bool,
    /// Why it and its readers stay as they are.
    pub(super) reason_kept: Option<&'static str>,
    /// How it is to be stored. It is `F32` if only its arithmetic is narrow.
    pub(super) storage: Precision,
    /// Its narrow form, once it has been converted.
    pub(super) converted: Option<Tensor>,
}

/// How a node reads a weight.
#[derive(Clone)]
pub(super) struct Reading<'p> {
    pub(super) weight: Value<'p>,
    pub(super) operand: usize,
    /// Whether the operand is the transpose of the weight.
    pub(super) is_transposed: bool,
}

pub(super) struct Survey<'p> {
    pub(super) precision: Precision,
    pub(super) weights: IndexMap<Value<'p>, Weight<'p>>,
    /// By the result of each node that reads a weight.
    pub(super) readings: FxHashMap<Value<'p>, Reading<'p>>,
}

/// What a value that is the same for all inputs is computed from.
#[derive(Clone, Default)]
struct Provenance<'p> {
    sources: Vec<&'p str>,
    /// Whether it has been through integers, so that it is quantised already.
    is_quantized: bool,
}

impl<'p> Survey<'p> {
    pub(super) fn new(program: &'p Program, settings: &Narrowing, chosen: &dyn Fn(&str) -> bool) -> Self {
        let interface = &program.graph.interface;
        let judge = Judge { interface, settings, chosen, trainable: program.trainable().collect() };
        let mut survey =
            Self { precision: settings.precision, weights: IndexMap::new(), readings: FxHashMap::default() };
        let mut fixed = FxHashMap::default();
        for node in program.nodes().filter(|node| node.node.op.body().is_none()) {
            let operands = node.operands();
            let provenances = Vec::from_iter(operands.iter().map(|operand| provenance(interface, &fixed, operand)));
            if let Some(own) = provenance_of_results(&node, &provenances) {
                fixed.extend(node.results().into_iter().map(|result| (result, own.clone())));
                continue;
            }
            let is_weight = |operand: usize| provenances[operand].as_ref().is_some_and(|it| !it.sources.is_empty());
            let Some((reading, order)) = reading_of(&node, &is_weight) else { continue };
            let Some(Provenance { sources, is_quantized }) = provenances[reading.operand].clone() else { continue };
            let weight = survey.weights.entry(reading.weight.clone()).or_insert_with(|| {
                let mut weight = Weight {
                    value: reading.weight.clone(),
                    name: sources[0],
                    sources,
                    order: order.clone().unwrap_or_default(),
                    is_looked_up: false,
                    is_multiplied: false,
                    reason_kept: None,
                    storage: Precision::F32,
                    converted: None,
                };
                match if is_quantized { Err("quantised already") } else { judge.storage(&node, &weight, order) } {
                    Ok(storage) => weight.storage = storage,
                    Err(reason) => weight.reason_kept = Some(reason),
                }
                weight
            });
            *if let Op::Gather(_) = node.node.op { &mut weight.is_looked_up } else { &mut weight.is_multiplied } = true;
            survey.readings.insert(node.results().swap_remove(0), reading);
        }
        for weight in survey.weights.values_mut().filter(|weight| weight.is_looked_up) {
            match (weight.storage, weight.is_multiplied) {
                // A table that also gives a language model's logits would lose too much with four bits.
                (Precision::Int4, true) => weight.storage = Precision::Int8,
                (Precision::F32, false) => _ = weight.reason_kept.get_or_insert("only looked up"),
                _ => {}
            }
        }
        survey
    }
}

/// What a value is computed from, unless it depends on the inputs. `fixed` has that for the results of earlier nodes.
fn provenance<'p>(
    interface: &'p Interface,
    fixed: &FxHashMap<Value<'p>, Provenance<'p>>,
    value: &Value<'p>,
) -> Option<Provenance<'p>> {
    if value.producer().is_some() {
        return fixed.get(value).cloned();
    }
    let name =
        value.name().filter(|&name| interface.declarations.get(name).is_some_and(|it| it.kind != Kind::Input))?;
    Some(Provenance { sources: vec![name], is_quantized: false })
}

fn provenance_of_results<'p>(node: &Node<'p>, operands: &[Option<Provenance<'p>>]) -> Option<Provenance<'p>> {
    /// What is computed from more state than this is no weight, and listing it would take quadratic time.
    const MAX_SOURCES: usize = 64;

    let op = &node.node.op;
    let varies = op.is_host_op() || matches!(op, Op::Training(_) | Op::Random(_)) || op.any_atom(&mut |_| true);
    let is_byte = |operand: &Value<'_>| matches!(operand.ty().dtype(), DType::U8 | DType::I8);
    let is_quantized = matches!(op, Op::Dequantize(_)) || node.operands().iter().any(is_byte);
    let mut own = Provenance { sources: Vec::new(), is_quantized };
    for operand in operands {
        let Provenance { sources, is_quantized } = operand.as_ref()?;
        own.is_quantized |= is_quantized;
        for name in sources {
            if !own.sources.contains(name) {
                own.sources.push(name);
            }
        }
    }
    (!varies && own.sources.len() <= MAX_SOURCES).then_some(own)
}

/// The [order](Weight::order) of a weight's axes, or why no integer kernel can read it.
type Order = Result<Vec<usize>, &'static str>;

/// How a node reads a weight, if it does.
fn reading_of<'p>(node: &Node<'p>, is_weight: &dyn Fn(usize) -> bool) -> Option<(Reading<'p>, Order)> {
    let candidates: &[usize] = match &node.node.op {
        Op::MatMul(_) => &[1, 0],
        Op::Gather(_) | Op::Conv(Conv { gives: Factor::Input, .. }) => &[0],
        Op::Conv(Conv { gives: Factor::Output, .. }) => &[1],
        _ => &[],
    };
    let operand = candidates.iter().copied().find(|&operand| is_weight(operand))?;
    let mut weight = node.operands().swap_remove(operand);
    let rank = weight.ty().rank();
    (rank >= 2 && weight.ty().dtype().is_float()).then_some(())?;

    // Ops that share a weight may each have their own transpose or widened copy of it.
    let mut is_transposed = false;
    while let Some(producer) = weight.producer() {
        let source = producer.operands().into_iter().next();
        match (&producer.node.op, source) {
            (Op::Transpose(transpose), Some(source)) if node.node.op.is_matmul() && transpose.order == [1, 0] => {
                is_transposed = !is_transposed;
                weight = source;
            }
            (Op::Cast(_), Some(source)) if source.ty().dtype().widened() == weight.ty().dtype() => weight = source,
            _ => break,
        }
    }
    let by_rows_if = |has_output_rows: bool| Ok(if has_output_rows != is_transposed { vec![0, 1] } else { vec![1, 0] });
    let order = match &node.node.op {
        Op::MatMul(_) if rank > 2 => Err("a stack of matrices"),
        Op::MatMul(matmul) if operand == 1 => by_rows_if(matmul.right == RightLayout::Transposed),
        Op::MatMul(_) if node.operands()[1].ty().mentions_active() => Err("the left operand of a matmul in a loop"),
        Op::MatMul(matmul) => by_rows_if(!matmul.transpose_left),
        Op::Conv(conv) if conv.gives == Factor::Input => Err("of a transposed convolution"),
        Op::Conv(conv) if conv.groups > 1 => Err("of a grouped convolution"),
        // The im2col matrix has the channels of each tap side by side.
        Op::Conv(_) => Ok([0].into_iter().chain(2..rank).chain([1]).collect()),
        _ if rank > 2 => Err("a table of matrices"),
        _ => by_rows_if(true),
    };
    Some((Reading { weight, operand, is_transposed }, order))
}

/// Decides what becomes of each weight.
struct Judge<'a> {
    interface: &'a Interface,
    settings: &'a Narrowing,
    chosen: &'a dyn Fn(&str) -> bool,
    trainable: FxHashSet<&'a str>,
}

impl Judge<'_> {
    /// How a weight that `node` is the first to read is to be stored, or why it stays as it is.
    fn storage(&self, node: &Node<'_>, weight: &Weight<'_>, order: Order) -> Result<Precision, &'static str> {
        let Self { interface, settings, .. } = *self;
        let require = |holds: bool, reason| if holds { Ok(()) } else { Err(reason) };
        let any_source = |test: &dyn Fn(&str) -> bool| weight.sources.iter().any(|name| test(name));
        let is_left_out = |name: &str| settings.kept_patterns.iter().any(|pattern| interface.matches(pattern, name));
        require((self.chosen)(weight.name) && !any_source(&is_left_out), "left out by a pattern")?;
        require(weight.value.ty().dtype().widened() == DType::F32, "of f64")?;
        let is_lookup = matches!(node.node.op, Op::Gather(_));
        // Tables of positions and masks are stored as state, or as parameters that the importer has seen to be no weights.
        let is_parameter = |name: &str| {
            matches!(interface.declarations[name].kind, Kind::Parameter(_))
                && !interface.untrained_notes.contains_key(name)
        };
        require(any_source(&is_parameter), "not learned")?;

        let shape = weight.value.ty().fixed_shape().ok_or("of no fixed shape")?;
        let count: usize = shape.iter().product();
        let is_trained = any_source(&|name| {
            interface.declarations[name].update.is_some() || settings.is_for_training && self.trainable.contains(name)
        });
        if settings.precision == Precision::Bf16 {
            // Weights without a narrow kernel would only be held twice.
            let Ok(order) = order else {
                return if is_lookup { Err("a table of matrices") } else { Ok(Precision::F32) };
            };
            let rows = shape[order[0]];
            require(rows > 1 && count >= rows * MIN_BF16_DEPTH, "too small")?;
            return Ok(if is_trained || settings.is_for_training { Precision::F32 } else { Precision::Bf16 });
        }
        require(!is_trained, "trained")?;
        let rows = shape[order?[0]];
        require(rows > 1 && count >= rows * BLOCK, "too small")?;
        require(count / rows <= MAX_DEPTH, "too deep for integer sums")?;
        Ok(settings.precision)
    }
}
