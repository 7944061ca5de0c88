//! The reference interpreter: the meaning of programs, written to be obviously right.
//!
//! It shares no pass and no kernel with the executor. Each op is computed exactly or in f64 and then
//! rounded, and a loop runs each sequence alone.

mod control;
mod ops;
mod scan;
mod take;
mod window;

use std::borrow::Cow;

use ndarray::ArrayD;

use self::scan::Iteration;
use super::bindings::{Bindings, Check, longest};
use super::request::{Feeds, Request, Task, declaration};
use super::supply::{with_batches, with_first};
use super::{Fetches, Scope};
use crate::error::{Result, ensure};
use crate::ir::{Atom, Block, Dim, Key, Node, Op, Program, Type};
use crate::tensor::{DType, Scalar, Tensor};

type Array = ArrayD<Scalar>;

/// Runs programs as written, one op after another. It is slow, and exists to check other results.
#[derive(Clone, Debug, Default)]
pub struct Interpreter {
    scope: Scope,
    in_f64: bool,
}

impl Interpreter {
    /// An interpreter that rounds each op's result to its dtype.
    pub fn new() -> Self {
        Self::default()
    }

    /// An interpreter for which every float is an `f64`. It takes floats of any dtype as feeds and
    /// state, and fetches `f64`.
    pub fn in_f64() -> Self {
        Self { in_f64: true, ..Self::default() }
    }

    /// Starts from this state, such as an executor's.
    pub fn with_scope(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    /// The state store.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// The state store, to set values in.
    pub fn scope_mut(&mut self) -> &mut Scope {
        &mut self.scope
    }

    /// Does what [`Executor::run`](super::Executor::run) does.
    pub fn run<'a, 'k, 'f, F: Fetches<'f>>(
        &mut self,
        program: &Program,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        fetches: F,
    ) -> Result<F::Output> {
        let (request, feeds) = Request::resolve(&program.graph, feeds, fetches.keys())?;
        let in_f64 = self.in_f64;
        self.scope.undo_additions_on_error(|scope| run(scope, program, &request, &feeds, in_f64)).map(F::collect)
    }
}

fn run(
    scope: &mut Scope,
    program: &Program,
    request: &Request,
    feeds: &Feeds<'_>,
    in_f64: bool,
) -> Result<Vec<Tensor>> {
    let task = Task::new(&program.graph, request)?;
    with_batches(&program.graph, &task.pulls, (1, None), |batches| {
        perform(scope, program, &task, &with_first(feeds, &task.pulls, batches), in_f64)
    })
}

fn perform(scope: &mut Scope, program: &Program, task: &Task, feeds: &Feeds<'_>, in_f64: bool) -> Result<Vec<Tensor>> {
    let graph = &*program.graph;
    let bindings = Bindings::new(graph, feeds, in_f64)?;
    if let Some(startup) = task.startup(program, scope, in_f64)? {
        let (request, feeds) = Request::resolve(&startup.graph, super::NO_FEEDS, std::iter::empty())?;
        run(scope, &startup, &request, &feeds, in_f64)?;
    }
    let mut params = vec![Array::from_elem(vec![], Scalar::Int(0)); task.block.params.len()];
    for &(position, tensor) in feeds {
        params[position] = to_array(tensor);
    }
    for &position in &task.reads {
        params[position] = to_array(scope.get(declaration(graph, position).0)?);
    }
    let env = Env { bindings: &bindings, iteration: None, in_f64 };
    let (results, bindings) = env.block(&task.block, params)?;
    let env = Env { bindings: &bindings, ..env };
    let results = results.iter().zip(task.block.types_of(&task.block.results));
    let mut tensors: Vec<_> = results.map(|(array, ty)| env.to_tensor(array, ty)).collect::<Result<_>>()?;
    for (&position, tensor) in task.updates.iter().zip(tensors.drain(tensors.len() - task.updates.len()..)) {
        scope.set(declaration(graph, position).0, tensor);
    }
    Ok(tensors)
}

/// The result of an op of fixed sizes, for constant folding.
pub(crate) fn evaluate(op: &Op, operands: &[Tensor]) -> Option<Tensor> {
    if matches!(
        op,
        Op::Im2col(_) | Op::Col2im(_) | Op::Convolve(_) | Op::Depthwise(_) | Op::Attention(_) | Op::Sizing(_)
    ) || op.body().is_some()
        || op.result_count() != 1
    {
        return None;
    }
    let types: Vec<_> = operands.iter().map(Type::of).collect();
    let types: Vec<_> = types.iter().collect();
    let ty = op.def().infer(&types).ok()?.pop()?;
    op.def().requirements(&types).is_empty().then_some(())?;
    let arrays: Vec<_> = operands.iter().map(to_array).collect();
    let env = Env { bindings: &Bindings::default(), iteration: None, in_f64: false };
    let result = ops::apply(&env, op, &arrays.iter().collect::<Vec<_>>(), &types, &ty).ok()?.pop()?;
    env.to_tensor(&result, &ty).ok()
}

fn to_array(tensor: &Tensor) -> Array {
    Array::from_shape_vec(tensor.shape(), tensor.scalars().collect()).expect("a tensor fills its shape")
}

/// What sizes mean where a block runs.
#[derive(Clone, Copy)]
struct Env<'a> {
    bindings: &'a Bindings<'a>,
    iteration: Option<&'a Iteration<'a>>,
    in_f64: bool,
}

impl<'a> Env<'a> {
    fn size(&self, dim: &Dim) -> usize {
        dim.evaluate(&mut |atom| match atom {
            Atom::Active => 1,
            Atom::Level { .. } => self.offsets(&atom.clone().into()).last().copied().unwrap_or(0),
            Atom::Longest(level) => longest(&self.offsets(level)),
            _ => self.bindings.size(&atom.clone().into()),
        })
    }

    fn offsets(&self, level: &Dim) -> Cow<'a, [usize]> {
        match self.iteration.filter(|_| level.mentions_active()) {
            Some(iteration) => iteration.offsets(level).into(),
            None => self.bindings.offsets(level).into(),
        }
    }

    fn shape(&self, ty: &Type) -> Vec<usize> {
        ty.shape().iter().map(|dim| self.size(dim)).collect()
    }

    fn dtype(&self, ty: &Type) -> DType {
        if self.in_f64 && ty.dtype().is_float() { DType::F64 } else { ty.dtype() }
    }

    fn to_tensor(self, array: &Array, ty: &Type) -> Result<Tensor> {
        let tensor = Tensor::from_scalars(self.dtype(ty), array.shape(), &mut array.iter().copied())?;
        Ok(tensor.with_levels(self.bindings.levels(ty)))
    }

    /// The results of a block, and the sizes that are known after it.
    fn block(&self, block: &Block, params: Vec<Array>) -> Result<(Vec<Array>, Bindings<'a>)> {
        let (mut values, mut bindings) = (block.table(None), self.bindings.clone());
        block.params.iter().zip(params).for_each(|(&param, array)| values[param] = Some(array));
        for node in &block.nodes {
            let operands: Vec<_> = node.operands.iter().filter_map(|&operand| values[operand].as_ref()).collect();
            let env = Env { bindings: &bindings, ..*self };
            let results = match &node.op {
                Op::Sizing(sizing) => {
                    let x = env.to_tensor(operands[0], &block.types[node.operands[0]])?;
                    let results = sizing.apply(x.as_slice()?, node.origin)?;
                    bindings.learn(&sizing.size, results[0].shape()[0], results[0].offsets().first());
                    results.iter().map(to_array).collect()
                }
                Op::While(looped) => {
                    let (results, count) = control::run(&env, looped, &operands)?;
                    bindings.learn(&looped.span.count, count, None);
                    results
                }
                _ => env.node(block, node, &operands)?,
            };
            for (&result, array) in node.results.iter().zip(results) {
                values[result] = Some(array.mapv(|x| x.to_dtype(self.dtype(&block.types[result]))));
            }
        }
        Ok((block.results.iter().filter_map(|&result| values[result].clone()).collect(), bindings))
    }

    /// The results of a node that is no turn, before rounding.
    fn node(&self, block: &Block, node: &Node, operands: &[&Array]) -> Result<Vec<Array>> {
        /// More would take many gigabytes at this interpreter's 32 bytes an element.
        const MAX_ELEMENTS: usize = 1 << 28;

        for check in Check::all_of(block, node) {
            let dims = &check.requirement.sizes;
            let offsets = dims.each_ref().map(|dim| if dim.is_ragged() { self.offsets(dim) } else { Cow::default() });
            check.run_on(dims.each_ref().map(|dim| self.size(dim)), |side| &offsets[side])?;
        }
        let (op, [given, types]) = (&node.op, [&node.operands, &node.results].map(|values| block.types_of(values)));
        let compute = || {
            for ty in &types {
                let count = self.shape(ty).into_iter().fold(1, |count, size| size.max(1).saturating_mul(count));
                ensure!(count <= MAX_ELEMENTS, Run, "{ty} is too large for the interpreter");
            }
            ops::apply(self, op, operands, &given, types[0])
        };
        match op {
            Op::Scan(scan) => scan::run(self, scan, operands, &types),
            Op::Attention(_) | Op::AttentionGrad(_) => {
                let definition = op.definition(&given, node.origin).expect("attention is defined by other ops");
                Ok(Env { in_f64: true, ..*self }.block(&definition, operands.iter().copied().cloned().collect())?.0)
            }
            _ => compute().map_err(|error| error.in_op(op.name(), node.origin)),
        }
    }
}
