//! A user's op as a node of the IR. Nothing that it reports is taken on trust.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{Grad, OpDef, Types, Vjp};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::{Atom, CustomOp, Dim, Type, Var};
use crate::tensor::{TensorMut, TensorRef};

/// Two of these are equal only if they share their op, since nothing else shows that two kernels do the same.
#[derive(Clone)]
pub(crate) struct Custom {
    pub(crate) op: Arc<dyn CustomOp>,
    pub(crate) operands: usize,
    pub(crate) results: usize,
}

impl Custom {
    /// What comes before the op's own name in the IR's text.
    pub(crate) const PREFIX: &str = "custom.";

    pub(crate) fn is_rowwise(&self) -> bool {
        self.op.rowwise_inputs() > 0
    }

    /// The types that `op` gives for these operands, once they have been checked.
    pub(crate) fn result_types(op: &dyn CustomOp, operands: &[&Type]) -> Result<Vec<Type>> {
        let name = op.name();
        let is_plain = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_.".contains(c));
        ensure!(is_plain, Name, "the name of a custom op must be of letters, digits, `_` and `.`, unlike {name:?}");
        let inputs: Vec<Type> = operands.iter().copied().cloned().collect_dyn();
        let results = op.infer(&inputs).map_err(|why| error!(Type, "{why}"))?;
        ensure!(!results.is_empty(), Type, "a custom op needs at least one result");

        let sizes = || operands.iter().flat_map(|ty| ty.shape());
        let is_foreign = &mut |atom: &Atom| {
            !matches!(atom, Atom::Apply(..)) && !sizes().any(|dim| dim.any_atom(&mut |own| own == atom))
        };
        for ty in &results {
            let has_foreign_size = ty.shape().iter().any(|dim| dim.any_atom(is_foreign));
            ensure!(!has_foreign_size, Type, "the result {ty} has a size that no input has");
        }

        let rowwise = op.rowwise_inputs();
        ensure!(rowwise <= inputs.len(), Type, "it has {rowwise} row-wise inputs, but only {} in all", inputs.len());
        if rowwise > 0 {
            let rows = inputs[0].dim(0)?;
            for ty in inputs[..rowwise].iter().chain(&results) {
                ensure!(ty.shape().first() == Some(rows), Type, "it is row-wise, but {ty} does not have {rows} rows");
            }
        }
        Ok(results)
    }

    /// Runs the kernel, and turns its error or panic into an error of the run.
    pub(crate) fn run(&self, inputs: &[TensorRef<'_>], results: &mut [TensorMut<'_>]) -> Result<()> {
        match catch_unwind(AssertUnwindSafe(|| self.op.run(inputs, results))) {
            Ok(outcome) => outcome.map_err(|why| error!(Run, "{why}")),
            Err(payload) => {
                let text = payload.downcast_ref::<String>().map(String::as_str);
                let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("it gave no message");
                Err(error!(Run, "the kernel panicked: {text}"))
            }
        }
    }
}

impl OpDef for Custom {
    fn name(&self) -> &'static str {
        self.op.name()
    }

    fn attributes(&self) -> String {
        let attributes = self.op.attributes();
        if attributes.is_empty() { attributes } else { format!("attributes={attributes:?}") }
    }

    fn describe(&self) -> Description {
        let rowwise = self.op.rowwise_inputs();
        let mixed =
            |operand| if operand < rowwise { Mixed::OperandInnerAxes(operand) } else { Mixed::Operand(operand) };
        Description {
            axes: AxisFlow::mixes((0..self.operands).map(mixed).collect_dyn::<Vec<_>>()),
            failure: Failure::OnValues,
            splitting: if self.is_rowwise() { Splitting::Allowed } else { Splitting::Never },
            results: self.results,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        ensure!(operands.len() == self.operands, Type, "takes {} operands, not {}", self.operands, operands.len());
        let types = Self::result_types(&*self.op, operands)?;
        ensure!(types.len() == self.results, Type, "gives {} results, not {}", types.len(), self.results);
        Ok(types.into())
    }

    /// The levels of each operand that the kernel sees whole.
    fn sequence_levels(&self, operands: &[&Type]) -> Vec<Vec<Dim>> {
        let levels = |(operand, ty): (usize, &&Type)| {
            let rows = ty.shape().first().filter(|_| operand >= self.op.rowwise_inputs());
            rows.map(Dim::levels).unwrap_or_default().into_iter().cloned().collect_dyn()
        };
        operands.iter().enumerate().map(levels).collect_dyn()
    }

    fn vjps<'g>(&self, cx: &Vjp<'_, 'g>, asked: &[bool]) -> Vec<Grad<'g>> {
        let Some(grads) = self.op.gradient(cx.operands, cx.results, &cx.grads_or_zeros()) else {
            return vec![Grad::NoRule; asked.len()];
        };
        if grads.len() != asked.len() {
            let error = error!(Gradient, "it has {} inputs, but gives {} gradients", asked.len(), grads.len());
            cx.results[0].guard().reject(self.name(), error, &[]);
        }
        let checked = |(&input, grad): (&Var<'g>, Option<Var<'g>>)| {
            grad.map_or(Grad::Zero, |grad| Grad::Whole(grad.as_gradient_of(input, self.name())))
        };
        cx.operands.iter().zip(grads).map(checked).collect_dyn()
    }
}

impl PartialEq for Custom {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.op, &other.op)
    }
}

impl Eq for Custom {}

impl Hash for Custom {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name().hash(state);
    }
}

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Custom({})", self.name())
    }
}
