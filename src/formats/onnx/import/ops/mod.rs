//! The ops that can be imported: tables of a name, its attributes and its builder function.

/// Rows of `Name "attributes" => expression;`, where the expression builds the outputs of a node.
macro_rules! table {
    ($node:ident; $($name:ident $attributes:literal => $build:expr;)+) => {
        pub(super) const ROWS: &[super::Row] = &[$(super::Row {
            name: stringify!($name),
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

mod blockwise;
mod control;
mod elementwise;
mod index;
mod layers;
mod layout;
mod qlinear;
mod quantized;
mod recurrent;
mod reduce;
mod resample;
mod reshape;
mod sequence;
mod source;
mod transformer;
mod window;

use super::node::{Item, Node};
use super::proto::Attribute;
use crate::erased::IteratorExt;
use crate::error::Result;

pub(super) struct Row {
    pub(super) name: &'static str,
    /// Their names between spaces, each with any choice of texts as in `mode=edge|wrap`.
    attributes: &'static str,
    pub(super) build: for<'g> fn(&Node<'_, '_, 'g>) -> Result<Vec<Item<'g>>>,
}

fn rows() -> impl Iterator<Item = &'static Row> {
    [
        blockwise::ROWS,
        control::ROWS,
        elementwise::ROWS,
        index::ROWS,
        layers::ROWS,
        layout::ROWS,
        qlinear::ROWS,
        quantized::ROWS,
        recurrent::ROWS,
        reduce::ROWS,
        resample::ROWS,
        sequence::ROWS,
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

/// The domain of ONNX Runtime's own ops.
pub(super) const RUNTIME_DOMAIN: &str = "com.microsoft";

/// Whether an op is in [`RUNTIME_DOMAIN`], and not in the standard one.
pub(super) fn is_of_runtime(op: &str) -> bool {
    blockwise::ROWS.iter().chain(qlinear::ROWS).any(|row| row.name == op)
}

/// Whether each element of an op's result depends only on the corresponding ones of its inputs.
pub(super) fn is_elementwise(op: &str) -> bool {
    op == "Identity" || elementwise::ROWS.iter().any(|row| row.name == op)
}

/// The first opset in which an op means what its row takes it to. Later changes show in its attributes.
pub(super) fn oldest_opset(op: &str) -> i64 {
    match op {
        "Not" | "Identity" | "Constant" => 1,
        "Scan" => 9,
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
        let others = texts
            .filter(|text| !text.is_empty() && !choices.is_empty() && !choices.split('|').any(|choice| choice == text));
        others.map(|text| format!("the value {text:?} of the attribute `{name}` of {}", self.name)).collect_dyn()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_all_ops() {
        let page = include_str!("../../../../../docs/onnx.md");
        let table = page.split("## Ops").nth(1).unwrap().lines().filter_map(|line| line.split('|').nth(2)).skip(2);
        let mut listed: Vec<_> = table.flat_map(|cell| cell.split(',')).map(str::trim).collect();
        let mut known: Vec<_> = super::rows().map(|row| row.name).collect();
        [&mut listed, &mut known].into_iter().for_each(|names| names.sort());
        assert_eq!(listed, known);
    }
}
