//! Low-rank adaptation (LoRA), after Hu and others: fine-tuning a model through a small correction of some weights.
//!
//! A weight `W` is used as `W + alpha / rank · A·B`. Only the two thin matrices are trained, and one of them starts at
//! zero. This module is written with the [public API](crate::extend) alone, so it is also a longer example of a pass.
//!
//! [`extend`](crate::extend#low-rank-adapters) shows it in use.

use indexmap::{IndexMap, IndexSet};

use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::extend::{Node, Site, Value};
use crate::origin::Origin;
use crate::{DType, Executor, Guard, Init, NO_FEEDS, Program, Scope, Type, Var};

/// The settings of low-rank adapters.
#[derive(Clone, Debug)]
#[must_use]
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
    /// A weight is a parameter that is a matrix, or has more axes, and each pattern must match one. Its adapter is the
    /// parameters `NAME.lora_a`, on the side of the inputs, and `NAME.lora_b`, where `NAME` is its [readable
    /// name](Program::readable_name) if it has one. Matmuls and lookups go through the two thin matrices, so nothing as
    /// large as the weight is computed. Any other op, such as a convolution, reads the corrected weight.
    ///
    /// A weight may also be in halves or [quantised](crate::precision#training). Its adapter is then in f32.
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
        if let Some((name, _)) = program.parameters().find(|(name, _)| program.type_of(&format!("{name}@GRAD")).is_ok())
        {
            let error = error!(Gradient, "LoRA must come before gradients and optimizers, but `{name}` has a gradient");
            return Err(error.hint("`without_optimizer` gives a copy that has none"));
        }
        let mut by_weight = self.candidates(program);
        let matched = matching(program, patterns, &by_weight)?;
        by_weight.retain(|name, _| matched.contains(name));
        let adapters = Adapters { base: program.for_evaluation(), by_weight };

        let mut adapted = program.clone();
        if program.parameters().next().is_some() {
            adapted.set_trainable("*", false)?;
        }
        let caller = Origin::caller();
        let declare_all = |g: &Guard| adapters.by_weight.values().for_each(|adapter| adapter.declare(g));
        let declared = adapted.guard(|g| g.at(&caller, || declare_all(g)));
        declared.map_err(|error| error.context("cannot add an adapter"))?;
        let adapter_of = |name: &str| adapters.by_weight.get(name).filter(|adapter| !adapter.is_quantized);
        adapted.replace_values(|name, weight| Some(adapter_of(name)?.corrected(weight)))?;
        adapted.rewrite(|site| adapters.through_factors(site).or_else(|| adapters.beside_quantized_weights(site)))?;
        *program = adapted;
        Ok(adapters)
    }

    /// The adapter that each weight of the program would get.
    fn candidates(&self, program: &Program) -> IndexMap<String, Adapter> {
        let mut uses = IndexMap::new();
        let mut kernels = Vec::new();
        let mut narrow = IndexMap::new();
        let mut quantized = IndexSet::new();
        let parameters: IndexMap<_, _> = program.parameters().collect_dyn();
        let is_state =
            |name: &&str| !parameters.contains_key(name) && program.inputs().all(|(input, _)| input != *name);
        for node in program.nodes() {
            if let Some(name) = narrow_weight(&node).filter(is_state) {
                narrow.insert(name, node.results()[0].ty());
                quantized.extend(quantized_weight(&node));
            } else if let Some((name, how)) =
                matrix_use(&node).and_then(|(matrix, how)| Some((stored_name(&matrix)?, how)))
            {
                uses.entry(name).or_insert(how);
            } else if node.op().starts_with("conv") {
                kernels.extend(node.operands().iter().filter_map(stored_name));
            }
        }
        let adapter = |(name, ty): (&str, &Type)| {
            let shape = ty.fixed_shape()?;
            // The kernel of a convolution is `[outputs, inputs, window...]`. Any other weight with more than two axes
            // is taken for a stack of matrices `[outputs, inputs]`, as those of an ONNX `LSTM` are.
            let (leading, trailing) =
                shape.split_at(if kernels.contains(&name) { 1 } else { shape.len().checked_sub(1)? });
            let [rows, columns] = [leading, trailing].map(|axes| axes.iter().product());
            let stem = program.readable_name(name).unwrap_or(name);
            let adapter = Adapter {
                a: format!("{stem}.lora_a"),
                b: format!("{stem}.lora_b"),
                dtype: ty.dtype().widened(),
                is_quantized: quantized.contains(name),
                rows,
                columns,
                first_use: uses.get(name).copied().unwrap_or(Use::Matmul { is_transposed: shape.len() > 2 }),
                settings: self.clone(),
            };
            (rows > 1 && columns > 1).then(|| (name.to_owned(), adapter))
        };
        parameters.iter().chain(&narrow).filter_map(|(&name, &ty)| adapter((name, ty))).collect_dyn()
    }
}

/// The name of the stored value that a node makes floats of, if that may be a narrow weight.
fn narrow_weight<'p>(node: &Node<'p>) -> Option<&'p str> {
    let stored = node.operands().into_iter().next().filter(|stored| stored.producer().is_none())?;
    let is_widened =
        node.op() == "cast" && stored.ty().dtype() == DType::BF16 && node.results()[0].ty().dtype() == DType::F32;
    (is_widened || node.op() == "dequantize").then(|| stored.name())?
}

/// The name of the stored value that a node dequantises.
fn quantized_weight<'p>(node: &Node<'p>) -> Option<&'p str> {
    narrow_weight(node).filter(|_| node.op() == "dequantize")
}

/// The name under which a weight is stored.
fn stored_name<'p>(weight: &Value<'p>) -> Option<&'p str> {
    let weight = before_casts(weight.clone());
    weight.producer().map_or_else(|| weight.name(), |node| quantized_weight(&node))
}

/// The floats that a value is a widened or rounded copy of.
fn before_casts(mut value: Value<'_>) -> Value<'_> {
    while let Some(cast) = value.producer().filter(|it| it.op() == "cast" && it.operands()[0].ty().dtype().is_float()) {
        value = cast.operands().swap_remove(0);
    }
    value
}

/// The names of the weights that the patterns match.
fn matching(program: &Program, patterns: &[&str], weights: &IndexMap<String, Adapter>) -> Result<IndexSet<String>> {
    ensure!(!patterns.is_empty(), Config, "LoRA needs at least one pattern of weights");
    ensure!(!weights.is_empty(), Name, "the program has no parameter that is a matrix");
    let mut matched = IndexSet::new();
    for pattern in patterns {
        let matching = program.state_matching(pattern)?.into_iter();
        let own: Vec<_> = matching.filter(|name| weights.contains_key(*name)).map(str::to_owned).collect_dyn();
        ensure!(!own.is_empty(), Name, "`{pattern}` matches no parameter that is a matrix");
        matched.extend(own);
    }
    Ok(matched)
}

/// A way to read a matrix that can go through the two thin ones instead.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Use {
    /// It is the right operand of a matmul.
    Matmul { is_transposed: bool },
    /// Its rows are looked up.
    Lookup,
}

/// The matrix that a node reads in one of the ways of [`Use`].
fn matrix_use<'p>(node: &Node<'p>) -> Option<(Value<'p>, Use)> {
    let matrix = |value: Value<'p>| {
        (value.ty().rank() == 2 && node.results()[0].ty().dtype().is_float()).then(|| before_casts(value))
    };
    let mut is_transposed = match (node.op().as_str(), node.attributes().trim_end_matches("precision=bf16").trim_end())
    {
        ("gather", _) => return Some((matrix(node.operands().swap_remove(0))?, Use::Lookup)),
        ("matmul", "") => false,
        ("matmul", "transpose=right") => true,
        _ => return None,
    };
    let mut right = before_casts(node.operands().swap_remove(1));
    while let Some(transpose) =
        right.producer().filter(|it| it.op() == "transpose" && it.attributes() == "order=[1, 0]")
    {
        is_transposed = !is_transposed;
        right = before_casts(transpose.operands().swap_remove(0));
    }
    Some((matrix(right)?, Use::Matmul { is_transposed }))
}

/// The adapter of one weight, which is seen as a matrix.
#[derive(Clone, Debug)]
struct Adapter {
    /// The names of the factor on the side of the inputs, and of the other.
    a: String,
    b: String,
    dtype: DType,
    is_quantized: bool,
    rows: usize,
    columns: usize,
    first_use: Use,
    settings: Lora,
}

impl Adapter {
    /// Whether the weight is `[outputs, inputs]`, so that its correction is `B·A`.
    fn is_transposed(&self) -> bool {
        self.first_use == Use::Matmul { is_transposed: true }
    }

    fn declare(&self, g: &Guard) {
        let Self { rows, columns, settings: Lora { rank, .. }, .. } = *self;
        let (inputs, [a, b]) = match self.is_transposed() {
            true => (columns, [[rank, columns], [rows, rank]]),
            false => (rows, [[rows, rank], [rank, columns]]),
        };
        let bound = (inputs as f64).sqrt().recip();
        // A lookup reads one row, so a factor whose size suits a sum over all rows would be far too small.
        let [first_a, first_b] = match self.first_use {
            Use::Lookup => [Init::Zeros, Init::Normal(0.0, 1.0)],
            Use::Matmul { .. } => [Init::Uniform(-bound, bound), Init::Zeros],
        };
        g.parameter(&self.a, Type::new(self.dtype, a), first_a);
        g.parameter(&self.b, Type::new(self.dtype, b), first_b);
    }

    /// The factors `[rows, rank]` and `[rank, columns]` of the correction.
    fn factors<'g>(&self, g: &'g Guard) -> [Var<'g>; 2] {
        let [a, b] = [g.var(&self.a), g.var(&self.b)];
        if self.is_transposed() { [b, a] } else { [a, b] }
    }

    /// Scales a product that is only `rank` wide, and multiplies it by the other factor.
    fn widened<'g>(&self, thin: Var<'g>, factor: Var<'g>) -> Var<'g> {
        let scale = self.settings.alpha / self.settings.rank as f64;
        if scale == 1.0 { thin } else { thin * scale }.matmul(factor)
    }

    /// Corrects the result of a matmul of `x` with the weight, or of a lookup of the ids `x`.
    fn corrected_result<'g>(&self, result: Var<'g>, x: Var<'g>, how: Use) -> Var<'g> {
        let [left, right] = self.factors(x.guard());
        let correction = match how {
            Use::Lookup => self.widened(left.gather(x), right),
            Use::Matmul { is_transposed: false } => self.widened(x.cast(self.dtype).matmul(left), right),
            Use::Matmul { is_transposed: true } => self.widened(x.cast(self.dtype).matmul(right.t()), left.t()),
        };
        result + correction.cast(result.dtype())
    }

    fn corrected<'g>(&self, weight: Var<'g>) -> Var<'g> {
        let [left, right] = self.factors(weight.guard());
        (weight.cast(self.dtype) + self.widened(left, right).reshape(weight.ty().shape())).cast(weight.dtype())
    }
}

/// The names of an adapted weight and of the two matrices of its adapter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdapterNames<'a> {
    /// The weight.
    pub weight: &'a str,
    /// Its `lora_a`, on the side of the inputs.
    pub a: &'a str,
    /// Its `lora_b`, on the side of the outputs.
    pub b: &'a str,
}

/// The adapters that one [`Lora::apply`] has added to a program.
#[derive(Clone, Debug)]
pub struct Adapters {
    /// The program as it was, for the initializers of its weights.
    base: Program,
    by_weight: IndexMap<String, Adapter>,
}

impl Adapters {
    /// The names that belong to each adapter.
    pub fn iter(&self) -> impl Iterator<Item = AdapterNames<'_>> {
        self.by_weight.iter().map(|(weight, Adapter { a, b, .. })| AdapterNames { weight, a, b })
    }

    /// The adapters that `scope` has. It lacks those of weights that no run has needed, which still correct nothing.
    ///
    /// To use them again, apply the same [`Lora`] to the same program, and set them in its executor's scope. Training
    /// also moves the running statistics of a batch norm, which are not among them. To keep those fixed, add the
    /// adapters and the optimizer to a copy [for evaluation](Program::for_evaluation).
    pub fn extract(&self, scope: &Scope) -> Result<Scope> {
        let names = self.present_in(scope)?.into_iter().flat_map(|(_, adapter)| [&adapter.a, &adapter.b]);
        names.map(|name| Ok((name, scope.get(name)?.clone()))).collect_dyn()
    }

    /// The weights of whose adapters `scope` has any part. It is an error if there are none.
    fn present_in(&self, scope: &Scope) -> Result<Vec<(&String, &Adapter)>> {
        let is_present = |adapter: &Adapter| scope.get(&adapter.a).is_ok() || scope.get(&adapter.b).is_ok();
        let present: Vec<_> = self.by_weight.iter().filter(|(_, adapter)| is_present(adapter)).collect_dyn();
        ensure!(!present.is_empty(), Name, "the scope has none of the adapters, such as `{}`", self.by_weight[0].a);
        Ok(present)
    }

    /// The state for the program as it was before [`Lora::apply`]: `scope` with each adapter added to its weight, and
    /// without the adapters and their optimizer's state. A weight that `scope` lacks has its initial value.
    ///
    /// Quantised weights cannot take a correction. Apply the same [`Lora`] to the original model, and merge the adapters there.
    #[track_caller]
    pub fn merge(&self, scope: &Scope) -> Result<Scope> {
        let (adapters, present) = (self.extract(scope)?, self.present_in(scope)?);
        let mut program = self.base.clone();
        for (weight, adapter) in &present {
            let declared = self.base.type_of(*weight)?.dtype();
            if adapter.is_quantized || scope.get(weight).is_ok_and(|stored| stored.dtype() != declared) {
                let error = error!(Type, "cannot merge an adapter into the narrow weight `{weight}`");
                return Err(error.hint("merge the adapters into the original model, and narrow that again"));
            }
        }
        let caller = Origin::caller();
        let correct_all = |g: &Guard| {
            present.iter().for_each(|(_, adapter)| adapter.declare(g));
            present.iter().map(|&(weight, adapter)| adapter.corrected(g.var(weight)).handle()).collect_dyn()
        };
        let merged: Vec<_> = program.guard(|g| g.at(&caller, || correct_all(g)))?;
        let merged = Executor::new().with_scope(scope.clone()).run(&program, NO_FEEDS, merged)?;

        let is_of_adapter = |name: &str| {
            let owners = name.match_indices('@').map(|(end, _)| &name[..end]);
            owners.chain([name]).any(|owner| adapters.get(owner).is_ok())
        };
        let others = scope.iter().filter(|(name, _)| !is_of_adapter(name)).map(|(name, tensor)| (name, tensor.clone()));
        Ok(others.chain(present.iter().map(|(weight, _)| weight.as_str()).zip(merged)).collect_dyn())
    }

    /// Has a matmul or a lookup go through the two thin matrices, in place of the corrected weight that it reads.
    fn through_factors<'g>(&self, site: &Site<'_, 'g>) -> Option<Vec<Var<'g>>> {
        let (matrix, how) = matrix_use(site.node())?;
        // The correction's addition is the only node that still reads the weight itself.
        let sum = matrix.producer().filter(|node| node.op() == "add")?;
        let name = before_casts(sum.operands().swap_remove(0)).name()?;
        let adapter = self.by_weight.get(name).filter(|adapter| !adapter.is_quantized)?;
        let weight = site.guard().var(name).cast(site.node().results()[0].ty().dtype());
        let x = site.operands()[usize::from(how == Use::Lookup)];
        // The node itself reads the weight, so that it keeps its precision.
        let operands = match how {
            Use::Lookup => [weight, x],
            Use::Matmul { is_transposed } if is_transposed == site.node().attributes().starts_with("transpose") => {
                [x, weight]
            }
            Use::Matmul { .. } => [x, weight.t()],
        };
        Some(vec![adapter.corrected_result(site.apply(operands)[0], x, how)])
    }

    /// Adapts a node that reads quantised weights. A matmul or a lookup keeps them, and its correction is added to its result.
    fn beside_quantized_weights<'g>(&self, site: &Site<'_, 'g>) -> Option<Vec<Var<'g>>> {
        let adapter_of = |value: &Value<'_>| self.by_weight.get(quantized_weight(&value.producer()?)?);
        let originals = site.node().operands();
        originals.iter().find_map(adapter_of)?;
        let thin_use = matrix_use(site.node()).map(|(matrix, how)| (usize::from(how != Use::Lookup), matrix, how));
        let thin_use = thin_use.filter(|(place, matrix, _)| originals[*place] == *matrix);
        let mut operands = site.operands().to_vec();
        let mut thin = None;
        for (place, adapter) in originals.iter().enumerate().filter_map(|(place, it)| Some((place, adapter_of(it)?))) {
            match thin_use {
                Some((thin_place, _, how)) if place == thin_place => thin = Some((adapter, 1 - place, how)),
                _ => operands[place] = adapter.corrected(operands[place]),
            }
        }
        let mut results = site.apply(&operands);
        if let Some((adapter, other, how)) = thin {
            results[0] = adapter.corrected_result(results[0], operands[other], how);
        }
        Some(results)
    }
}
