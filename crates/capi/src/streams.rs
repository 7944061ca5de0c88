//! Running a causal model a few steps at a time.

use std::collections::HashMap;
use std::ffi::c_char;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use anyhow::{Context, Result, bail};
use rillgraph::{Steps, Stream, Streamer};

use crate::network::{RgNetwork, locked};
use crate::pointers::{Buffer, free, give, item, items, text};
use crate::status::{RgStatus, guarded};
use crate::tensors::{RgTensor, RgTensors, read_dtype, read_feeds};

/// The step-by-step form of a causal model, with its open streams.
pub struct RgStreamer {
    streamer: Streamer,
    outputs: Vec<String>,
    streams: Mutex<HashMap<RgStream, Arc<Mutex<Stream>>>>,
}

/// One open sequence of a streamer. No number is given out twice, and none is 0.
pub type RgStream = u64;

/// The options of a streamer, where 0 is always the default. It keeps these members.
#[repr(C)]
#[derive(Default)]
pub struct RgStreaming {
    /// The most threads that a run uses, which is all cores by default.
    pub threads: usize,
    /// The most bytes that all its streams may hold.
    pub cache_limit: usize,
    /// The most steps that a stream may have. A model with a table of positions has a limit by itself.
    pub max_length: usize,
    /// The most bytes that one run may need for its results and intermediate values.
    pub memory_limit: usize,
    /// The RgDtype of cached keys and values: RG_F32 or RG_F16.
    pub cache_dtype: u32,
}

/// Which of a run's new steps to compute the outputs for.
#[repr(C)]
#[allow(non_camel_case_types, reason = "these are their names in C")]
pub enum RgSteps {
    /// All of them. Each result is ragged, with the lengths of the feeds.
    RG_ALL_STEPS = 0,
    /// The last of each stream, which must have one. Each result has a row for each stream.
    RG_LAST_STEP = 1,
}

impl RgStreamer {
    fn table(&self) -> MutexGuard<'_, HashMap<RgStream, Arc<Mutex<Stream>>>> {
        self.streams.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps a new stream, and writes its number to `out`.
    fn add(&self, out: Buffer<RgStream>, stream: Stream) {
        static NEXT: AtomicU64 = AtomicU64::new(1);

        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        self.table().insert(number, Arc::new(Mutex::new(stream)));
        out.fill([number]);
    }

    fn find(&self, number: RgStream) -> Result<Arc<Mutex<Stream>>> {
        self.table()
            .get(&number)
            .cloned()
            .with_context(|| format!("stream {number} is closed, or is not of this streamer"))
    }

    /// Lends `action` one stream, once no other call uses it.
    fn with_stream<T>(&self, number: RgStream, action: impl FnOnce(&mut Stream) -> rillgraph::Result<T>) -> Result<T> {
        Ok(action(&mut self.find(number)?.lock().expect("an earlier call has broken the stream"))?)
    }
}

/// Derives the step-by-step form of some outputs of a network, with the weights that this has now. Each output must have a row
/// for each step of a ragged input, and depend on no later step. `options` may be null. The network may then be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_streamer_new(
    network: *const RgNetwork,
    outputs: *const *const c_char,
    output_count: usize,
    options: *const RgStreaming,
    out: *mut *mut RgStreamer,
) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe {
        give(out, || {
            let outputs =
                items("outputs", outputs, output_count)?.iter().map(|&name| Ok(text("an output", name)?.into()));
            let outputs = outputs.collect::<Result<Vec<String>>>()?;
            let options = if options.is_null() { &RgStreaming::default() } else { item("options", options)? };
            let model = locked(network)?.model();
            let streamer = configured(Streamer::new(&model.program, &model.scope, &outputs)?, options)?;
            Ok(Box::into_raw(Box::new(RgStreamer { streamer, outputs, streams: Mutex::default() })))
        })
    })
}

fn configured(mut streamer: Streamer, options: &RgStreaming) -> Result<Streamer> {
    if options.threads > 0 {
        streamer = streamer.with_threads(options.threads);
    }
    if options.cache_limit > 0 {
        streamer = streamer.with_cache_limit(options.cache_limit);
    }
    if options.max_length > 0 {
        streamer = streamer.with_max_length(options.max_length);
    }
    if options.memory_limit > 0 {
        streamer = streamer.with_memory_limit(options.memory_limit);
    }
    Ok(streamer.with_cache_dtype(read_dtype(options.cache_dtype)?)?)
}

/// Frees a streamer, and closes its streams.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_streamer_free(streamer: *mut RgStreamer) {
    // SAFETY: the header's contract.
    unsafe { free(streamer) }
}

/// Opens a sequence that has had no steps. `feeds` are the inputs that are given once, such as an encoder's source, each as a
/// batch of one sequence.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_stream_open(
    streamer: *mut RgStreamer,
    feeds: *const RgTensor,
    feed_count: usize,
    out: *mut RgStream,
) -> RgStatus {
    guarded(|| {
        // SAFETY: the header's contract.
        let (streamer, feeds, out) =
            unsafe { (item("streamer", streamer)?, read_feeds(feeds, feed_count)?, Buffer::new("out", out, 1)?) };
        streamer.add(out, streamer.streamer.open(feeds.iter().map(|(name, tensor)| (*name, tensor)))?);
        Ok(())
    })
}

/// Gives each of `stream_count` streams its new steps, and computes the streamer's outputs. Each ragged feed has one sequence
/// for each stream, in their order. `steps` is an RgSteps. Runs on different streams may overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_streamer_run(
    streamer: *mut RgStreamer,
    streams: *const RgStream,
    stream_count: usize,
    feeds: *const RgTensor,
    feed_count: usize,
    steps: u32,
    out: *mut *mut RgTensors,
) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe {
        give(out, || {
            let steps = match steps {
                _ if steps == RgSteps::RG_ALL_STEPS as u32 => Steps::All,
                _ if steps == RgSteps::RG_LAST_STEP as u32 => Steps::Last,
                _ => bail!("{steps} is no RgSteps"),
            };
            let own = item("streamer", streamer)?;
            let numbers = items("streams", streams, stream_count)?;
            let feeds = read_feeds(feeds, feed_count)?;
            let shared = numbers.iter().map(|&number| own.find(number)).collect::<Result<Vec<_>>>()?;
            let mut guards = numbers.iter().zip(&shared).map(lock_at_once).collect::<Result<Vec<_>>>()?;
            let mut streams = Vec::from_iter(guards.iter_mut().map(|guard| &mut **guard));
            let results = own.streamer.run(&mut streams, feeds.iter().map(|(name, tensor)| (*name, tensor)), steps)?;
            Ok(RgTensors::boxed(own.outputs.iter().map(String::as_str).zip(results)))
        })
    })
}

/// Waiting for several streams could deadlock, so a run refuses one that is in use.
fn lock_at_once<'a>((number, stream): (&RgStream, &'a Arc<Mutex<Stream>>)) -> Result<MutexGuard<'a, Stream>> {
    match stream.try_lock() {
        Ok(guard) => Ok(guard),
        Err(TryLockError::WouldBlock) => bail!("stream {number} is listed twice, or another call is using it"),
        Err(TryLockError::Poisoned(_)) => panic!("an earlier call has broken the stream"),
    }
}

/// Opens a stream with the same steps as another, which goes on independently. The two share their cached keys and values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_stream_fork(streamer: *mut RgStreamer, stream: RgStream, out: *mut RgStream) -> RgStatus {
    guarded(|| {
        // SAFETY: the header's contract.
        let (streamer, out) = unsafe { (item("streamer", streamer)?, Buffer::new("out", out, 1)?) };
        streamer.add(out, streamer.with_stream(stream, |stream| stream.fork())?);
        Ok(())
    })
}

/// Forgets all but the first `length` steps. A model with a recurrent cell or a convolution cannot, and one with a sliding
/// window may only be able to undo its latest run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_stream_rewind(streamer: *mut RgStreamer, stream: RgStream, length: usize) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe { item("streamer", streamer) }?.with_stream(stream, |stream| stream.rewind(length)))
}

/// Gives the number of steps that a stream has had.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_stream_length(
    streamer: *const RgStreamer,
    stream: RgStream,
    length: *mut usize,
) -> RgStatus {
    guarded(|| {
        // SAFETY: the header's contract.
        let (streamer, length) = unsafe { (item("streamer", streamer)?, Buffer::new("length", length, 1)?) };
        length.fill([streamer.with_stream(stream, |stream| Ok(stream.len()))?]);
        Ok(())
    })
}

/// Frees a stream's memory. Any later use of its number is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_stream_close(streamer: *mut RgStreamer, stream: RgStream) -> RgStatus {
    guarded(|| {
        // SAFETY: the header's contract.
        let streamer = unsafe { item("streamer", streamer) }?;
        streamer.find(stream)?;
        streamer.table().remove(&stream);
        Ok(())
    })
}
