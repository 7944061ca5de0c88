//! Einstein summation, as matmuls from left to right.

use super::{along, layout};
use crate::erased::{IteratorExt, SliceExt};
use crate::error::{Result, ensure};
use crate::ir::{Dim, Var};

/// A letter, or an axis under an ellipsis, counted from the last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Implied(std::cmp::Reverse<usize>),
    Letter(char),
}

fn labels(text: &str, implied: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) = text.split_once("...").map_or((text, None), |(before, after)| (before, Some(after)));
    let letters = |text: &str| text.chars().map(Label::Letter).collect_dyn::<Vec<_>>();
    ensure!(
        before.chars().chain(after.unwrap_or("").chars()).all(|c| c.is_ascii_alphabetic()),
        Type,
        "`{text}` is no term of an equation"
    );
    let implied = after.map_or(0, |after| implied(before.len() + after.len()));
    let implied = (0..implied).rev().map(|axis| Label::Implied(std::cmp::Reverse(axis))).collect_dyn();
    Ok([letters(before), implied, letters(after.unwrap_or(""))].concat())
}

/// A value with a label for each axis.
#[derive(Clone)]
struct Term<'g> {
    value: Var<'g>,
    labels: Vec<Label>,
}

impl<'g> Term<'g> {
    /// Takes the diagonal for each label that repeats, and sums over each that is not `needed`.
    fn reduced(self, needed: impl Fn(&Label) -> bool) -> Self {
        let Term { value: mut x, mut labels } = self;
        for axis in (0..labels.len()).rev() {
            let twin = labels[..axis].iter().position(|label| *label == labels[axis]);
            if let Some(twin) = twin {
                let [a, b] = [axis, twin].map(|axis| along(x.indices_along(axis as isize), axis, labels.len()));
                x = a.equal(b).select(x, 0.0);
            }
            if twin.is_some() || !needed(&labels[axis]) {
                x = x.sum_axis(axis as isize);
                labels.remove(axis);
            }
        }
        Term { value: x, labels }
    }

    /// The value with its axes in the order of `labels`, which are all of its own.
    fn ordered(&self, labels: &[Label]) -> Var<'g> {
        self.value
            .permuted(labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect_dyn())
    }

    fn sizes(&self, labels: &[Label]) -> Vec<Dim> {
        labels
            .iter()
            .filter_map(|label| Some(self.value.dim(self.labels.iter().position(|own| own == label)? as isize)))
            .collect_dyn()
    }

    fn times(&self, other: &Self, needed: impl Fn(&Label) -> bool) -> Result<Self> {
        let (shared, left): (Vec<_>, Vec<_>) = self.labels.iter().partition(|label| other.labels.contains(label));
        let (batch, summed): (Vec<_>, Vec<_>) = shared.into_iter().partition(&needed);
        let right: Vec<_> = other.labels.iter().copied().filter(|label| !self.labels.contains(label)).collect_dyn();
        let depth = crate::ir::unify_shapes(&self.sizes(&summed), &other.sizes(&summed))?;
        let matrices = |term: &Self, own: &[Label]| {
            let leading = term.sizes(&batch);
            let own_sizes = term.sizes(own);
            let x = term.ordered(&[&batch, own, &summed].concat()).stretch(
                &[&leading[..], &own_sizes, &depth].concat(),
                term.value,
                "einsum",
            );
            x.reshaped(&[leading, vec![Dim::product(&own_sizes), Dim::product(&depth)]].concat())
        };
        let product = matrices(self, &left).matmul(matrices(other, &right).t());
        let product = layout::unmerge(
            layout::unmerge(product, batch.len() + 1, &other.sizes(&right))?,
            batch.len(),
            &self.sizes(&left),
        )?;
        Ok(Term { value: product, labels: [batch, left, right].concat() })
    }
}

pub(in crate::formats) fn einsum<'g>(equation: &str, operands: &[Var<'g>]) -> Result<Var<'g>> {
    let equation = equation.replace(' ', "");
    let (inputs, output) =
        equation.split_once("->").map_or((&*equation, None), |(inputs, output)| (inputs, Some(output)));
    ensure!(inputs.split(',').count() == operands.len(), Type, "`{equation}` does not have {} terms", operands.len());
    let term = |(text, &x): (&str, &Var<'g>)| {
        let labels = labels(text, |letters| x.ty().rank().saturating_sub(letters))?;
        ensure!(labels.len() == x.ty().rank(), Type, "`{text}` does not fit {}", x.ty());
        Ok(Term { value: x, labels })
    };
    let terms = inputs.split(',').zip(operands).map(term).collect_dyn::<Result<Vec<_>>>()?;
    let mut all: Vec<_> = terms.iter().flat_map(|term| term.labels.iter().copied()).collect_dyn();
    all.sort_dyn();
    let is_implied = |label: &Label| matches!(label, Label::Implied(_));
    let lone: Vec<_> = all
        .chunk_by(Label::eq)
        .filter(|same| same.len() == 1 || is_implied(&same[0]))
        .map(|same| same[0])
        .collect_dyn();
    let output = output
        .map_or(Ok(lone.clone()), |text| labels(text, |_| lone.iter().filter(|label| is_implied(label)).count()))?;
    ensure!(
        output.iter().all(|label| all.contains(label)),
        Type,
        "the result of `{equation}` has a letter that no term has"
    );

    let needed_from = |first: usize, label: &Label| {
        output.contains(label) || terms[first..].iter().any(|term| term.labels.contains(label))
    };
    let mut result = terms[0].clone().reduced(|label| needed_from(1, label));
    for (index, term) in terms.iter().enumerate().skip(1) {
        let term = term.clone().reduced(|label| result.labels.contains(label) || needed_from(index + 1, label));
        result = result.times(&term, |label| needed_from(index + 1, label))?;
    }
    Ok(result.ordered(&output))
}
