//! Rotary position embeddings.

use super::features;
use crate::error::{Result, ensure, error};
use crate::ir::ops::Iota;
use crate::ir::{Dim, Type, Var};
use crate::tensor::DType;

const NAME: &str = "rotary";

/// Rotary position embeddings (RoPE): turns pairs of features by angles that grow with the position, so that the
/// product of a query and a key depends on how far apart they are.
///
/// Pair `i` of a head turns by `position · base^(-2i / width)`. There are no parameters. Give it to
/// [`Attention::rotary`](super::Attention::rotary), or apply it to queries and keys yourself.
///
/// ```
/// # use rillgraph::nn::{Attention, Rotary, TransformerLayer};
/// # rillgraph::Program::new().guard(|g| {
/// let attention = Attention::new().causal().rotary(Rotary::new().base(500_000.0));
/// TransformerLayer::new(4, 256).attention(attention).apply(g.input("x", "f32[seqs/words, 64]"));
/// # })?; Ok::<(), rillgraph::Error>(())
/// ```
#[doc(alias = "RoPE")]
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rotary<'g> {
    base: f64,
    is_interleaved: bool,
    positions: Option<Var<'g>>,
    frequencies: Option<Var<'g>>,
}

impl Default for Rotary<'_> {
    fn default() -> Self {
        Self { base: 10_000.0, is_interleaved: false, positions: None, frequencies: None }
    }
}

impl<'g> Rotary<'g> {
    /// Pairs feature `i` with `i + width / 2`, as GPT-NeoX does. The base is 10,000, and positions count from 0 in each
    /// sequence.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the base of the wavelengths, which is also called theta.
    pub fn base(self, base: f64) -> Self {
        Self { base, ..self }
    }

    /// Sets the angle by which each pair turns for each position, in place of those that follow from the base. They are
    /// floats, `[width / 2]`. Models that are stretched to longer contexts have frequencies of their own.
    pub fn frequencies(self, frequencies: Var<'g>) -> Self {
        Self { frequencies: Some(frequencies), ..self }
    }

    /// Pairs feature `2i` with `2i + 1` instead, as GPT-J does.
    pub fn interleaved(self) -> Self {
        Self { is_interleaved: true, ..self }
    }

    /// Sets the position of each step, in integers or floats: `[seqs/steps]` for ragged sequences, and `[batch, steps]`
    /// or `[steps]` for dense ones. With positions `[n]`, the input may also be single steps, `[n, heads, width]`.
    pub fn positions(self, positions: Var<'g>) -> Self {
        Self { positions: Some(positions), ..self }
    }

    /// Turns `[seqs/steps, heads, width]` or `[batch, steps, heads, width]`, and keeps the type. The width must be
    /// fixed and even.
    #[track_caller]
    pub fn apply(&self, x: Var<'g>) -> Var<'g> {
        x.compose(NAME, &[self.positions.as_slice(), self.frequencies.as_slice()].concat(), |ty| {
            let (width, base) = (features(ty)?, self.base);
            let has_heads = matches!(ty.rank(), 3 | 4);
            ensure!(has_heads, Type, "expected `[seqs/steps, heads, width]` or `[batch, steps, heads, width]`");
            ensure!(width % 2 == 0, Type, "cannot make pairs of a width of {width}");
            ensure!(base > 0.0 && base.is_finite(), Type, "the base must be finite and above 0, not {base}");

            let wide = ty.dtype().widened();
            let frequencies = self.frequencies.unwrap_or_else(|| {
                let pairs = x.guard().source(Iota { size: (width / 2).into(), restarts: false }).cast(DType::F64);
                (pairs * (-2.0 * base.ln() / width.max(1) as f64)).exp()
            });
            let fits = frequencies.ty().require_float()?.fixed_shape().is_some_and(|shape| shape[..] == [width / 2]);
            ensure!(fits, Type, "needs one frequency for each of the {} pairs", width / 2);
            let frequencies = frequencies.cast(wide);
            let angles = self.positions_of(x, ty)?.cast(wide).unsqueeze(-1).unsqueeze(-1) * frequencies;
            Ok(rotate_pairs(x.cast(wide), angles.cos(), angles.sin(), self.is_interleaved)?.cast(ty.dtype()))
        })
    }

    /// The positions, in a shape that broadcasts to the axes of `x` before its heads.
    fn positions_of(&self, x: Var<'g>, ty: &Type) -> Result<Var<'g>> {
        let steps = &ty.shape()[..ty.rank() - 2];
        let Some(positions) = self.positions else {
            return match steps {
                [rows] if rows.is_ragged() => Ok(x.sequence_positions()),
                [_] => Err(error!(Type, "the rows are not grouped into sequences, so they have no positions")
                    .hint("give them with `positions`, or add an axis of heads to `[batch, steps, width]`")),
                _ => Ok(x.indices_along(1)),
            };
        };
        let given = positions.ty();
        let is_real = given.dtype().is_integer() || given.dtype().is_float();
        ensure!(is_real, Type, "the positions must be integers or floats, not {}", given.dtype());
        let shape = match (steps, given.shape()) {
            ([_, steps], [_]) => vec![steps.clone()],
            ([_, steps], [batch, _]) if batch.is_one() => vec![Dim::ONE, steps.clone()],
            _ => steps.to_vec(),
        };
        let is_per_sequence = given.shape().first().is_some_and(|rows| rows.is_nested_with(&shape[0]));
        ensure!(given.may_have_shape(&shape) && !is_per_sequence, Type, "needs one position for each of {steps:?}");
        Ok(positions.conform(&shape, NAME))
    }
}

/// Turns the pairs of the last axis by angles, whose cosines and sines broadcast to half of that axis.
pub(crate) fn rotate_pairs<'g>(x: Var<'g>, cos: Var<'g>, sin: Var<'g>, is_interleaved: bool) -> Result<Var<'g>> {
    let ty = x.ty();
    let last = ty.axis(-1)?;
    let half = ty.shape()[last].quotient(2);
    let leading = &ty.shape()[..last];
    let (axis, pairs) = if is_interleaved { (-1, [half, 2.into()]) } else { (-2, [2.into(), half]) };
    let [a, b] = x.reshaped(&[leading, &pairs].concat()).split(axis).map(|part| part.squeeze(axis));
    Ok(x.guard().stack(axis, [cos * a - sin * b, sin * a + cos * b]).flatten(-2))
}
