//! Checking for NaN after each op that can make one.

use crate::erased::IteratorExt;
use crate::ir::ops::NanCheck;
use crate::ir::{Block, Interface, Op, PerValue, Value};
use crate::origin::Origin;
use crate::tensor::DType;

/// Whether a result can hold NaN when no operand does.
fn can_make_nan(op: &Op) -> bool {
    !matches!(
        op,
        Op::Reshape(_)
            | Op::Conform(_)
            | Op::Broadcast(_)
            | Op::Transpose(_)
            | Op::Slice(_)
            | Op::Concat(_)
            | Op::Select(_)
            | Op::Gather(_)
            | Op::Dequantize(_)
            | Op::StopGradient(_)
            | Op::Barrier(_)
    )
}

/// Makes each reader of a value wait for its check, so that the failure is at the first NaN. The
/// parameters of the block are checked if `interface` declares them.
pub(crate) fn check_for_nan(block: &Block, interface: Option<&Interface>) -> Block {
    let mut checker = Checker { block: Block { nodes: Vec::new(), ..block.clone() }, checked: block.table(None) };
    for (name, declared) in interface.iter().flat_map(|interface| &interface.declarations) {
        checker.check(declared.value, format!("the {} `{name}` holds", declared.kind.noun()), &declared.origin);
    }
    for node in &block.nodes {
        let mut copy = node.clone();
        for operand in copy.operands.iter_mut() {
            *operand = checker.checked[*operand].unwrap_or(*operand);
        }
        copy.op.body_mut().into_iter().for_each(|body| *body = check_for_nan(body, None));
        checker.block.nodes.push(copy);
        for &result in node.results.iter().filter(|_| can_make_nan(&node.op)) {
            checker.check(result, format!("{} gave", node.origin.title(node.op.name())), &node.origin);
        }
    }
    let results = block.results.iter().map(|&result| checker.checked[result].unwrap_or(result)).collect_dyn();
    super::prune(&Block { results, ..checker.block })
}

struct Checker {
    block: Block,
    /// The result of each value's check.
    checked: PerValue<Option<Value>>,
}

impl Checker {
    /// Adds a check of `value`, unless its dtype has no NaN. `blame` is the start of the error message.
    fn check(&mut self, value: Value, blame: String, origin: &Origin) {
        let ty = self.block.types[value].clone();
        if ty.dtype().is_float() || ty.dtype() == DType::Complex64 {
            self.checked[value] = Some(self.block.add_node(NanCheck { blame: blame.into() }, &[value], ty, origin));
        }
    }
}
