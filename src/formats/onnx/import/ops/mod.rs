//! The ops that can be imported: tables of a name, its attributes and its builder function.

/// Rows of `Name "attributes" => expression;`, where the expression builds the outputs of a node. A table of ops
/// outside the standard domain gives the prefix of their names, as in `n in "com.microsoft.";`. `Name(10)` is the op
/// `Name-10`.
macro_rules! table {
    ($node:ident; $($rows:tt)+) => {
        table! { $node in ""; $($rows)+ }
    };
    ($node:ident in $prefix:literal; $($name:ident $(($opset:literal))? $attributes:literal => $build:expr;)+) => {
        pub(super) const ROWS: &[super::Row] = &[$(super::Row {
            name: concat!($prefix, stringify!($name) $(, "-", $opset)?),
            attributes: $attributes,
            // A closure would be compiled twice: once as itself, and once as the function pointer that it becomes.
            build: {
                fn import<'g>($node: &super::Node<'_, '_, 'g>) -> $crate::Result<Vec<super::Item<'g>>> {
                    Ok(super::super::node::Outputs::items($build))
                }
                import
            },
        }),+];
    };
}

mod activation;
mod aliases;
mod blockwise;
mod control;
mod detection;
mod elementwise;
mod experts;
mod flex;
mod fused;
mod gather_quantized;
mod grouped_query;
mod index;
mod layers;
mod layout;
mod legacy;
mod linear_attention;
mod multi_head;
mod ngrams;
mod packing;
mod qlinear;
mod quantized;
mod quantized_lstm;
mod recurrent;
mod reduce;
mod resample;
mod reshape;
mod rotary;
mod sequence;
mod signal;
mod source;
mod transformer;
mod window;

use super::node::{Item, Node};
use super::proto::Attribute;
use crate::erased::IteratorExt;
use crate::error::Result;

pub(super) struct Row {
    pub(super) name: &'static str,
    /// Their names between spaces, each with any choice of texts or integers as in `mode=edge|wrap`.
    attributes: &'static str,
    pub(super) build: for<'g> fn(&Node<'_, '_, 'g>) -> Result<Vec<Item<'g>>>,
}

fn rows() -> impl Iterator<Item = &'static Row> {
    [
        aliases::ROWS,
        blockwise::ROWS,
        control::ROWS,
        detection::ROWS,
        elementwise::ROWS,
        experts::ROWS,
        flex::ROWS,
        fused::ROWS,
        gather_quantized::ROWS,
        grouped_query::ROWS,
        index::ROWS,
        layers::ROWS,
        layout::ROWS,
        legacy::ROWS,
        linear_attention::ROWS,
        multi_head::ROWS,
        ngrams::ROWS,
        packing::ROWS,
        qlinear::ROWS,
        quantized::ROWS,
        quantized_lstm::ROWS,
        recurrent::ROWS,
        reduce::ROWS,
        resample::ROWS,
        rotary::ROWS,
        sequence::ROWS,
        signal::ROWS,
        source::ROWS,
        transformer::ROWS,
        window::ROWS,
    ]
    .into_iter()
    .flatten()
}

pub(super) fn find(op: &str) -> Option<&'static Row> {
    rows().find(|row| row.name == op)
}

impl<'g> Node<'_, '_, 'g> {
    /// Builds the standard op `op` of other inputs, with this node's attributes.
    fn as_op(&self, op: &str, inputs: Vec<Item<'g>>) -> Result<Vec<Item<'g>>> {
        let row = find(op).expect("it is a standard op");
        (row.build)(&Node { inputs, attributes: self.attributes.clone(), ..*self })
    }
}

/// Whether each element of an op's result depends only on the corresponding ones of its inputs.
pub(super) fn is_elementwise(op: &str) -> bool {
    op == "Identity" || elementwise::ROWS.iter().any(|row| row.name == op)
}

/// The first opset in which an op means what its row takes it to. Later changes show in its attributes.
pub(super) fn oldest_opset(op: &str) -> i64 {
    match op {
        "Not" | "Identity" | "Constant" => 1,
        "Scan" => 8,
        "Resize" => 11,
        _ => 7,
    }
}

impl Row {
    /// What of an attribute is not supported.
    pub(super) fn unsupported_attribute(&self, name: &str, attribute: &Attribute) -> Vec<String> {
        let mut known = self.attributes.split_whitespace().map(|entry| entry.split_once('=').unwrap_or((entry, "")));
        let Some((_, choices)) = known.find(|entry| entry.0 == name) else {
            return vec![format!("the attribute `{name}` of {}", self.name)];
        };
        let texts = attribute.strings.iter().chain([&attribute.string]).map(|text| String::from_utf8_lossy(text));
        let is_other = |text: &str| !text.is_empty() && !choices.is_empty() && !choices.split('|').any(|it| it == text);
        let others = texts.filter(|text| is_other(text)).map(|text| format!("{text:?}"));
        let others = others.chain(attribute.int.map(|number| number.to_string()).filter(|number| is_other(number)));
        others.map(|value| format!("the value {value} of the attribute `{name}` of {}", self.name)).collect_dyn()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_all_ops() {
        let page = include_str!("../../../../../docs/onnx.md");
        let table = page.split("## Ops").nth(1).unwrap().lines().filter_map(|line| line.split('|').nth(2)).skip(2);
        let mut listed: Vec<_> = table.flat_map(|cell| cell.split(',')).map(str::trim).collect();
        let mut known: Vec<_> = super::rows().filter_map(|row| row.name.rsplit('.').next()).collect();
        [&mut listed, &mut known].into_iter().for_each(|names| names.sort());
        assert_eq!(listed, known);
    }
}
