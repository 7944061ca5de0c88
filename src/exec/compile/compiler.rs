//! The compiler's driver: from a request to the plans that serve it.

use rustc_hash::FxHashSet;

use super::early_checks::check_indices_early;
use super::host_program::{CompiledProgram, HostLoop, HostProgram, Phase, PhaseKind, PrecomputePlan, Segment};
use super::lower::lower;
use super::plan::{Plan, ResultTarget};
use super::precompute::plan_precomputation;
use super::schedule::schedule;
use super::slots::assign_slots;
use super::verify::verify;
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::exec::reference::evaluate;
use crate::exec::request::{Declared, PrunedProgram, Request, SizeCheck};
use crate::exec::settings::Settings;
use crate::ir::ops::{Collective, Control, Role, While, Yield};
use crate::ir::{Block, Dim, Graph, Node, Op, PerValue, Type, Value, print};
use crate::origin::Origin;
use crate::passes::{self, Constancy, Pipeline, check_for_nan, specialize, split_at_host_ops, split_precomputed};

/// Watches the compiler at work, to explain it to the user.
pub(crate) trait Observer {
    /// Shows the IR of the present segment after a pass.
    fn after_pass(&mut self, pass: &str, ir: String);

    /// Says that the present segment has been through all its passes.
    fn end_segment(&mut self);

    /// Says what happens between two segments.
    fn remark(&mut self, remark: &str);
}

/// Compiles what a request needs of a program.
pub(crate) fn compile(graph: &Graph, request: &Request, settings: &Settings) -> Result<CompiledProgram> {
    Compilation::new(graph, request, settings)?.finish(None)
}

/// A request that has been pruned and is ready to be compiled. Its block may be rewritten first.
pub(crate) struct Compilation<'a> {
    graph: &'a Graph,
    settings: &'a Settings,
    pub(crate) pruned: PrunedProgram,
    /// The pruned block with any NaN checks. Its results are fetches, and then the updates of state.
    pub(crate) block: Block,
    /// Results of host ops that go straight to the caller, rather than through the final segment.
    pub(crate) bypassing_results: Vec<Value>,
}

impl<'a> Compilation<'a> {
    pub(crate) fn new(graph: &'a Graph, request: &Request, settings: &'a Settings) -> Result<Self> {
        let pruned = PrunedProgram::new(graph, request)?;
        let mut block = pruned.block.clone();
        if settings.checks_nan {
            block = check_for_nan(&block, Some(&graph.interface));
        } else if settings.optimizes {
            specialize(&mut block, &request.folded_values(graph), &Origin::caller());
        }
        Ok(Self { graph, settings, pruned, block, bypassing_results: Vec::new() })
    }

    /// Runs the passes, and makes the plans.
    pub(crate) fn finish(self, observer: Option<&mut dyn Observer>) -> Result<CompiledProgram> {
        let Self { graph, settings, pruned, block, bypassing_results } = self;
        let param = |(position, name): (usize, &'a String)| {
            let is_left_alone = pruned.reads(position) && !pruned.updates(position);
            let constancy = if is_left_alone { Constancy::AcrossRuns } else { Constancy::PerCall };
            ParamInfo { name: Some(name), constancy }
        };
        let params: Vec<_> = graph.interface.declarations.keys().enumerate().map(param).collect_dyn();

        let fetch_count = block.results.len() - pruned.state_updated.len();
        let mut targets = vec![ResultTarget::New; fetch_count];
        let mut created_state = Vec::new();
        for &position in &pruned.state_updated {
            if pruned.reads(position) {
                targets.push(ResultTarget::Overwrite(position));
            } else {
                targets.push(ResultTarget::New);
                created_state.push(Declared::at(graph, position).name.to_owned());
            }
        }

        let mut compiler = Compiler {
            optimizes: settings.optimizes && !settings.checks_nan,
            has_fast_bf16: settings.isa.as_ref().is_ok_and(|isa| isa.has_bf16()),
            verifies: cfg!(any(debug_assertions, test)) || settings.is_stressed,
            observer,
            segment_count: 0,
        };
        let host_program = compiler.host_program(block, &params, &targets, &bypassing_results)?;
        Ok(CompiledProgram { pruned, host_program, created_state })
    }
}

/// What is known of a value that a block takes.
#[derive(Clone, Copy)]
struct ParamInfo<'a> {
    /// Its name in the user's program, for explanations.
    name: Option<&'a str>,
    constancy: Constancy,
}

impl ParamInfo<'_> {
    /// For a value that has no name, and may differ in each call.
    const UNKNOWN: Self = ParamInfo { name: None, constancy: Constancy::PerCall };
}

struct Compiler<'a, 'o> {
    optimizes: bool,
    has_fast_bf16: bool,
    /// Whether each plan goes through the plan verifier.
    verifies: bool,
    observer: Option<&'a mut (dyn Observer + 'o)>,
    segment_count: usize,
}

impl Compiler<'_, '_> {
    /// Compiles a block that may have host ops.
    fn host_program(
        &mut self,
        block: Block,
        params: &[ParamInfo<'_>],
        targets: &[ResultTarget],
        bypassing_results: &[Value],
    ) -> Result<HostProgram> {
        let mut infos = block.table(ParamInfo::UNKNOWN);
        for (&value, &info) in block.params.iter().zip(params) {
            infos[value] = info;
        }
        let types = block.types.clone();
        let (early_blocks, final_block) = split_at_host_ops(block);
        let mut early_phases = Vec::new();
        for phase in early_blocks {
            early_phases.push(self.phase(phase, &types, &infos)?);
        }

        // Going backwards, the first phase that mentions a value is the last one to use it.
        let (block_params, final_inputs) = final_block.params.split_at(params.len());
        let early_results = [final_inputs, bypassing_results].concat();
        let mut needed: FxHashSet<_> = early_results.iter().copied().collect_dyn();
        for phase in early_phases.iter_mut().rev() {
            let mentioned = phase.inputs.iter().chain(&phase.outputs).copied();
            phase.last_uses = mentioned.filter(|&value| needed.insert(value)).collect_dyn();
        }
        let early_params =
            block_params.iter().copied().enumerate().filter(|(_, param)| needed.contains(param)).collect_dyn();
        let final_segment = self.segment(final_block, &infos, targets)?;
        Ok(HostProgram { early_params, early_phases, early_results, final_segment })
    }

    fn phase(
        &mut self,
        phase: passes::Phase,
        types: &PerValue<Type>,
        infos: &PerValue<ParamInfo<'_>>,
    ) -> Result<Phase> {
        match phase {
            passes::Phase::Segment(block) => {
                let inputs = block.params.clone();
                let outputs = block.results.clone();
                let segment = self.segment(block, infos, &vec![ResultTarget::New; outputs.len()])?;
                Ok(Phase { kind: PhaseKind::Segment(Box::new(segment)), inputs, outputs, last_uses: Vec::new() })
            }
            passes::Phase::HostOp(node) => {
                let kind = self.host_op(&node, types, infos)?;
                Ok(Phase {
                    kind,
                    inputs: node.operands.to_vec(),
                    outputs: node.results.to_vec(),
                    last_uses: Vec::new(),
                })
            }
        }
    }

    fn host_op(&mut self, node: &Node, types: &PerValue<Type>, infos: &PerValue<ParamInfo<'_>>) -> Result<PhaseKind> {
        let details = node.op.dims().first().map_or_else(|| node.op.def().attributes(), Dim::to_string);
        self.remark(&format!("{} {details}", node.op.name()));
        Ok(match &node.op {
            Op::While(looped) => PhaseKind::Loop(Box::new(self.host_loop(node, looped, infos)?)),
            Op::Sizing(sizing) => PhaseKind::Sizing(sizing.clone(), node.origin.clone()),
            Op::Collective(Collective(merges)) => {
                let operand_types = node.operands.iter().map(|&operand| types[operand].clone());
                PhaseKind::Collective(merges.iter().copied().zip(operand_types).collect_dyn())
            }
            op => unreachable!("{} is not a host op", op.name()),
        })
    }

    fn host_loop(&mut self, node: &Node, looped: &While, infos: &PerValue<ParamInfo<'_>>) -> Result<HostLoop> {
        let While { span: rounds, body, roles, yields } = looped.clone();
        // A branch runs at most once, so nothing is gained by precomputing for its rounds.
        let of_invariants = if rounds.control == Control::When { Constancy::PerCall } else { Constancy::PerLoop };
        let param = |(&role, &operand)| {
            let outside: ParamInfo<'_> = infos[operand];
            match role {
                Role::Invariant => ParamInfo { constancy: of_invariants.max(outside.constancy), ..outside },
                _ => ParamInfo::UNKNOWN,
            }
        };
        let params: Vec<_> = roles.iter().zip(&node.operands).map(param).collect_dyn();
        let result_types = body.results.iter().map(|&result| body.types[result].clone());
        let results: Vec<_> = yields.iter().copied().zip(result_types).collect_dyn();
        let producers = body.producers();
        let target = |(&result, &how): (&Value, &Yield)| match how {
            Yield::Carry(param) if self.optimizes && replaces_rows(&producers, result, body.params[param]) => {
                ResultTarget::Overwrite(param)
            }
            _ => ResultTarget::New,
        };
        let targets: Vec<_> = body.results.iter().zip(&yields).map(target).collect_dyn();
        let body = self.host_program(body, &params, &targets, &[])?;
        self.remark(&format!("end of {}", node.op.name()));
        let overwrites = (0..roles.len()).map(|param| targets.contains(&ResultTarget::Overwrite(param))).collect_dyn();
        Ok(HostLoop { rounds, body, roles, overwrites, results })
    }

    /// Compiles a block without host ops.
    fn segment(&mut self, block: Block, infos: &PerValue<ParamInfo<'_>>, targets: &[ResultTarget]) -> Result<Segment> {
        let params: Vec<_> = block.params.iter().map(|&param| infos[param]).collect_dyn();
        let checks = block.nodes.iter().flat_map(|node| SizeCheck::all_of(&block, node)).collect_dyn();
        let has_computed_sizes = has_computed_sizes(&block);

        let mut constancy: Vec<_> = params.iter().map(|param| param.constancy).collect_dyn();
        let mut block = self.run_passes(block, &params, &constancy)?;
        let mut precompute_plans = Vec::new();
        if self.optimizes {
            let is_in_loop = constancy.contains(&Constancy::PerLoop);
            for min_constancy in [Constancy::AcrossRuns].into_iter().chain(is_in_loop.then_some(Constancy::PerLoop)) {
                let (precomputed, mut rest) = split_precomputed(&block, &constancy, min_constancy);
                if !precomputed.results.is_empty() {
                    precompute_plans.push(self.precompute_plan(precomputed, &mut rest, min_constancy));
                }
                // The rest takes the precomputed values as further parameters.
                constancy.resize(rest.params.len(), min_constancy);
                block = rest;
            }
        }

        let index = self.segment_count;
        self.segment_count += 1;
        let main_plan = self.plan(&block, targets);
        Ok(Segment { index, param_count: params.len(), checks, precompute_plans, main_plan, has_computed_sizes })
    }

    fn run_passes(&mut self, block: Block, params: &[ParamInfo<'_>], constancy: &[Constancy]) -> Result<Block> {
        let observe = &mut |pass: &'static str, block: &Block| {
            if let Some(observer) = &mut self.observer {
                observer.after_pass(pass, print::function(block, params.iter().map(|param| param.name)));
            }
        };
        observe("prune", &block);
        let mut pipeline =
            Pipeline { evaluator: &evaluate, constancy, has_fast_bf16: self.has_fast_bf16, observer: observe };
        let block = if self.optimizes { pipeline.optimize(block)? } else { pipeline.legalize(block)? };
        if let Some(observer) = &mut self.observer {
            observer.end_segment();
        }
        Ok(block)
    }

    fn precompute_plan(&self, block: Block, rest: &mut Block, constancy: Constancy) -> PrecomputePlan {
        let mut precompute = plan_precomputation(block, rest, constancy);
        precompute.plan = self.finished(precompute.plan);
        precompute
    }

    /// Makes the plan of a block in which every op has a kernel.
    fn plan(&self, block: &Block, targets: &[ResultTarget]) -> Plan {
        let mut plan = lower(block, targets);
        check_indices_early(&mut plan);
        schedule(&mut plan);
        self.finished(plan)
    }

    /// Gives a scheduled plan its slots.
    fn finished(&self, mut plan: Plan) -> Plan {
        assign_slots(&mut plan);
        if self.verifies
            && let Err(violation) = verify(&plan)
        {
            panic!("the compiler has made an invalid plan: {violation}");
        }
        plan
    }

    fn remark(&mut self, remark: &str) {
        if let Some(observer) = &mut self.observer {
            observer.remark(remark);
        }
    }
}

/// Whether scatters make `new` of `old`. A loop then overwrites that carry, as a run does its state.
fn replaces_rows(producers: &PerValue<Option<&Node>>, mut new: Value, old: Value) -> bool {
    let mut has_scatter = false;
    while let Some(node) =
        producers[new].filter(|node| matches!(node.op, Op::Scatter(_) | Op::Reshape(_) | Op::Conform(_)))
    {
        has_scatter |= matches!(node.op, Op::Scatter(_));
        new = node.operands[0];
    }
    has_scatter && new == old
}

/// Whether a block mentions a size that a host op defines.
fn has_computed_sizes(block: &Block) -> bool {
    block.nodes.iter().any(|node| node.op.any_atom(&mut |atom| atom.computed_name().is_some()))
        || block.params.iter().any(|&param| block.types[param].shape().iter().any(Dim::is_computed))
}
