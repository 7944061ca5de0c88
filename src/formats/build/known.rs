//! What a small value is known to be before any run. This is how shape arithmetic folds into dimensions.
//!
//! Importers build such arithmetic as ordinary ops, and ask here where an op needs a shape or an axis. The
//! answer comes from following the value back, so no op needs a second form, and what no one reads is pruned.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use super::signed::{Lengths, is_short, suits_an_axis};
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::exec::evaluate;
use crate::ir::ops::{Binary, Compare, Constant, Unary};
use crate::ir::{Dim, FrameId, Guard, Op, Ref, Type, Var};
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
    computed: RefCell<Vec<(Var<'g>, FrameId, Vec<Dim>)>>,
    /// The names that runs compute for sizes whose expressions are too long, by the block that they are of.
    renamed: RefCell<FxHashMap<(Dim, FrameId), Dim>>,
    lengths: RefCell<Lengths>,
    /// The value of each symbol in the feeds that the import is specialised to, if it is.
    example_sizes: RefCell<FxHashMap<Dim, usize>>,
}

/// One search back from a value.
struct Search<'a> {
    offered: Option<&'a FxHashMap<Ref, (String, Tensor)>>,
    facts: &'a mut FxHashMap<Ref, Option<Fact>>,
    used: Vec<String>,
    lengths: &'a Lengths,
}

impl<'g> Known<'g> {
    pub(in crate::formats) fn offer(&self, var: Var<'g>, name: &str, tensor: &Tensor) {
        self.offered.borrow_mut().insert(var.id, (name.to_owned(), tensor.clone()));
    }

    /// Specialises the import to the sizes of a feed for an input of type `ty`.
    pub(in crate::formats) fn specialize(&self, ty: &Type, feed: &Tensor) {
        self.example_sizes.borrow_mut().extend(ty.shape().iter().cloned().zip(feed.shape().iter().copied()));
    }

    /// The value of a size, if the import is specialised to feeds that give it.
    pub(in crate::formats) fn specialized(&self, size: &Dim) -> Option<i128> {
        let examples = self.example_sizes.borrow();
        let mut is_given = true;
        let value = size.evaluate_signed(&mut |atom| {
            let example = examples.get(&atom.clone().into());
            is_given &= example.is_some();
            example.copied().unwrap_or(0)
        });
        is_given.then_some(value)
    }

    /// The value that the import assumes for a size on which a rank depends. It comes from the feeds that the import is
    /// specialised to. Without those, all inputs are taken to be long.
    pub(in crate::formats) fn assumed_value(&self, size: &Dim) -> i128 {
        const LONG: usize = 1 << 16;

        self.specialized(size).unwrap_or_else(|| size.evaluate_signed(&mut |_| LONG))
    }

    /// Notes that no size of `x` is negative. That says nothing about other runs if `x` is in a loop or branch.
    pub(in crate::formats) fn add_lengths(&self, x: Var<'g>) {
        if !x.guard().is_in_body() {
            x.ty().shape().iter().for_each(|size| self.lengths.borrow_mut().add(size));
        }
    }

    pub(in crate::formats) fn lengths(&self) -> Lengths {
        self.lengths.borrow().clone()
    }

    /// A size as the length of an axis. Runs compute one whose expression is too long, under a new name.
    pub(in crate::formats) fn axis_length(&self, g: &'g Guard, size: &Dim) -> Dim {
        if suits_an_axis(size) {
            return size.clone();
        }
        let mut renamed = self.renamed.borrow_mut();
        renamed.entry((size.clone(), g.innermost())).or_insert_with(|| super::size(g, size).to_size("size")).clone()
    }

    /// Like [`shape`](Self::shape), for amounts that may be negative.
    pub(in crate::formats) fn amounts(&self, var: Var<'g>) -> Result<Vec<Dim>> {
        let sizes = self.sizes(var)?;
        let list = var.cast(DType::I64).reshaped(&[sizes.len().into()]);
        let computed = |index: usize| {
            let amount = list.slice(0, index..=index);
            amount.maximum(0.0).to_size("size") - (-amount).maximum(0.0).to_size("size")
        };
        let known = |index: usize| sizes[index].clone().filter(suits_an_axis);
        Ok((0..sizes.len()).map(|index| known(index).unwrap_or_else(|| computed(index))).collect_dyn())
    }

    fn given(&self, var: Var<'g>) -> Option<Fact> {
        let lengths = &self.lengths.borrow();
        Search { offered: None, facts: &mut self.facts.borrow_mut(), used: Vec::new(), lengths }.fact(var, 0)
    }

    /// Takes up offers, if that makes the whole value known.
    fn demand(&self, var: Var<'g>) -> Option<Fact> {
        let is_whole = |fact: &Fact| !matches!(fact, Fact::Sizes(sizes) if sizes.contains(&None));
        let given = self.given(var);
        if given.as_ref().is_some_and(is_whole) {
            return given;
        }
        let offered = self.offered.borrow();
        let lengths = &self.lengths.borrow();
        let mut search =
            Search { offered: Some(&offered), facts: &mut FxHashMap::default(), used: Vec::new(), lengths };
        search.fact(var, 0).filter(is_whole).inspect(|_| self.demanded.borrow_mut().append(&mut search.used)).or(given)
    }

    /// The value, if it is the same in every run whatever is fed or trained.
    pub(in crate::formats) fn constant(&self, var: Var<'g>) -> Option<Tensor> {
        if let Fact::Tensor(tensor) = self.given(var)? { Some(tensor) } else { None }
    }

    /// The value of a constant, or the initial value of a parameter. Training may change the latter, so use it only to
    /// choose between equivalent ways of building an op.
    pub(in crate::formats) fn stored(&self, var: Var<'g>) -> Option<Tensor> {
        let offered = self.offered.borrow().get(&var.id).map(|(_, tensor)| tensor.clone());
        offered.or_else(|| self.constant(var))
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
        let shape: Vec<_> = sizes
            .into_iter()
            .enumerate()
            .map(|(index, size)| size.map_or_else(|| element(index), |size| self.axis_length(g, &size)))
            .collect_dyn();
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
            Op::Size(size) => vec![Some(size.dim.clone()).filter(is_short)],
            Op::Reshape(_) | Op::Broadcast(_) | Op::Transpose(_) | Op::Slice(_) | Op::Concat(_) if is_fixed => {
                moved(op, operands, facts, None)?
            }
            Op::Gather(_) => moved(op, &operands[..1], facts[..1].to_vec(), Some(tensor(&facts[1])?))?,
            _ => {
                let sizes: Vec<_> = facts.into_iter().map(Fact::into_sizes).collect_dyn();
                let results = computed(self.lengths, op, var.dtype(), &sizes)?;
                results.into_iter().map(|size| size.filter(is_short)).collect_dyn()
            }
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

/// The result of arithmetic on sizes, which is of `dtype`. A truth is the size 1 or 0.
fn computed(lengths: &Lengths, op: &Op, dtype: DType, x: &[Vec<Option<Dim>>]) -> Option<Vec<Option<Dim>>> {
    let holds_sizes = matches!(dtype, DType::I32 | DType::I64 | DType::F32 | DType::F64);
    let each = |element: &dyn Fn(usize) -> Option<Dim>| Some((0..x.first()?.len()).map(element).collect_dyn());
    let unary = |f: &dyn Fn(&Dim) -> Dim| each(&|at| x[0][at].as_ref().map(f));
    let pairwise = |f: &dyn Fn(&Dim, &Dim) -> Option<Dim>| each(&|at| f(x[0][at].as_ref()?, x[1][at].as_ref()?));
    match op {
        Op::Cast(_) | Op::StopGradient(_) | Op::Unary(Unary::Floor | Unary::Ceil | Unary::Round) if holds_sizes => {
            Some(x[0].clone())
        }
        Op::Cast(_) if dtype == DType::Bool => unary(&|size| lengths.differs(size, &0.into())),
        Op::Unary(Unary::Neg) => unary(&|size| Dim::from(0) - size),
        Op::Unary(Unary::Abs) => unary(&|size| lengths.positive(size) + lengths.deficit(size)),
        Op::Binary(binary) if holds_sizes => pairwise(&|a, b| arithmetic(lengths, *binary, dtype, a, b)),
        Op::Binary(binary) if dtype == DType::Bool => pairwise(&|a, b| logic(*binary, a, b)),
        Op::Compare(compare) => pairwise(&|a, b| Some(comparison(lengths, *compare, a, b))),
        Op::Select(_) => each(&|at| {
            let truth = x[0][at].as_ref()?;
            match truth.fixed() {
                Some(truth) => x[2 - truth.min(1)][at].clone(),
                None => Some(truth.clone() * x[1][at].as_ref()? + (Dim::ONE - truth) * x[2][at].as_ref()?),
            }
        }),
        Op::Cumulative(op) if op.multiplies && op.axis == 0 && !op.reverse && holds_sizes => each(&|at| {
            let times = |product: Dim, size: &Option<Dim>| Some(product * size.as_ref()?).filter(is_short);
            x[0][..=at].iter().try_fold(Dim::ONE, times)
        }),
        _ => None,
    }
}

fn arithmetic(lengths: &Lengths, op: Binary, dtype: DType, a: &Dim, b: &Dim) -> Option<Dim> {
    let quotient = || if dtype.is_integer() { lengths.truncated_quotient(a, b) } else { a.divide(b) };
    Some(match op {
        Binary::Add => a.clone() + b,
        Binary::Sub => a.clone() - b,
        Binary::Mul => a.clone() * b,
        Binary::Div => quotient()?,
        Binary::Rem => a.clone() - quotient().filter(is_short)? * b,
        Binary::Min => lengths.min(a, b),
        Binary::Max => lengths.max(a, b),
        _ => return None,
    })
}

fn logic(op: Binary, a: &Dim, b: &Dim) -> Option<Dim> {
    let both = a.clone() * b;
    match op {
        Binary::And => Some(both),
        Binary::Or => Some(a.clone() + b - both),
        Binary::Xor => Some(a.clone() + b - both * 2),
        _ => None,
    }
}

fn comparison(lengths: &Lengths, op: Compare, a: &Dim, b: &Dim) -> Dim {
    match op {
        Compare::Equal => Dim::ONE - lengths.differs(a, b),
        Compare::NotEqual => lengths.differs(a, b),
        Compare::Less => lengths.less(a, b),
        Compare::LessEqual => Dim::ONE - lengths.less(b, a),
    }
}
