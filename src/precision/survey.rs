//! Finding the weights of a program, and the ops that read them.

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use super::policy::{Order, StoragePolicy};
use super::{Conversion, Precision};
use crate::ir::ops::{Conv, Factor, RightLayout};
use crate::ir::view::{Node, Value};
use crate::ir::{Dim, Interface, Kind, Op, Program};
use crate::tensor::{DType, Tensor};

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
    pub(super) fn new(program: &'p Program, settings: &Conversion, chosen: &dyn Fn(&str) -> bool) -> Self {
        let interface = &program.graph.interface;
        let policy = StoragePolicy::new(program, settings, chosen);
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
            let is_weight =
                |value: &Value<'p>| provenance(interface, &fixed, value).is_some_and(|it| !it.sources.is_empty());
            let Some((reading, order)) = reading_of(&node, &is_weight) else { continue };
            let Some(Provenance { sources, is_quantized }) = provenance(interface, &fixed, &reading.weight) else {
                continue;
            };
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
                match if is_quantized {
                    Err("quantised already")
                } else {
                    policy.storage(&node, &weight.value, &weight.sources, order)
                } {
                    Ok(storage) => weight.storage = storage,
                    Err(reason) => weight.reason_kept = Some(reason),
                }
                weight
            });
            match node.node.op {
                Op::Gather(_) => weight.is_looked_up = true,
                _ => weight.is_multiplied = true,
            }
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

    /// Each stored matrix by its readable name, with any reason why it stays as it is. One that is read in several ways
    /// counts as narrowed if it is for any of them.
    pub(super) fn outcomes(&self, program: &Program) -> IndexMap<String, Option<&'static str>> {
        /// A parameter with fewer rows or columns is probably a stack of biases, and is not listed.
        const MIN_MATRIX_SIDE: usize = 8;

        let is_matrix = |name: &&str| {
            let shape = program.type_of(*name).ok().and_then(|ty| ty.fixed_shape()).unwrap_or_default();
            shape.iter().filter(|&&size| size >= MIN_MATRIX_SIDE).count() >= 2
        };
        let mut outcomes = IndexMap::new();
        for weight in self.weights.values() {
            for name in [weight.name].into_iter().chain(weight.sources.iter().copied().filter(is_matrix)) {
                let outcome = outcomes.entry(name).or_insert(weight.reason_kept);
                *outcome = outcome.and(weight.reason_kept);
            }
        }
        for name in program.parameters().map(|(name, _)| name).filter(is_matrix) {
            outcomes.entry(name).or_insert(Some("used in another way"));
        }
        let readable = |name| program.readable_name(name).unwrap_or(name).to_owned();
        outcomes.into_iter().map(|(name, outcome)| (readable(name), outcome)).collect()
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
    /// A value with more sources than this does not count as a weight, since listing them would take quadratic time.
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

/// How a node reads a weight, if it does.
fn reading_of<'p>(node: &Node<'p>, is_weight: &dyn Fn(&Value<'p>) -> bool) -> Option<(Reading<'p>, Order)> {
    let candidates: &[usize] = match &node.node.op {
        Op::MatMul(_) => &[1, 0],
        Op::Gather(_) | Op::Conv(Conv { gives: Factor::Input, .. }) => &[0],
        Op::Conv(Conv { gives: Factor::Output, .. }) => &[1],
        _ => &[],
    };
    let mut operands = candidates.iter().map(|&operand| (operand, before_repetition(node, operand)));
    let (operand, mut weight) = operands.find(|(_, value)| is_weight(value))?;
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
    let by_rows_if = |has_output_rows: bool| {
        let outputs = if has_output_rows != is_transposed { rank - 2 } else { rank - 1 };
        Ok([outputs].into_iter().chain((0..rank).filter(|&axis| axis != outputs)).collect())
    };
    let is_stack = !weight.ty().shape()[..rank - 2].iter().all(Dim::is_one);
    let is_matrix_of_time_step = |other: &Value<'_>| other.ty().rank() == 2 && other.ty().mentions_active();
    let order = match &node.node.op {
        Op::MatMul(_) if is_stack => Err("a stack of matrices"),
        Op::MatMul(matmul) if operand == 1 => by_rows_if(matmul.right == RightLayout::Transposed),
        Op::MatMul(_) if is_matrix_of_time_step(&node.operands()[1]) => Err("the left operand of a matmul in a loop"),
        Op::MatMul(matmul) => by_rows_if(!matmul.transpose_left),
        Op::Conv(conv) if conv.gives == Factor::Input => Err("in a transposed convolution"),
        Op::Conv(conv) if conv.groups > 1 => Err("in a grouped convolution"),
        // The im2col matrix has the channels of each tap side by side.
        Op::Conv(_) => Ok([0].into_iter().chain(2..rank).chain([1]).collect()),
        _ if rank > 2 => Err("a table of matrices"),
        _ => by_rows_if(true),
    };
    Some((Reading { weight, operand, is_transposed }, order))
}

/// An operand of a node. If a matmul's operand is broadcast to a whole stack of matrices, this is what it repeats.
fn before_repetition<'p>(node: &Node<'p>, operand: usize) -> Value<'p> {
    let matrix_shape = |value: &Value<'_>| value.ty().shape().last_chunk::<2>().cloned();
    let mut value = node.operands().swap_remove(operand);
    while let Some(broadcast) = value.producer().filter(|it| matches!(it.node.op, Op::Broadcast(_))) {
        let source = broadcast.operands().swap_remove(0);
        if !node.node.op.is_matmul() || matrix_shape(&source) != matrix_shape(&value) {
            break;
        }
        value = source;
    }
    value
}
