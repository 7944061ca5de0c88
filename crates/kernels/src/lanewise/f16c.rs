//! The loops that convert between `f32` and `f16`. With AVX2 or better, they use the F16C instructions.

use super::{Loop, Tile, halves, lanewise};
use crate::Isa;

/// Defines a [`Loop`] from a function of one element, and the same function of eight with F16C.
macro_rules! conversion {
    ($name:ident, $in:ty => $out:ty, $one:path, |$eight:ident| $converted:expr) => {
        pub(super) unsafe fn $name(isa: Isa, tile: &Tile<'_>) {
            #[cfg(target_arch = "x86_64")]
            if isa.lanes() >= 8 {
                #[target_feature(enable = "f16c")]
                unsafe fn with_f16c(&Tile { target, sources: [source, ..], rows, cols }: &Tile<'_>) {
                    use std::arch::x86_64::*;

                    for row in 0..rows {
                        let (from, to) = (source.row::<$in>(row), target.row::<$out>(row));
                        // SAFETY: the caller guarantees the row, and every access ends before `cols`.
                        unsafe {
                            for col in (0..cols / 8).map(|block| 8 * block) {
                                let $eight = bytemuck::cast(from.add(col & source.advance_mask).cast::<[$in; 8]>().read());
                                to.add(col).cast::<[$out; 8]>().write(bytemuck::cast($converted));
                            }
                            for col in cols / 8 * 8..cols {
                                to.add(col).write($one(from.add(col & source.advance_mask).read()));
                            }
                        }
                    }
                }
                // SAFETY: an `Isa` with vectors of this width has the feature, and the caller guarantees the tile.
                return unsafe { with_f16c(tile) };
            }
            let in_software: Loop = lanewise!(vector, $in => $out, |x| $one(x));
            // SAFETY: the caller guarantees the tile.
            unsafe { in_software(isa, tile) }
        }
    };
}

conversion!(widen, u16 => f32, halves::from_f16, |x| _mm256_cvtph_ps(x));
conversion!(narrow, f32 => u16, halves::to_f16, |x| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x));
conversion!(round, f32 => f32, halves::round_to_f16, |x| _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x)));
