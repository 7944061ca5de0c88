//! What a small value is known to be before any run. This is how shape arithmetic folds into dimensions.
//!
//! Importers build such arithmetic as ordinary ops, and ask here where an op needs a shape or an axis. The
//! answer comes from following the value back, so no op needs a second form, and what no one reads is pruned.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::exec::evaluate;
use crate::ir::ops::{Binary, Compare, Constant, Unary};
use crate::ir::{Dim, Function, Op, Ref, Var};
use crate::tensor::{DType, Scalar, Tensor};

const MOST_ELEMENTS: usize = 4096;
/// How far back a value is followed.
const MOST_STEPS: usize = 200;

#[derive(Clone)]
enum Fact {
    Tensor(Tensor),
    /// Each element that is a size or an integer.
    Sizes(Vec<Option<Dim>>),
}

impl Fact {
    fn into_sizes(self) -> Vec<Option<Dim>> {
        let whole = |x: Scalar| {
            (x.real().fract() == 0.0).then(|| Dim::integer(x.integer().clamp(i64::MIN.into(), i64::MAX.into()) as i64))
        };
        match self {
            Fact::Tensor(tensor) => tensor.scalars().map(whole).collect_dyn(),
            Fact::Sizes(sizes) => sizes,
        }
    }
}

#[derive(Default)]
pub(in crate::formats) struct Known<'g> {
    /// Parameters and inputs that can be made constants if they turn out to set a shape, with their names.
    offered: RefCell<FxHashMap<Ref, (String, Tensor)>>,
    /// The names of those that have.
    pub(in crate::formats) demanded: RefCell<Vec<String>>,
    /// What follows without any of those.
    facts: RefCell<FxHashMap<Ref, Option<Fact>>>,
    /// The sizes that runs compute, for each value that needed some, and the block that they are of.
    computed: RefCell<Vec<(Var<'g>, crate::ir::FrameId, Vec<Dim>)>>,
}

/// One search back from a value.
struct Search<'a> {
    offered: Option<&'a FxHashMap<Ref, (String, Tensor)>>,
    facts: &'a mut FxHashMap<Ref, Option<Fact>>,
    used: Vec<String>,
}

impl<'g> Known<'g> {
    pub(in crate::formats) fn offer(&self, var: Var<'g>, name: &str, tensor: &Tensor) {
        self.offered.borrow_mut().insert(var.id, (name.to_owned(), tensor.clone()));
    }

    fn given(&self, var: Var<'g>) -> Option<Fact> {
        Search { offered: None, facts: &mut self.facts.borrow_mut(), used: Vec::new() }.fact(var, 0)
    }

    /// Takes up offers, if that makes the whole value known.
    fn demand(&self, var: Var<'g>) -> Option<Fact> {
        let is_whole = |fact: &Fact| !matches!(fact, Fact::Sizes(sizes) if sizes.contains(&None));
        let given = self.given(var);
        if given.as_ref().is_some_and(is_whole) {
            return given;
        }
        let mut search =
            Search { offered: Some(&self.offered.borrow()), facts: &mut FxHashMap::default(), used: Vec::new() };
        search.fact(var, 0).filter(is_whole).inspect(|_| self.demanded.borrow_mut().append(&mut search.used)).or(given)
    }

    /// The value, if it is the same in every run whatever is fed or trained.
    pub(in crate::formats) fn constant(&self, var: Var<'g>) -> Option<Tensor> {
        if let Fact::Tensor(tensor) = self.given(var)? { Some(tensor) } else { None }
    }

    /// The elements of a value that an op cannot do without.
    pub(in crate::formats) fn numbers(&self, var: Var<'g>) -> Result<Vec<Scalar>> {
        let Some(Fact::Tensor(tensor)) = self.demand(var) else {
            let error = error!(Unsupported, "an operand, {}, must be known before the run", var.ty());
            return Err(error.hint("if it comes from an input, bind that to a constant"));
        };
        Ok(tensor.scalars().collect_dyn())
    }

    pub(in crate::formats) fn integers(&self, var: Var<'g>) -> Result<Vec<i64>> {
        Ok(self.numbers(var)?.into_iter().map(|number| number.integer() as i64).collect_dyn())
    }

    /// Each element as a size or an integer, as far as it is known. It is an error if their number is not.
    pub(in crate::formats) fn sizes(&self, var: Var<'g>) -> Result<Vec<Option<Dim>>> {
        let unknown = || error!(Unsupported, "an operand, {}, must be a short list of a fixed length", var.ty());
        self.demand(var).map(Fact::into_sizes).filter(|sizes| sizes.len() <= MOST_ELEMENTS).ok_or_else(unknown)
    }

    /// Likewise for one element.
    pub(in crate::formats) fn size(&self, var: Var<'g>) -> Option<Dim> {
        <[_; 1]>::try_from(self.sizes(var).ok()?).ok().and_then(|[size]| size)
    }

    /// Like [`sizes`](Self::sizes), and has runs compute those that are unknown, which must not be negative.
    /// On a failure it fails the guard, and gives one size.
    pub(in crate::formats) fn shape(&self, var: Var<'g>) -> Vec<Dim> {
        let g = var.guard();
        let mut computed = self.computed.borrow_mut();
        if let Some((.., shape)) = computed.iter().find(|(known, frame, _)| known.is(var) && *frame == g.innermost()) {
            return shape.clone();
        }
        let sizes = self.sizes(var).map_err(|error| g.fail(error)).unwrap_or_else(|_| vec![Some(Dim::ONE)]);
        let count = sizes.len();
        let is_known = !sizes.contains(&None);
        let element = |index: usize| var.reshaped(&[count.into()]).slice(0, index..=index).to_size("size");
        let shape: Vec<_> =
            sizes.into_iter().enumerate().map(|(index, size)| size.unwrap_or_else(|| element(index))).collect_dyn();
        computed.extend((!is_known).then(|| (var, g.innermost(), shape.clone())));
        shape
    }
}

impl Search<'_> {
    fn fact(&mut self, var: Var<'_>, steps: usize) -> Option<Fact> {
        if let Some(known) = self.facts.get(&var.id) {
            return known.clone();
        }
        let producer = var.producer();
        if let Some((Op::Constant(Constant(tensor)), _)) = producer {
            return Some(Fact::Tensor(tensor));
        }
        let count =
            var.ty().count().fixed().filter(|&count| count <= MOST_ELEMENTS && var.ty().fixed_shape().is_some())?;
        if count == 0 {
            return Tensor::zeros(var.dtype(), var.ty().fixed_shape()?).ok().map(Fact::Tensor);
        }
        let derived = match (producer, self.offered.and_then(|offered| offered.get(&var.id))) {
            (_, Some((name, tensor))) => {
                self.used.push(name.clone());
                Some(Fact::Tensor(tensor.clone()))
            }
            (Some((op, operands)), _) if steps < MOST_STEPS && op.body().is_none() => {
                self.derive(var, &op, &operands, steps)
            }
            _ => None,
        };
        let fact = Some(derived.unwrap_or_else(|| Fact::Sizes(vec![None; count])));
        self.facts.insert(var.id, fact.clone());
        fact
    }

    fn derive(&mut self, var: Var<'_>, op: &Op, operands: &[Var<'_>], steps: usize) -> Option<Fact> {
        let facts = operands.iter().map(|&operand| self.fact(operand, steps + 1)).collect_dyn::<Option<Vec<_>>>()?;
        let tensor = |fact: &Fact| if let Fact::Tensor(tensor) = fact { Some(tensor.clone()) } else { None };
        let is_fixed = op.dims().iter().all(|dim| dim.fixed().is_some()) && !matches!(op, Op::Training(_));
        if let (Some(tensors), true) = (facts.iter().map(tensor).collect_dyn::<Option<Vec<_>>>(), is_fixed) {
            return evaluate(op, &tensors).map(Fact::Tensor);
        }
        let sizes = match op {
            Op::Size(size) => vec![Some(size.dim.clone())],
            Op::Reshape(_) | Op::Broadcast(_) | Op::Transpose(_) | Op::Slice(_) | Op::Concat(_) if is_fixed => {
                moved(op, operands, facts, None)?
            }
            Op::Gather(_) => moved(op, &operands[..1], facts[..1].to_vec(), Some(tensor(&facts[1])?))?,
            _ => computed(op, var.dtype(), &facts.into_iter().map(Fact::into_sizes).collect_dyn::<Vec<_>>())?,
        };
        let numbers =
            sizes.iter().map(|size| Some(Scalar::Int(size.as_ref()?.number()?.into()))).collect_dyn::<Option<Vec<_>>>();
        let ty = var.ty();
        let shape = var.ty().fixed_shape()?;
        Some(match numbers {
            Some(numbers) => Fact::Tensor(Tensor::from_scalars(ty.dtype(), &shape, &mut numbers.into_iter()).ok()?),
            None => Fact::Sizes(sizes),
        })
    }
}

/// The result of an op that only moves elements, found by applying it to their positions.
fn moved(op: &Op, operands: &[Var<'_>], facts: Vec<Fact>, indices: Option<Tensor>) -> Option<Vec<Option<Dim>>> {
    let (all, mut next): (Vec<_>, _) =
        (facts.into_iter().flat_map(Fact::into_sizes).collect_dyn(), (0..).map(Scalar::Int));
    let positions = operands.iter().map(|x| {
        let shape = x.ty().fixed_shape()?;
        Tensor::from_scalars(DType::I64, &shape, &mut next).ok()
    });
    let tensors: Vec<_> = positions.chain(indices.map(Some)).collect_dyn::<Option<_>>()?;
    Some(evaluate(op, &tensors)?.scalars().map(|position| all[position.integer() as usize].clone()).collect_dyn())
}

/// The result of arithmetic on sizes, which is of `dtype`.
fn computed(op: &Op, dtype: DType, x: &[Vec<Option<Dim>>]) -> Option<Vec<Option<Dim>>> {
    let holds_sizes = matches!(dtype, DType::I32 | DType::I64 | DType::F32 | DType::F64);
    let each = |element: &dyn Fn(usize) -> Option<Dim>| Some((0..x.first()?.len()).map(element).collect_dyn());
    let pairwise = |f: &dyn Fn(&Dim, &Dim) -> Option<Dim>| each(&|at| f(x[0][at].as_ref()?, x[1][at].as_ref()?));
    match op {
        Op::Cast(_) | Op::StopGradient(_) | Op::Unary(Unary::Floor | Unary::Ceil | Unary::Round) if holds_sizes => {
            Some(x[0].clone())
        }
        Op::Unary(Unary::Neg) => each(&|at| Some(Dim::from(0) - x[0][at].as_ref()?)),
        Op::Unary(Unary::Abs) => each(&|at| x[0][at].clone().filter(|size| Dim::from(0).is_at_most(size))),
        Op::Binary(binary) if holds_sizes => pairwise(&|a, b| arithmetic(*binary, dtype, a, b)),
        Op::Compare(compare) => pairwise(&|a, b| comparison(*compare, a, b).map(|truth| usize::from(truth).into())),
        Op::Select(_) => each(&|at| x[2 - x[0][at].as_ref()?.fixed()?.min(1)][at].clone()),
        Op::Cumulative(op) if op.multiplies && op.axis == 0 && !op.reverse && holds_sizes => {
            each(&|at| x[0][..=at].iter().try_fold(Dim::ONE, |product, size| Some(product * size.as_ref()?)))
        }
        _ => None,
    }
}

fn arithmetic(op: Binary, dtype: DType, a: &Dim, b: &Dim) -> Option<Dim> {
    const MOST_TERMS: usize = 64;

    // A size such as `n - 3` is taken not to be negative, so that rounding down is rounding toward zero.
    let is_size = |dim: &Dim| !dim.is_at_most(&0.into());
    let quotient = || {
        let rounded = || {
            (dtype.is_integer() && is_size(a) && is_size(b)).then(|| Function::Quotient.of(vec![a.clone(), b.clone()]))
        };
        a.divide(b).filter(|_| b.number() != Some(0)).or_else(rounded)
    };
    let least = || match (a.is_at_most(b), b.is_at_most(a)) {
        (false, false) if a.negative_part().or(b.negative_part()).is_some() => None,
        _ => Some(Function::Min.of(vec![a.clone(), b.clone()])),
    };
    let result = match op {
        Binary::Add => a.clone() + b,
        Binary::Sub => a.clone() - b,
        Binary::Mul => a.clone() * b,
        Binary::Div => quotient()?,
        Binary::Rem => a.clone() - quotient()? * b,
        Binary::Min => least()?,
        Binary::Max => a.clone() + b - least()?,
        _ => return None,
    };
    (result.terms().len() <= MOST_TERMS && result.terms().iter().all(|term| term.factors.len() <= MOST_TERMS))
        .then_some(result)
}

fn comparison(op: Compare, a: &Dim, b: &Dim) -> Option<bool> {
    let is_less = |a: &Dim, b: &Dim| (a.clone() + 1).is_at_most(b);
    let (holds, fails) = match op {
        Compare::Equal => (a == b, is_less(a, b) || is_less(b, a)),
        Compare::NotEqual => (is_less(a, b) || is_less(b, a), a == b),
        Compare::Less => (is_less(a, b), b.is_at_most(a)),
        Compare::LessEqual => (a.is_at_most(b), is_less(b, a)),
    };
    (holds || fails).then_some(holds)
}
