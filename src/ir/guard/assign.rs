//! Updates of state.

use super::{FrameId, Guard};
use crate::error::{ensure, error};
use crate::ir::ops::Reshape;
use crate::ir::{Kind, Op, Var};

impl Guard {
    /// Makes each run leave `value` in `state`, a parameter or other state of the same type.
    ///
    /// From here on its name gives `value`, and a later assignment replaces this one. `state`
    /// itself stays the value that the run began with.
    ///
    /// The target can also be some rows, `state.gather(ids)`. A run then writes only those, on top
    /// of any earlier assignments. Nothing can be assigned inside a `while_loop` or `cond`.
    ///
    /// A copy for evaluation and an ONNX export [drop assignments](crate::Program::dropped_updates). So does a predictor,
    /// unless it [keeps state](crate::Predictor::keeping_state) for each caller.
    #[track_caller]
    pub fn assign<'g>(&'g self, state: Var<'g>, mut value: Var<'g>) {
        if self.builder.borrow().floor != FrameId::ROOT {
            let error = error!(Build, "state cannot be assigned inside a `while_loop` or `cond`");
            self.reject("assign", error.hint("return the value from there, and assign that"), &[]);
        }
        if let (Some(condition), true) = (self.condition.get(), state.ty() == value.ty()) {
            value = Var::new(self, condition).select(value, state);
        }
        match state.producer().filter(|_| !self.is_state(state)) {
            Some((Op::Gather(_), lookup)) => self.replace(lookup[0], self.latest(lookup[0]).scatter(lookup[1], value)),
            _ => self.replace(state, value),
        }
    }

    /// Runs `build`, whose assignments take effect only in runs in which the scalar `condition` holds.
    pub(crate) fn only_if<R>(&self, condition: Var<'_>, build: impl FnOnce() -> R) -> R {
        let outer = self.condition.get();
        self.condition.set(Some(outer.map_or(condition, |outer| Var::new(self, outer) & condition).id));
        let output = build();
        self.condition.set(outer);
        output
    }

    /// What was last assigned to the state that `var` stands for; else `var` itself.
    #[track_caller]
    pub(super) fn latest<'g>(&'g self, var: Var<'g>) -> Var<'g> {
        let value = self.top_value(var);
        let interface = &self.builder.borrow().interface;
        let update = value.and_then(|value| interface.declarations[interface.state_of(value)?].update);
        update.map_or(var, |update| self.top(update))
    }

    /// The value that reading a state by name gives: its latest update, or the stored value in a copy for evaluation.
    #[track_caller]
    pub(super) fn current(&self, position: usize) -> Var<'_> {
        let declared = self.builder.borrow().interface.declarations[position].clone();
        let Some(update) = declared.update else { return self.top(declared.value) };
        let current = self.outside(|| self.training().select(self.top(update), self.top(declared.value)));
        let value = self.top_value(current);
        self.builder.borrow_mut().interface.assigned.extend(value.map(|value| (value, position)));
        current
    }

    /// Whether a value is declared, or was assigned to something that is.
    #[track_caller]
    fn is_state(&self, var: Var<'_>) -> bool {
        self.top_value(var).is_some_and(|value| self.builder.borrow().interface.state_of(value).is_some())
    }

    #[track_caller]
    fn replace(&self, state: Var<'_>, value: Var<'_>) {
        let (held, given) = (state.ty(), value.ty());
        // A value must stand for one state alone, or assigning to it would be ambiguous.
        let value = if self.is_state(value) { value.apply(Reshape { shape: given.shape().to_vec() }) } else { value };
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
}
