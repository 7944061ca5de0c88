//! Tensors that can be changed in place, also through views.
//!
//! A view remembers the call that made it. After a write it is made again, and a write through it goes to the
//! elements whose positions the same call picks from a table of all positions.

use std::cell::RefCell;
use std::rc::Rc;

use super::graph::Importer;
use super::node::Call;
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::formats::build::complex::{is_differentiable, magnitude, through_parts};
use crate::formats::build::index::{Combine, scatter_through};
use crate::ir::Var;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Slot(usize);

#[derive(Clone)]
struct Entry<'a, 'g> {
    value: Var<'g>,
    /// The tensor that owns the elements.
    base: Slot,
    /// How often the base had been written to when `value` was made. If it has been since, `value` is stale.
    writes: usize,
    /// Whether a gradient may flow back from it.
    has_history: bool,
    view: Option<View<'a, 'g>>,
}

#[derive(Clone)]
pub(super) struct View<'a, 'g> {
    pub(super) parent: Slot,
    pub(super) call: Rc<Call<'a, 'g>>,
    /// Which result of the call it is.
    pub(super) result: usize,
}

#[derive(Default)]
pub(super) struct Values<'a, 'g>(RefCell<Vec<Entry<'a, 'g>>>);

impl<'a, 'g> Values<'a, 'g> {
    fn entry(&self, slot: Slot) -> Entry<'a, 'g> {
        self.0.borrow()[slot.0].clone()
    }

    pub(super) fn add(&self, value: Var<'g>, has_history: bool) -> Slot {
        let slot = Slot(self.0.borrow().len());
        self.0.borrow_mut().push(Entry { value, base: slot, writes: 0, has_history, view: None });
        slot
    }

    pub(super) fn add_view(&self, value: Var<'g>, view: View<'a, 'g>) -> Slot {
        let base = self.entry(view.parent).base;
        let slot = self.add(value, true);
        let writes = self.entry(base).writes;
        self.0.borrow_mut()[slot.0] = Entry { value, base, writes, has_history: true, view: Some(view) };
        slot
    }

    /// The chain of views from a tensor back to its base.
    fn views(&self, slot: Slot) -> Vec<View<'a, 'g>> {
        std::iter::successors(self.entry(slot).view, |view| self.entry(view.parent).view).collect_dyn()
    }

    /// What a tensor would be if its base were `whole`, which may be a table of positions.
    fn derive(&self, importer: &Importer<'a, 'g>, slot: Slot, whole: Var<'g>, maps_positions: bool) -> Result<Var<'g>> {
        self.views(slot).iter().rev().try_fold(whole, |parent, view| {
            let results = view.call.on(view.result, parent, maps_positions).build(importer)?;
            Ok(through_parts(results.get(view.result).copied().unwrap_or(parent)))
        })
    }

    pub(super) fn read(&self, importer: &Importer<'a, 'g>, slot: Slot) -> Result<Var<'g>> {
        let entry = self.entry(slot);
        let base = self.entry(entry.base);
        if entry.writes == base.writes { Ok(entry.value) } else { self.derive(importer, slot, base.value, false) }
    }

    /// Writes `value` into a tensor, and so into its base. In a `no_grad` region, or through `detach`, the elements
    /// change but gradients still flow to the old ones, as in PyTorch.
    pub(super) fn write(&self, importer: &Importer<'a, 'g>, slot: Slot, value: Var<'g>) -> Result<()> {
        let Entry { base, view, .. } = self.entry(slot);
        let Entry { value: old, writes, has_history, .. } = self.entry(base);
        let whole = match view {
            Some(_) => {
                scatter_through(old, |positions| self.derive(importer, slot, positions, true), value, Combine::Replace)?
            }
            None => value,
        };
        let is_detached = self.views(slot).iter().any(|view| view.call.row.names == "detach");
        let is_tracked = importer.modes.has_gradients.get() && !is_detached;
        let whole = match (is_tracked || !is_differentiable(whole), has_history) {
            (true, _) => whole,
            (false, false) => whole.stop_gradient(),
            (false, true) => {
                whole.stop_gradient() - magnitude(old).less(f64::INFINITY).select(old.stop_gradient() - old, 0.0)
            }
        };
        for (slot, value) in
            [(base, whole)].into_iter().chain(is_tracked.then_some((slot, value)).filter(|_| slot != base))
        {
            let entry = &mut self.0.borrow_mut()[slot.0];
            entry.value = through_parts(value);
            entry.writes = writes + 1;
            entry.has_history = has_history || is_tracked;
        }
        Ok(())
    }
}
