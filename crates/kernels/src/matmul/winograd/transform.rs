//! The sums and differences. Each applies a rule for one axis down the columns of a patch, and then along its rows.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::{Patches, TERMS, Terms};
use crate::lanes::Lanes;
use crate::wide::Wide;
use crate::{ElementKind, View};

type One<S> = Wide<S, 1>;

/// Loads the floats from `at` on of `len`, as far as a vector has room.
///
/// # Safety
/// `from` must be null, which stands for zeros, or have `len` floats.
#[inline(always)]
unsafe fn load<S: Simd>(s: S, from: *const f32, at: usize, len: usize) -> One<S> {
    // SAFETY: the caller's obligation.
    unsafe {
        match len - at {
            _ if from.is_null() => Wide::splat(s, 0.0),
            left if left >= S::F32_LANES => Wide::load(s, from.add(at)),
            left => Wide::load_masked(s, s.first_lanes(left), from.add(at)),
        }
    }
}

impl Terms<'_> {
    /// The start of a patch's row, which has all terms.
    #[inline(always)]
    fn row(&mut self, patch: usize) -> *mut f32 {
        let stride = self.stride();
        self.data[patch * stride..][..TERMS * self.width].as_mut_ptr()
    }
}

/// Makes some rows of the 4×4 terms of the pixels of each patch.
pub(super) struct FromPixels<'a, 't> {
    pub(super) all: &'a Patches<'a>,
    pub(super) patches: Range<usize>,
    pub(super) rows: Range<usize>,
    pub(super) terms: &'a mut Terms<'t>,
}

impl WithSimd for FromPixels<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        /// For each row of terms, the row of pixels that it starts from, and the one that is taken from that.
        /// For the second row, it is added instead.
        const PAIRS: [[usize; 2]; 4] = [[0, 2], [1, 2], [2, 1], [1, 3]];

        let FromPixels { all: Patches { im2col, grid, .. }, patches, rows, terms } = self;
        let ([_, high, wide], channels, width) = (&grid.axes, grid.channels, terms.width);
        assert!(channels <= width);
        for line in grid.lines(patches.clone()) {
            let starts: [*const f32; 4] = std::array::from_fn(|tap| match high.pixel(line.at[1], tap) {
                y if y < high.pixels => im2col.x[(line.member * high.pixels + y) * wide.pixels * channels..]
                    [..wide.pixels * channels]
                    .as_ptr(),
                _ => std::ptr::null(),
            });
            let is_whole = channels.is_multiple_of(S::F32_LANES) && !starts.iter().any(|start| start.is_null());
            for (patch, x) in (line.first - patches.start..).zip(line.span) {
                let (to, left) = (terms.row(patch), wide.pixel(x, 0));
                macro_rules! transform {
                    (|$tap:ident, $col:ident, $at:ident| $pixel:expr) => {
                        for row in rows.clone() {
                            let (sign, to) =
                                (One::splat(s, if row == 1 { 1.0 } else { -1.0 }), to.add(4 * row * width));
                            let [upper, lower] = [starts[PAIRS[row][0]], starts[PAIRS[row][1]]];
                            for $at in (0..channels).step_by(S::F32_LANES) {
                                let mut mixed = [sign; 4];
                                for $col in 0..4 {
                                    let $tap = lower;
                                    let taken = $pixel;
                                    let $tap = upper;
                                    mixed[$col] = taken.mul_add(sign, $pixel);
                                }
                                let [a, b, c, d] = mixed;
                                for (col, term) in [a - c, b + c, c - b, b - d].into_iter().enumerate() {
                                    term.store(to.add(col * width + $at));
                                }
                            }
                        }
                    };
                }
                // SAFETY: each pixel is inside a line of the images. Each term is padded to whole vectors.
                unsafe {
                    if is_whole && left < wide.pixels.saturating_sub(3) {
                        transform!(|start, col, at| One::load(s, start.add((left + col) * channels + at)));
                    } else {
                        transform!(|start, col, at| match left.wrapping_add(col) {
                            col if col < wide.pixels && !start.is_null() =>
                                load(s, start.add(col * channels), at, channels),
                            _ => One::splat(s, 0.0),
                        });
                    }
                }
            }
        }
    }
}

/// Makes some rows of the terms of the gradients of each patch's places. It is the transpose of [`ToPlaces`].
pub(super) struct FromPlaces<'a, 't> {
    pub(super) all: &'a Patches<'a>,
    pub(super) patches: Range<usize>,
    pub(super) rows: Range<usize>,
    pub(super) dy: View<'a>,
    pub(super) terms: &'a mut Terms<'t>,
}

impl WithSimd for FromPlaces<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let FromPlaces { all, patches, rows, dy, terms } = self;
        let (cols, width) = (dy.cols, terms.width);
        assert!(cols <= width && dy.kind == ElementKind::F32);
        for line in all.grid.lines(patches.clone()) {
            let lines = all.positions(&line).map(|positions| dy.rows(positions));
            for (index, patch) in (line.first - patches.start..).take(line.span.len()).enumerate() {
                let (from, to) = (corners(lines, index), terms.row(patch));
                for at in (0..cols).step_by(S::F32_LANES) {
                    // SAFETY: each place is a row of `dy`. Each term is padded to whole vectors.
                    unsafe {
                        let (a, b) = (load(s, from[0], at, cols), load(s, from[1], at, cols));
                        let (c, d) = (load(s, from[2], at, cols), load(s, from[3], at, cols));
                        for (row, [left, right]) in
                            [[a, b], [a + c, b + d], [a - c, b - d], [-c, -d]].into_iter().enumerate()
                        {
                            if rows.contains(&row) {
                                for (col, term) in [left, left + right, left - right, -right].into_iter().enumerate() {
                                    term.store(to.add((4 * row + col) * width + at));
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

/// The four places of a patch in an upper and a lower line, or null beyond the edge.
#[inline(always)]
fn corners(lines: [View<'_>; 2], patch: usize) -> [*mut f32; 4] {
    std::array::from_fn(|corner| match (lines[corner / 2], 2 * patch + corner % 2) {
        (line, place) if place < line.rows => line.row(place).cast(),
        _ => std::ptr::null_mut(),
    })
}

/// Makes the upper and lower places of a line of patches from their terms.
pub(super) struct ToPlaces<'a> {
    pub(super) terms: &'a Terms<'a>,
    /// The row of the first patch.
    pub(super) first: usize,
    pub(super) outputs: [View<'a>; 2],
}

impl WithSimd for ToPlaces<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let ToPlaces { terms, first, outputs } = self;
        let (cols, width) = (outputs[0].cols, terms.width);
        assert!(
            cols <= width && outputs.iter().all(|it| it.writable && it.kind == ElementKind::F32 && it.cols == cols)
        );
        for patch in 0..outputs[0].rows.div_ceil(2) {
            let (from, to) =
                (terms.data[(first + patch) * terms.stride()..][..TERMS * width].as_ptr(), corners(outputs, patch));
            for at in (0..cols).step_by(S::F32_LANES) {
                let mut mixed = [[One::splat(s, 0.0); 2]; 4];
                // SAFETY: each term is padded to whole vectors, and each store ends at the last column of a place.
                unsafe {
                    for (row, pair) in mixed.iter_mut().enumerate() {
                        let from = from.add(4 * row * width + at);
                        let (b, c) = (One::load(s, from.add(width)), One::load(s, from.add(2 * width)));
                        *pair = [One::load(s, from) + b + c, b - c - One::load(s, from.add(3 * width))];
                    }
                    let [a, b, c, d] = mixed;
                    let positions = [a[0] + b[0] + c[0], a[1] + b[1] + c[1], b[0] - c[0] - d[0], b[1] - c[1] - d[1]];
                    for (to, place) in to.into_iter().zip(positions) {
                        match cols - at {
                            _ if to.is_null() => {}
                            left if left >= S::F32_LANES => place.store(to.add(at)),
                            left => place.store_first(left, to.add(at)),
                        }
                    }
                }
            }
        }
    }
}
