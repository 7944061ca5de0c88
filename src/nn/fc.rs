//! The fully connected layer.

use super::{features, uniform_by};
use crate::ir::{Init, Var};

/// `x·w + b` over the last axis, with `w` as `[inputs, outputs]`.
///
/// Both start uniform within `±1 / sqrt(inputs)`.
///
/// ```
/// # use rillgraph::{Program, nn::Fc};
/// let mut program = Program::new();
/// program.guard(|g| {
///     let hidden = Fc::new(64).apply(g.input("x", "f32[batch, 3]")).relu();
///     Fc::new(10).weight("W").without_bias().apply(hidden);
/// })?;
/// let names: Vec<_> = program.parameters().map(|(name, _)| name).collect();
/// assert_eq!(names, ["fc_0.w", "fc_0.b", "W"]);
/// # Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Fc {
    outputs: usize,
    name: Option<String>,
    weight: Option<String>,
    has_bias: bool,
    init: Option<Init>,
}

/// [`Fc`] with its defaults.
#[track_caller]
pub fn fc(x: Var<'_>, outputs: usize) -> Var<'_> {
    Fc::new(outputs).apply(x)
}

impl Fc {
    /// A layer with this many outputs.
    pub fn new(outputs: usize) -> Self {
        Self { outputs, name: None, weight: None, has_bias: true, init: None }
    }

    /// Names the scope of its parameters.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Gives the weight this name, outside the layer's scope. If a parameter has it, that is used.
    pub fn weight(self, name: &str) -> Self {
        Self { weight: Some(name.to_owned()), ..self }
    }

    /// Leaves out `b`.
    pub fn without_bias(self) -> Self {
        Self { has_bias: false, ..self }
    }

    /// Sets the initializer of the weight.
    pub fn init(self, init: Init) -> Self {
        Self { init: Some(init), ..self }
    }

    /// Adds the layer: `[..., inputs]` gives `[..., outputs]`.
    #[track_caller]
    pub fn apply<'g>(&self, x: Var<'g>) -> Var<'g> {
        let g = x.guard();
        x.compose("fc", &[], |ty| {
            let inputs = features(ty)?;
            let init = self.init.clone().unwrap_or_else(|| uniform_by(inputs));
            let weight = |name: &str| g.shared_parameter(name, ty.with_shape([inputs, self.outputs]), init.clone());
            let outside = self.weight.as_deref().map(weight);
            Ok(g.layer("fc", self.name.as_deref(), || {
                let product = x.matmul(outside.unwrap_or_else(|| weight("w")));
                match self.has_bias {
                    true => product + g.shared_parameter("b", ty.with_shape([self.outputs]), uniform_by(inputs)),
                    false => product,
                }
            }))
        })
    }
}
