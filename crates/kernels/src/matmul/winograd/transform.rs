//! The input and output transforms of Winograd convolution, which only add and subtract.
//!
//! Each applies its one-dimensional transform along both axes of a patch, and is vectorised over channels.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::{Patches, TERMS, Terms};
use crate::simd::SimdExt;
use crate::vectors::Vectors;
use crate::{ElementKind, View};

type Vector<S> = Vectors<S, 1>;

/// Loads a vector of the channels of a pixel, starting at channel `at`. Lanes beyond the last channel are zero.
///
/// # Safety
/// `pixel` must point to `channels` floats, or be null, which stands for a pixel of zeros.
#[inline(always)]
unsafe fn load_channels<S: Simd>(s: S, pixel: *const f32, at: usize, channels: usize) -> Vector<S> {
    // SAFETY: the caller guarantees the memory, and the load is masked at the last channel.
    unsafe {
        match channels - at {
            _ if pixel.is_null() => Vector::splat(s, 0.0),
            remaining if remaining >= S::F32_LANES => Vector::load(s, pixel.add(at)),
            remaining => Vector::load_masked(s, s.prefix_mask(remaining), pixel.add(at)),
        }
    }
}

impl Terms<'_> {
    /// The address of a patch's row, which holds all its terms.
    #[inline(always)]
    fn row(&mut self, patch: usize) -> *mut f32 {
        let stride = self.stride();
        self.data[patch * stride..][..TERMS * self.width].as_mut_ptr()
    }
}

/// Transforms the 4×4 input pixels of each patch into terms: `Bᵀ·d·B` in the usual notation.
pub(super) struct InputTransform<'a, 't> {
    pub(super) batch: &'a Patches<'a>,
    pub(super) patches: Range<usize>,
    /// Which rows of the 4×4 terms to compute.
    pub(super) term_rows: Range<usize>,
    pub(super) terms: &'a mut Terms<'t>,
}

impl WithSimd for InputTransform<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        /// The two rows of pixels that each row of terms is made from. Row 1 is their sum, and every
        /// other row is the first minus the second.
        const PIXEL_ROWS: [[usize; 2]; 4] = [[0, 2], [1, 2], [2, 1], [1, 3]];

        let InputTransform { batch: Patches { im2col, grid, .. }, patches, term_rows, terms } = self;
        let [_, y_axis, x_axis] = &grid.axes;
        let channels = grid.channels;
        let width = terms.width;
        assert!(channels <= width);
        for line in grid.scanlines(patches.clone()) {
            // The four image rows that this scanline reads. Rows of padding are null.
            let image_rows: [*const f32; 4] = std::array::from_fn(|tap| match y_axis.pixel(line.y, tap) {
                y if y < y_axis.pixels => {
                    let row_len = x_axis.pixels * channels;
                    im2col.x[(line.image * y_axis.pixels + y) * row_len..][..row_len].as_ptr()
                }
                _ => std::ptr::null(),
            });
            let is_unmasked = channels.is_multiple_of(S::F32_LANES) && !image_rows.iter().any(|row| row.is_null());
            for (patch, x) in (line.first - patches.start..).zip(line.xs) {
                let to = terms.row(patch);
                let first_x = x_axis.pixel(x, 0);
                // The argument loads the channels from `at` on, for column `col` of the patch in an image row.
                macro_rules! transform {
                    (|$image_row:ident, $col:ident, $at:ident| $load:expr) => {
                        for row in term_rows.clone() {
                            let sign = Vector::splat(s, if row == 1 { 1.0 } else { -1.0 });
                            let to = to.add(4 * row * width);
                            let [first, second] = [image_rows[PIXEL_ROWS[row][0]], image_rows[PIXEL_ROWS[row][1]]];
                            for $at in (0..channels).step_by(S::F32_LANES) {
                                let mut combined = [sign; 4];
                                for $col in 0..4 {
                                    let $image_row = second;
                                    let second_pixel = $load;
                                    let $image_row = first;
                                    combined[$col] = second_pixel.mul_add(sign, $load);
                                }
                                let [a, b, c, d] = combined;
                                for (col, term) in [a - c, b + c, c - b, b - d].into_iter().enumerate() {
                                    term.store(to.add(col * width + $at));
                                }
                            }
                        }
                    };
                }
                // SAFETY: each pixel that is loaded is inside an image row. Each term is padded to whole vectors.
                unsafe {
                    if is_unmasked && first_x < x_axis.pixels.saturating_sub(3) {
                        transform!(|image_row, col, at| Vector::load(
                            s,
                            image_row.add((first_x + col) * channels + at)
                        ));
                    } else {
                        transform!(|image_row, col, at| match first_x.wrapping_add(col) {
                            x if x < x_axis.pixels && !image_row.is_null() =>
                                load_channels(s, image_row.add(x * channels), at, channels),
                            _ => Vector::splat(s, 0.0),
                        });
                    }
                }
            }
        }
    }
}

/// Transforms the gradients of the 2×2 outputs of each patch into terms. As a linear map, it is the
/// transpose of [`OutputTransform`].
pub(super) struct OutputGradientTransform<'a, 't> {
    pub(super) batch: &'a Patches<'a>,
    pub(super) patches: Range<usize>,
    /// Which rows of the 4×4 terms to compute.
    pub(super) term_rows: Range<usize>,
    pub(super) dy: View<'a>,
    pub(super) terms: &'a mut Terms<'t>,
}

impl WithSimd for OutputGradientTransform<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let OutputGradientTransform { batch, patches, term_rows, dy, terms } = self;
        let cols = dy.cols;
        let width = terms.width;
        assert!(cols <= width && dy.kind == ElementKind::F32);
        for line in batch.grid.scanlines(patches.clone()) {
            let halves = batch.output_positions(&line).map(|positions| dy.rows(positions));
            for (index, patch) in (line.first - patches.start..).take(line.xs.len()).enumerate() {
                let from = output_addresses(halves, index);
                let to = terms.row(patch);
                for at in (0..cols).step_by(S::F32_LANES) {
                    // SAFETY: each address is null or a row of `dy`. Each term is padded to whole vectors.
                    unsafe {
                        let (a, b) = (load_channels(s, from[0], at, cols), load_channels(s, from[1], at, cols));
                        let (c, d) = (load_channels(s, from[2], at, cols), load_channels(s, from[3], at, cols));
                        for (row, [left, right]) in
                            [[a, b], [a + c, b + d], [a - c, b - d], [-c, -d]].into_iter().enumerate()
                        {
                            if term_rows.contains(&row) {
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

/// The addresses of the 2×2 outputs of a patch, given the upper and lower halves of its scanline.
/// Those beyond the edge of the output are null.
#[inline(always)]
fn output_addresses(halves: [View<'_>; 2], patch: usize) -> [*mut f32; 4] {
    std::array::from_fn(|corner| {
        let half = halves[corner / 2];
        let position = 2 * patch + corner % 2;
        if position < half.rows { half.row(position).cast() } else { std::ptr::null_mut() }
    })
}

/// Transforms the terms of a scanline of patches into their 2×2 outputs: `Aᵀ·m·A` in the usual notation.
pub(super) struct OutputTransform<'a> {
    pub(super) terms: &'a Terms<'a>,
    /// The row of `terms` that holds the first patch of the scanline.
    pub(super) first_patch: usize,
    /// The upper and lower halves of the scanline, with a row for each window position.
    pub(super) outputs: [View<'a>; 2],
}

impl WithSimd for OutputTransform<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let OutputTransform { terms, first_patch, outputs } = self;
        let cols = outputs[0].cols;
        let width = terms.width;
        assert!(cols <= width);
        assert!(outputs.iter().all(|half| half.writable && half.kind == ElementKind::F32 && half.cols == cols));
        for patch in 0..outputs[0].rows.div_ceil(2) {
            let from = terms.data[(first_patch + patch) * terms.stride()..][..TERMS * width].as_ptr();
            let to = output_addresses(outputs, patch);
            for at in (0..cols).step_by(S::F32_LANES) {
                let mut combined = [[Vector::splat(s, 0.0); 2]; 4];
                // SAFETY: each term is padded to whole vectors, and no store goes past the last column of an output.
                unsafe {
                    for (row, pair) in combined.iter_mut().enumerate() {
                        let from = from.add(4 * row * width + at);
                        let (b, c) = (Vector::load(s, from.add(width)), Vector::load(s, from.add(2 * width)));
                        *pair = [Vector::load(s, from) + b + c, b - c - Vector::load(s, from.add(3 * width))];
                    }
                    let [a, b, c, d] = combined;
                    let results = [a[0] + b[0] + c[0], a[1] + b[1] + c[1], b[0] - c[0] - d[0], b[1] - c[1] - d[1]];
                    for (to, result) in to.into_iter().zip(results) {
                        match cols - at {
                            _ if to.is_null() => {}
                            remaining if remaining >= S::F32_LANES => result.store(to.add(at)),
                            remaining => result.store_prefix(remaining, to.add(at)),
                        }
                    }
                }
            }
        }
    }
}
