//! Choosing the nodes that run on tokens alone.

use super::flow::operand_layouts;
use super::layout::Layout;
use super::needs::{AttentionLayouts, Needs, Slack};
use super::ragged::has_ragged_form;
use super::sources::Sources;
use crate::erased::IteratorExt;
use crate::ir::{Node, Op};

/// How a node is computed.
pub(super) enum Form {
    /// As it was. Its operands may have copies of real tokens at the positions that it does not need.
    Padded,
    /// As it was, and it has a value for each pair of positions, as attention scores do.
    Pairwise,
    /// With a row for each token. Its results had `layout`, and its operands the others.
    Ragged { layout: Layout, operands: Vec<Layout> },
    /// As self-attention among the tokens.
    Attention(AttentionLayouts),
}

/// The form of each node.
pub(super) fn choose_forms(sources: &Sources<'_>, needs: &Needs) -> Vec<Form> {
    let mut is_pairwise = sources.block.table(false);
    let form_of = |(index, node): (usize, &Node)| {
        let slack = needs.of_node(node, index).slack;
        // Scores stay padded up to the matmul that sums over their keys, so that they can still fuse.
        let continues = !matches!(node.op, Op::MatMul(_) | Op::Attention(_))
            && node.operands.iter().any(|&operand| is_pairwise[operand]);
        match &slack[..] {
            [] => Form::Padded,
            [Slack { layout, stays_low: false }] if !continues => {
                ragged_form(sources, needs, node, layout).unwrap_or(Form::Padded)
            }
            _ => {
                node.results.iter().for_each(|&result| is_pairwise[result] = true);
                Form::Pairwise
            }
        }
    };
    sources.block.nodes.iter().enumerate().map(form_of).collect_dyn()
}

fn ragged_form(sources: &Sources<'_>, needs: &Needs, node: &Node, layout: &Layout) -> Option<Form> {
    let Sources { block, grid, .. } = sources;
    if let Op::Attention(_) = node.op {
        let layouts = AttentionLayouts::of(sources, node).filter(|layouts| layouts.keys == *layout)?;
        return needs.has_real_keys(node).then_some(Form::Attention(layouts));
    }
    let operands = operand_layouts(grid, block, node, layout)?;
    has_ragged_form(grid, block, node, &operands).then(|| Form::Ragged { layout: layout.clone(), operands })
}
