//! Making, training and running networks.

use std::ffi::{CString, c_char};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Result, bail, ensure};
use rillgraph::formats::Model;
use rillgraph::precision::Conversion;
use rillgraph_recipe::{Loss, from_bytes, load, writer};

use crate::batch::Batch;
use crate::model::{Network, Training, mnist};
use crate::pointers::{self, Buffer, free, give, item, items, optional_text, text};
use crate::status::{RgStatus, c_string, guarded};
use crate::tensors::{RgTensor, RgTensors, read_feeds};

/// A model with its weights, and with any loss and optimizer.
pub struct RgNetwork(Mutex<Network>);

/// How a network is trained. It keeps these members; any further options will be functions.
#[repr(C)]
pub struct RgTraining {
    /// A value of the model, whose mean is taken, or "cross-entropy", "binary-cross-entropy", "mse" or "huber".
    /// Those compare an output with the new input "label", and the first two take logits. The loss can be
    /// fetched as "loss" unless the model has that name.
    pub loss: *const c_char,
    /// The value that a standard loss is attached to, or null for the model's only output.
    pub output: *const c_char,
    /// "sgd", "momentum", "adam", "adamw", "rmsprop" or "adagrad". With null, there are only gradients.
    pub optimizer: *const c_char,
    /// That of the optimizer, above zero.
    pub learning_rate: f64,
}

/// What a run does to a network.
#[repr(C)]
#[allow(non_camel_case_types, reason = "these are their names in C")]
pub enum RgMode {
    /// Nothing. There is no dropout, and batch norm uses its running statistics.
    RG_EVALUATE = 0,
    /// It takes a step of the optimizer.
    RG_TRAIN = 1,
}

pub(crate) unsafe fn locked<'a>(network: *const RgNetwork) -> Result<MutexGuard<'a, Network>> {
    // SAFETY: the caller vouches for the pointer.
    Ok(unsafe { item("network", network) }?.0.lock().expect("an earlier call has broken the network"))
}

unsafe fn training<'a>(given: *const RgTraining) -> Result<Option<Training<'a>>> {
    if given.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller vouches for the struct and its texts.
    unsafe {
        let &RgTraining { loss, output, optimizer, learning_rate } = item("training", given)?;
        let loss = Loss {
            name: text("loss", loss)?,
            output: optional_text("output", output)?,
            class_axis: None,
            target: "label",
        };
        let optimizer = optional_text("optimizer", optimizer)?.map(|name| (name, learning_rate));
        ensure!(
            optimizer.is_none() || learning_rate > 0.0,
            "`learning_rate` is {learning_rate}, but must be above zero"
        );
        Ok(Some(Training { loss, optimizer }))
    }
}

fn boxed(model: &Model, training: Option<Training<'_>>) -> Result<*mut RgNetwork> {
    Ok(Box::into_raw(Box::new(RgNetwork(Mutex::new(Network::new(model, training)?)))))
}

/// Makes a network of a .rill, .onnx or .pt2 file, without any optimizer that the file has. With a null
/// `training` it can only run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_network_load(
    path: *const c_char,
    training: *const RgTraining,
    out: *mut *mut RgNetwork,
) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe { give(out, || boxed(&load(pointers::path("path", path)?)?, self::training(training)?)) })
}

/// Like rg_network_load, from the contents of a file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_network_from_bytes(
    bytes: *const u8,
    len: usize,
    training: *const RgTraining,
    out: *mut *mut RgNetwork,
) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe { give(out, || boxed(&from_bytes(items("bytes", bytes, len)?)?, self::training(training)?)) })
}

/// Makes a classifier from "images", f32[batch, 784], over 256 hidden units to 10 "logits". Its first weights
/// follow from `seed`. A null `training` is cross-entropy and Adam at a rate of 0.001.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_network_mnist(
    seed: u64,
    training: *const RgTraining,
    out: *mut *mut RgNetwork,
) -> RgStatus {
    let loss = Loss { name: "cross-entropy", output: None, class_axis: None, target: "label" };
    let usual = Training { loss, optimizer: Some(("adam", 1e-3)) };
    // SAFETY: the header's contract.
    guarded(|| unsafe { give(out, || boxed(&mnist(seed)?, self::training(training)?.or(Some(usual)))) })
}

/// Frees a network, and ends its threads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_network_free(network: *mut RgNetwork) {
    // SAFETY: the header's contract.
    unsafe { free(network) }
}

/// Lets it use at most this many threads, from 1 to 1,024, the caller's among them. By default it uses all
/// cores. The results are the same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_network_set_threads(network: *mut RgNetwork, threads: usize) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe { locked(network) }?.set_threads(threads))
}

/// Has its matmuls, convolutions and lookups use "bf16", "int8" or "int4", but for the weights that match one of the
/// `keep_count` patterns of `keep_f32`. "f32" changes nothing, and no precision can be taken back. A network with a loss
/// keeps all weights in f32 for "bf16", and otherwise those that are trainable. Quantised weights are no longer among
/// those of rg_network_get_weights.
///
/// Unless `summary` is null, it gets a new string that lists the weights that are left as they were.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_network_set_precision(
    network: *mut RgNetwork,
    precision: *const c_char,
    keep_f32: *const *const c_char,
    keep_count: usize,
    summary: *mut *mut c_char,
) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe {
        let narrow = || {
            let mut conversion = Conversion::new(text("precision", precision)?.parse()?);
            for &pattern in items("keep_f32", keep_f32, keep_count)? {
                conversion = conversion.keep_f32(text("a pattern", pattern)?);
            }
            locked(network)?.narrow(conversion)
        };
        if summary.is_null() {
            narrow().map(drop)
        } else {
            give(summary, || Ok(c_string(&narrow()?.to_string()).into_raw()))
        }
    })
}

/// Takes a step on `batch` items, and gives the loss before it unless `loss` is null.
///
/// The two buffers are the dense inputs of the loss, in their order, and their lengths count floats. Where an
/// input has integers, as the classes of cross-entropy are, the floats must be whole. A loss that is not finite
/// is no error, but has probably spoilt the weights, so check it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_network_train(
    network: *mut RgNetwork,
    batch: usize,
    inputs: *const f32,
    inputs_len: usize,
    labels: *const f32,
    labels_len: usize,
    loss: *mut f32,
) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe {
        let loss = Buffer::optional("loss", loss)?;
        let inputs = items("inputs", inputs, inputs_len)?;
        let labels = items("labels", labels, labels_len)?;
        locked(network)?.measure(true, &Batch { size: batch, inputs, labels }).map(|metrics| loss.fill(metrics))
    })
}

/// Gives the loss and the share of right answers for a batch as in rg_network_train, and changes nothing.
/// Either may be null. Other losses than cross-entropies have the model's value "accuracy", or else NaN.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_network_evaluate(
    network: *mut RgNetwork,
    batch: usize,
    inputs: *const f32,
    inputs_len: usize,
    labels: *const f32,
    labels_len: usize,
    loss: *mut f32,
    accuracy: *mut f32,
) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe {
        let places = [Buffer::optional("loss", loss)?, Buffer::optional("accuracy", accuracy)?];
        let inputs = items("inputs", inputs, inputs_len)?;
        let labels = items("labels", labels, labels_len)?;
        let metrics = locked(network)?.measure(false, &Batch { size: batch, inputs, labels })?;
        places.iter().zip(metrics).for_each(|(place, metric)| place.fill([metric]));
        Ok(())
    })
}

/// Computes values by name from named feeds. `mode` is an RgMode. With a loss, the gradient of a parameter
/// "W" is "W@GRAD". The results are in the order of `fetches`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_network_run(
    network: *mut RgNetwork,
    mode: u32,
    feeds: *const RgTensor,
    feed_count: usize,
    fetches: *const *const c_char,
    fetch_count: usize,
    out: *mut *mut RgTensors,
) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe {
        give(out, || {
            let trains = mode == RgMode::RG_TRAIN as u32;
            if !trains && mode != RgMode::RG_EVALUATE as u32 {
                bail!("{mode} is no RgMode");
            }
            let feeds = read_feeds(feeds, feed_count)?;
            let names = items("fetches", fetches, fetch_count)?.iter().map(|&name| text("a fetch", name));
            let names = names.collect::<Result<Vec<_>>>()?;
            let results = locked(network)?.run(trains, &feeds, names.iter().map(|&name| name.into()).collect())?;
            Ok(RgTensors::boxed(names.into_iter().zip(results)))
        })
    })
}

/// Writes the model with its present weights, as a .rill or .onnx file or as PyTorch source in a .py file. The
/// loss and optimizer that were added are left out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_network_save(network: *const RgNetwork, path: *const c_char) -> RgStatus {
    guarded(|| {
        // SAFETY: the header's contract.
        let (path, model) = unsafe { (pointers::path("path", path)?, locked(network)?.model()) };
        Ok(writer(path)?(path, &model)?)
    })
}

/// Prints the program, with its loss and optimizer, to a new string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_network_print(network: *const RgNetwork, out: *mut *mut c_char) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe { give(out, || Ok(c_string(&locked(network)?.program().to_string()).into_raw())) })
}

/// Frees a string of rg_network_print or rg_network_set_precision, whose length must be as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_string_free(string: *mut c_char) {
    if !string.is_null() {
        // SAFETY: it came of `CString::into_raw`, by the header's contract.
        drop(unsafe { CString::from_raw(string) });
    }
}
