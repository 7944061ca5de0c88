//! The blocks under construction, and the rule for where each node goes.
//!
//! Open loop bodies are *frames* above the program's own. A node goes in the innermost frame of its
//! operands, so work on invariants never enters a loop, and a body imports what it reads from outside.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::error::{Error, Origin, Result, ensure, error};
use crate::ir::interface::Interface;
use crate::ir::ops::{Role, Scan};
use crate::ir::{Block, Dim, Graph, Node, Op, PerValue, Type, Value, Values};

/// A block under construction. Of two that are open, the greater is inside the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct FrameId(usize);

impl FrameId {
    pub(crate) const ROOT: FrameId = FrameId(0);
}

/// What a `Var` holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::ir) enum Ref {
    Defined(Slot),
    /// A result of a loop, promised before the loop was closed.
    Promised(usize),
    /// The result of anything after a failure.
    Poison,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::ir) struct Slot {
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
#[derive(Clone, Copy, Debug)]
pub(super) struct Import {
    pub(super) role: Role,
    pub(super) outer: Option<Slot>,
    pub(super) origin: Origin,
}

#[derive(Default)]
pub(super) struct Frame {
    pub(super) block: Block,
    pub(super) sources: PerValue<Option<Source>>,
    /// For each parameter of a loop body.
    pub(super) imports: Vec<Import>,
    imported: FxHashMap<(Role, Slot), Value>,
    /// The nodes so far, if equal ones are merged.
    known: FxHashMap<(Op, Values), Values>,
    /// Whether this is a user's loop body, whose nodes must treat each sequence apart.
    rowwise_only: bool,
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

pub(super) struct Builder {
    frames: Vec<Frame>,
    /// Outermost first.
    open: Vec<FrameId>,
    /// The type of each promised result, and the value once its loop is closed.
    pub(super) promises: Vec<(Type, Option<Slot>)>,
    pub(super) interface: Interface,
    /// Whether a node equal to an earlier one of its frame is replaced by that one.
    pub(super) merges: bool,
}

impl Builder {
    pub(super) fn new(Graph { block, interface }: Graph) -> Self {
        let mut sources = block.table(None);
        for (index, &param) in block.params.iter().enumerate() {
            sources[param] = Some(Source::Param(index));
        }
        for (index, node) in block.nodes.iter().enumerate() {
            node.results.iter().for_each(|&result| sources[result] = Some(Source::Node(index)));
        }
        let frames = vec![Frame { block, sources, ..Frame::default() }];
        Self { frames, open: vec![FrameId::ROOT], promises: Vec::new(), interface, merges: false }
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

    pub(super) fn open_frame(&mut self, rowwise_only: bool) -> FrameId {
        self.open.push(FrameId(self.frames.len()));
        self.frames.push(Frame { rowwise_only, ..Frame::default() });
        self.innermost()
    }

    /// Closes the innermost frame. Only the types of its values stay, for `Var`s that outlive it.
    pub(super) fn close_frame(&mut self) -> Frame {
        let id = self.open.pop().expect("a loop is open");
        let frame = std::mem::take(self.frame_mut(id));
        self.frame_mut(id).block.types = frame.block.types.clone();
        frame
    }

    pub(super) fn type_of(&self, slot: Slot) -> &Type {
        &self.frame(slot.frame).block.types[slot.value]
    }

    pub(super) fn resolve(&self, id: Ref) -> Result<Slot> {
        let slot = match id {
            Ref::Defined(slot) => Some(slot),
            Ref::Promised(index) => self.promises[index].1,
            Ref::Poison => None,
        };
        let slot = slot.ok_or_else(|| error!(Build, "a result of a loop is used before the loop ends"))?;
        if !self.open.contains(&slot.frame) {
            let error = error!(Build, "a value of a loop body is used outside that loop");
            return Err(error.hint("return it with `rnn.output`"));
        }
        Ok(slot)
    }

    /// What a parameter of a loop body stands for.
    pub(super) fn import_of(&self, slot: Slot) -> Option<Import> {
        let frame = self.frame(slot.frame);
        let Source::Param(index) = frame.sources[slot.value]? else { return None };
        frame.imports.get(index).copied()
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
    pub(super) fn localise(&mut self, frame: FrameId, slot: Slot, origin: Origin) -> Result<Value> {
        if slot.frame == frame {
            return Ok(slot.value);
        }
        ensure!(slot.frame < frame, Build, "a value of an inner loop is used outside that loop");
        let ty = self.type_of(slot).clone();
        if ty.mentions_active() {
            return Err(captured_batch(&ty));
        }
        Ok(self.import(frame, Import { role: Role::Invariant, outer: Some(slot), origin }, ty))
    }

    /// Adds a node. `anchor` is the frame whose `active` the op's attributes mean, if they say it
    /// and no operand does.
    pub(super) fn emit(
        &mut self,
        op: Op,
        operands: &[Slot],
        anchor: FrameId,
        origin: Origin,
    ) -> Result<SmallVec<[Slot; 1]>> {
        let types: SmallVec<[&Type; 4]> = operands.iter().map(|&slot| self.type_of(slot)).collect();
        let result_types = op.def().infer(&types)?;
        result_types.iter().try_for_each(Type::require_sane)?;
        let anchored = op.dims().iter().any(Dim::mentions_active) && !types.iter().any(|ty| ty.mentions_active());
        drop(types);
        let frames = operands.iter().map(|slot| slot.frame).chain(anchored.then_some(anchor));
        let id = frames.max().unwrap_or(FrameId::ROOT);
        let operands: Values = operands.iter().map(|&slot| self.localise(id, slot, origin)).collect::<Result<_>>()?;

        let slots = |values: &Values| values.iter().map(|&value| Slot { frame: id, value }).collect();
        let key = self.merges.then(|| (op.clone(), operands.clone()));
        let frame = self.frame_mut(id);
        if let Some(results) = key.as_ref().and_then(|key| frame.known.get(key)) {
            return Ok(slots(results));
        }
        let index = frame.block.nodes.len();
        frame.block.nodes.push(Node { op, operands, results: Values::new(), origin });
        let results: Values = result_types.into_iter().map(|ty| frame.add_result(index, ty)).collect();
        if frame.rowwise_only && !Scan::is_rowwise(&frame.block, &frame.block.nodes[index]) {
            let error = error!(Build, "a loop body must treat each sequence apart");
            return Err(error.hint("keep `active` as the first axis, and do not reduce, slice or count it"));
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
