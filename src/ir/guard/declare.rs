//! The parts of a guard that deal in names: inputs, state, labels and scopes.

use super::Guard;
use super::builder::{FrameId, Slot};
use crate::error::{Result, ensure, error};
use crate::ir::ops::{Constant, Fill, Reshape};
use crate::ir::{Declaration, Dim, Handle, Init, IntoType, Key, Kind, Type, Var};
use crate::tensor::Tensor;
use crate::unique::unique;

impl Guard {
    /// Declares a value that is fed to each run.
    ///
    /// Inputs that use one name for a size must be fed equal sizes, and for a level equal offsets.
    /// `seqs/source` and `seqs/target` share only the number of sequences.
    #[track_caller]
    pub fn input(&self, name: &str, ty: impl IntoType) -> Var<'_> {
        self.declare(self.scoped(name), ty.into_type(), Kind::Input)
    }

    /// Declares trainable state: floats of a fixed shape, which get a gradient.
    #[track_caller]
    pub fn parameter(&self, name: &str, ty: impl IntoType, init: Init) -> Var<'_> {
        self.declare(self.scoped(name), ty.into_type(), Kind::Parameter(init))
    }

    /// Declares state that lasts from run to run but is not trained, such as a counter.
    #[track_caller]
    pub fn state(&self, name: &str, ty: impl IntoType, init: Init) -> Var<'_> {
        self.declare(self.scoped(name), ty.into_type(), Kind::State(init))
    }

    /// Like [`parameter`](Self::parameter), but gives the one of that name and type if there is one.
    #[track_caller]
    pub(crate) fn shared_parameter(&self, name: &str, ty: Type, init: Init) -> Var<'_> {
        let name = self.scoped(name);
        let known = self.builder.borrow().interface.declarations.get(&name).cloned();
        match known.filter(|known| matches!(known.kind, Kind::Parameter(_))) {
            Some(known) if self.top(known.value).ty() == ty => self.top(known.value),
            Some(known) => {
                let found = self.top(known.value).ty();
                self.fail(error!(Type, "the parameter `{name}` is {found}, but {ty} is needed here"))
            }
            None => self.declare(name, ty.into_type(), Kind::Parameter(init)),
        }
    }

    /// Declares an input or state under its full name.
    #[track_caller]
    pub(crate) fn declare(&self, name: String, ty: Result<Type>, kind: Kind) -> Var<'_> {
        self.wrap(self.attempt(|builder, origin| {
            builder.interface.require_free(&name)?;
            let checked = ty.and_then(|ty| {
                let Some(init) = kind.init() else {
                    return builder.interface.bind_sizes(&ty).map(|()| ty);
                };
                ensure!(ty.fixed_shape().is_some(), Type, "the shape must be fixed, unlike {ty}");
                if matches!(kind, Kind::Parameter(_)) {
                    ty.require_float()?;
                }
                init.check(&ty).map(|()| ty)
            });
            let ty = checked.map_err(|error| error.context(format_args!("{} `{name}`", kind.noun())))?;
            let value = builder.frame_mut(FrameId::ROOT).add_param(ty);
            builder.interface.declarations.insert(name, Declaration { value, kind, update: None, origin });
            Ok(Slot { frame: FrameId::ROOT, value })
        }))
    }

    /// Makes each run leave `value` in `state`, a parameter or other state of the same type.
    ///
    /// From here on its name gives `value`, and a later assignment replaces this one. `state`
    /// itself stays the value that the run began with.
    #[track_caller]
    pub fn assign(&self, state: Var<'_>, value: Var<'_>) {
        let (held, given) = (state.ty(), value.ty());
        // A value must stand for one state alone, or assigning to it would be ambiguous.
        let taken = self.top_value(value).and_then(|value| self.builder.borrow().interface.state_of(value));
        let value = if taken.is_some() { value.apply(Reshape { shape: given.shape().to_vec() }) } else { value };
        let (Some(target), Some(update)) = (self.top_value(state), self.top_value(value)) else { return };
        self.attempt(|builder, _| {
            let interface = &mut builder.interface;
            let index = interface.state_of(target);
            interface.assigned.extend(index.map(|index| (update, index)));
            let found = index.and_then(|index| interface.declarations.get_index_mut(index));
            let (name, declared) = found
                .filter(|(_, declared)| declared.kind != Kind::Input)
                .ok_or_else(|| error!(Build, "assign: the target is not a parameter or other state"))?;
            ensure!(held == given, Type, "assign: `{name}` is {held}, but the value is {given}");
            declared.update = Some(update);
            Ok(())
        });
    }

    /// A value from this or an earlier guard, by its full name or its handle.
    #[track_caller]
    pub fn var<'k>(&self, key: impl Into<Key<'k>>) -> Var<'_> {
        let value = self.attempt(|builder, _| builder.interface.value(key.into()));
        value.map_or(self.wrap(None), |value| self.top(value))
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

    /// Fails if a user's sizes have a name that no input binds, or are of a loop that has ended.
    #[track_caller]
    pub(in crate::ir) fn require_bound(&self, dims: &[Dim]) {
        self.attempt(|builder, _| {
            let stale = builder.innermost() == FrameId::ROOT && dims.iter().any(Dim::mentions_active);
            ensure!(!stale, Build, "the size `active` is used outside its loop");
            dims.iter().try_for_each(|dim| builder.interface.require_bound(dim))
        });
    }

    fn scoped(&self, name: &str) -> String {
        if name.is_empty() { String::new() } else { format!("{}{name}", self.prefix.borrow()) }
    }

    /// Runs `build` with `name` and a dot before all names that it gives. Scopes nest.
    pub fn scope<R>(&self, name: &str, build: impl FnOnce() -> R) -> R {
        let outer = self.prefix.borrow().len();
        self.prefix.borrow_mut().extend([name, "."].into_iter().filter(|_| !name.is_empty()));
        let output = build();
        self.prefix.borrow_mut().truncate(outer);
        output
    }

    /// Runs `build` as a layer: in the scope `name`, or else `kind_0`, `kind_1` and so on, and with
    /// all its errors located at the caller. Mark a layer's own function `#[track_caller]`.
    #[track_caller]
    pub fn layer<R>(&self, kind: &str, name: Option<&str>, build: impl FnOnce() -> R) -> R {
        let automatic = || {
            let counters = &mut self.builder.borrow_mut().interface.counters;
            let count = counters.entry(self.scoped(kind)).or_default();
            *count += 1;
            format!("{kind}_{}", *count - 1)
        };
        let name = name.map_or_else(automatic, str::to_owned);
        self.here(|| self.scope(&name, build))
    }

    /// Gives `var` a name, in the current scope.
    #[track_caller]
    pub(crate) fn label(&self, name: &str, var: Var<'_>) {
        let (name, Some(value)) = (self.scoped(name), self.top_value(var)) else { return };
        self.attempt(|builder, _| {
            builder.interface.require_free(&name)?;
            Ok(builder.interface.labels.insert(name, value))
        });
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
