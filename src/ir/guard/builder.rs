//! The blocks under construction, and the rule for where each node goes.
//!
//! Open loop bodies are *frames* above the program's own. A node goes in the innermost frame of its
//! operands, so work on invariants never enters a scan, and a body imports what it reads from outside.
//! But no node leaves the body of a `while` or a branch, which may not run at all.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::erased::IteratorExt;
use crate::error::{Error, Result, ensure, error};
use crate::ir::interface::Interface;
use crate::ir::ops::{Role, Scan};
use crate::ir::{Atom, Block, Dim, Graph, Node, Op, PerValue, Type, Value, Values};
use crate::limits::{DEPTH, NODES};
use crate::origin::Origin;

/// A block under construction. Of two open frames, the one with the greater id is the inner one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct FrameId(usize);

impl FrameId {
    pub(crate) const ROOT: FrameId = FrameId(0);
}

/// The value that a `Var` refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Ref {
    Defined(Slot),
    /// A result of a loop, promised before the loop was closed.
    Promised(usize),
    /// The result of anything after a failure.
    Poison,
}

/// A value, with the frame that it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slot {
    pub(in crate::ir) frame: FrameId,
    pub(in crate::ir) value: Value,
}

/// Where a value of a frame comes from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Param(usize),
    Node(usize),
}

/// What a parameter of a loop body stands for outside.
#[derive(Clone, Debug)]
pub(super) struct Import {
    pub(super) role: Role,
    pub(super) outer: Option<Slot>,
    pub(super) origin: Origin,
}

/// What a frame is the body of.
#[derive(Clone, Debug, Default)]
pub(super) enum FrameKind {
    /// The program, or a scan that a pass builds.
    #[default]
    Plain,
    /// A user's scan, whose nodes must treat each sequence independently. It has a parameter for the keys of each
    /// random draw. Those are bound to outer values only once the loop knows what it runs over.
    Scan(Vec<Value>),
    /// A `while`, with the parameter that counts its rounds if a random draw needs one.
    While(Option<Value>),
    /// A branch of a `cond`.
    Branch,
    /// The body of a custom gradient. It runs on the same rows as its node, so it may capture those of a scan.
    Gradient,
}

#[derive(Default)]
pub(super) struct Frame {
    pub(super) kind: FrameKind,
    pub(super) block: Block,
    pub(super) sources: PerValue<Option<Source>>,
    /// What each parameter of a loop body stands for outside it.
    pub(super) imports: Vec<Import>,
    imported: FxHashMap<(Role, Slot), Value>,
    /// The nodes so far, if equal ones are merged.
    known: FxHashMap<(Op, Values), Values>,
    /// The names of the sizes that its nodes define.
    pub(super) locals: BTreeSet<Arc<str>>,
    /// Whether it is a `while` whose rounds all draw the same random numbers.
    pub(super) repeats_draws: bool,
    /// The builder's floor before this was opened.
    outer_floor: FrameId,
}

impl Frame {
    fn define(&mut self, ty: Type, source: Source) -> Value {
        self.sources.push(Some(source));
        self.block.types.push(ty)
    }

    pub(super) fn add_param(&mut self, ty: Type) -> Value {
        let value = self.define(ty, Source::Param(self.block.params.len()));
        self.block.params.push(value);
        value
    }

    pub(super) fn add_result(&mut self, node: usize, ty: Type) -> Value {
        let value = self.define(ty, Source::Node(node));
        self.block.nodes[node].results.push(value);
        value
    }
}

/// A result of a loop that was handed out while the loop was still open.
pub(super) struct Promise {
    pub(super) ty: Type,
    /// The value, once the loop is closed.
    pub(super) slot: Option<Slot>,
}

pub(super) struct Builder {
    frames: Vec<Frame>,
    /// The frames that are still open, outermost first.
    pub(super) open: Vec<FrameId>,
    /// The outermost frame that new nodes may go in: the innermost open one that is no scan.
    pub(super) floor: FrameId,
    pub(super) promises: Vec<Promise>,
    pub(super) interface: Interface,
    /// Whether a node equal to an earlier one of its frame is replaced by that one.
    pub(super) merges: bool,
    /// Whether to skip the check that the nodes of a step treat each sequence independently.
    pub(super) skips_rowwise_check: bool,
    /// Whether it builds a bare block, which has no declarations and takes its sizes from where it is used.
    pub(super) is_function: bool,
}

impl Builder {
    pub(super) fn new(Graph { block, interface }: Graph) -> Self {
        let mut sources = block.table(None);
        for (index, &param) in block.params.iter().enumerate() {
            sources[param] = Some(Source::Param(index));
        }
        for (index, node) in block.nodes.iter().enumerate() {
            for &result in &node.results {
                sources[result] = Some(Source::Node(index));
            }
        }
        let frames = vec![Frame { block, sources, ..Frame::default() }];
        Self {
            frames,
            open: vec![FrameId::ROOT],
            floor: FrameId::ROOT,
            promises: Vec::new(),
            interface,
            merges: false,
            skips_rowwise_check: false,
            is_function: false,
        }
    }

    pub(super) fn finish(mut self) -> Graph {
        Graph { block: self.frames.swap_remove(0).block, interface: self.interface }
    }

    pub(super) fn frame(&self, id: FrameId) -> &Frame {
        &self.frames[id.0]
    }

    pub(super) fn frame_mut(&mut self, id: FrameId) -> &mut Frame {
        &mut self.frames[id.0]
    }

    pub(super) fn innermost(&self) -> FrameId {
        self.open[self.open.len() - 1]
    }

    /// Whether a user's scan is open.
    pub(super) fn is_in_step(&self) -> bool {
        self.open.iter().any(|&id| matches!(self.frame(id).kind, FrameKind::Scan(_)))
    }

    pub(super) fn open_frame(&mut self, kind: FrameKind) -> FrameId {
        let id = FrameId(self.frames.len());
        let outer_floor = self.floor;
        if matches!(kind, FrameKind::While(_) | FrameKind::Branch | FrameKind::Gradient) {
            self.floor = id;
        }
        self.open.push(id);
        self.frames.push(Frame { kind, outer_floor, ..Frame::default() });
        id
    }

    /// A new symbol, or a new level under `parent`, for the next node to define.
    pub(super) fn fresh_size(&mut self, stem: &str, parent: Option<Dim>) -> Dim {
        let number = self.interface.count(Interface::SIZE_STEM.to_owned());
        let name: Arc<str> = format!("{stem}{}{number}", Atom::COMPUTED).into();
        let size = Dim::from(match parent {
            Some(parent) => Atom::Level { parent, name },
            None => Atom::Symbol(name),
        });
        self.define_size(&size);
        size
    }

    /// Records a size that the next node defines.
    pub(super) fn define_size(&mut self, size: &Dim) {
        let name = size.atom().and_then(Atom::name).expect("a node defines a symbol or a level");
        self.frame_mut(self.floor).locals.insert(name.clone());
        self.interface.sizes.insert(name.clone(), size.clone());
    }

    /// Closes the innermost frame. Only the types of its values stay, for `Var`s that outlive it.
    pub(super) fn close_frame(&mut self) -> Frame {
        let id = self.open.pop().expect("a loop is open");
        let frame = std::mem::take(self.frame_mut(id));
        self.frame_mut(id).block.types = frame.block.types.clone();
        self.floor = frame.outer_floor;
        for name in &frame.locals {
            self.interface.sizes.swap_remove(name);
        }
        frame
    }

    pub(super) fn type_of(&self, slot: Slot) -> &Type {
        &self.frame(slot.frame).block.types[slot.value]
    }

    pub(super) fn resolve(&self, id: Ref) -> Result<Slot> {
        let slot = match id {
            Ref::Defined(slot) => Some(slot),
            Ref::Promised(index) => self.promises[index].slot,
            Ref::Poison => None,
        };
        let slot = slot.ok_or_else(|| error!(Build, "a result of a loop is used before the loop ends"))?;
        if !self.open.contains(&slot.frame) {
            let error = error!(Build, "a value of a loop or branch is used outside it");
            return Err(error.hint("return it from there; in a `dynamic_rnn`, with `rnn.output`"));
        }
        Ok(slot)
    }

    /// What a parameter of a loop body stands for.
    pub(super) fn import_of(&self, slot: Slot) -> Option<Import> {
        let frame = self.frame(slot.frame);
        let Source::Param(index) = frame.sources[slot.value]? else { return None };
        frame.imports.get(index).cloned()
    }

    /// Gives a body a parameter of type `ty`. Imports other than carries are made only once.
    pub(super) fn import(&mut self, frame: FrameId, import: Import, ty: Type) -> Value {
        let frame = self.frame_mut(frame);
        let key = import.outer.filter(|_| import.role != Role::Carry).map(|outer| (import.role, outer));
        if let Some(&value) = key.and_then(|key| frame.imported.get(&key)) {
            return value;
        }
        frame.imports.push(import);
        let value = frame.add_param(ty);
        frame.imported.extend(key.map(|key| (key, value)));
        value
    }

    /// The value that `slot` is in `frame`, which captures it if it is from outside.
    pub(super) fn localise(&mut self, frame: FrameId, slot: Slot, origin: &Origin) -> Result<Value> {
        if slot.frame == frame {
            return Ok(slot.value);
        }
        ensure!(slot.frame < frame, Build, "a value of an inner loop is used outside that loop");
        let ty = self.type_of(slot).clone();
        if ty.mentions_active() && !matches!(self.frame(frame).kind, FrameKind::Gradient) {
            return Err(captured_batch(&ty));
        }
        Ok(self.import(frame, Import { role: Role::Invariant, outer: Some(slot), origin: origin.clone() }, ty))
    }

    /// Adds a node. `anchor` is the frame whose `active` the op's attributes mean, if they say it
    /// and no operand does.
    pub(super) fn emit(
        &mut self,
        op: Op,
        operands: &[Slot],
        anchor: FrameId,
        origin: &Origin,
    ) -> Result<SmallVec<[Slot; 1]>> {
        ensure!(self.open.len() <= 1 + DEPTH, Build, "loops and branches nest more than {DEPTH} deep");
        let types: SmallVec<[&Type; 4]> = operands.iter().map(|&slot| self.type_of(slot)).collect_dyn();
        let result_types = op.def().infer(&types)?;
        result_types.iter().try_for_each(Type::require_sane)?;
        let anchored = op.dims().iter().any(Dim::mentions_active) && !types.iter().any(|ty| ty.mentions_active());
        drop(types);
        let frames = operands.iter().map(|slot| slot.frame).chain(anchored.then_some(anchor));
        let id = frames.fold(self.floor, FrameId::max);
        let operands: Values =
            operands.iter().map(|&slot| self.localise(id, slot, origin)).collect_dyn::<Result<_>>()?;

        let slots = |values: &Values| values.iter().map(|&value| Slot { frame: id, value }).collect_dyn();
        let is_checked = !self.skips_rowwise_check;
        let key = self.merges.then(|| (op.clone(), operands.clone()));
        let frame = self.frame_mut(id);
        if let Some(results) = key.as_ref().and_then(|key| frame.known.get(key)) {
            return Ok(slots(results));
        }
        let index = frame.block.nodes.len();
        ensure!(index < NODES, Build, "the program has more than {NODES} nodes");
        frame.block.nodes.push(Node { op, operands, results: Values::new(), origin: origin.clone() });
        let results: Values = result_types.into_iter().map(|ty| frame.add_result(index, ty)).collect_dyn();
        if is_checked
            && matches!(frame.kind, FrameKind::Scan(_))
            && !Scan::is_rowwise(&frame.block, &frame.block.nodes[index])
        {
            let error = error!(Build, "a loop body must treat each sequence apart");
            return Err(error.hint("keep `active` as the first axis, and do not reduce, slice, count or pad it"));
        }
        frame.known.extend(key.map(|key| (key, results.clone())));
        Ok(slots(&results))
    }

    /// The name and type of a value, as errors show them.
    pub(super) fn describe(&self, slot: Slot) -> String {
        let mut named = slot;
        while let Some(outer) = self.import_of(named).and_then(|import| import.outer) {
            named = outer;
        }
        let name = self.interface.name_of(named.value).filter(|_| named.frame == FrameId::ROOT);
        let ty = self.type_of(slot);
        name.map_or_else(|| ty.to_string(), |name| format!("{name}: {ty}"))
    }
}

/// The error for a loop body that reads a whole batch.
pub(in crate::ir) fn captured_batch(ty: &Type) -> Error {
    error!(Build, "a loop body cannot capture {ty}, which has a row for each sequence")
        .hint("pass it in with `rnn.static_input` or `rnn.step_input`")
}
