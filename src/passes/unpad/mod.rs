//! Removing the padding from a program that was written for padded batches.
//!
//! Results are wanted only at real positions. `needs` follows that back through the program, with `prover` to show
//! where the mask keeps padded positions from mattering. `forms` then chooses the nodes that can have a row for each
//! token, and `rebuild` builds them so. All other nodes stay as they are, so the results are right either way.

mod attention;
mod fact;
mod flow;
mod forms;
mod index;
mod layout;
mod needs;
mod prepare;
mod prover;
mod ragged;
mod reads;
mod rebuild;
mod report;
mod results;
mod sizes;
mod sources;
mod tokens;

use std::sync::Arc;

use self::needs::Needs;
use self::prover::Prover;
use self::rebuild::Rebuilder;
pub use self::report::UnpadReport;
use self::results::{result_layout, result_names, result_values, updates};
use self::sources::Sources;
use super::prune::prune_to;
use super::user::drop_unneeded;
use crate::erased::IteratorExt;
use crate::error::{Error, Result, ensure, error};
use crate::ir::{Applies, Graph, Program, Value, verify_graph};
use crate::origin::Origin;
use crate::tensor::DType;

impl Program {
    /// A copy that skips the padding of its batches, and a report of what it skips.
    ///
    /// `mask` names an input `[batch, time]` of integers, floats or `bool`, which is nonzero at real positions. The copy
    /// has the same inputs, state and outputs. Outputs that have the mask's axes are zero at padded positions. All else
    /// is unchanged but for rounding, and so are the gradients of a loss that ignores the padded positions. Add those
    /// afterwards: it is an error if the program already has any.
    ///
    /// [Removing padding](crate#removing-padding) says what stays padded, and what becomes of other names.
    ///
    /// ```
    /// # use rillgraph::{Executor, Program, Tensor, nn::fc};
    /// let mut program = Program::new();
    /// program.guard(|g| {
    ///     g.input("mask", "bool[batch, time]");
    ///     fc(g.input("x", "f32[batch, time, 2]"), 1).exp().named("y");
    /// })?;
    /// let (unpadded, report) = program.unpad("mask")?;
    /// assert!(report.to_string().starts_with("1 of 1 matmuls"));
    ///
    /// let (x, mask) = (Tensor::new([1, 2, 2], [0f32; 4])?, Tensor::new([1, 2], [true, false])?);
    /// let [y] = Executor::new().run(&unpadded, [("x", &x), ("mask", &mask)], ["y"])?;
    /// assert!(matches!(y.as_slice::<f32>()?, &[real, padded] if real > 0.0 && padded == 0.0));
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn unpad(&self, mask: &str) -> Result<(Program, UnpadReport)> {
        let origin = Origin::caller().part_of("unpad");
        let unpad = || {
            require_suitable(self, mask)?;
            let names = result_names(self);
            let roots = |graph: &Graph| -> Vec<Value> {
                result_values(graph, &names).into_iter().chain(updates(graph)).collect_dyn()
            };
            let graph = prepare::unify_sizes(&self.graph, mask)?;
            let mut graph = prepare::join_attention(&graph, mask, &roots(&graph))?;
            graph.block = prune_to(&graph.block, roots(&graph));
            graph.interface.outputs = self.outputs().into_iter().map(str::to_owned).collect_dyn();
            let (mut graph, report) = without_padding(&graph, mask, &names, &origin)?;
            sizes::restore_types(&mut graph, &self.graph, &origin);
            drop_unneeded(&mut graph)?;
            verify_graph(&graph).map(|()| (graph, report))
        };
        let (graph, report) = unpad().map_err(|error: Error| error.context("cannot remove padding"))?;
        Ok((Program { graph: Arc::new(graph) }, report))
    }
}

fn require_suitable(program: &Program, mask: &str) -> Result<()> {
    let Some((_, ty)) = program.inputs().find(|(name, _)| *name == mask) else {
        return Err(Error::unknown_name("input", mask, program.inputs().map(|(name, _)| name)));
    };
    let is_mask = matches!(ty.shape(), [batch, time] if !batch.is_ragged() && (batch != time || time.fixed().is_some()))
        && ty.count().fixed() != Some(0)
        && ty.dtype() != DType::Complex64;
    ensure!(is_mask, Type, "the mask `{mask}` must be `[batch, time]` of integers, floats or bool, not {ty}");
    let interface = &program.graph.interface;
    if interface.labels.keys().any(|label| interface.is_gradient(label)) {
        let error = error!(Gradient, "the program already has gradients");
        return Err(error.hint("remove the padding first, or from a copy `without_optimizer`"));
    }
    Ok(())
}

/// Rewrites a program that has only the nodes that the `results`, handles and updates need.
fn without_padding(old: &Graph, mask: &str, results: &[String], origin: &Origin) -> Result<(Graph, UnpadReport)> {
    let Graph { block, interface } = old;
    let sources = Sources::new(old, mask);
    let prover = Prover::new(&sources);
    let laid_out = result_values(old, results).into_iter().map(|value| (value, result_layout(&sources, value)));
    let roots: Vec<_> = laid_out.chain(updates(old).map(|update| (update, None))).collect_dyn();
    let needs = Needs::new(&sources, &prover, &roots);
    let forms = forms::choose_forms(&sources, &needs);
    let is_live = |value: Value| sources.producers[value].is_some() || block.params.contains(&value);

    let mut graph = prepare::rebuilt(old, |g, params| {
        g.at(origin, || {
            let mut rebuilder = Rebuilder::new(&prover, &needs, params);
            block.nodes.iter().zip(&forms).for_each(|(node, form)| rebuilder.node(node, form));
            let mut copies = block.table(None);
            if g.has_failed() {
                return copies;
            }
            for (root, layout) in &roots {
                copies[*root] = Some(rebuilder.shown(*root, layout.as_ref()));
            }
            for (label, &value) in interface.labels.iter().filter(|&(_, &value)| is_live(value)) {
                let leading = sources.grid.leading(block.types[value].shape());
                let shown = match needs.slack(value) {
                    _ if results.contains(label) => copies[value],
                    [] => Some(rebuilder.shown(value, None)),
                    [only] if leading.as_ref() == Some(&only.layout) => Some(rebuilder.shown(value, leading.as_ref())),
                    _ => None,
                };
                shown.into_iter().for_each(|shown| g.add_label(label, shown, None));
            }
            copies
        })
    })?;
    // No run computes a ragged or rebuilt value under its old name, so what was assumed for it is checked in every run.
    for assumption in &mut graph.interface.assumptions {
        if matches!(&assumption.applies, Applies::IfComputed(name) if interface.labels.get(name).is_some_and(|&it| is_live(it)))
        {
            assumption.applies = Applies::Always;
        }
    }
    Ok((graph, UnpadReport::new(&sources, &needs, &forms)))
}
