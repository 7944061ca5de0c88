//! Weights as plain structs, for callers to move and average.

use std::ffi::{CString, c_char};

use anyhow::{Context, Result, ensure};
use rillgraph::{Scope, Tensor};

use crate::network::{RgNetwork, locked};
use crate::pointers::{Buffer, free, give, item, items, text};
use crate::status::{RgStatus, c_string, guarded};

/// A parameter, or other state of a model such as a running mean.
#[repr(C)]
pub struct RgWeight {
    /// UTF-8.
    pub name: *const c_char,
    /// The number of axes.
    pub rank: usize,
    /// The size of each.
    pub shape: *const usize,
    /// As many floats as the product of the sizes, in row-major order.
    pub data: *mut f32,
}

/// All weights of a network, ordered by the bytes of their names. Functions also take lists in your own memory.
#[repr(C)]
pub struct RgWeights {
    /// How many there are.
    pub count: usize,
    /// In a list of rg_weights_new, they last as long as that.
    pub weights: *mut RgWeight,
}

/// A pointer to this is one to its first field.
#[repr(C)]
struct OwnedWeights {
    list: RgWeights,
    _weights: Vec<RgWeight>,
    _kept: Vec<(CString, Vec<usize>, Vec<f32>)>,
}

/// A caller's list, whose pointers have been checked.
struct List<'a> {
    layout: Vec<(&'a str, &'a [usize])>,
    data: Vec<(*mut f32, usize)>,
}

impl List<'_> {
    /// All its pointers must stay valid.
    unsafe fn new(name: &str, list: *const RgWeights) -> Result<Self> {
        // SAFETY: the caller vouches for them.
        unsafe {
            let list = item(name, list)?;
            let mut checked = Self { layout: Vec::new(), data: Vec::new() };
            for weight in items("weights", list.weights, list.count)? {
                let name = text("name", weight.name)?;
                let shape = items("shape", weight.shape, weight.rank)?;
                let len = shape.iter().copied().fold(1, usize::saturating_mul);
                Buffer::new("data", weight.data, len).with_context(|| format!("the weight `{name}`"))?;
                checked.layout.push((name, shape));
                checked.data.push((weight.data, len));
            }
            Ok(checked)
        }
    }

    fn require_like(&self, layout: &[(&str, &[usize])], whose: &str) -> Result<()> {
        let (own, wanted) = (self.layout.len(), layout.len());
        ensure!(own == wanted, "the list has {own} weights, but {whose} has {wanted}");
        for (index, (own, wanted)) in self.layout.iter().zip(layout).enumerate() {
            let describe = |(name, shape): &(&str, &[usize])| format!("`{name}` {shape:?}");
            ensure!(own == wanted, "weight {index} is {}, but {whose} has {}", describe(own), describe(wanted));
        }
        Ok(())
    }

    fn read(&self) -> Result<Scope> {
        let weight = |(&(name, shape), &(data, len)): (&(_, &[usize]), &(*mut f32, _))| {
            // SAFETY: the caller of `new` has vouched for the data.
            Ok((name, Tensor::new(shape, unsafe { items("data", data, len) }?)?))
        };
        let scope = self.layout.iter().zip(&self.data).map(weight).collect::<Result<Scope>>()?;
        ensure!(scope.iter().len() == self.layout.len(), "the list has a name twice");
        Ok(scope)
    }

    /// Copies `scope` into the list. It must have the names and shapes of the list, and be of f32.
    fn write(&self, scope: &Scope) -> Result<()> {
        for (&(data, len), (_, tensor)) in self.data.iter().zip(scope.iter()) {
            // SAFETY: the caller of `new` has vouched for the data, and `read` keeps no reference to it.
            unsafe { Buffer::new("data", data, len) }?.fill(tensor.as_slice::<f32>()?.iter().copied());
        }
        Ok(())
    }
}

/// Makes a list of zeros with the names and shapes of a network's weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_weights_new(network: *const RgNetwork, out: *mut *mut RgWeights) -> RgStatus {
    let make = |layout: Vec<(&str, &[usize])>| {
        let zeros = |(name, shape): (_, &[usize])| (c_string(name), shape.to_vec(), vec![0.0; shape.iter().product()]);
        let mut kept = Vec::from_iter(layout.into_iter().map(zeros));
        let mut weights = Vec::from_iter(kept.iter_mut().map(|(name, shape, data)| RgWeight {
            name: name.as_ptr(),
            rank: shape.len(),
            shape: shape.as_ptr(),
            data: data.as_mut_ptr(),
        }));
        let list = RgWeights { count: weights.len(), weights: weights.as_mut_ptr() };
        Box::into_raw(Box::new(OwnedWeights { list, _weights: weights, _kept: kept })).cast()
    };
    // SAFETY: the header's contract.
    guarded(|| unsafe { give(out, || Ok(make(locked(network)?.layout()))) })
}

/// Frees a list of rg_weights_new, with all that it pointed to then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_weights_free(weights: *mut RgWeights) {
    // SAFETY: it came of `rg_weights_new`, by the header's contract.
    unsafe { free(weights.cast::<OwnedWeights>()) }
}

/// Copies a network's weights into a list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_network_get_weights(network: *const RgNetwork, weights: *mut RgWeights) -> RgStatus {
    guarded(|| {
        // SAFETY: the header's contract.
        let (list, network) = unsafe { (List::new("weights", weights)?, locked(network)?) };
        list.require_like(&network.layout(), "the network")?;
        list.write(&network.weights()?)
    })
}

/// Copies a list into a network. The state of its optimizer stays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_network_set_weights(network: *mut RgNetwork, weights: *const RgWeights) -> RgStatus {
    guarded(|| {
        // SAFETY: the header's contract.
        let (list, mut network) = unsafe { (List::new("weights", weights)?, locked(network)?) };
        list.require_like(&network.layout(), "the network")?;
        network.set_weights(&list.read()?)
    })
}

/// Sets `target`, which may be one of them, to the mean of `count` lists. Each counts as much as its number in
/// `shares`, which need not sum to 1. With null, all count alike.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_weights_average(
    target: *mut RgWeights,
    sources: *const *mut RgWeights,
    shares: *const f64,
    count: usize,
) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe {
        let target = List::new("target", target)?;
        let sources = items("sources", sources, count)?;
        let shares = if shares.is_null() { vec![1.0; count] } else { items("shares", shares, count)?.to_vec() };
        let read = |&source: &*mut RgWeights| {
            let list = List::new("it", source)?;
            list.require_like(&target.layout, "the target").and_then(|()| list.read())
        };
        let scopes = sources.iter().enumerate().map(|(index, it)| read(it).with_context(|| format!("source {index}")));
        target.write(&Scope::average(scopes.collect::<Result<Vec<_>>>()?.iter().zip(shares))?)
    })
}
