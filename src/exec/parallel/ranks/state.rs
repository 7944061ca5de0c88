//! Making the state of all ranks the same.

use super::collectives::TRANSPORT_DTYPES;
use super::rendezvous::{Purpose, Ranks};
use super::wire::{decode, digest, encode, numbers, text};
use crate::erased::{IteratorExt, SliceExt};
use crate::error::{Result, ensure};
use crate::exec::parallel::average::normalized;
use crate::exec::scope::Scope;
use crate::tensor::{DType, Tensor};

impl Ranks {
    /// Gives each rank the scope of rank 0.
    pub(crate) fn broadcast(&self, scope: &mut Scope) -> Result<()> {
        let is_first = self.rank() == 0;
        let named = scope.iter().filter(|_| is_first).flat_map(|(name, tensor)| [text(name), tensor.clone()]);
        let mut bytes = encode(0, &Vec::from_iter(named));
        let len: u64 = self.rendezvous(Purpose::Broadcast, &[numbers(&[bytes.len() as u64])])?[0][0].item()?;
        bytes.resize(len as usize, 0);
        self.transport.broadcast(&mut bytes);
        if is_first {
            self.count_sent(&bytes);
        } else {
            let named = decode(&bytes)?.tensors;
            let pairs = named.as_chunks().0.iter();
            *scope =
                pairs.map(|[name, tensor]| (String::from_utf8_lossy(name.as_bytes()), tensor.clone())).collect_dyn();
        }
        Ok(())
    }

    /// Like [`Scope::average`], with a scope and a weight from each rank.
    pub(crate) fn average(&self, scope: &mut Scope, weight: f64) -> Result<()> {
        let mut named: Vec<_> = scope.iter().collect_dyn();
        named.sort_dyn_by_key(|&(name, _)| name);
        let types = digest(Vec::from_iter(named.iter().map(|(name, it)| (name, it.dtype(), it.shape()))));
        let (floats, others): (Vec<_>, Vec<_>) = named.into_iter().partition(|(_, it)| it.dtype().is_float());
        // Values that are not floats are not averaged. All ranks take those of rank 0.
        let of_first = others.iter().filter(|_| self.rank() == 0).map(|&(_, tensor)| tensor.clone());
        let own = Vec::from_iter([Tensor::scalar(weight), numbers(&[types])].into_iter().chain(of_first));
        let each = self.rendezvous(Purpose::Average, &own)?;
        let odd = each.iter().position(|own| own[1] != each[0][1]);
        ensure!(odd.is_none(), State, "rank {} has other names or types to average than rank 0", odd.unwrap_or(0));
        let share = normalized(each.iter().map(|own| own[0].item()).collect_dyn::<Result<_>>()?)?[self.rank()];

        let mut terms = floats.iter().map(|(_, tensor)| scaled(tensor, share)).collect_dyn::<Result<Vec<_>>>()?;
        self.sum_in_buckets(terms.iter_mut().collect_dyn(), &|_| true);
        let means = floats.iter().zip(terms).map(|(&(name, own), mean)| Ok((name, mean.cast(own.dtype())?)));
        let others = others.iter().zip(&each[0][2..]).map(|(&(name, _), first)| Ok((name, first.clone())));
        let averaged = means.chain(others).collect_dyn::<Result<Scope>>()?;
        scope.set_all(&averaged);
        Ok(())
    }
}

/// One rank's term of an average, in a dtype that the transport can sum. A share of zero gives zeros, even for an
/// infinite element.
fn scaled(tensor: &Tensor, share: f64) -> Result<Tensor> {
    let mut term = tensor.cast(if TRANSPORT_DTYPES.contains(&tensor.dtype()) { tensor.dtype() } else { DType::F32 })?;
    match (term.dtype(), term.bytes_mut()) {
        (_, bytes) if share == 0.0 => bytes.fill(0),
        (DType::F32, bytes) => bytemuck::cast_slice_mut(bytes).iter_mut().for_each(|x: &mut f32| *x *= share as f32),
        (_, bytes) => bytemuck::cast_slice_mut(bytes).iter_mut().for_each(|x: &mut f64| *x *= share),
    }
    Ok(term)
}
