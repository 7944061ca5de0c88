//! Operators that take graphs, and assertions.

use super::{Arg, Node};
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::ir::{Applies, Assumption, Formula, Token, Var};

table! { n;
    "higher_order.wrap_with_set_grad_enabled" "" Region => nothing(n);
    "higher_order.cond" "" => branch(n)?;
    "_assert_scalar" "assert_msg" => assert_sizes(n)?;
    // They restate what the exporter has assumed about types and data, which ops check as far as they need it.
    "_assert_async" "assert_msg" => nothing(n);
    "_assert_tensor_metadata" "a size stride dtype" => nothing(n);
    "sym_constrain_range sym_constrain_range_for_size" "size min max" => nothing(n);
}

fn nothing<'g>(_: &Node<'_, '_, 'g>) -> Vec<Var<'g>> {
    Vec::new()
}

/// An export may have its guards as assertions. Those on the sizes of the inputs are checked.
fn assert_sizes<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let holds = n.known().size(n.x()?).filter(|holds| !holds.is_computed() && !n.g().is_in_body());
    if let Some(condition) = holds.and_then(|holds| Formula::new(vec![Token::Size(holds)])) {
        let message = format!("the model was exported for other sizes: {}", n.text("assert_msg"));
        n.g().assume(Assumption { condition, message, applies: Applies::Always });
    }
    Ok(Vec::new())
}

fn branch<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let [_, Arg::Graph(yes), Arg::Graph(no), Arg::List(inputs)] = &n.call.values()[..] else {
        return Err(error!(Format, "expected a condition, two graphs and their inputs"));
    };
    let call = |graph| match n.importer.subgraph(graph, inputs) {
        Ok(outputs) => outputs.iter().map(|it| it.as_var(n.g()).unwrap_or_else(|| n.g().fill([], 0.0))).collect_dyn(),
        Err(error) => vec![n.g().fail(error)],
    };
    Ok(n.g().cond(n.x()?.cast(crate::DType::Bool), || call(yes), || call(no)))
}
