//! Random numbers, as a pure function of keys.

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{OpDef, Types, exactly};
use crate::error::{Result, ensure};
use crate::ir::Type;
use crate::tensor::{DType, Scalar};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Distribution {
    /// Any `u64`, to be used as further keys.
    Keys,
    /// On `[0, 1)`, in steps that the dtype holds exactly and of at least 2⁻²⁴.
    Uniform,
    /// With mean 0 and variance 1.
    Normal,
}

/// Makes a value of type `each` from each `u64` key, and so adds its axes to those of the keys.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Random {
    pub(crate) distribution: Distribution,
    pub(crate) each: Type,
}

/// The output function of SplitMix64, applied `index + 1` steps after `state`.
#[inline]
fn mix(state: u64, index: u64) -> u64 {
    let z = state.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

impl Random {
    /// The key of the stream that `name` has under `seed`.
    pub(crate) fn key(seed: u64, name: &str) -> u64 {
        name.bytes().fold(mix(seed, 0), |key, byte| mix(key, byte.into()))
    }

    /// A uniform draw of `bits` bits, which are 24 at most.
    #[inline]
    pub(crate) fn uniform(key: u64, position: usize, bits: u32) -> f32 {
        (mix(key, position as u64) >> (64 - bits)) as i32 as f32 * (1.0 / (1 << bits) as f32)
    }

    /// A uniform draw from `0..bound`; zero if that is empty.
    pub(crate) fn below(key: u64, position: u64, bound: usize) -> usize {
        ((u128::from(mix(key, position)) * bound as u128) >> 64) as usize
    }

    /// The element at a row-major position of a key's value.
    pub(crate) fn draw(&self, key: u64, position: usize) -> Scalar {
        let bits = mix(key, position as u64);
        Scalar::Real(match (self.distribution, self.each.dtype()) {
            (Distribution::Keys, _) => return Scalar::Int(bits.into()),
            (Distribution::Uniform, DType::F16) => Self::uniform(key, position, half::f16::MANTISSA_DIGITS).into(),
            (Distribution::Uniform, DType::BF16) => Self::uniform(key, position, half::bf16::MANTISSA_DIGITS).into(),
            (Distribution::Uniform, _) => Self::uniform(key, position, f32::MANTISSA_DIGITS).into(),
            (Distribution::Normal, _) => {
                let [u, v] = [bits >> 32, bits & 0xffff_ffff].map(|n| (n as f64 + 0.5) / 2f64.powi(32));
                (-2.0 * u.ln()).sqrt() * (std::f64::consts::TAU * v).cos()
            }
        })
    }
}

impl OpDef for Random {
    fn name(&self) -> &'static str {
        match self.distribution {
            Distribution::Keys => "keys",
            Distribution::Uniform => "uniform",
            Distribution::Normal => "normal",
        }
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::Sizes]),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [keys] = exactly(operands)?;
        let each = &self.each;
        ensure!(keys.dtype() == DType::U64, Type, "expected keys of u64");
        if self.distribution != Distribution::Keys || each.dtype() != DType::U64 {
            each.require_float()?;
        }
        Ok([each.with_shape(keys.shape().iter().chain(each.shape()))].into())
    }
}
