//! From a request to the plans that serve it.

use rillgraph_kernels::Isa;
use rustc_hash::FxHashSet;

use super::bindings::Check;
use super::plan::Target;
use super::procedure::{HostLoop, Phase, Procedure, Work};
use super::request::{Request, Task, declaration};
use super::settings::Settings;
use super::unit::{Prelude, Routine, Unit};
use super::{Explanation, Ranks};
use crate::error::{Result, ensure, error};
use crate::ir::ops::{Collective, Control, Role, While};
use crate::ir::{Atom, Block, Dim, Graph, Node, Op, PerValue, Type, Value, print};
use crate::passes::{self, Constancy, Pipeline, Sharding, check_for_nan, shard, split_at_host_ops, split_precomputed};

pub(super) struct Compiled {
    pub(super) task: Task,
    /// Takes the declarations. Its fresh results are the fetches, and then the state in `created`.
    pub(super) procedure: Procedure,
    /// The positions of the state that is updated without being read.
    pub(super) created: Vec<usize>,
    /// What replicas share out, unless one does all the work.
    pub(super) sharding: Option<Sharding>,
    /// The numbers of the fetches that the procedure joins over the replicas instead.
    pub(super) joined: Vec<usize>,
    /// What ranks compare, if there are any.
    pub(super) signature: [u64; 2],
}

/// Compiles a request, telling any `explanation` how.
pub(super) fn compile(
    graph: &Graph,
    request: &Request,
    settings: &Settings,
    explanation: Option<&mut Explanation>,
) -> Result<Compiled> {
    let task = Task::new(graph, request)?;
    let declarations = graph.interface.declarations.keys();
    let mut params: Vec<_> =
        declarations.map(|name| Param { name: Some(name), constancy: Constancy::PerCall }).collect();
    task.reads.iter().for_each(|&position| params[position].constancy = Constancy::AcrossRuns);
    task.updates.iter().for_each(|&position| params[position].constancy = Constancy::PerCall);

    let is_read = |position: &usize| task.reads.binary_search(position).is_ok();
    let update = |position: &usize| if is_read(position) { Target::Overwrite(*position) } else { Target::Fresh };
    let mut targets: Vec<_> =
        request.fetches.iter().map(|_| Target::Fresh).chain(task.updates.iter().map(update)).collect();
    let created = task.updates.iter().copied().filter(|position| !is_read(position)).collect();

    let mut block =
        if settings.checks_nan { check_for_nan(&task.block, Some(&graph.interface)) } else { task.block.clone() };
    let (sharding, mut joined, mut kept) = (choose_sharding(graph, request, &task, settings)?, Vec::new(), Vec::new());
    if let Some(sharding) = &sharding {
        block = shard(&block, sharding)?;
        for number in (0..request.fetches.len()).rev() {
            if sharding.axis(&block.types[block.results[number]])?.is_some() {
                joined.insert(0, number);
                kept.insert(0, block.results.remove(number));
                targets.remove(number);
            }
        }
    }
    let mut compiler = Compiler { optimizes: settings.optimizes && !settings.checks_nan, explanation, units: 0 };
    let isa = settings.isa.clone().map_or("", Isa::name);
    let signature = settings.ranks().map_or([0; 2], |_| Ranks::signature(&block, isa));
    let procedure = compiler.procedure(block, &params, &targets, kept)?;
    Ok(Compiled { task, procedure, created, sharding, joined, signature })
}

/// The leading symbols of what readers give. Without readers, that of the first feed that has one. A symbol
/// that the user has named replaces the latter.
fn choose_sharding(graph: &Graph, request: &Request, task: &Task, settings: &Settings) -> Result<Option<Sharding>> {
    let Some(strategy) = settings.sharing() else { return Ok(None) };
    let pulled = task.pulls.iter().flat_map(|supply| &supply.inputs).map(|&position| declaration(graph, position));
    let fed = request.fed.iter().map(|&position| declaration(graph, position).1);
    let leading = |ty: &Type| ty.shape().first()?.root().atom()?.name().cloned();
    let mut roots = Vec::new();
    for (name, ty, declared) in pulled.clone() {
        let fixed = || error!(Shard, "`{name}` is {ty}, but replicas need a batch whose size has a name");
        roots.push(leading(ty).ok_or_else(|| fixed().at(declared.origin))?);
    }
    let given = fed.clone().chain(pulled.map(|(_, ty, _)| ty));
    match &strategy.symbol {
        Some(symbol) => {
            let binds = |ty: &Type| ty.binds(&Atom::Symbol(symbol.clone()));
            let inputs = (0..graph.interface.declarations.len()).map(|position| declaration(graph, position).1);
            let has_none = given.clone().all(|ty| leading(ty).is_none());
            ensure!(
                has_none || inputs.into_iter().any(binds),
                Shard,
                "no input has the size `{symbol}` that is to be shared out"
            );
            roots.extend(given.clone().any(binds).then(|| symbol.clone()));
        }
        None if roots.is_empty() => roots.extend(fed.filter_map(leading).next()),
        None => {}
    }
    Ok((!roots.is_empty()).then(|| Sharding::new(&roots, given)))
}

/// What is known of a value that a block takes.
#[derive(Clone, Copy)]
struct Param<'a> {
    name: Option<&'a str>,
    constancy: Constancy,
}

struct Compiler<'a> {
    optimizes: bool,
    explanation: Option<&'a mut Explanation>,
    /// How many there are so far.
    units: usize,
}

impl Compiler<'_> {
    fn remark(&mut self, remark: impl std::fmt::Display) {
        self.explanation.iter_mut().for_each(|explanation| explanation.remark(&remark));
    }

    /// `kept` are results of turns, to be handed to the caller.
    fn procedure(
        &mut self,
        block: Block,
        params: &[Param<'_>],
        targets: &[Target],
        kept: Vec<Value>,
    ) -> Result<Procedure> {
        let mut known = block.table(Param { name: None, constancy: Constancy::PerCall });
        block.params.iter().zip(params).for_each(|(&value, &param)| known[value] = param);
        let types = block.types.clone();
        let (early, last) = split_at_host_ops(block);
        let mut early = early.into_iter().map(|phase| self.phase(phase, &types, &known)).collect::<Result<Vec<_>>>()?;
        let (taken, handed_on) = last.params.split_at(params.len());
        let mut needed: FxHashSet<_> = handed_on.iter().chain(&kept).copied().collect();
        for phase in early.iter_mut().rev() {
            phase.spent =
                phase.inputs.iter().chain(&phase.outputs).copied().filter(|&value| needed.insert(value)).collect();
        }
        let params = taken.iter().copied().enumerate().filter(|(_, value)| needed.contains(value)).collect();
        Ok(Procedure { params, early, handed_on: [handed_on, &kept].concat(), last: self.unit(last, &known, targets)? })
    }

    fn phase(&mut self, phase: passes::Phase, types: &PerValue<Type>, known: &PerValue<Param<'_>>) -> Result<Phase> {
        let (inputs, outputs, work) = match phase {
            passes::Phase::Segment(block) => {
                let targets = vec![Target::Fresh; block.results.len()];
                (block.params.clone(), block.results.clone(), Work::Unit(Box::new(self.unit(block, known, &targets)?)))
            }
            passes::Phase::HostOp(node) => {
                let details = node.op.dims().first().map_or_else(|| node.op.def().attributes(), Dim::to_string);
                self.remark(format_args!("{} {details}", node.op.name()));
                let work = match &node.op {
                    Op::While(looped) => Work::Loop(Box::new(self.host_loop(&node, looped, known)?)),
                    Op::Sizing(sizing) => Work::Sizing(sizing.clone(), node.origin),
                    Op::Collective(Collective(merges)) => {
                        let types = node.operands.iter().map(|&operand| types[operand].clone());
                        Work::Collective(merges.iter().copied().zip(types).collect())
                    }
                    op => unreachable!("{} is no turn", op.name()),
                };
                (node.operands.to_vec(), node.results.to_vec(), work)
            }
        };
        Ok(Phase { work, inputs, outputs, spent: Vec::new() })
    }

    fn host_loop(&mut self, node: &Node, looped: &While, known: &PerValue<Param<'_>>) -> Result<HostLoop> {
        let While { span, body, roles, yields } = looped.clone();
        let least = if span.control == Control::When { Constancy::PerCall } else { Constancy::PerLoop };
        let param = |(&role, &operand)| match role {
            Role::Invariant => Param { constancy: least.max(known[operand].constancy), ..known[operand] },
            _ => Param { name: None, constancy: Constancy::PerCall },
        };
        let params: Vec<_> = roles.iter().zip(&node.operands).map(param).collect();
        let results = yields.into_iter().zip(body.types_of(&body.results).into_iter().cloned()).collect::<Vec<_>>();
        let body = self.procedure(body, &params, &vec![Target::Fresh; results.len()], Vec::new())?;
        self.remark(format_args!("end of {}", node.op.name()));
        Ok(HostLoop { rounds: span, body, roles, results })
    }

    fn unit(&mut self, block: Block, known: &PerValue<Param<'_>>, targets: &[Target]) -> Result<Unit> {
        let params: Vec<_> = block.params.iter().map(|&param| known[param]).collect();
        let checks = block.nodes.iter().flat_map(|node| Check::all_of(&block, node)).collect();
        let has_computed_sizes =
            block.nodes.iter().any(|node| node.op.any_atom(&mut |it| it.computed_name().is_some()))
                || block.params.iter().any(|&param| block.types[param].shape().iter().any(Dim::is_computed));
        let observer = &mut |pass: &'static str, block: &Block| {
            let ir = || print::function(block, params.iter().map(|param| param.name));
            self.explanation.iter_mut().for_each(|explanation| explanation.observe(pass, ir()));
        };
        observer("prune", &block);

        let mut constancy: Vec<_> = params.iter().map(|param| param.constancy).collect();
        let mut pipeline = Pipeline { evaluator: &super::reference::evaluate, constancy: &constancy, observer };
        let block = if self.optimizes { pipeline.recognize(block)? } else { block };
        let (mut block, mut preludes) = (pipeline.legalize(block)?, Vec::new());
        if self.optimizes {
            block = pipeline.optimize(block)?;
            let in_loop = constancy.contains(&Constancy::PerLoop);
            for least in [Constancy::AcrossRuns].into_iter().chain(in_loop.then_some(Constancy::PerLoop)) {
                let once;
                (once, block) = split_precomputed(&block, &constancy, least);
                constancy.resize(block.params.len(), least);
                preludes.extend((!once.results.is_empty()).then(|| Prelude::new(&once, least)));
            }
        }
        self.explanation.iter_mut().for_each(|explanation| explanation.end_part());
        self.units += 1;
        let (number, main) = (self.units - 1, Routine::new(&block, targets));
        Ok(Unit { number, params: params.len(), checks, preludes, main, has_computed_sizes })
    }
}
