//! Checking gradients against finite differences.

use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::exec::reference::Interpreter;
use crate::exec::request::{Declared, Request};
use crate::ir::{Key, Op, Program};
use crate::passes::{Backward, append_backward};
use crate::tensor::{DType, Tensor};

/// Compares the gradients of [`append_backward`] with central differences, element by element, all
/// in f64 on the [`Interpreter`].
///
/// Dropout is on, with the same draws in every run. Differences see through `stop_gradient`, and mean
/// nothing at a kink such as `relu(0)`.
///
/// Custom gradients and custom ops are checked like any other. A custom op runs in its own dtypes unless it
/// [supports f64](crate::extend::CustomOp::supports_f64), and the step and the tolerance then default to 1e-3.
///
/// ```
/// # use rillgraph::{Backward, GradientCheck, Init, Program, Tensor};
/// let mut program = Program::new();
/// program.guard(|g| {
///     let w = g.parameter("w", [2, 3], Init::Xavier);
///     g.input("x", "f32[n, 2]").matmul(w).tanh().sum().named("loss");
/// })?;
/// let x = Tensor::new([1, 2], [0.5f32, -2.0])?;
/// GradientCheck::new(Backward::new("loss").also("x")).run(&program, [("x", &x)])?;
/// # Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GradientCheck<'a> {
    backward: Backward<'a>,
    step: Option<f64>,
    tolerance: Option<f64>,
    max_elements: usize,
}

impl<'a> GradientCheck<'a> {
    /// Checks every parameter, and any inputs or state that `backward` also asks for.
    pub fn new(backward: impl Into<Backward<'a>>) -> Self {
        Self { backward: backward.into(), step: None, tolerance: None, max_elements: usize::MAX }
    }

    /// How far each element is moved either way. The default is 1e-6.
    pub fn step(self, step: f64) -> Self {
        Self { step: Some(step), ..self }
    }

    /// The greatest error that passes: absolute for gradients up to 1, relative above. The default
    /// is 1e-6.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    /// Checks only this many elements of each tensor, evenly spread. Each costs two runs.
    pub fn sample(self, elements: usize) -> Self {
        Self { max_elements: elements.max(1), ..self }
    }

    /// Runs the check, and returns the greatest error or the first that is too great.
    ///
    /// Parameters have their initial values unless they are fed, and readers are not used. `program`
    /// is not changed, and need not have gradients yet.
    #[track_caller]
    pub fn run<'t, 'k>(
        &self,
        program: &Program,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'t Tensor)>,
    ) -> Result<f64> {
        let mut graph = program.without_updates();
        graph.interface.readers.clear();
        let mut program = Program { graph: graph.into() };
        let gradients = append_backward(&mut program, self.backward.clone())?;
        let graph = &*program.graph;
        let (_, feeds) = Request::resolve(graph, feeds, std::iter::empty())?;
        let feeds: Vec<_> =
            feeds.iter().map(|feed| (Declared::at(graph, feed.position).name, feed.tensor)).collect_dyn();
        let mut interpreter = Interpreter::in_f64();
        let weights = match self.backward.seed {
            Some(seed) => Some(interpreter.run(&program, feeds.iter().copied(), [seed])?),
            None => None,
        };

        let rounds = graph.block.any_op(&|op| matches!(op, Op::Custom(custom) if !custom.op.supports_f64()));
        let [step, tolerance] = [self.step, self.tolerance].map(|own| own.unwrap_or(if rounds { 1e-3 } else { 1e-6 }));
        let mut worst = 0.0f64;
        for (name, gradient) in gradients.iter() {
            let movable = graph.interface.declarations.contains_key(name);
            ensure!(movable, Gradient, "`{name}` is computed, so finite differences cannot move it");
            let [point, analytic] = interpreter.run(&program, feeds.iter().copied(), [name, gradient])?;
            let mut objective = |element: usize, shift: f64| -> Result<f64> {
                let mut moved = point.cast(DType::F64)?;
                crate::tensor::elements_mut::<f64>(moved.bytes_mut())[element] += shift;
                let feeds = feeds.iter().copied().filter(|&(fed, _)| fed != name).chain([(name, &moved)]);
                let [output] = interpreter.run(&program, feeds, [self.backward.output])?;
                let terms = output.scalars().map(|x| x.real());
                Ok(match &weights {
                    Some([weights]) => terms.zip(weights.scalars()).map(|(x, weight)| x * weight.real()).sum(),
                    None => terms.sum(),
                })
            };
            let analytic = analytic.as_slice::<f64>()?;
            let stride = analytic.len().div_ceil(self.max_elements).max(1);
            for (element, &analytic) in analytic.iter().enumerate().step_by(stride) {
                let numeric = (objective(element, step)? - objective(element, -step)?) / (2.0 * step);
                let error = (analytic - numeric).abs() / numeric.abs().max(1.0);
                if error.is_nan() || error > tolerance {
                    return Err(error!(
                        Gradient,
                        "element {element} of `{gradient}` is {analytic}, but finite differences give {numeric}"
                    ));
                }
                worst = worst.max(error);
            }
        }
        Ok(worst)
    }
}
