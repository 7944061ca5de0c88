//! Interpolation: resizing an axis, and sampling at given points.

use super::{along, iota, layout, shape_from, size};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::{Dim, Guard, Var};
use crate::tensor::{DType, Scalar};

/// Which element is nearest.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::formats) enum Rounding {
    Down,
    Up,
    HalfDown,
    HalfUp,
    HalfEven,
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::formats) enum Filter {
    Nearest(Rounding),
    Linear,
    /// With its coefficient.
    Cubic(f64),
}

impl Filter {
    /// The elements around each of some places, each with its weight. `width` stretches the filter.
    fn taps(self, places: Var<'_>, width: f64) -> Vec<[Var<'_>; 2]> {
        let radius = match self {
            Filter::Nearest(rounding) => {
                /// ONNX Runtime takes a place that is this near to a half for a tie.
                const TIE: f64 = 1e-6;

                // Frameworks round a place to f32 first, even if they have computed it in f64.
                let places = places.cast(DType::F32).cast(places.dtype());
                let nearest = match rounding {
                    Rounding::Down => places.floor(),
                    Rounding::Up => places.ceil(),
                    Rounding::HalfDown => (places - (0.5 + TIE)).ceil(),
                    Rounding::HalfUp => (places + (0.5 + TIE)).floor(),
                    Rounding::HalfEven => places.round(),
                };
                return vec![[nearest, places.fill_like(1.0)]];
            }
            Filter::Linear => width.ceil() as i32,
            Filter::Cubic(_) => (2.0 * width).ceil() as i32,
        };
        let tap = |offset: i32| {
            let element = places.floor() + f64::from(offset);
            // The sign is known, which gives the right gradient at whole numbers.
            let d = (element - places) * (if offset > 0 { 1.0 } else { -1.0 } / width);
            let Filter::Cubic(a) = self else { return [element, d.less_equal(1.0).select(1.0 - d, 0.0)] };
            let near = (d * (a + 2.0) - (a + 3.0)) * d * d + 1.0;
            let far = (((d - 5.0) * d + 8.0) * d - 4.0) * a;
            [element, d.less_equal(1.0).select(near, d.less(2.0).select(far, 0.0))]
        };
        (1 - radius..=radius).map(tap).collect_dyn()
    }
}

/// How the elements of a resized axis line up with the old ones.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::formats) enum Alignment {
    /// At the first elements.
    Starts,
    /// At the first and at the last elements.
    Corners,
    /// At the outer edges of those.
    Edges,
    /// Likewise, but a lone element is the first.
    EdgesOrFirst,
    /// Likewise, and about the middle if the scale gives no whole size.
    Middles,
    /// At the middle of the first new element and the start of the first old one.
    Shifted,
    /// Like corners, at these fractions of the axis, and with this value beyond it.
    Cropped([f64; 2], f64),
}

/// How a new index becomes a place on the old axis. The two ways round differently, which decides the nearest element
/// wherever the exact place is a tie.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::formats) enum Scaling {
    /// It is divided by the scale, as in ONNX Runtime.
    Divide,
    /// It is multiplied by the reciprocal of the scale, as in PyTorch.
    Multiply,
}

/// By how much an axis is resized.
#[derive(Clone, Copy)]
pub(in crate::formats) enum Scale<'g> {
    /// The ratio of its new size to its old one.
    Ratio,
    Fixed(f64),
    /// A scalar.
    Computed(Var<'g>),
}

impl From<Option<f64>> for Scale<'_> {
    fn from(scale: Option<f64>) -> Self {
        scale.map_or(Scale::Ratio, Scale::Fixed)
    }
}

#[derive(Clone, Copy)]
pub(in crate::formats) struct Resize {
    pub(in crate::formats) scaling: Scaling,
    /// The float dtype in which the framework computes places.
    pub(in crate::formats) precision: DType,
    pub(in crate::formats) filter: Filter,
    pub(in crate::formats) alignment: Alignment,
    /// Whether the filter widens as the axis shrinks.
    pub(in crate::formats) antialiases: bool,
    /// Whether what lies beyond the ends has no weight, rather than repeating those.
    pub(in crate::formats) excludes_outside: bool,
}

/// A size times a scale, rounded to the float dtype `precision` and then down to a whole number.
pub(in crate::formats) fn scaled_size(x: Var<'_>, axis: usize, scale: f64, precision: DType) -> Result<Dim> {
    const DENOMINATOR: usize = 1 << 10;

    ensure!(scale > 0.0 && scale < 1e9, Type, "cannot resize by {scale}");
    let len = x.dim(axis as isize);
    let numerator = scale * DENOMINATOR as f64;
    Ok(match len.fixed() {
        Some(len) => (Scalar::of(precision, len as f64 * scale).real() as usize).into(),
        None if numerator.fract() == 0.0 => {
            let shared = (numerator as usize | DENOMINATOR).trailing_zeros();
            (len * (numerator as usize >> shared)).quotient(DENOMINATOR >> shared)
        }
        None => (size(x.guard(), &len).cast(DType::F64) * scale).cast(precision).to_size("resized"),
    })
}

/// The order in which to resize some axes, given their old and new sizes. The last axis costs the most for each
/// element, so it is resized while the tensor is small: first if it grows, and otherwise last.
pub(in crate::formats) fn order_of_axes(sizes: &[[Dim; 2]]) -> Vec<usize> {
    let typical = |size: &Dim| size.evaluate(&mut |_| 100);
    let grows = sizes.last().is_some_and(|[old, new]| typical(new) > typical(old));
    (0..sizes.len()).map(|turn| if grows { sizes.len() - 1 - turn } else { turn }).collect_dyn()
}

impl Resize {
    /// Gives an axis `len` elements.
    pub(in crate::formats) fn axis<'g>(
        &self,
        x: Var<'g>,
        axis: usize,
        len: &Dim,
        scale: impl Into<Scale<'g>>,
    ) -> Result<Var<'g>> {
        let scale = scale.into();
        let g = x.guard();
        let rank = x.ty().rank();
        let old = x.dim(axis as isize);
        let moves = matches!(self.alignment, Alignment::Cropped(span, _) if span != [0.0, 1.0]);
        if old == *len && matches!(scale, Scale::Ratio | Scale::Fixed(1.0)) && !moves {
            return Ok(x);
        }
        let from = size(g, &old).cast(DType::F64);
        let places = self.places(g, [&old, len], scale).cast(DType::F64);
        let mut taps = self.filter.taps(places, self.width(&old, len, scale)?);
        if self.excludes_outside {
            for [element, weight] in taps.iter_mut() {
                *weight = (element.greater_equal(0.0) & element.less(from)).select(*weight, 0.0)
            }
        }
        let total = taps[1..].iter().fold(taps[0][1], |total, tap| total + tap[1]);
        let look_up = |rows: Var<'g>, element: Var<'g>| {
            rows.gather_along(axis, element.minimum(from - 1.0).maximum(0.0).cast(DType::I64))
        };
        let mut resized = match taps[..] {
            [[element, _]] => look_up(x, element),
            _ => super::as_floats(x, |rows| {
                let term = |&[element, weight]: &[Var<'g>; 2]| {
                    look_up(rows, element) * along((weight / total).cast(rows.dtype()), axis, rank)
                };
                let sum = taps[1..].iter().map(term).fold(term(&taps[0]), |a, b| a + b);
                if x.dtype().is_float() { sum } else { (sum + 0.5).floor() }
            }),
        };
        if let Alignment::Cropped(_, beyond) = self.alignment {
            resized = along(places.less(0.0) | places.greater(from - 1.0), axis, rank).select(beyond, resized);
        }
        Ok(resized)
    }

    /// Where each new element lies on the old axis, rounded step by step as the framework does it.
    fn places<'g>(&self, g: &'g Guard, sizes @ [_, len]: [&Dim; 2], scale: Scale<'g>) -> Var<'g> {
        let [from, to] = sizes.map(|dim| size(g, dim).cast(self.precision));
        let at = iota(g, len).cast(self.precision);
        let [scale, reciprocal] = match scale {
            Scale::Ratio => [to / from, from / to],
            Scale::Fixed(scale) => [scale, scale.recip()].map(|it| to.fill_like(it)),
            Scale::Computed(scale) => [scale, 1.0 / scale].map(|it| it.stop_gradient().cast(self.precision)),
        };
        let back = |at: Var<'g>| match self.scaling {
            Scaling::Divide => at / scale,
            Scaling::Multiply => at * reciprocal,
        };
        let gaps = (to - 1.0).maximum(1.0);
        let by_corners = |at: Var<'g>| match self.scaling {
            Scaling::Divide => at * (from - 1.0) / gaps,
            Scaling::Multiply => at * ((from - 1.0) / gaps),
        };
        match self.alignment {
            Alignment::Starts => back(at),
            Alignment::Corners => by_corners(at),
            Alignment::Edges => back(at + 0.5) - 0.5,
            Alignment::EdgesOrFirst => to.greater(1.0).select(back(at + 0.5) - 0.5, 0.0),
            Alignment::Middles => {
                // Only the offset is computed in the usual precision. The rest is in f64, and is rounded once.
                let offset = from * 0.5 * (1.0 - to / (from * scale));
                let [offset, at, scale] = [offset, at, scale].map(|it| it.cast(DType::F64));
                (offset + (at + 0.5) / scale - 0.5).cast(self.precision)
            }
            Alignment::Shifted => back(at + 0.5),
            Alignment::Cropped([start, end], _) => {
                let [start, end] = [start, end].map(|fraction| to.fill_like(fraction));
                let spread = start * (from - 1.0) + by_corners(at * (end - start));
                to.greater(1.0).select(spread, (start + end) * 0.5 * (from - 1.0))
            }
        }
    }

    fn width(&self, old: &Dim, new: &Dim, scale: Scale<'_>) -> Result<f64> {
        const WIDEST: f64 = 1000.0;

        let scale = match scale {
            _ if !self.antialiases => Some(1.0),
            Scale::Ratio => new.fixed().zip(old.fixed()).map(|(new, old)| new as f64 / old as f64),
            Scale::Fixed(scale) => Some(scale),
            Scale::Computed(_) => None,
        };
        let width = scale.map(|scale| scale.recip().max(1.0)).filter(|&width| width <= WIDEST);
        width.ok_or_else(|| error!(Unsupported, "antialiasing needs a fixed scale of at least 1/{WIDEST}"))
    }
}

/// What a point outside the data sees.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::formats) enum Outside {
    Zeros,
    Border,
    Reflection,
}

/// Samples `[batch, channels, spatial...]` at the points of `[batch, places..., axes]`. Their coordinates run from
/// -1 to 1, between the outermost elements if it `aligns_corners` and else their outer edges, the last axis first.
pub(in crate::formats) fn grid_sample<'g>(
    x: Var<'g>,
    grid: Var<'g>,
    filter: Filter,
    outside: Outside,
    aligns_corners: bool,
) -> Result<Var<'g>> {
    let g = x.guard();
    let shape = shape_from(x, 3)?;
    let rank = shape.len();
    let axes = shape.len() - 2;
    ensure!(
        axes <= 3 && grid.ty().rank() == rank && grid.dim(-1) == axes.into(),
        Type,
        "{} is no grid for {}",
        grid.ty(),
        x.ty()
    );
    let grid = super::wide(grid);
    // Each is a row-major position and its weight.
    let mut corners = vec![[g.fill("i64[]", 0.0), grid.new_full([0usize; 0], 1.0)]];
    for (axis, dim) in shape[2..].iter().enumerate() {
        let coordinate = grid.slice(-1, axes - 1 - axis..axes - axis).squeeze(-1);
        let len = size(g, dim).cast(grid.dtype());
        let (low, span) = if aligns_corners { (0.0, len - 1.0) } else { (-0.5, len) };
        let reflected = |at: Var<'g>| span - ((at - low).modulo((span * 2.0).maximum(1.0)) - span).abs() + low;
        let places = (coordinate + 1.0) * 0.5 * span + low;
        let is_nearest = matches!(filter, Filter::Nearest(_));
        let places = if is_nearest && outside == Outside::Reflection { reflected(places) } else { places };
        let placed = |[element, weight]: [Var<'g>; 2]| {
            let element = if outside == Outside::Reflection { reflected(element) } else { element };
            let within = element.minimum(len - 1.0).maximum(0.0);
            [
                within.cast(DType::I64),
                if outside == Outside::Zeros { within.equal(element).select(weight, 0.0) } else { weight },
            ]
        };
        let taps: Vec<_> = filter.taps(places, 1.0).into_iter().map(placed).collect_dyn();
        let combined = |&[position, weight]: &[Var<'g>; 2]| {
            taps.iter().map(move |&[element, own]| [position * size(g, dim) + element, weight * own])
        };
        corners = corners.iter().flat_map(combined).collect_dyn();
    }
    let rows = layout::merge(x, 2..rank)?.moved(1, 2);
    let sampled = super::as_floats(rows, |rows| {
        let term = |&[position, weight]: &[Var<'g>; 2]| rows.pick(position) * weight.cast(rows.dtype()).unsqueeze(-1);
        corners[1..].iter().map(term).fold(term(&corners[0]), |a, b| a + b)
    });
    Ok(sampled.moved(rank - 1, 1))
}

/// The grid for `[batch, axes, axes + 1]` affine maps of a space of these sizes.
pub(in crate::formats) fn affine_grid<'g>(maps: Var<'g>, spatial: &[Dim], aligns_corners: bool) -> Result<Var<'g>> {
    let g = maps.guard();
    let [batch, axes, _] = super::exact_shape(maps)?;
    let coordinate = |(axis, dim): (usize, &Dim)| {
        let (at, len) = (iota(g, dim).cast(maps.dtype()), size(g, dim).cast(maps.dtype()));
        let span = if aligns_corners { (len - 1.0).maximum(1.0) } else { len };
        along((at * 2.0 + 1.0 - len) / span, axis, spatial.len()).stretch(spatial, maps, "affine_grid")
    };
    let points: Vec<_> =
        spatial.iter().enumerate().rev().map(coordinate).chain([maps.new_full(spatial, 1.0)]).collect_dyn();
    let points = layout::merge(g.stack(-1, &points), 0..spatial.len())?;
    Ok(points.matmul(maps.t()).reshaped(&[&[batch], spatial, &[axes]].concat()))
}
