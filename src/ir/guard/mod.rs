//! The guard: the builder as users and passes hold it.

mod annotate;
mod assign;
mod body;
mod builder;
mod bundle;
mod control;
mod copy;
mod declare;
#[cfg(feature = "formats")]
mod locals;
mod random;
mod rnn;
mod substitution;

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

pub(crate) use self::builder::FrameId;
pub(crate) use self::builder::Ref;
use self::builder::{Builder, Slot, Source};
pub use self::bundle::Bundle;
pub(crate) use self::copy::Copier;
pub(crate) use self::random::RUN_COUNTER;
pub use self::rnn::{Memory, Rnn};
pub(crate) use self::substitution::Substitution;
use super::ops::Role;
use super::{Block, Dim, Graph, Interface, Op, Type, Value, Var};
use crate::erased::{DynIter, IteratorExt};
use crate::error::{Error, Result, ensure};
use crate::origin::Origin;
use crate::tensor::DType;

pub(crate) type Vars<'g> = SmallVec<[Var<'g>; 4]>;

/// Builds the results of a block from its parameters.
type FunctionBody<'a> = Box<dyn for<'g> FnOnce(&'g Guard, &[Var<'g>]) -> Vec<Var<'g>> + 'a>;

/// Adds to a program for the length of [`Program::guard`](super::Program::guard).
///
/// It makes inputs, parameters, constants, random draws, loops and branches. All other ops are methods of [`Var`].
pub struct Guard {
    builder: RefCell<Builder>,
    /// The first error.
    failure: RefCell<Option<Error>>,
    /// The open name scopes, with dots between them.
    scope: RefCell<Option<Arc<str>>>,
    /// The location that ops get instead of their caller's.
    pinned: RefCell<Option<Origin>>,
    /// The origin of the node that a user's pass is replacing.
    replaced: RefCell<Option<Origin>>,
    /// The condition under which the assignments that are made now take effect in a run.
    condition: Cell<Option<Ref>>,
}

impl std::fmt::Debug for Guard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Guard").finish_non_exhaustive()
    }
}

impl Guard {
    pub(crate) fn resume(graph: Graph) -> Self {
        let builder = RefCell::new(Builder::new(graph));
        Self {
            builder,
            failure: RefCell::new(None),
            scope: RefCell::default(),
            pinned: RefCell::new(None),
            replaced: RefCell::new(None),
            condition: Cell::new(None),
        }
    }

    pub(crate) fn finish(self) -> Result<Graph> {
        self.failure.into_inner().map_or_else(|| Ok(self.builder.into_inner().finish()), Err)
    }

    /// Builds a block from the results that `build` gives for parameters of these types. Equal
    /// nodes are made only once if `merges` is set.
    #[track_caller]
    pub(crate) fn function<'t>(
        params: impl IntoIterator<Item = &'t Type>,
        merges: bool,
        build: impl for<'g> FnOnce(&'g Guard, &[Var<'g>]) -> Vec<Var<'g>>,
    ) -> Result<Block> {
        Self::function_boxed(params.into_iter().as_dyn(), merges, Box::new(build))
    }

    /// The body of [`function`](Self::function), which is compiled once for all its callers.
    #[track_caller]
    fn function_boxed(params: DynIter<'_, &Type>, merges: bool, build: FunctionBody<'_>) -> Result<Block> {
        let mut graph = Graph::default();
        let params: Vec<_> = params.map(|ty| graph.block.add_param(ty.clone())).collect_dyn();
        let guard = Guard::resume(graph);
        guard.builder.borrow_mut().merges = merges;
        guard.builder.borrow_mut().is_function = true;
        let params: Vec<_> = params.into_iter().map(|param| guard.top(param)).collect_dyn();
        let results = build(&guard, &params).into_iter().filter_map(|result| guard.top_value(result));
        let results = results.collect_dyn();
        Ok(Block { results, ..guard.finish()?.block })
    }

    /// From now on, makes a node only if the guard has not made an equal one.
    pub(crate) fn merge_equal_nodes(&self) {
        self.builder.borrow_mut().merges = true;
    }

    /// Records a failure of the caller's own, such as a layer's. Returns a placeholder value.
    #[cold]
    #[track_caller]
    pub(crate) fn fail(&self, error: Error) -> Var<'_> {
        self.failure.borrow_mut().get_or_insert(error.at(&self.origin()));
        Var::new(self, Ref::Poison)
    }

    /// Fails for an op that cannot take these operands, and shows them.
    #[cold]
    #[track_caller]
    pub(crate) fn reject(&self, op: &str, mut error: Error, operands: &[Var<'_>]) -> Var<'_> {
        let builder = self.builder.borrow();
        for (index, &operand) in operands.iter().enumerate() {
            let label = if operands.len() == 2 { ["left ", "right"][index] } else { "operand" };
            if let Ok(slot) = self.slot(&builder, operand) {
                error = error.note(format!("{label}  {}", builder.describe(slot)));
            }
        }
        self.fail(error.context(self.origin().in_whole(op)))
    }

    /// Adds a line to the error, if building has failed at another place than `origin`.
    pub(crate) fn note_failure(&self, origin: &Origin, note: String) {
        let mut failure = self.failure.borrow_mut();
        *failure = failure
            .take()
            .map(|error| if error.location() == Some(origin.location) { error } else { error.note(note) });
    }

    /// Lends `access` the names of the program.
    pub(crate) fn with_interface<R>(&self, access: impl FnOnce(&mut Interface) -> R) -> R {
        access(&mut self.builder.borrow_mut().interface)
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.borrow().is_some()
    }

    /// Runs `action` on the builder, unless building has already failed, and records any error.
    #[track_caller]
    fn attempt<T>(&self, action: impl FnOnce(&mut Builder, &Origin) -> Result<T>) -> Option<T> {
        if self.has_failed() {
            return None;
        }
        let origin = self.origin();
        let outcome = action(&mut self.builder.borrow_mut(), &origin);
        outcome.map_err(|error| self.fail(error.at(&origin))).ok()
    }

    #[track_caller]
    pub(crate) fn origin(&self) -> Origin {
        match (&*self.pinned.borrow(), &*self.replaced.borrow()) {
            (Some(pinned), _) => pinned.clone(),
            (None, Some(replaced)) => Origin::caller().in_place_of(replaced),
            (None, None) => Origin::caller(),
        }
    }

    /// Runs `build`, locating all that it builds at `origin`.
    pub(crate) fn at<R>(&self, origin: &Origin, build: impl FnOnce() -> R) -> R {
        let outer = self.pinned.replace(Some(origin.clone()));
        let output = build();
        self.pinned.replace(outer);
        output
    }

    /// Runs a user's pass. Its ops have their own lines, and [inherit the rest](Origin::in_place_of) from `replaced`.
    pub(crate) fn in_place_of<R>(&self, replaced: &Origin, build: impl FnOnce() -> R) -> R {
        let outer_pinned = self.pinned.take();
        let outer_replaced = self.replaced.replace(Some(replaced.clone()));
        let output = build();
        self.pinned.replace(outer_pinned);
        self.replaced.replace(outer_replaced);
        output
    }

    /// Runs `build`, locating all that it builds at the caller, since closures would lose that.
    #[track_caller]
    pub(crate) fn here<R>(&self, build: impl FnOnce() -> R) -> R {
        self.at(&self.origin(), build)
    }

    /// Runs `build` as if no `while` or branch were open.
    fn outside<R>(&self, build: impl FnOnce() -> R) -> R {
        let floor = std::mem::take(&mut self.builder.borrow_mut().floor);
        let output = build();
        self.builder.borrow_mut().floor = floor;
        output
    }

    /// Runs `build`, whose nodes in a step may have sizes that depend on which sequences run together. Only
    /// their padding may then differ.
    pub(crate) fn with_padding<R>(&self, build: impl FnOnce() -> R) -> R {
        self.with_rowwise_check(false, build)
    }

    /// Runs `build`, with or without the check that the nodes of a step treat each sequence independently.
    pub(crate) fn with_rowwise_check<R>(&self, checks: bool, build: impl FnOnce() -> R) -> R {
        let outer = std::mem::replace(&mut self.builder.borrow_mut().skips_rowwise_check, !checks);
        let output = build();
        self.builder.borrow_mut().skips_rowwise_check = outer;
        output
    }

    /// A new symbol, or a new level under `parent`, for the next node to define.
    pub(crate) fn fresh_size(&self, stem: &str, parent: Option<Dim>) -> Dim {
        self.builder.borrow_mut().fresh_size(stem, parent)
    }

    fn slot(&self, builder: &Builder, var: Var<'_>) -> Result<Slot> {
        ensure!(std::ptr::eq(self, var.guard()), Build, "a value of another program is used here");
        builder.resolve(var.id)
    }

    fn wrap(&self, slot: Option<Slot>) -> Var<'_> {
        Var::new(self, slot.map_or(Ref::Poison, Ref::Defined))
    }

    /// A value of the outermost block.
    pub(crate) fn top(&self, value: Value) -> Var<'_> {
        self.wrap(Some(Slot { frame: FrameId::ROOT, value }))
    }

    /// The value of the outermost block that `var` is. Fails if it is of a loop body.
    #[track_caller]
    pub(crate) fn top_value(&self, var: Var<'_>) -> Option<Value> {
        self.attempt(|builder, _| {
            let slot = self.slot(builder, var)?;
            if slot.frame != FrameId::ROOT {
                let error = crate::error::error!(Build, "a value of a loop or branch exists only inside it");
                return Err(error.hint("return it from there, as with `rnn.output`, and use that afterwards"));
            }
            Ok(slot.value)
        })
    }

    pub(super) fn type_of(&self, id: Ref) -> Type {
        let builder = self.builder.borrow();
        match id {
            Ref::Defined(slot) => builder.type_of(slot).clone(),
            Ref::Promised(index) => builder.promises[index].ty.clone(),
            Ref::Poison => Type::scalar(DType::F32),
        }
    }

    pub(crate) fn frame_of(&self, var: Var<'_>) -> FrameId {
        self.slot(&self.builder.borrow(), var).map_or(FrameId::ROOT, |slot| slot.frame)
    }

    /// Whether a loop, a branch or a custom gradient is open.
    pub(crate) fn is_in_body(&self) -> bool {
        self.innermost() != FrameId::ROOT
    }

    pub(crate) fn innermost(&self) -> FrameId {
        self.builder.borrow().innermost()
    }

    /// The op and operands that computed `var`, with captured operands as they are outside.
    pub(super) fn producer(&self, var: Var<'_>) -> Option<(Op, Vars<'_>)> {
        let builder = self.builder.borrow();
        let Slot { frame, value } = self.slot(&builder, var).ok()?;
        let Source::Node(index) = builder.frame(frame).sources[value]? else { return None };
        let node = &builder.frame(frame).block.nodes[index];
        let operands = node.operands.iter().map(|&value| {
            let slot = Slot { frame, value };
            let captured = builder.import_of(slot).filter(|import| import.role == Role::Invariant);
            self.wrap(captured.map_or(Some(slot), |import| import.outer))
        });
        Some((node.op.clone(), operands.collect_dyn()))
    }

    /// Adds a node. `active` in its attributes means the loop of its operands, or else of `anchor`.
    #[track_caller]
    pub(crate) fn emit_in(&self, anchor: FrameId, op: Op, operands: &[Var<'_>]) -> Vars<'_> {
        let name = op.name();
        let count = op.result_count();
        let origin = match &*self.scope.borrow() {
            Some(scope) => self.origin().within(scope),
            None => self.origin(),
        };
        if !self.has_failed() {
            let mut builder = self.builder.borrow_mut();
            let slots: Result<SmallVec<[Slot; 4]>> =
                operands.iter().map(|&operand| self.slot(&builder, operand)).collect_dyn();
            let results = slots.and_then(|slots| builder.emit(op, &slots, anchor, &origin));
            drop(builder);
            match results {
                Ok(results) => {
                    return results.into_iter().map(|slot| self.wrap(Some(slot))).collect_dyn();
                }
                Err(error) => self.reject(name, error, operands),
            };
        }
        smallvec![self.wrap(None); count]
    }

    /// Adds a node. `active` in its attributes means the loop of its operands, or else the innermost open one.
    #[track_caller]
    pub(crate) fn emit(&self, op: impl Into<Op>, operands: &[Var<'_>]) -> Vars<'_> {
        self.emit_in(self.innermost(), op.into(), operands)
    }

    /// Adds a node with one result. Most ops end here, so this is kept out of line.
    #[track_caller]
    #[inline(never)]
    pub(crate) fn emit_one(&self, op: Op, operands: &[Var<'_>]) -> Var<'_> {
        self.emit(op, operands)[0]
    }

    /// Adds a node with no operands and one result.
    #[track_caller]
    pub(crate) fn source(&self, op: impl Into<Op>) -> Var<'_> {
        self.emit_one(op.into(), &[])
    }
}
