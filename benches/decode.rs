//! Times the streams of a language model. `benches/text/generation_race.py` runs this beside llama.cpp.
//!
//! `decode JOB MODEL IDS THREADS [f16]`, where the model is a `.rill` file with the output `logits`, and IDS is a file
//! with the tensor `ids`. The last line of the output is JSON.
//!
//! | job | what it reports |
//! | --- | --- |
//! | `race` | tokens a second, as 1 and 16 sequences each read a prompt and then take single steps |
//! | `contexts` | the milliseconds of a single step after prompts of several lengths, and the memory's bandwidth |
//! | `logits` | nothing, but it saves the logits of all the ids beside them, as `logits.npz` |

use std::error::Error;
use std::path::Path;
use std::time::Instant;

use rillgraph::formats::{Model, load_tensors, save_tensors};
use rillgraph::{NO_FEEDS, Scope, Steps, Stream, Streamer, Tensor};
use serde_json::{Map, Value};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PROMPT: usize = 128;
const STEPS: usize = 64;
/// The most tokens in a run, as in `rillgraph::generate`.
const RUN_TOKENS: usize = 256;

struct Bench {
    streamer: Streamer,
    ids: Vec<i64>,
}

impl Bench {
    /// Gives each stream `count` more ids, in one run. Each reads its own part of the text, from the part `first` on.
    fn feed(&self, streams: &mut [Stream], first: usize, count: usize, steps: Steps) -> Result<Tensor> {
        let starts =
            streams.iter().enumerate().map(|(index, stream)| (first + index) * (PROMPT + STEPS) + stream.len());
        let ids: Vec<_> = starts.flat_map(|at| at..at + count).map(|at| self.ids[at % self.ids.len()]).collect();
        let ids = Tensor::new([ids.len()], ids)?.with_lengths(vec![count; streams.len()])?;
        Ok(self.streamer.run(streams, [("input_ids", &ids)], steps)?.remove(0))
    }

    fn race(&self, report: &mut Map<String, Value>) -> Result<()> {
        for count in [1, 1, 1, 1, 16, 16] {
            let mut streams =
                (0..count).map(|_| self.streamer.open(NO_FEEDS)).collect::<rillgraph::Result<Vec<_>>>()?;
            let started = Instant::now();
            for (run, own) in streams.chunks_mut(RUN_TOKENS / PROMPT).enumerate() {
                self.feed(own, run * RUN_TOKENS / PROMPT, PROMPT, Steps::Last)?;
            }
            let reading = started.elapsed();
            (0..STEPS).try_for_each(|_| self.feed(&mut streams, 0, 1, Steps::Last).map(drop))?;
            let writing = started.elapsed() - reading;
            for (name, tokens, time) in [("prompt", PROMPT, reading), ("decode", STEPS, writing)] {
                let best = report.entry(format!("{name}_{count}")).or_insert(0.into());
                *best = best.as_u64().max(Some(((count * tokens) as f64 / time.as_secs_f64()).round() as u64)).into();
            }
        }
        Ok(())
    }

    fn contexts(&self, report: &mut Map<String, Value>) -> Result<()> {
        let mut streams = [self.streamer.open(NO_FEEDS)?];
        for context in [128, 2048, 8000] {
            while let count @ 1.. = RUN_TOKENS.min(context - streams[0].len()) {
                self.feed(&mut streams, 0, count, Steps::Last)?;
            }
            let mut seconds = Vec::new();
            for _ in 0..STEPS {
                let started = Instant::now();
                self.feed(&mut streams, 0, 1, Steps::Last)?;
                seconds.push(started.elapsed().as_secs_f64());
                streams[0].rewind(context)?;
            }
            seconds.sort_by(f64::total_cmp);
            report.insert(format!("ms_at_{context}"), (seconds[STEPS / 2] * 1e3).into());
            report.insert(format!("cache_bytes_at_{context}"), self.streamer.cache_bytes().into());
        }
        Ok(())
    }
}

/// The most bytes a second that so many threads can read from memory, each from several places at once.
fn bandwidth(threads: usize) -> Result<f64> {
    const WORDS: usize = 1 << 27;

    let memory = Tensor::new([WORDS], vec![1u64; WORDS])?;
    let words = memory.as_slice::<u64>()?;
    // Reading one word of each cache line fetches all of it.
    let read = |own: &[u64], places: usize| {
        let stride = own.len() / places;
        (0..stride).step_by(8).map(|at| (0..places).map(|place| own[place * stride + at]).sum::<u64>()).sum::<u64>()
    };
    let mut best = 0.0f64;
    for places in [1, 2, 4, 8].repeat(4) {
        let started = Instant::now();
        std::thread::scope(|scope| {
            for own in words.chunks(WORDS.div_ceil(threads)) {
                scope.spawn(move || std::hint::black_box(read(own, places)));
            }
        });
        best = best.max(size_of_val(words) as f64 / started.elapsed().as_secs_f64());
    }
    Ok(best)
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| argument != "--bench"));
    let [job, model, ids_path, threads, options @ ..] = &arguments[..] else {
        return Err("usage: decode race|contexts|logits MODEL IDS THREADS [f16]".into());
    };
    let Model { program, scope, .. } = Model::load(model)?;
    let streamer = Streamer::new(&program, &scope, ["logits"])?.with_threads(threads.parse()?);
    let streamer = if options == ["f16"] { streamer.with_cache_dtype(rillgraph::DType::F16)? } else { streamer };
    let bench = Bench { streamer, ids: load_tensors(ids_path)?.get("ids")?.as_slice()?.to_vec() };

    let mut report = Map::new();
    match job.as_str() {
        "race" => bench.race(&mut report)?,
        "contexts" => {
            bench.contexts(&mut report)?;
            report.insert("bandwidth".to_owned(), bandwidth(threads.parse()?)?.into());
        }
        "logits" => {
            let logits = bench.feed(&mut [bench.streamer.open(NO_FEEDS)?], 0, bench.ids.len(), Steps::All)?;
            let tensors = Scope::from_iter([("logits", logits.reshape(logits.shape())?)]);
            save_tensors(Path::new(ids_path).with_file_name("logits.npz"), &tensors)?;
        }
        _ => return Err(format!("there is no job `{job}`").into()),
    }
    println!("{}", Value::from(report));
    Ok(())
}
