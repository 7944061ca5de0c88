//! Low-rank adaptation (LoRA), after Hu and others: fine-tuning a model through a small correction of some weights.
//!
//! A weight `W` is used as `W + alpha / rank · A·B`. Only the two thin matrices are trained, and one of them starts at
//! zero. This module is written with the [public API](crate::extend) alone, so it is also a longer example of a pass.
//!
//! ```
//! # use rillgraph::lora::Lora;
//! # use rillgraph::optim::{Optimizer, Sgd};
//! # use rillgraph::{Executor, Program, Tensor, nn::fc};
//! let mut base = Program::new();
//! base.guard(|g| _ = fc(g.input("x", "f32[n, 64]"), 32).tanh().mean().named("loss"))?;
//!
//! let mut program = base.clone();
//! let adapters = Lora::new(4).apply(&mut program, ["fc_0"])?;
//! assert!(program.trainable().eq(["fc_0.w.lora_a", "fc_0.w.lora_b"]));
//! Sgd::new(0.1).minimize(&mut program, "loss")?;
//! let mut executor = Executor::new();
//! executor.run(&program, [("x", &Tensor::new([1, 64], [1f32; 64])?)], ["loss"])?;
//!
//! let small = adapters.extract(executor.scope())?; // For `formats::save_tensors`.
//! let merged = adapters.merge(executor.scope())?; // The weights with which `base` gives the same results.
//! # Ok::<(), rillgraph::Error>(())
//! ```

use indexmap::IndexMap;

use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::extend::{Node, Site, Value};
use crate::{Executor, Guard, Init, NO_FEEDS, Program, Scope, Type, Var};

/// The settings of low-rank adapters.
#[derive(Clone, Copy, Debug)]
pub struct Lora {
    rank: usize,
    alpha: f64,
}

impl Lora {
    /// Adapters of this rank, whose product is added unscaled.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: rank as f64 }
    }

    /// Scales the product by `alpha / rank`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Gives an adapter to each weight that matches one of the [patterns](crate::Backward::freeze), and makes all the
    /// parameters that the program had [untrainable](Program::set_trainable). Call it before adding an optimizer.
    ///
    /// A weight is a parameter with at least two axes, and each pattern must match one. Its adapter is the parameters
    /// `NAME.lora_a`, on the side of the inputs, and `NAME.lora_b`, where `NAME` is its
    /// [readable name](Program::readable_name) if it has one. Matmuls and lookups go through the two thin matrices, so
    /// nothing as large as the weight is computed. Any other op, such as a convolution, reads the corrected weight.
    ///
    /// On an error the program is left as it was.
    #[track_caller]
    pub fn apply<'p>(&self, program: &mut Program, patterns: impl IntoIterator<Item = &'p str>) -> Result<Adapters> {
        self.apply_to(program, &patterns.into_iter().collect_dyn::<Vec<_>>())
    }

    #[track_caller]
    fn apply_to(&self, program: &mut Program, patterns: &[&str]) -> Result<Adapters> {
        let Self { rank, alpha } = *self;
        ensure!(rank > 0 && alpha.is_finite(), Config, "LoRA needs a rank of at least 1 and a finite alpha");
        let weights = choose_weights(program, patterns)?;
        let mut uses = IndexMap::new();
        for node in program.nodes() {
            if let Some((weight, how)) = thin_use(&node) {
                uses.entry(weight).or_insert(how);
            }
        }
        let adapter = |(name, ty): (&str, &Type)| {
            let stem = program.readable_name(name).unwrap_or(name);
            // The weight of a convolution is `[outputs, inputs, window...]`.
            let first_use = uses.get(name).copied().unwrap_or(Use::Matmul { is_transposed: ty.rank() > 2 });
            let [a, b] = ["a", "b"].map(|letter| format!("{stem}.lora_{letter}"));
            (name.to_owned(), Adapter { a, b, ty: ty.clone(), first_use, scale: alpha / rank as f64 })
        };
        let adapters =
            Adapters { base: program.for_evaluation(), by_weight: weights.into_iter().map(adapter).collect_dyn() };

        let mut adapted = program.clone();
        adapted.set_trainable("*", false)?;
        let declared = adapted.guard(|g| adapters.by_weight.values().for_each(|adapter| adapter.declare(g, rank)));
        declared.map_err(|error| error.context("cannot add an adapter"))?;
        adapted.rewrite(|site| adapters.adapt(site))?;
        *program = adapted;
        Ok(adapters)
    }
}

/// The weights that the patterns match, in the order in which they were declared.
fn choose_weights<'p>(program: &'p Program, patterns: &[&str]) -> Result<Vec<(&'p str, &'p Type)>> {
    ensure!(!patterns.is_empty(), Config, "LoRA needs at least one pattern of weights");
    if let Some((name, _)) = program.parameters().find(|(name, _)| program.type_of(&format!("{name}@GRAD")).is_ok()) {
        let error = error!(Gradient, "LoRA must come before gradients and optimizers, but `{name}` has a gradient");
        return Err(error.hint("`without_optimizer` gives a copy that has none"));
    }
    let weights = || program.parameters().filter(|(_, ty)| ty.rank() >= 2);
    ensure!(weights().next().is_some(), Name, "the program has no parameter with two or more axes");
    let mut chosen = Vec::new();
    for pattern in patterns {
        // The parameters that a pattern matches are those that it can make trainable.
        let mut probe = program.clone();
        probe.set_trainable("*", false)?;
        probe.set_trainable(pattern, true)?;
        let matched: Vec<_> = weights().filter(|&(name, _)| probe.trainable().any(|it| it == name)).collect_dyn();
        ensure!(!matched.is_empty(), Name, "`{pattern}` matches no parameter with two or more axes");
        chosen.extend(matched);
    }
    Ok(weights().filter(|weight| chosen.contains(weight)).collect_dyn())
}

/// A way to read a matrix that can go through the two thin ones instead.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Use {
    /// It is the right operand of a matmul.
    Matmul { is_transposed: bool },
    /// Its rows are looked up.
    Lookup,
}

/// The named matrix that a node reads in one of the ways of [`Use`].
fn thin_use<'p>(node: &Node<'p>) -> Option<(&'p str, Use)> {
    let matrix = |value: &Value<'p>| value.name().filter(|_| value.ty().rank() == 2 && value.producer().is_none());
    let mut is_transposed = match (node.op().as_str(), node.attributes().as_str()) {
        ("gather", _) => return Some((matrix(&node.operands()[0])?, Use::Lookup)),
        ("matmul", "") => false,
        ("matmul", "transpose=right") => true,
        _ => return None,
    };
    let mut right = node.operands().swap_remove(1);
    while let Some(transpose) =
        right.producer().filter(|it| it.op() == "transpose" && it.attributes() == "order=[1, 0]")
    {
        is_transposed = !is_transposed;
        right = transpose.operands().swap_remove(0);
    }
    Some((matrix(&right)?, Use::Matmul { is_transposed }))
}

/// The adapter of one weight, which is seen as a matrix of its first axis by all others.
#[derive(Clone, Debug)]
struct Adapter {
    /// The names of the factor on the side of the inputs, and of the other.
    a: String,
    b: String,
    /// The type of the weight.
    ty: Type,
    first_use: Use,
    scale: f64,
}

impl Adapter {
    /// Whether the weight is `[outputs, inputs]`, so that its correction is `B·A`.
    fn is_transposed(&self) -> bool {
        self.first_use == Use::Matmul { is_transposed: true }
    }

    fn declare(&self, g: &Guard, rank: usize) {
        let shape = self.ty.fixed_shape().expect("a parameter has a fixed shape");
        let (rows, columns) = (shape[0], shape[1..].iter().product());
        let (inputs, [a, b]) = match self.is_transposed() {
            true => (columns, [[rank, columns], [rows, rank]]),
            false => (rows, [[rows, rank], [rank, columns]]),
        };
        let bound = (inputs.max(1) as f64).sqrt().recip();
        // A lookup reads one row, so a factor whose size suits a sum over all rows would be far too small.
        let [first_a, first_b] = match self.first_use {
            Use::Lookup => [Init::Zeros, Init::Normal(0.0, 1.0)],
            Use::Matmul { .. } => [Init::Uniform(-bound, bound), Init::Zeros],
        };
        g.parameter(&self.a, Type::new(self.ty.dtype(), a), first_a);
        g.parameter(&self.b, Type::new(self.ty.dtype(), b), first_b);
    }

    /// The factors `[rows, rank]` and `[rank, columns]` of the correction.
    fn factors<'g>(&self, g: &'g Guard) -> [Var<'g>; 2] {
        let [a, b] = [g.var(&self.a), g.var(&self.b)];
        if self.is_transposed() { [b, a] } else { [a, b] }
    }

    /// Scales a product that is only `rank` wide, and multiplies it by the other factor.
    fn widened<'g>(&self, thin: Var<'g>, factor: Var<'g>) -> Var<'g> {
        if self.scale == 1.0 { thin } else { thin * self.scale }.matmul(factor)
    }

    fn corrected<'g>(&self, weight: Var<'g>) -> Var<'g> {
        let [left, right] = self.factors(weight.guard());
        weight + self.widened(left, right).reshape(self.ty.shape())
    }
}

/// The adapters that one [`Lora::apply`] has added to a program.
#[derive(Clone, Debug)]
pub struct Adapters {
    /// The program as it was, for the initializers of its weights.
    base: Program,
    by_weight: IndexMap<String, Adapter>,
}

impl Adapters {
    /// The name of each adapted weight, with those of its `lora_a` and `lora_b`.
    pub fn iter(&self) -> impl Iterator<Item = (&str, [&str; 2])> {
        self.by_weight.iter().map(|(weight, adapter)| (weight.as_str(), [adapter.a.as_str(), adapter.b.as_str()]))
    }

    /// The adapters alone, from a scope that has them all.
    ///
    /// To use them again, apply the same [`Lora`] to the same program, and set them in its executor's scope.
    pub fn extract(&self, scope: &Scope) -> Result<Scope> {
        self.iter().flat_map(|(_, names)| names).map(|name| Ok((name, scope.get(name)?.clone()))).collect_dyn()
    }

    /// The state for the program as it was before [`Lora::apply`]: `scope` with each adapter added to its weight, and
    /// without the adapters and their optimizer's state. A weight that `scope` lacks has its initial value.
    pub fn merge(&self, scope: &Scope) -> Result<Scope> {
        let adapters = self.extract(scope)?;
        let mut program = self.base.clone();
        let merged: Vec<_> = program.guard(|g| {
            for (name, tensor) in adapters.iter() {
                g.parameter(name, Type::new(tensor.dtype(), tensor.shape().iter().copied()), Init::Zeros);
            }
            self.by_weight.iter().map(|(weight, adapter)| adapter.corrected(g.var(weight)).handle()).collect_dyn()
        })?;
        let merged = Executor::new().with_scope(scope.clone()).run(&program, NO_FEEDS, merged)?;

        let is_of_adapter = |name: &str| {
            let owners = name.match_indices('@').map(|(end, _)| &name[..end]);
            owners.chain([name]).any(|owner| adapters.get(owner).is_ok())
        };
        let others = scope.iter().filter(|(name, _)| !is_of_adapter(name)).map(|(name, tensor)| (name, tensor.clone()));
        Ok(others.chain(self.by_weight.keys().map(String::as_str).zip(merged)).collect_dyn())
    }

    /// The pass that puts the adapters to use.
    fn adapt<'g>(&self, site: &Site<'_, 'g>) -> Option<Vec<Var<'g>>> {
        let g = site.guard();
        if let Some((name, how)) = thin_use(site.node())
            && let Some(adapter) = self.by_weight.get(name)
        {
            let weight = g.var(name);
            let [left, right] = adapter.factors(g);
            let x = site.operands()[usize::from(how == Use::Lookup)];
            return Some(vec![match how {
                Use::Lookup => weight.gather(x) + adapter.widened(left.gather(x), right),
                Use::Matmul { is_transposed: false } => x.matmul(weight) + adapter.widened(x.matmul(left), right),
                Use::Matmul { is_transposed: true } => {
                    x.matmul(weight.t()) + adapter.widened(x.matmul(right.t()), left.t())
                }
            }]);
        }
        let mut operands = site.operands().to_vec();
        let mut reads_weight = false;
        for (operand, old) in operands.iter_mut().zip(site.node().operands()) {
            if let Some(adapter) = old.name().and_then(|name| self.by_weight.get(name)) {
                *operand = adapter.corrected(*operand);
                reads_weight = true;
            }
        }
        reads_weight.then(|| site.apply(operands))
    }
}
