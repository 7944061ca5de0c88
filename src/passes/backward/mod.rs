//! `append_backward`: reverse-mode differentiation that appends ordinary ops.

mod activity;
mod attention;
mod loops;
mod pullback;
mod recompute;

use indexmap::IndexMap;

use self::pullback::pull_back;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::{GRADIENT_SUFFIX, Graph, Key, Kind, Program, Value};

/// What to differentiate. A name or handle converts into one, as the loss.
#[derive(Clone, Debug)]
pub struct Backward<'a> {
    pub(crate) output: Key<'a>,
    pub(crate) seed: Option<Key<'a>>,
    also: Vec<&'a str>,
    frozen: Vec<&'a str>,
    pub(crate) sparse: Vec<&'a str>,
}

impl<'a> Backward<'a> {
    /// The gradients of `loss`, a float with one element, with respect to every parameter.
    pub fn new(loss: impl Into<Key<'a>>) -> Self {
        Self { output: loss.into(), seed: None, also: Vec::new(), frozen: Vec::new(), sparse: Vec::new() }
    }

    /// The gradients of `sum(output * output_grad)`, for an output of any shape. `output_grad`,
    /// usually an input, has the same type and counts as a constant.
    pub fn seeded(output: impl Into<Key<'a>>, output_grad: impl Into<Key<'a>>) -> Self {
        Self { seed: Some(output_grad.into()), ..Self::new(output) }
    }

    /// Asks for the gradient with respect to a named float value too, such as an input.
    pub fn also(mut self, name: &'a str) -> Self {
        self.also.push(name);
        self
    }

    /// Leaves out the parameters that match: they get no gradient, no update, and no backward work.
    ///
    /// A pattern is a name or one of its scopes, in which `*` stands for any text: `encoder`, `*.b`.
    /// One that matches nothing is an error.
    pub fn freeze(mut self, pattern: &'a str) -> Self {
        self.frozen.push(pattern);
        self
    }

    /// Makes an optimizer update only the rows of these tables that a run looks up, so that a step
    /// does no work for the rest of the vocabulary. The other rows keep their moments too, and do not decay.
    ///
    /// The pattern is as for [`freeze`](Self::freeze). The loss must use the tables only through
    /// `gather` or an `Embedding`, outside loops.
    pub fn sparse(mut self, pattern: &'a str) -> Self {
        self.sparse.push(pattern);
        self
    }
}

impl<'a, K: Into<Key<'a>>> From<K> for Backward<'a> {
    fn from(loss: K) -> Self {
        Self::new(loss)
    }
}

/// The gradients that one [`append_backward`] added.
#[derive(Clone, Debug)]
pub struct Gradients {
    names: IndexMap<String, String>,
    unreached: Vec<String>,
}

impl Gradients {
    /// Each differentiated value's name with its gradient's, parameters first.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.names.iter().map(|(value, gradient)| (value.as_str(), gradient.as_str()))
    }

    /// The name of the gradient with respect to `name`, if it was taken.
    pub fn of(&self, name: &str) -> Option<&str> {
        self.names.get(name).map(String::as_str)
    }

    /// The values that the loss does not depend on. Their gradients are zeros.
    pub fn unreached(&self) -> &[String] {
        &self.unreached
    }
}

/// Appends the ops that compute gradients, and names the gradient of `W` `W@GRAD`.
///
/// If any of those names is taken, as by an earlier call, all of this call's end in `@GRAD2`
/// instead, or `@GRAD3` and so on. Integers and booleans carry no gradient. On an error the program
/// is left as it was.
///
/// ```
/// # use rillgraph::{Backward, Executor, Init, Program, Tensor, append_backward};
/// let mut program = Program::new();
/// program.guard(|g| {
///     (g.parameter("w", [], Init::Constant(3.0)) * g.input("x", [2])).sum().named("loss");
/// })?;
/// append_backward(&mut program, Backward::new("loss").also("x"))?;
/// let x = Tensor::new([2], [1f32, 4.0])?;
/// let [dw, dx] = Executor::new().run(&program, [("x", &x)], ["w@GRAD", "x@GRAD"])?;
/// assert_eq!((dw.item::<f32>()?, dx.as_slice::<f32>()?), (5.0, &[3.0, 3.0][..]));
/// # Ok::<(), rillgraph::Error>(())
/// ```
#[track_caller]
pub fn append_backward<'a>(program: &mut Program, backward: impl Into<Backward<'a>>) -> Result<Gradients> {
    let origin = crate::origin::Origin::caller();
    let backward = backward.into();
    let forward = program.graph.clone();
    let Graph { block, interface } = &*forward;
    let Resolved { output, seed, targets } =
        resolve(&forward, &backward).map_err(|error| error.context("append_backward").at(&origin))?;
    let suffix = (1..)
        .map(|pass| if pass == 1 { GRADIENT_SUFFIX.to_owned() } else { format!("{GRADIENT_SUFFIX}{pass}") })
        .find(|suffix| targets.keys().all(|name| !interface.contains(&format!("{name}{suffix}"))))
        .expect("only finitely many names are taken");

    program.guard(|g| {
        g.at(&origin, || {
            let seed = seed.map_or_else(
                || g.top(output).fill_like(1.0),
                |seed| g.top(seed).conform(block.types[output].shape(), "append_backward"),
            );
            let wanted: Vec<_> = targets.values().copied().collect_dyn();
            let totals = pull_back(g, block, &|value| g.top(value), &[(output, seed)], &wanted);
            let mut gradients = Gradients { names: IndexMap::new(), unreached: Vec::new() };
            for ((&name, &value), total) in targets.iter().zip(totals) {
                gradients.unreached.extend(total.is_none().then(|| name.to_owned()));
                let label = format!("{name}{suffix}");
                g.add_label(&label, total.unwrap_or_else(|| g.top(value).fill_like(0.0)), Some(name));
                gradients.names.insert(name.to_owned(), label);
            }
            gradients
        })
    })
}

/// The values that a [`Backward`] names.
struct Resolved<'a> {
    output: Value,
    /// The gradient of the output, unless that is one.
    seed: Option<Value>,
    /// The values whose gradients are wanted, by name.
    targets: IndexMap<&'a str, Value>,
}

fn resolve<'a>(graph: &'a Graph, backward: &Backward<'a>) -> Result<Resolved<'a>> {
    let Graph { block, interface } = graph;
    let output = interface.value(backward.output)?;
    let seed = backward.seed.map(|seed| interface.value(seed)).transpose()?;
    let ty = &block.types[output];
    ensure!(ty.dtype().is_float(), Gradient, "cannot differentiate {ty}, which is not of floats");
    match seed.map(|seed| &block.types[seed]) {
        Some(seed) => {
            ensure!(seed.dtype() == ty.dtype(), Type, "the output is {ty}, but its gradient is {seed}");
        }
        None if ty.count().is_one() => {}
        None => {
            let error = error!(Gradient, "the loss must have one element, but is {ty}");
            return Err(error.hint("take its `mean`, or give an output gradient with `Backward::seeded`"));
        }
    }
    let parameters = interface.declarations.iter().filter(|(_, it)| matches!(it.kind, Kind::Parameter(_)));
    let mut targets: IndexMap<_, _> = parameters.map(|(name, it)| (name.as_str(), it.value)).collect_dyn();
    for pattern in backward.frozen.iter().chain(&backward.sparse) {
        interface.require_match(pattern)?;
    }
    targets.retain(|name, _| !backward.frozen.iter().any(|pattern| interface.matches(pattern, name)));
    for &name in &backward.also {
        let declared = interface.declarations.get(name).map(|declared| declared.value);
        let value = declared.map_or_else(|| interface.value(name.into()), Ok)?;
        let ty = &block.types[value];
        ensure!(ty.dtype().is_float(), Gradient, "`{name}` is {ty}, and only floats have gradients");
        targets.insert(name, value);
    }
    Ok(Resolved { output, seed, targets })
}
