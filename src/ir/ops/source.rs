//! Ops that make values from attributes and sizes.

use std::hash::{Hash, Hasher};

use super::{OpDef, Types, exactly};
use crate::error::{Result, ensure, error};
use crate::ir::print::list;
use crate::ir::{Dim, Type};
use crate::tensor::{DType, Scalar, Tensor};

/// A tensor without levels that is part of the program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Constant(pub(crate) Tensor);

impl Hash for Constant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let bytes = self.0.as_bytes();
        (self.0.shape(), &bytes[..bytes.len().min(256)]).hash(state);
    }
}

impl OpDef for Constant {
    fn name(&self) -> &'static str {
        "constant"
    }

    /// The elements if they are few, and otherwise their FNV-1a checksum.
    fn attributes(&self) -> String {
        if self.0.scalars().len() <= 8 {
            return format!("[{}]", list(self.0.scalars()));
        }
        let step = |hash: u32, &byte: &u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        format!("#{:08x}", self.0.as_bytes().iter().fold(0x811c_9dc5, step))
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [] = exactly(operands)?;
        ensure!(self.0.offsets().is_empty(), Type, "a constant cannot have sequence levels");
        Ok([Type::of(&self.0)].into())
    }
}

/// The same element everywhere.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fill {
    pub(crate) ty: Type,
    pub(crate) value: Scalar,
}

impl Fill {
    /// With a user's number, which is rounded for floats but must be exact for other dtypes.
    pub(crate) fn exactly(ty: Type, number: f64) -> Result<Self> {
        let (dtype, value) = (ty.dtype(), Scalar::of(ty.dtype(), number));
        let is_exact = value.real() == number || !(dtype.is_integer() || dtype == DType::Bool);
        ensure!(is_exact, Type, "{number} is not a value of {dtype}");
        Ok(Self { ty, value })
    }
}

impl OpDef for Fill {
    fn name(&self) -> &'static str {
        "fill"
    }

    fn attributes(&self) -> String {
        self.value.to_string()
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [] = exactly(operands)?;
        Ok([self.ty.clone()].into())
    }
}

/// A size, as a scalar.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Size {
    pub(crate) dim: Dim,
    pub(crate) dtype: DType,
}

impl OpDef for Size {
    fn name(&self) -> &'static str {
        "size"
    }

    fn attributes(&self) -> String {
        self.dim.to_string()
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [] = exactly(operands)?;
        Ok([Type::scalar(self.dtype)].into())
    }
}

/// The length of each sequence of a level.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lengths {
    pub(crate) level: Dim,
    pub(crate) dtype: DType,
}

impl OpDef for Lengths {
    fn name(&self) -> &'static str {
        "lengths"
    }

    fn attributes(&self) -> String {
        self.level.to_string()
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [] = exactly(operands)?;
        let count = self.level.parent().ok_or_else(|| error!(Type, "{} is no level", self.level))?;
        Ok([Type::new(self.dtype, [count])].into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Distribution {
    /// On `[0, 1)`, in steps of 2⁻²⁴, so that f32 holds each draw exactly.
    Uniform,
    /// With mean 0 and variance 1.
    Normal,
}

/// Random numbers: a pure function of the key and each element's place.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Random {
    pub(crate) ty: Type,
    pub(crate) distribution: Distribution,
    pub(crate) key: u64,
}

/// The output function of SplitMix64, applied `index + 1` steps after `state`.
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

    /// The element at a row-major position.
    pub(crate) fn draw(&self, position: usize) -> f64 {
        let bits = mix(self.key, position as u64);
        match self.distribution {
            Distribution::Uniform => (bits >> 40) as f64 / f64::from(1 << 24),
            Distribution::Normal => {
                let [u, v] = [bits >> 32, bits & 0xffff_ffff].map(|n| (n as f64 + 0.5) / 2f64.powi(32));
                (-2.0 * u.ln()).sqrt() * (std::f64::consts::TAU * v).cos()
            }
        }
    }
}

impl OpDef for Random {
    fn name(&self) -> &'static str {
        match self.distribution {
            Distribution::Uniform => "uniform",
            Distribution::Normal => "normal",
        }
    }

    fn attributes(&self) -> String {
        format!("key={:016x}", self.key)
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [] = exactly(operands)?;
        Ok([self.ty.require_float()?.clone()].into())
    }

    fn mixes_rows(&self, _: &[&Type]) -> bool {
        true
    }
}
