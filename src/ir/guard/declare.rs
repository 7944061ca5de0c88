//! The parts of a guard that deal in names: inputs, state, labels and scopes.

use std::sync::Arc;

use super::Guard;
use super::builder::{FrameId, Slot};
use crate::error::{Result, ensure, error};
use crate::ir::ops::{Constant, Fill, Iota};
use crate::ir::{
    Declaration, Dim, Handle, Init, IntoType, Key, Kind, ReaderBinding, StateRole, Type, Var, implied_gradient,
};
use crate::tensor::{Source, Tensor};
use crate::unique::unique;

impl Guard {
    /// Declares a value that is fed to each run.
    ///
    /// Inputs that use one name for a size must be fed equal sizes, and for a level equal offsets.
    /// `seqs/source` and `seqs/target` share only the number of sequences.
    ///
    /// After the first axis, a size may also follow from those of earlier inputs, as in a target that has the type of
    /// a prediction. It is declared under a name of its own, and a run checks it.
    #[track_caller]
    pub fn input(&self, name: &str, ty: impl IntoType) -> Var<'_> {
        let name = self.scoped(name);
        let ty = match ty.into_type() {
            Ok(ty) => ty,
            refused => return self.declare(name, refused, Kind::Input),
        };
        let declared = self.attempt(|builder, _| Ok(builder.interface.with_named_sizes(&name, &ty)));
        match declared.filter(|declared| *declared != ty) {
            Some(declared) => self.declare(name, Ok(declared), Kind::Input).conform(ty.shape(), "input"),
            None => self.declare(name, Ok(ty), Kind::Input),
        }
    }

    /// Declares trainable state: floats of a fixed shape, which get a gradient.
    #[track_caller]
    pub fn parameter(&self, name: &str, ty: impl IntoType, init: Init) -> Var<'_> {
        self.declare(self.scoped(name), ty.into_type(), Kind::Parameter(init))
    }

    /// Declares state that lasts from run to run but is not trained, such as a counter.
    ///
    /// A name with an `@`, such as `W@velocity`, marks the state of an optimizer, which
    /// [`without_optimizer`](crate::Program::without_optimizer) removes.
    #[track_caller]
    pub fn state(&self, name: &str, ty: impl IntoType, init: Init) -> Var<'_> {
        let name = self.scoped(name);
        let role = StateRole::implied_by(&name);
        let ty = ty.into_type().and_then(|ty| match init {
            Init::Constant(number) => Fill::exactly(ty, number).map(|fill| fill.ty),
            _ => Ok(ty),
        });
        self.declare(name, ty, Kind::State(init, role))
    }

    /// Declares state of an optimizer, which starts at zero.
    #[track_caller]
    pub(crate) fn optimizer_state(&self, name: &str, ty: Type) -> Var<'_> {
        self.declare(self.scoped(name), ty.into_type(), Kind::State(Init::Zeros, StateRole::Optimizer))
    }

    /// Like [`parameter`](Self::parameter), but gives the one of that name and type if there is one. With it,
    /// [layers](Self::layer) of one name share their weights.
    #[track_caller]
    pub fn shared_parameter(&self, name: &str, ty: impl IntoType, init: Init) -> Var<'_> {
        match ty.into_type() {
            Ok(ty) => self.shared(self.scoped(name), ty, Kind::Parameter(init)),
            refused => self.declare(self.scoped(name), refused, Kind::Parameter(init)),
        }
    }

    /// Declares model state, unless there is some of that name and type. Returns its value at the start of the run,
    /// and its value after any assignments so far.
    #[track_caller]
    pub(crate) fn shared_state(&self, name: &str, ty: Type, init: Init) -> [Var<'_>; 2] {
        let name = self.scoped(name);
        [self.shared(name.clone(), ty, Kind::State(init, StateRole::Model)), self.var(&name)]
    }

    /// The declaration with this full name, which must have the type. It is made if it does not exist.
    #[track_caller]
    pub(crate) fn shared(&self, name: String, ty: Type, kind: Kind) -> Var<'_> {
        let known = self.builder.borrow().interface.declarations.get(&name).cloned();
        match known.filter(|known| known.kind.noun() == kind.noun()).map(|known| self.top(known.value)) {
            Some(known) if known.ty() == ty => known,
            Some(known) => {
                let noun = kind.noun();
                let found = known.ty();
                self.fail(error!(Type, "the {noun} `{name}` is {found}, but {ty} is needed here"))
            }
            None => self.declare(name, ty.into_type(), kind),
        }
    }

    /// Declares an input or state under its full name.
    #[track_caller]
    pub(crate) fn declare(&self, name: String, ty: Result<Type>, kind: Kind) -> Var<'_> {
        self.wrap(self.attempt(|builder, origin| {
            ensure!(!builder.is_function, Build, "a gradient in a loop can neither declare `{name}` nor draw numbers");
            builder.interface.require_free(&name)?;
            let checked = ty.and_then(|ty| {
                if kind == Kind::Input { builder.interface.bind_sizes(&ty) } else { kind.check(&ty) }.map(|()| ty)
            });
            let ty = checked.map_err(|error| error.context(format_args!("{} `{name}`", kind.noun())))?;
            let value = builder.frame_mut(FrameId::ROOT).add_param(ty);
            builder.interface.declarations.insert(name, Declaration::new(value, kind, origin));
            Ok(Slot { frame: FrameId::ROOT, value })
        }))
    }

    /// A value from this or an earlier guard, by its full name or its handle. State that has been
    /// [assigned](Self::assign) has its new value, except in a copy for evaluation.
    #[track_caller]
    pub fn var<'k>(&self, key: impl Into<Key<'k>>) -> Var<'_> {
        let key = key.into();
        match self.attempt(|builder, _| Ok((builder.interface.value(key)?, builder.interface.position(key)))) {
            Some((_, Some(position))) => self.current(position),
            Some((value, None)) => self.top(value),
            None => self.wrap(None),
        }
    }

    /// Has `source` feed inputs, which are declared unless they exist. They keep their full names.
    #[track_caller]
    pub(crate) fn supply<'a>(
        &self,
        source: Arc<dyn Source>,
        inputs: impl Iterator<Item = (&'a str, &'a Type)>,
    ) -> Vec<Var<'_>> {
        let mut vars = Vec::new();
        let mut binding = ReaderBinding { source, inputs: Vec::new() };
        for (name, ty) in inputs {
            vars.push(self.shared(name.to_owned(), ty.clone(), Kind::Input));
            binding.inputs.extend(self.builder.borrow().interface.declarations.get_index_of(name));
        }
        self.attempt(|builder, _| {
            let readers = &mut builder.interface.readers;
            readers.retain(|known| !known.inputs.iter().any(|input| binding.inputs.contains(input)));
            readers.push(binding);
            Ok(())
        });
        vars
    }

    #[cfg(feature = "formats")]
    pub(crate) fn has_name(&self, name: &str) -> bool {
        self.builder.borrow().interface.contains(name)
    }

    /// The name of `var`, if it is an input.
    pub(crate) fn input_name(&self, var: Var<'_>) -> Option<String> {
        let builder = self.builder.borrow();
        let slot = self.slot(&builder, var).ok().filter(|slot| slot.frame == FrameId::ROOT)?;
        let (_, name, declared) = builder.interface.declaration_of(slot.value)?;
        (declared.kind == Kind::Input).then(|| name.to_owned())
    }

    /// Embeds a tensor in the program.
    #[track_caller]
    pub fn constant(&self, tensor: &Tensor) -> Var<'_> {
        self.source(Constant(tensor.clone()))
    }

    /// A value with the same element everywhere. Its sizes may be those of inputs.
    #[track_caller]
    pub fn fill(&self, ty: impl IntoType, value: f64) -> Var<'_> {
        match ty.into_type().and_then(|ty| Fill::exactly(ty, value)) {
            Ok(fill) => {
                self.require_bound(fill.ty.shape());
                self.source(fill)
            }
            Err(error) => self.fail(error),
        }
    }

    /// The numbers `0..size`, as `i64`.
    #[track_caller]
    pub fn arange(&self, size: impl Into<Dim>) -> Var<'_> {
        let size = size.into();
        self.require_bound(std::slice::from_ref(&size));
        self.source(Iota { size, restarts: false })
    }

    /// Fails if a user's sizes have a name that no input binds, or are of a loop that has ended.
    #[track_caller]
    pub(in crate::ir) fn require_bound(&self, dims: &[Dim]) {
        self.attempt(|builder, _| {
            if builder.is_function {
                return Ok(());
            }
            let stale = !builder.is_in_step() && dims.iter().any(Dim::mentions_active);
            ensure!(!stale, Build, "the size `active` is used outside its loop");
            dims.iter().try_for_each(|dim| builder.interface.require_bound(dim))
        });
    }

    /// The full name that `name` has in the open name scopes.
    pub(crate) fn scoped(&self, name: &str) -> String {
        match &*self.scope.borrow() {
            Some(scope) if !name.is_empty() => format!("{scope}.{name}"),
            _ => name.to_owned(),
        }
    }

    /// Runs `build` with `name` and a dot before all names that it gives. Scopes nest.
    pub fn name_scope<R>(&self, name: &str, build: impl FnOnce() -> R) -> R {
        if name.is_empty() {
            return build();
        }
        let outer = self.scope.replace(Some(self.scoped(name).into()));
        let output = build();
        self.scope.replace(outer);
        output
    }

    /// Runs `build` as a layer: in the scope `name`, or else `kind_0`, `kind_1` and so on, and with
    /// all its errors located at the caller. Mark a layer's own function `#[track_caller]`.
    #[track_caller]
    pub fn layer<R>(&self, kind: &str, name: Option<&str>, build: impl FnOnce() -> R) -> R {
        let automatic = || format!("{kind}_{}", self.builder.borrow_mut().interface.count(self.scoped(kind)));
        let name = name.map_or_else(automatic, str::to_owned);
        self.here(|| self.name_scope(&name, build))
    }

    /// Gives `var` a name of the user's, in the current scope. A name such as `W@GRAD` marks it as a gradient.
    #[track_caller]
    pub(crate) fn label(&self, name: &str, var: Var<'_>) {
        let name = self.scoped(name);
        self.add_label(&name, var, implied_gradient(&name));
    }

    /// Gives `var` a name from an imported model, which means nothing whatever it contains.
    #[cfg(feature = "formats")]
    #[track_caller]
    pub(crate) fn label_imported<'g>(&'g self, name: &str, var: Var<'g>) -> Var<'g> {
        self.add_label(&self.scoped(name), var, None);
        var
    }

    /// Has runs check an assumption, unless they already check the same condition.
    pub(crate) fn assume(&self, new: crate::ir::Assumption) {
        let assumptions = &mut self.builder.borrow_mut().interface.assumptions;
        if !assumptions.iter().any(|known| known.condition == new.condition && known.applies == new.applies) {
            assumptions.push(new);
        }
    }

    /// Gives `var` a full name. `gradient_of` is the name of the value that it is the gradient of, if any.
    #[track_caller]
    pub(crate) fn add_label(&self, name: &str, var: Var<'_>, gradient_of: Option<&str>) {
        let Some(value) = self.top_value(var) else { return };
        self.attempt(|builder, _| builder.interface.add_label(name, value, gradient_of));
    }

    #[track_caller]
    pub(in crate::ir) fn handle(&self, var: Var<'_>) -> Handle {
        let handle = Handle(unique());
        if let Some(value) = self.top_value(var) {
            self.builder.borrow_mut().interface.handles.insert(handle, value);
        }
        handle
    }
}
