//! Putting narrow weights into panels, and getting them back.

use std::ops::Range;

use bytemuck::Pod;
use pulp::{Simd, WithSimd};

use super::{Format, Matrix, PANEL};
use crate::element::{elements, elements_mut};
use crate::lanewise::halves::{from_bf16, from_f16, to_bf16};
use crate::matmul::Operand;
use crate::{AlignedBytes, Isa, StridedCopy};

/// How a narrow right operand is stored before it is packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// What its elements are.
    pub format: Format,
    /// Its depth and its number of columns.
    pub shape: [usize; 2],
    /// Whether each column is a row in memory, as encoded ones always are.
    pub is_transposed: bool,
}

impl Layout {
    /// The number of words that the columns before `col` take once they are packed, in whole panels.
    pub fn packed_words(self, col: usize) -> usize {
        col.next_multiple_of(PANEL) * self.format.column_words(self.shape[0])
    }

    /// Packs a range of the columns, which starts at a multiple of 16, and fills `out` with their panels.
    pub fn pack(self, isa: Isa, stored: &[u8], cols: Range<usize>, out: &mut [u32]) {
        let words = self.format.column_words(self.shape[0]);
        assert_eq!(out.len(), self.packed_words(cols.len()), "the result has the wrong length");
        for (first, panel) in cols.clone().step_by(PANEL).zip(out.chunks_exact_mut((PANEL * words).max(1))) {
            let own = first..cols.end.min(first + PANEL);
            panel.fill(0);
            let bytes = bytemuck::cast_slice_mut(panel);
            match self.format {
                Format::F16 => self.pack_panel::<u16, 1>(elements(stored), own, elements_mut(bytes)),
                Format::Bf16 => self.pack_panel::<u16, 2>(elements(stored), own, elements_mut(bytes)),
                Format::Bytes => {
                    self.pack_panel::<u8, 4>(stored, own, bytes);
                    mark_large_pairs(panel.as_chunks_mut().0);
                }
                Format::Encoded(_) => transpose_words(isa, &stored[first * words * 4..], [own.len(), words], bytes),
            }
        }
    }

    /// Packs all the columns of an [encoded](Format::Encoded) matrix where they are, since each panel takes the place of its
    /// own rows. `words` has the stored matrix, and then room up to its [packed length](Self::packed_words).
    pub fn pack_in_place(self, isa: Isa, words: &mut [u32]) {
        assert!(matches!(self.format, Format::Encoded(_)) && words.len() == self.packed_words(self.shape[1]));
        let row_words = self.format.column_words(self.shape[0]);
        words[self.shape[1] * row_words..].fill(0);
        let mut rows = vec![0; PANEL * row_words];
        for panel in words.chunks_exact_mut((PANEL * row_words).max(1)) {
            rows.copy_from_slice(panel);
            transpose_words(isa, bytemuck::cast_slice(&rows), [PANEL, row_words], bytemuck::cast_slice_mut(panel));
        }
    }

    /// Copies some columns to a panel in which `GROUP` neighbours along the depth stay together.
    fn pack_panel<T: Pod, const GROUP: usize>(self, stored: &[T], cols: Range<usize>, panel: &mut [T]) {
        let [depth, all_cols] = self.shape;
        let lines = panel.as_chunks_mut::<GROUP>().0.as_chunks_mut::<PANEL>().0;
        if self.is_transposed {
            for (lane, col) in cols.enumerate() {
                let (groups, rest) = stored[col * depth..][..depth].as_chunks::<GROUP>();
                lines.iter_mut().zip(groups).for_each(|(line, group)| line[lane] = *group);
                rest.iter().enumerate().for_each(|(at, element)| lines[groups.len()][lane][at] = *element);
            }
            return;
        }
        for k in 0..depth {
            let row = &stored[k * all_cols..][cols.clone()];
            lines[k / GROUP].iter_mut().zip(row).for_each(|(group, element)| group[k % GROUP] = *element);
        }
    }

    /// Undoes [`pack`](Self::pack) for all the columns.
    pub fn unpack(self, packed: &[u32], stored: &mut [u8]) {
        let bytes = bytemuck::cast_slice(packed);
        let [depth, cols] = self.shape;
        match self.format {
            Format::F16 => self.unpack_as::<u16, 1>(elements(bytes), [depth, cols], elements_mut(stored)),
            Format::Bf16 => self.unpack_as::<u16, 2>(elements(bytes), [depth, cols], elements_mut(stored)),
            Format::Bytes => self.unpack_as::<u8, 4>(bytes, [depth, cols], stored),
            Format::Encoded(encoding) => {
                self.unpack_as::<u32, 1>(packed, [encoding.row_words(depth), cols], elements_mut(stored));
            }
        }
    }

    fn unpack_as<T: Pod, const GROUP: usize>(self, packed: &[T], [depth, cols]: [usize; 2], stored: &mut [T]) {
        let [depth_stride, col_stride] = if self.is_transposed { [1, depth] } else { [cols, 1] };
        let panel_len = self.packed_words(PANEL) * size_of::<u32>() / size_of::<T>();
        for col in 0..cols {
            let column = &packed[col / PANEL * panel_len..];
            for k in 0..depth {
                stored[k * depth_stride + col * col_stride] =
                    column[(k / GROUP * PANEL + col % PANEL) * GROUP + k % GROUP];
            }
        }
    }
}

/// Writes up to 16 rows of words as the columns of a panel.
fn transpose_words(isa: Isa, rows: &[u8], [count, words]: [usize; 2], panel: &mut [u8]) {
    StridedCopy { element_size: 4, shape: [words, count], source_strides: [1, words], target_stride: PANEL }
        .run(isa, rows, panel);
}

/// Fills the last line of a panel of [`Format::Bytes`]. Two products with unsigned bytes fit in 16 bits unless their
/// weights sum to more than 128 in magnitude.
fn mark_large_pairs(panel: &mut [[u32; PANEL]]) {
    let (marks, lines) = panel.split_last_mut().expect("a panel has a last line");
    for line in lines {
        for (mark, word) in marks.iter_mut().zip(line) {
            let [a, b, c, d] = word.to_le_bytes().map(|byte| i32::from(byte as i8));
            *mark |= u32::from((a + b).abs().max((c + d).abs()) > 128);
        }
    }
}

impl Matrix<'_> {
    /// Decodes one column, which is a row of the stored weights if those are transposed. `out` is as long as the depth.
    ///
    /// # Panics
    /// If the column is out of range, or the weights are plain bytes.
    pub fn decode_column(self, isa: Isa, col: usize, out: &mut [f32]) {
        assert!(col < self.shape[1] && out.len() == self.shape[0], "the column is out of range");
        let (lines, lane) = (self.panel(col / PANEL), col % PANEL);
        let halves: &[u16] = elements(bytemuck::cast_slice(lines));
        let elements = out.iter_mut().enumerate();
        match self.format {
            Format::F16 => elements.for_each(|(k, y)| *y = from_f16(halves[k * PANEL + lane])),
            Format::Bf16 => elements.for_each(|(k, y)| *y = from_bf16(halves[(k / 2 * PANEL + lane) * 2 + k % 2])),
            Format::Bytes => panic!("bytes have no scale"),
            Format::Encoded(encoding) => encoding.decode(isa, &lines.as_flattened()[lane..], PANEL, out),
        }
    }
}

/// Rounds `matrix` to `bf16`, and packs it into `packed`.
pub(super) fn round_and_pack<'a>(
    isa: Isa,
    matrix: Operand<'_>,
    packed: &'a mut AlignedBytes,
    scratch: &mut AlignedBytes,
) -> Matrix<'a> {
    let shape @ [depth, cols] = matrix.shape();
    let words = depth.div_ceil(2);
    let packed = packed.words(cols.next_multiple_of(PANEL) * words);
    if matrix.transposed {
        let rows = scratch.words(PANEL * words);
        for (first, panel) in (0..cols).step_by(PANEL).zip(packed.chunks_exact_mut((PANEL * words).max(1))) {
            let count = PANEL.min(cols - first);
            for (col, row) in (first..first + count).zip(rows.chunks_exact_mut(words)) {
                matrix.view.read_row(col, |floats| round_row(isa, floats, row));
            }
            transpose_words(isa, bytemuck::cast_slice(rows), [count, words], bytemuck::cast_slice_mut(panel));
        }
    } else {
        let lines = packed.as_chunks_mut().0;
        let zeros = scratch.floats(cols);
        zeros.fill(0.0);
        for line in 0..words {
            let lines = &mut lines[line..];
            matrix.view.read_row(2 * line, |even| match 2 * line + 1 < depth {
                true => matrix.view.read_row(2 * line + 1, |odd| isa.dispatch(RoundRows { even, odd, lines, words })),
                false => isa.dispatch(RoundRows { even, odd: zeros, lines, words }),
            });
        }
    }
    Matrix::new(Format::Bf16, shape, packed)
}

/// Rounds two rows to `bf16`, and writes them as one line of each panel. The panels are `words` lines apart.
struct RoundRows<'a> {
    even: &'a [f32],
    odd: &'a [f32],
    lines: &'a mut [[u32; PANEL]],
    words: usize,
}

impl WithSimd for RoundRows<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        #[inline(always)]
        fn pair(even: f32, odd: f32) -> u32 {
            u32::from(to_bf16(even)) | u32::from(to_bf16(odd)) << 16
        }

        let RoundRows { even, odd, lines, words } = self;
        let ((even, even_rest), (odd, odd_rest)) = (even.as_chunks::<PANEL>(), odd.as_chunks::<PANEL>());
        for (panel, (even, odd)) in even.iter().zip(odd).enumerate() {
            let line = &mut lines[panel * words];
            for lane in 0..PANEL {
                line[lane] = pair(even[lane], odd[lane]);
            }
        }
        for (lane, (&x, &y)) in even_rest.iter().zip(odd_rest).enumerate() {
            lines[even.len() * words][lane] = pair(x, y);
        }
    }
}

/// Rounds a row to `bf16`, and fills `words` with it and any padding.
pub(super) fn round_row(isa: Isa, row: &[f32], words: &mut [u32]) {
    struct RoundRow<'a>(&'a [f32], &'a mut [u16]);

    impl WithSimd for RoundRow<'_> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, _: S) {
            for (half, &x) in self.1.iter_mut().zip(self.0) {
                *half = to_bf16(x);
            }
        }
    }

    let (halves, padding) = bytemuck::cast_slice_mut(words).split_at_mut(row.len());
    padding.fill(0);
    isa.dispatch(RoundRow(row, halves));
}
