//! Building the step program, which takes the new steps of some sequences and their state.

use super::analysis::{Analysis, StepNode};
use super::forms::Form;
use super::mask::Expression;
use super::opening::{Opening, as_cached};
use super::{CacheShape, StreamInputs, Streamed};
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{CacheAppend, CachedAttention, Iota, Lengths, Role, Scan, SegmentExpand, Take, Yield};
use crate::ir::{Atom, Block, Copier, Dim, Function, Graph, Guard, Kind, Node, Op, PerValue, Type, Value, Var};
use crate::passes::user::{declarations_of, declared_at};
use crate::tensor::DType;

pub(super) fn build(graph: &Graph, analysis: &Analysis<'_>, opening: Opening) -> Result<Streamed> {
    let guard = Guard::resume(declarations_of(graph)?);
    // Merging equal nodes lets all layers share their positions.
    guard.merge_equal_nodes();
    let (mut builder, inputs) = StepBuilder::new(&guard, graph, analysis, &opening);
    for node in &analysis.nodes {
        if !guard.has_failed() {
            guard.at(&node.node.origin, || builder.node(node));
        }
    }
    let mut results = Vec::new();
    if !guard.has_failed() {
        results.extend(analysis.block.results.iter().map(|&output| builder.wanted_rows(output)));
    }
    let results = results.iter().chain(&builder.next_carries);
    let step_results = results.filter_map(|&result| guard.top_value(result)).collect_dyn();
    let caches = builder.caches;

    Ok(Streamed {
        opening_results: opening.results(),
        static_inputs: opening.user_inputs(analysis),
        opening: opening.graph,
        step: guard.finish()?,
        step_results,
        inputs,
        caches,
        max_length: analysis.max_length,
    })
}

struct StepBuilder<'a, 'g> {
    g: &'g Guard,
    analysis: &'a Analysis<'a>,
    /// Copies nodes for all new steps, and has their results in `all`.
    copier: Copier<'a, 'g>,
    all: PerValue<Option<Var<'g>>>,
    /// The same for only the wanted steps.
    wanted_copier: Copier<'a, 'g>,
    wanted: PerValue<Option<Var<'g>>>,
    /// The inputs of [`StreamInputs`] with these names.
    past_input: Var<'g>,
    wanted_input: Var<'g>,
    lengths_input: Var<'g>,
    /// The inputs of the carries, and the shapes of the static caches, that no node has taken yet.
    carries: std::vec::IntoIter<Var<'g>>,
    static_caches: std::slice::Iter<'a, (CacheShape, [Value; 2])>,
    next_carries: Vec<Var<'g>>,
    caches: Vec<CacheShape>,
}

impl<'a, 'g> StepBuilder<'a, 'g> {
    /// Declares the inputs that a stream feeds by itself.
    fn new(g: &'g Guard, graph: &Graph, analysis: &'a Analysis<'a>, opening: &'a Opening) -> (Self, StreamInputs) {
        let Analysis { block, axes, .. } = *analysis;
        let [mut copier, mut wanted_copier] = [(); 2].map(|()| Copier::new(g, &[]));
        let wanted_level = Dim::from(Atom::Level { parent: axes.batch.clone(), name: "@wanted".into() });
        wanted_copier.sizes.insert(&axes.time, wanted_level.clone());
        for copier in [&mut copier, &mut wanted_copier] {
            copier.keeps_names = true;
            // A level that the opening computes is fed here, so its name must not mark it as computed.
            for (level, name) in analysis.computed_levels() {
                let (parent, name) = (axes.batch.clone(), name.replace(Atom::COMPUTED, "@").into());
                copier.sizes.insert(level, Atom::Level { parent, name }.into());
            }
        }

        let mut all = block.table(None);
        block.params.iter().enumerate().for_each(|(position, &param)| all[param] = Some(declared_at(g, position)));
        let mut position = graph.interface.declarations.len();
        let mut declare = |name: &str, ty: Type| {
            position += 1;
            (position - 1, g.declare(format!("@stream.{name}"), Ok(ty), Kind::Input))
        };
        let (past, past_input) = declare("past", Type::new(DType::I64, [&axes.batch]));
        let (wanted, wanted_input) = declare("wanted", Type::new(DType::I64, [wanted_level]));
        let [longest, cached] = ["@longest", "@cached"].map(|name| Dim::from(Atom::Symbol(name.into())));
        let (lengths, lengths_input) = declare("lengths", Type::new(DType::Bool, [longest, cached, 0.into()]));
        let mut declare_each = |stem: &str, values: &[Value]| -> (Vec<usize>, Vec<Var<'g>>) {
            let types = values.iter().map(|&value| copier.sizes.ty(&opening.graph.block.types[value]));
            types.enumerate().map(|(index, ty)| declare(&format!("{stem}.{index}"), ty)).unzip()
        };
        let (carries, carry_inputs) = declare_each("carry", &opening.carries);
        let (statics, static_inputs) = declare_each("static", &opening.statics);
        analysis.statics.iter().zip(static_inputs).for_each(|(&value, input)| all[value] = Some(input));

        let builder = Self {
            g,
            analysis,
            copier,
            all,
            wanted_copier,
            wanted: block.table(None),
            past_input,
            wanted_input,
            lengths_input,
            carries: carry_inputs.into_iter(),
            static_caches: opening.static_caches.iter(),
            next_carries: Vec::new(),
            caches: Vec::new(),
        };
        (builder, StreamInputs { of_user: analysis.step_inputs.clone(), past, wanted, lengths, carries, statics })
    }

    fn node(&mut self, StepNode { node, form, is_for_wanted }: &StepNode<'_>) {
        let block = self.analysis.block;
        let result = match (form, &node.op) {
            _ if *is_for_wanted => {
                node.operands.iter().for_each(|&operand| _ = self.wanted_rows(operand));
                return self.wanted_copier.node(block, node, &mut self.wanted);
            }
            (Form::Recurrent, Op::Scan(scan)) => return self.scan(node, scan),
            (Form::Positions, _) => self.positions(),
            (&Form::LookBack(steps), _) => self.look_back(node, steps),
            (Form::SelfAttention { window, mask }, _) => self.self_attention(node, *window, mask.as_ref()),
            (Form::CrossAttention, _) => {
                let &(shape, _) = self.static_caches.next().expect("the opening fills each static cache");
                self.attention(node, shape, &[])
            }
            _ => return self.copier.node(block, node, &mut self.all),
        };
        self.all[node.results[0]] = Some(result);
    }

    fn operand(&self, node: &Node, index: usize) -> Var<'g> {
        self.all[node.operands[index]].expect("a value is built before it is read")
    }

    /// A value at the wanted steps, or all of it if it has no rows for the steps.
    fn wanted_rows(&mut self, value: Value) -> Var<'g> {
        let Analysis { block, axes, .. } = *self.analysis;
        *self.wanted[value].get_or_insert_with(|| {
            let all = self.all[value].expect("a value is built before it is read");
            match axes.steps().occur_in_type(&block.types[value]) {
                true => all.apply_with(Take { depths: [1, 1], is_checked: false }, self.wanted_input),
                false => all,
            }
        })
    }

    /// For each new step, how many its sequence had before this run.
    fn past(&self) -> Var<'g> {
        self.past_input.apply(SegmentExpand { level: self.analysis.axes.time.clone() })
    }

    fn positions(&self) -> Var<'g> {
        self.g.source(Iota { size: self.analysis.axes.time.clone(), restarts: true }) + self.past()
    }

    fn next_carry(&mut self) -> Var<'g> {
        self.carries.next().expect("the opening gives each carry its first value")
    }

    /// Copies a scan, which starts from the stream's carries.
    fn scan(&mut self, node: &Node, scan: &Scan) {
        // Several operands may be one value, so the copy is made from a block in which each has a value of its own.
        let block = self.analysis.block;
        let mut own = Block::default();
        let operands = node.operands.iter().map(|&operand| own.add_param(block.types[operand].clone())).collect_dyn();
        let results = node.results.iter().map(|&result| own.types.push(block.types[result].clone())).collect_dyn();
        let copy = Node { operands, results, ..node.clone() };
        let mut copies = own.table(None);
        for (index, &role) in scan.roles.iter().enumerate() {
            copies[copy.operands[index]] =
                Some(if role == Role::Carry { self.next_carry() } else { self.operand(node, index) });
        }
        self.copier.node(&own, &copy, &mut copies);

        node.results.iter().zip(&copy.results).for_each(|(&result, &own)| self.all[result] = copies[own]);
        for index in 0..scan.roles.len() {
            let result = scan.yields.iter().position(|&how| how == Yield::Carry(index));
            self.next_carries.extend(result.and_then(|result| copies[copy.results[result]]));
        }
    }

    /// Looks rows up among the new steps, and among the last `steps` before those, which a carry holds.
    fn look_back(&mut self, node: &Node, steps: usize) -> Var<'g> {
        let (source, positions) = (self.operand(node, 0), self.operand(node, 1));
        let history = self.next_carry();
        // `offsets` count from each sequence's first new step, and have `depth` levels.
        let rows_at = |offsets: Var<'g>, depth: usize| {
            let new = source.apply_with(Take { depths: [1, depth], is_checked: false }, offsets);
            let old = history.apply_with(Take { depths: [0, depth], is_checked: false }, offsets + steps as f64);
            offsets.less(0.0).aligned_first(new.ty().rank()).select(old, new)
        };
        let lengths = self.g.source(Lengths { level: self.analysis.axes.time.clone(), dtype: DType::I64 });
        let last_steps = self.g.source(Iota { size: steps.into(), restarts: false }) - steps as f64;
        self.next_carries.push(rows_at(lengths.unsqueeze(1) + last_steps, 0));
        rows_at(positions - self.past().aligned_first(positions.ty().rank()), 1)
    }

    fn self_attention(&mut self, node: &Node, window: Option<usize>, mask: Option<&Expression>) -> Var<'g> {
        let (shape, [k, v]) = as_cached(self.operand(node, 1), self.operand(node, 2));
        let mut operands = vec![k.apply_with(CacheAppend { cache: self.caches.len() }, v)];
        if let Some(mask) = mask {
            let heads = self.analysis.block.types[node.operands[3]].shape()[1].clone();
            let shape = [self.analysis.axes.time.clone(), heads, self.lengths_input.dim(0)];
            operands.push(mask.build(&shape, self.positions(), &self.all).cast(DType::F32));
        }
        self.attention(node, CacheShape { window, ..shape }, &operands)
    }

    /// Attends to a new cache. `operands` are those that follow the queries.
    fn attention(&mut self, node: &Node, shape: CacheShape, operands: &[Var<'g>]) -> Var<'g> {
        let Op::Attention(attention) = node.op else { unreachable!("only attention has a cache") };
        let q = self.operand(node, 0);
        let cached = self.lengths_input.dim(1);
        let op = CachedAttention {
            cache: self.caches.len(),
            scale: attention.scale,
            is_causal: !shape.is_static,
            key_heads: shape.heads,
            value_width: shape.value_width,
            keys: Function::Min.of(vec![cached.clone(), shape.window.map_or(cached, Dim::from)]),
        };
        self.caches.push(shape);
        self.g.emit_one(op.into(), &[&[q.cast(DType::F32)], operands].concat()).cast(q.dtype())
    }
}
