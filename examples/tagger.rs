//! Tags parts of speech with a bidirectional LSTM: from a treebank to a file that many threads serve.
//!
//! `cargo run --release --example tagger TRAIN.conllu[.gz] TEST.conllu[.gz] [MODEL.rill] [--precision NAME]`
//!
//! Without the last path, the model goes to a temporary folder.

mod arguments;
mod common;

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};

use rillgraph::formats::Model;
use rillgraph::nn::{Embedding, Recurrent, fc, softmax_cross_entropy};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::precision::Conversion;
use rillgraph::{Executor, Init, Predictor, Program, Tensor};

use self::common::Result;

const USAGE: &str = "usage: tagger TRAIN.conllu[.gz] TEST.conllu[.gz] [MODEL.rill] [--precision NAME]";
const EPOCHS: usize = 6;
const BATCH: usize = 32;
const THREADS: usize = 8;
/// The id of every word that the vocabulary lacks. Its entry is empty, as no word is.
const UNKNOWN: i64 = 0;

/// Each word in lower case, with its tag.
type Sentence = Vec<(String, String)>;

fn main() -> std::process::ExitCode {
    common::report(arguments::paths_and_precision().and_then(|(paths, conversion)| run(&paths, &conversion)))
}

fn run(paths: &[PathBuf], conversion: &Conversion) -> Result<()> {
    let Some(([train_path, test_path], rest @ ([] | [_]))) = paths.split_first_chunk() else {
        return Err(USAGE.into());
    };
    let sentences = read_conllu(train_path)?;
    let test = read_conllu(test_path)?;
    let folder = tempfile::tempdir()?;
    let path = rest.first().cloned().unwrap_or_else(|| folder.path().join("tagger.rill"));
    if path.extension().is_none_or(|extension| extension != "rill") {
        return Err(format!("will not write the model to {}, which is no .rill file", path.display()).into());
    }
    train(sentences, conversion)?.save(&path)?;

    let tagger = Tagger::load(&path)?;
    let right = std::thread::scope(|scope| {
        let shares = test.chunks(test.len().div_ceil(THREADS));
        let count =
            |share: &[Sentence]| share.chunks(BATCH).map(|batch| tagger.count_right(batch)).sum::<Result<usize>>();
        let threads: Vec<_> = shares.map(|share| scope.spawn(move || count(share))).collect();
        threads.into_iter().map(|thread| thread.join().expect("tagging does not panic")).sum::<Result<usize>>()
    })?;
    println!("test accuracy: {:.1}%", 100.0 * right as f64 / test.iter().flatten().count() as f64);
    Ok(())
}

fn train(mut sentences: Vec<Sentence>, conversion: &Conversion) -> Result<Model> {
    let mut counts = BTreeMap::from([(String::new(), 0)]);
    let mut tags = Vec::new();
    for (word, tag) in sentences.iter().flatten() {
        *counts.entry(word.clone()).or_default() += 1;
        tags.extend((!tags.contains(tag)).then(|| tag.clone()));
    }
    let words: Vec<_> = counts.keys().cloned().collect();
    let (word_ids, tag_ids) = (ids_of(&words), ids_of(&tags));

    let mut program = Program::new();
    program.guard(|g| {
        let embedding = Embedding::new(words.len(), 128).init(Init::Normal(0.0, 0.1));
        let vectors = embedding.apply(g.input("words", "i64[sentences/words]"));
        let scores = fc(Recurrent::lstm(128).bidirectional().apply(vectors).steps, tags.len());
        softmax_cross_entropy(scores, g.input("tags", "i64[sentences/words]")).named("loss");
        scores.argmax(-1).named("best");
    })?;
    Adam::new(2e-3).minimize(&mut program, "loss")?;

    let mut executor = Executor::new();
    // The optimizer updates all weights, so they stay in f32 for now. Only `bf16` changes the arithmetic of training.
    conversion.apply(&mut program, executor.scope_mut())?;
    let mut random = fastrand::Rng::with_seed(0);
    let progress = common::progress(EPOCHS * sentences.len().div_ceil(BATCH))?;
    for _ in 0..EPOCHS {
        random.shuffle(&mut sentences);
        for batch in sentences.chunks(BATCH) {
            // Words that were seen once teach the model what to do with unknown ones.
            let words =
                tensor(batch, |(word, _)| if counts[word] == 1 && random.bool() { UNKNOWN } else { word_ids[word] })?;
            let tags = tensor(batch, |(_, tag)| tag_ids[tag])?;
            let [loss] = executor.run(&program, [("words", &words), ("tags", &tags)], ["loss"])?;
            progress.set_message(format!("loss {:.4}", loss.item::<f32>()?));
            progress.inc(1);
        }
    }
    progress.finish();
    println!("trained for {EPOCHS} epochs in {:.1?}", progress.elapsed());
    let mut model = Model::new(&program.pruned(["best"])?, executor.scope()).strict()?;
    conversion.apply(&mut model.program, &mut model.scope)?;
    Ok(model
        .with_metadata("words", serde_json::to_string(&words)?)
        .with_metadata("tags", serde_json::to_string(&tags)?))
}

/// All that a service needs, from one file.
struct Tagger {
    predictor: Predictor,
    word_ids: HashMap<String, i64>,
    tags: Vec<String>,
}

impl Tagger {
    fn load(path: &Path) -> Result<Self> {
        let model = Model::load(path)?;
        let [words, tags] = ["words", "tags"].map(|key| serde_json::from_str::<Vec<String>>(&model.metadata[key]));
        let predictor = Predictor::new(&model.program, &model.scope, ["best"])?.with_threads(1);
        Ok(Self { predictor, word_ids: ids_of(&words?), tags: tags? })
    }

    fn count_right(&self, batch: &[Sentence]) -> Result<usize> {
        let words = tensor(batch, |(word, _)| self.word_ids.get(word).copied().unwrap_or(UNKNOWN))?;
        let outputs = self.predictor.run([("words", &words)])?;
        let found = outputs[0].as_slice::<i64>()?.iter().map(|&id| &self.tags[id as usize]);
        Ok(found.zip(batch.iter().flatten()).filter(|(found, (_, tag))| *found == tag).count())
    }
}

fn ids_of(names: &[String]) -> HashMap<String, i64> {
    names.iter().cloned().zip(0..).collect()
}

fn tensor(batch: &[Sentence], id: impl FnMut(&(String, String)) -> i64) -> Result<Tensor> {
    let ids: Vec<i64> = batch.iter().flatten().map(id).collect();
    Ok(Tensor::new([ids.len()], ids)?.with_lengths(batch.iter().map(Vec::len).collect::<Vec<_>>())?)
}

fn read_conllu(path: &Path) -> Result<Vec<Sentence>> {
    let name = path.display();
    let text = String::from_utf8(read(path)?).map_err(|why| format!("{name} is not UTF-8: {why}"))?;
    let mut sentences = vec![Sentence::new()];
    for (line, number) in text.lines().map(|line| line.trim_start_matches('\u{feff}').trim_end()).zip(1..) {
        match line.split('\t').collect::<Vec<_>>()[..] {
            [""] => sentences.push(Sentence::new()),
            [comment, ..] if comment.starts_with('#') => {}
            // Ranges such as `3-4` and empty nodes such as `8.1` are no words.
            [id, _, _, _, ..] if id.split_once(['-', '.']).is_some_and(|(first, _)| first.parse::<u32>().is_ok()) => {}
            [id, word, _, tag, _, _, _, _, _, _] if id.parse::<u32>().is_ok() && !word.is_empty() && tag != "_" => {
                sentences.last_mut().expect("there is one").push((word.to_lowercase(), tag.to_owned()));
            }
            _ => {
                return Err(format!("{name}, line {number}: expected ten columns, with a word and its UPOS tag").into());
            }
        }
    }
    sentences.retain(|sentence| !sentence.is_empty());
    if sentences.is_empty() { Err(format!("{name} has no sentences").into()) } else { Ok(sentences) }
}

/// The contents of a file, unpacked if it is gzipped.
fn read(path: &Path) -> Result<Vec<u8>> {
    let unpack = |bytes: Vec<u8>| {
        if !bytes.starts_with(&[0x1f, 0x8b]) {
            return Ok(bytes);
        }
        let mut unpacked = Vec::new();
        flate2::read::MultiGzDecoder::new(&bytes[..]).read_to_end(&mut unpacked).map(|_| unpacked)
    };
    Ok(std::fs::read(path).and_then(unpack).map_err(|why| format!("{}: {why}", path.display()))?)
}
