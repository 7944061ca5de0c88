//! The operators that can be imported: tables of names, arguments and a builder function.
//!
//! A row serves all overloads whose arguments it lists, and the in-place form. Its results are cast to the dtypes
//! that the archive records, which is how PyTorch's type promotion carries over.

/// Rows of `"names" "arguments" => expression;`, with any [`Effect`] before the arrow.
macro_rules! table {
    ($node:ident; $($names:literal $arguments:literal $($effect:ident)? => $build:expr;)+) => {
        pub(super) const ROWS: &[super::Row] = &[$(super::Row {
            names: $names,
            arguments: $arguments,
            effect: [$(super::Effect::$effect,)? super::Effect::None][0],
            build: |$node| Ok(super::Results::list($build)),
        }),+];
    };
}

mod complex;
mod control;
mod distance;
mod elementwise;
mod embedding;
mod fourier;
mod index;
mod join;
mod layers;
mod layout;
mod loss;
mod matmul;
mod matrix;
mod order;
mod patches;
mod random;
mod recurrent;
mod reduce;
mod source;
mod vision;
mod window;

use super::node::{Arg, Node};
use crate::error::Result;
use crate::ir::Var;

/// How the results relate to the first argument.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    None,
    /// They share its elements.
    View,
    /// They share its elements, unless its dtype or layout makes a copy necessary.
    ViewIfAble,
    /// It becomes the result.
    Write,
    /// They are the very tensors that its graph gives.
    Region,
}

pub(super) struct Row {
    /// The names of the operators, separated by spaces.
    pub(super) names: &'static str,
    arguments: &'static str,
    effect: Effect,
    pub(super) build: for<'g> fn(&Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>>,
}

trait Results<'g> {
    fn list(self) -> Vec<Var<'g>>;
}

impl<'g> Results<'g> for Var<'g> {
    fn list(self) -> Vec<Var<'g>> {
        vec![self]
    }
}

impl<'g> Results<'g> for Vec<Var<'g>> {
    fn list(self) -> Self {
        self
    }
}

impl<'g, const N: usize> Results<'g> for [Var<'g>; N] {
    fn list(self) -> Vec<Var<'g>> {
        self.to_vec()
    }
}

fn rows() -> impl Iterator<Item = &'static Row> {
    [
        complex::ROWS,
        control::ROWS,
        distance::ROWS,
        elementwise::ROWS,
        embedding::ROWS,
        fourier::ROWS,
        index::ROWS,
        join::ROWS,
        layers::ROWS,
        layout::ROWS,
        loss::ROWS,
        matmul::ROWS,
        matrix::ROWS,
        order::ROWS,
        patches::ROWS,
        random::ROWS,
        recurrent::ROWS,
        reduce::ROWS,
        source::ROWS,
        vision::ROWS,
        window::ROWS,
    ]
    .into_iter()
    .flatten()
}

pub(super) fn find(target: &str) -> Option<(&'static Row, Effect)> {
    let row = |name: &str| rows().find(|row| row.names.split_whitespace().any(|own| own == name));
    let Some(name) = target.strip_prefix("torch.ops.aten.").and_then(|rest| rest.split('.').next()) else {
        let name = target.trim_start_matches("torch.ops.");
        return row(name).filter(|_| name.contains('.')).map(|row| (row, row.effect));
    };
    let in_place = || {
        let row = row(&name
            .strip_prefix("__i")
            .map(|rest| format!("__{rest}"))
            .or(name.strip_suffix('_').map(Into::into))?)?;
        // Such as `squeeze_`, after which the graph no longer uses the old name.
        Some((row, if row.effect == Effect::View { Effect::View } else { Effect::Write }))
    };
    let copy = || Some((row(name.strip_suffix("_copy")?).filter(|row| row.effect == Effect::View)?, Effect::None));
    row(name).map(|row| (row, row.effect)).or_else(in_place).or_else(copy)
}

/// Whether each element of an operator's result depends only on the corresponding ones of its arguments.
pub(super) fn is_elementwise(target: &str) -> bool {
    find(target)
        .is_some_and(|(row, _)| elementwise::ROWS.iter().any(|own| own.names == row.names) && row.names != "glu")
}

impl Row {
    /// The first of its names.
    pub(super) fn name(&self) -> &'static str {
        self.names.split(' ').next().unwrap_or_default()
    }

    pub(super) fn takes(&self, argument: &str) -> bool {
        /// The first argument, those of a subgraph, and those that say only where a result is stored.
        const ALWAYS: [&str; 8] =
            ["self", "input", "", "layout", "device", "pin_memory", "memory_format", "non_blocking"];

        ALWAYS.into_iter().chain(self.arguments.split_whitespace()).any(|known| known == argument)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_all_operators() {
        let page = include_str!("../../../../../docs/pytorch.md");
        let table = page
            .split("\n## ")
            .find(|section| section.starts_with("Operators"))
            .unwrap()
            .lines()
            .filter_map(|line| line.split('|').nth(2))
            .skip(2);
        let mut listed: Vec<_> = table.flat_map(|cell| cell.trim().trim_matches('`').split(' ')).collect();
        let mut known: Vec<_> = super::rows().flat_map(|row| row.names.split_whitespace()).collect();
        [&mut listed, &mut known].into_iter().for_each(|names| names.sort());
        assert_eq!(listed, known);
        assert!(known.is_sorted_by(|a, b| a < b), "an operator has two rows");
    }
}
