//! Averaging the state of models that have trained apart.

use crate::error::{Result, ensure};
use crate::exec::scope::Scope;
use crate::tensor::{DType, Tensor};

/// Checks the weights of an average, and scales them to a sum of one.
pub(super) fn normalized(weights: Vec<f64>) -> Result<Vec<f64>> {
    for weight in &weights {
        ensure!(weight.is_finite() && *weight >= 0.0, Config, "a share of an average cannot be {weight}");
    }
    let greatest = weights.iter().copied().fold(0.0, f64::max);
    ensure!(greatest > 0.0, Config, "an average needs a part with a share above zero");
    // Dividing by the greatest first keeps the sum from overflowing.
    let total: f64 = weights.iter().map(|weight| weight / greatest).sum();
    Ok(weights.iter().map(|weight| weight / greatest / total).collect())
}

impl Scope {
    /// The weighted mean of scopes that have the same names and types. Values that are not floats, such as
    /// counters, are those of the first.
    ///
    /// ```
    /// # use rillgraph::{Scope, Tensor};
    /// let [a, b] = [1f32, 5.0].map(|w| Scope::from_iter([("w", Tensor::scalar(w))]));
    /// assert_eq!(Scope::average([(&a, 3.0), (&b, 1.0)])?.get("w")?.item::<f32>()?, 2.0);
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    pub fn average<'a>(parts: impl IntoIterator<Item = (&'a Scope, f64)>) -> Result<Scope> {
        let (scopes, weights): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        let shares = normalized(weights)?;
        let first = scopes[0];
        for (index, scope) in scopes.iter().enumerate() {
            for (name, _) in first.iter().chain(scope.iter()) {
                let [own, first] = [*scope, first].map(|it| it.find(name).map_or("missing".into(), Tensor::describe));
                ensure!(own == first, State, "`{name}` is {own} in part {index} of the average, but {first} in part 0");
            }
        }
        let mean = |name: &str, first: &Tensor| {
            let mut totals = vec![0.0; first.shape().iter().product()];
            for (scope, share) in scopes.iter().zip(&shares).filter(|(_, share)| **share > 0.0) {
                let terms = scope.get(name)?.cast(DType::F64)?;
                totals.iter_mut().zip(terms.as_slice::<f64>()?).for_each(|(total, term)| *total += share * term);
            }
            Ok(Tensor::new(first.shape(), totals)?.cast(first.dtype())?.with_levels(first.offsets().to_vec()))
        };
        let value = |name, first: &Tensor| if first.dtype().is_float() { mean(name, first) } else { Ok(first.clone()) };
        first.iter().map(|(name, first)| Ok((name, value(name, first)?))).collect()
    }
}
