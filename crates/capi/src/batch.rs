//! Feeds from flat buffers of floats.

use anyhow::{Result, bail, ensure};
use rillgraph::{DType, Tensor, Type};

pub(crate) struct Batch<'a> {
    pub(crate) size: usize,
    pub(crate) inputs: &'a [f32],
    pub(crate) labels: &'a [f32],
}

impl Batch<'_> {
    pub(crate) fn feeds<'i>(&self, inputs: &'i [(String, Type)]) -> Result<Vec<(&'i str, Tensor)>> {
        ensure!(self.size > 0, "the batch is empty");
        ensure!(inputs.len() <= 2, "the loss needs {} inputs; feed them with rg_network_run", inputs.len());
        ensure!(inputs.len() == 2 || self.labels.is_empty(), "the loss takes no labels");
        inputs
            .iter()
            .zip([self.inputs, self.labels])
            .map(|((name, ty), data)| Ok((&**name, self.tensor(name, ty, data)?)))
            .collect()
    }

    /// The feed for one input. Besides the batch axis, one axis may be symbolic, and its size follows from the length.
    fn tensor(&self, name: &str, ty: &Type, data: &[f32]) -> Result<Tensor> {
        let inner = ty.shape().iter().skip(1).map(|size| size.fixed());
        let fixed = inner.clone().flatten().fold(self.size, usize::saturating_mul);
        let open = match inner.clone().filter(Option::is_none).count() {
            0 => 1,
            1 => data.len() / fixed.max(1),
            _ => bail!("the sizes of `{name}`, {ty}, do not follow from its length; feed it with rg_network_run"),
        };
        let len = data.len();
        let size = self.size;
        ensure!(
            fixed.checked_mul(open) == Some(len),
            "{len} floats are no batch of {size} for `{name}`, which is {ty}"
        );
        let shape = Vec::from_iter([self.size].into_iter().chain(inner.map(|size| size.unwrap_or(open))));
        let floats = Tensor::new(shape, data)?;
        if ty.dtype() == DType::F32 {
            return Ok(floats);
        }
        let tensor = floats.cast(ty.dtype())?;
        let again = tensor.cast(DType::F32)?;
        match data.iter().zip(again.as_slice::<f32>()?).find(|(given, kept)| given != kept) {
            Some((given, _)) if !ty.dtype().is_float() => bail!("`{name}` is {ty}, and cannot hold {given}"),
            _ => Ok(tensor),
        }
    }
}
