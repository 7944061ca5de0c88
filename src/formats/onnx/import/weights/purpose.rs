//! What a stored tensor can be for.

/// What one use says about a tensor. Exporters store equal tensors once, so uses can disagree, and then the one that is
/// listed first counts: those that training would break, then weights, then the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    /// A variance, or a mean that an op takes as such.
    Statistic,
    QuantisationScale,
    /// The cosines or sines that an op takes as such.
    RotaryTable,
    /// What the frames of a signal are multiplied by before their Fourier transform.
    Window,
    /// The ones and zeros that an exporter gives an op for a gain and a bias that the model does not have.
    Placeholder,
    /// A gain, bias or slope according to an op's specification.
    StatedWeight,
    /// One element that is no weight of a layer.
    Scalar,
    /// Data is compared with it.
    Bound,
    Weight,
    InputNormalisation,
    /// It is subtracted before a scaling, or is that scale.
    Standardisation,
    Mask,
    Epsilon,
    Sinusoid,
    ZeroState,
    /// A quantised weight, which has no gradient.
    IntegerWeight,
}

impl Purpose {
    pub(super) fn is_weight(self) -> bool {
        matches!(self, Purpose::StatedWeight | Purpose::Weight)
    }

    /// Whether an op needs the value as it is, even where an equal tensor is a weight.
    pub(super) fn must_stay_fixed(self) -> bool {
        matches!(self, Purpose::Statistic | Purpose::Placeholder)
    }

    /// What users are told that such tensors are.
    pub(super) fn text(self) -> &'static str {
        match self {
            Purpose::Statistic | Purpose::Standardisation => "running statistics",
            Purpose::QuantisationScale => "quantisation scales",
            Purpose::Placeholder => "stand-ins for the gain and bias of a group norm",
            Purpose::StatedWeight | Purpose::Weight => "weights",
            Purpose::Scalar | Purpose::Epsilon => "scalars, such as epsilons and fixed scales",
            Purpose::Bound => "bounds and thresholds",
            Purpose::InputNormalisation => "constants that normalise an input",
            Purpose::Mask => "masks",
            Purpose::Sinusoid | Purpose::RotaryTable => "sines and cosines of positions, or their frequencies",
            Purpose::Window => "windows of Fourier transforms",
            Purpose::ZeroState => "initial states of zeros",
            Purpose::IntegerWeight => "quantised weights, which are stored as integers",
        }
    }
}
