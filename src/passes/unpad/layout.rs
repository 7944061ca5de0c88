//! Where the batch and time axes of the mask are in a padded value.

use crate::erased::IteratorExt;
use crate::ir::{Dim, Type};

/// The two sizes of the mask.
#[derive(Clone, Debug)]
pub(super) struct Grid {
    pub(super) batch: Dim,
    pub(super) time: Dim,
}

/// Where the batch or time is in a shape. A reshape may have merged it with other axes: the batch of
/// `[batch*heads, time, width]` is on axis 0 with a stride of `heads`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Place {
    pub(super) axis: usize,
    /// How far along the axis the next sequence or time step is.
    pub(super) stride: Dim,
}

impl Place {
    pub(super) fn whole(axis: usize) -> Self {
        Self { axis, stride: Dim::ONE }
    }
}

/// Says which position of the mask each element of a value belongs to.
///
/// A value that is the same for all sequences or all time steps lacks that place. A batch that is fixed at 1 never has
/// one. Attention scores have two layouts, one by their queries and one by their keys.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Layout {
    pub(super) batch: Option<Place>,
    pub(super) time: Option<Place>,
}

impl Layout {
    pub(super) fn places(&self) -> impl Iterator<Item = &Place> {
        self.batch.iter().chain(&self.time)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.places().next().is_none()
    }

    pub(super) fn has_axis(&self, axis: usize) -> bool {
        self.places().any(|place| place.axis == axis)
    }

    pub(super) fn time_axis(&self) -> Option<usize> {
        self.time.as_ref().map(|place| place.axis)
    }
}

/// A part of an axis.
pub(super) struct Factor {
    pub(super) axis: usize,
    pub(super) size: Dim,
    /// Which of the places given to [`factors`] it is, if any.
    pub(super) place: Option<usize>,
}

/// Splits the axes of a shape so that each of some places, given with its size, is a factor of its own. The factors are
/// in row-major order. Gives `None` if the places overlap or do not fit.
pub(super) fn factors(shape: &[Dim], places: &[(Option<&Place>, &Dim)]) -> Option<Vec<Factor>> {
    let mut factors = Vec::new();
    for (axis, size) in shape.iter().enumerate() {
        let on_axis = places.iter().enumerate().filter_map(|(index, &(place, size))| {
            place.filter(|place| place.axis == axis).map(|place| (index, &place.stride, size))
        });
        let mut pending: Vec<_> = on_axis.collect_dyn();
        let mut rest = size.clone();
        while !pending.is_empty() {
            let is_outermost = |&(index, stride, _): &(usize, &Dim, &Dim)| {
                let mut others = pending.iter().filter(|other| other.0 != index);
                others.all(|&(_, inner, size)| stride.divide(&(inner.clone() * size)).is_some())
            };
            let (index, stride, size) = pending.remove(pending.iter().position(is_outermost)?);
            let outer = rest.divide(&(stride.clone() * size))?;
            factors.extend((!outer.is_one()).then_some(Factor { axis, size: outer, place: None }));
            factors.push(Factor { axis, size: size.clone(), place: Some(index) });
            rest = stride.clone();
        }
        factors.extend((!rest.is_one()).then_some(Factor { axis, size: rest, place: None }));
    }
    Some(factors)
}

impl Grid {
    /// `mask` has two axes.
    pub(super) fn of(mask: &Type) -> Self {
        Self { batch: mask.shape()[0].clone(), time: mask.shape()[1].clone() }
    }

    /// The layout with the batch and time on two axes of their own.
    pub(super) fn on_axes(&self, batch: usize, time: usize) -> Layout {
        Layout { batch: (!self.batch.is_one()).then(|| Place::whole(batch)), time: Some(Place::whole(time)) }
    }

    /// The layout of `[batch, time, ..]`, if a shape starts with those.
    pub(super) fn leading(&self, shape: &[Dim]) -> Option<Layout> {
        matches!(shape, [batch, time, ..] if *batch == self.batch && *time == self.time).then(|| self.on_axes(0, 1))
    }

    /// The layout of `[batch*time, ..]`.
    pub(super) fn flattened(&self) -> Layout {
        let batch = (!self.batch.is_one()).then(|| Place { axis: 0, stride: self.time.clone() });
        Layout { batch, time: Some(Place::whole(0)) }
    }

    pub(super) fn positions(&self) -> Dim {
        self.batch.clone() * &self.time
    }

    /// Whether a shape seems to have elements for each position of the mask. Only the report depends on this.
    pub(super) fn has_positions(&self, shape: &[Dim]) -> bool {
        match self.time.fixed() {
            Some(_) => !self.candidates(shape).is_empty(),
            None => Dim::product(shape).divide(&self.positions()).is_some(),
        }
    }

    /// Whether a layout tells both the sequence and the time step of an element.
    pub(super) fn is_complete(&self, layout: &Layout) -> bool {
        layout.time.is_some() && (layout.batch.is_some() || self.batch.is_one())
    }

    /// The complete layouts that a shape suggests. Where sizes are fixed, some of them may be coincidences.
    pub(super) fn candidates(&self, shape: &[Dim]) -> Vec<Layout> {
        let mut layouts = Vec::new();
        for time in (0..shape.len()).filter(|&axis| shape[axis] == self.time) {
            let time = Some(Place::whole(time));
            if self.batch.is_one() {
                layouts.push(Layout { batch: None, time });
                continue;
            }
            let batches = shape.iter().enumerate().filter_map(|(axis, size)| {
                Some(Layout { batch: Some(Place { axis, stride: size.divide(&self.batch)? }), time: time.clone() })
            });
            layouts.extend(batches);
        }
        if shape.first() == Some(&self.positions()) && !self.batch.is_one() {
            layouts.push(self.flattened());
        }
        layouts.retain(|layout| self.factors(layout, shape).is_some());
        layouts
    }

    /// The factors of a shape, in which the batch is place 0 and time is place 1.
    pub(super) fn factors(&self, layout: &Layout, shape: &[Dim]) -> Option<Vec<Factor>> {
        factors(shape, &[(layout.batch.as_ref(), &self.batch), (layout.time.as_ref(), &self.time)])
    }

    /// What is left of each axis for one token. An axis that holds only the batch or time is gone.
    pub(super) fn token_axes(&self, layout: &Layout, shape: &[Dim]) -> Vec<Option<Dim>> {
        let factors = self.factors(layout, shape).expect("a layout fits the shape that it was found for");
        let left_of = |axis: usize| {
            let own = factors.iter().filter(|factor| factor.axis == axis && factor.place.is_none());
            Some(Dim::product(own.map(|factor| &factor.size))).filter(|size| !(size.is_one() && layout.has_axis(axis)))
        };
        (0..shape.len()).map(left_of).collect_dyn()
    }
}

/// Where a place of the shape `from`, with this size, is when the same elements have the shape `to`.
pub(super) fn reshaped_place(place: &Place, size: &Dim, from: &[Dim], to: &[Dim]) -> Option<Place> {
    let elements = Dim::product(&from[place.axis + 1..]) * &place.stride;
    (0..to.len()).find_map(|axis| {
        let stride = elements.divide(&Dim::product(&to[axis + 1..]))?;
        to[axis].divide(&(stride.clone() * size)).map(|_| Place { axis, stride })
    })
}
