//! Readers made of other readers.

use std::iter::{from_fn, once};

use super::prefetch::prefetch;
use super::{Feeder, Reader, Stream};
use crate::error::{Result, error};
use crate::ir::ops::Random;
use crate::tensor::Record;

/// Numbers below a bound that follow from a seed and a pass, in every release.
fn draws(seed: u64, pass: u64) -> impl FnMut(usize) -> usize {
    let key = Random::key(seed, &format!("pass {pass}"));
    let mut count = 0;
    move |bound| {
        count += 1;
        Random::below(key, count, bound)
    }
}

/// A stream of what `next` gives.
fn stream(mut next: impl FnMut() -> Result<Option<Record>> + Send + 'static) -> Stream {
    Box::new(from_fn(move || next().transpose()))
}

/// Invalid arguments are an error of the first read.
impl Reader {
    /// `stage` gets each pass with its number, unless `complaint` says what is wrong with its arguments.
    fn then(self, complaint: Option<String>, stage: impl Fn(Stream, u64) -> Stream + Send + Sync + 'static) -> Self {
        let recipe = self.recipe();
        Self::from_recipe(self.feeder().clone(), move |pass| match &complaint {
            Some(complaint) => Box::new(once(Err(error!(Config, "{complaint}")))),
            None => stage(Box::new(recipe(pass).fuse()), pass),
        })
    }

    /// Gives a random one of the next `buffer` records each time, in another order in each pass. A buffer as
    /// large as the data shuffles it fully.
    pub fn shuffle(self, buffer: usize, seed: u64) -> Self {
        self.then((buffer == 0).then(|| "shuffle: the buffer is empty".into()), move |mut records, pass| {
            let mut waiting = Vec::new();
            let mut draw = draws(seed, pass);
            stream(move || {
                for record in records.by_ref().take(buffer - waiting.len()) {
                    waiting.push(record?);
                }
                Ok((!waiting.is_empty()).then(|| waiting.swap_remove(draw(waiting.len()))))
            })
        })
    }

    /// Draws `count` records in each pass, with replacement. That holds the whole pass in memory.
    pub fn sample(self, count: u64, seed: u64) -> Self {
        self.then(None, move |mut records, pass| {
            let mut all = Vec::new();
            let mut draw = draws(seed, pass);
            let mut left = 0..count;
            stream(move || {
                for record in records.by_ref() {
                    all.push(record?);
                }
                let empty = || error!(Data, "sample: there are no records to draw from");
                left.next().map(|_| all.get(draw(all.len())).cloned().ok_or_else(empty)).transpose()
            })
        })
    }

    /// Keeps every `total`-th record, from number `part` on, so that the parts `0..total` share the data.
    pub fn shard(self, part: usize, total: usize) -> Self {
        let complaint = (part >= total).then(|| format!("shard: there is no part {part} of {total}"));
        self.then(complaint, move |records, _| {
            let own = records.enumerate().filter(move |(index, record)| index % total == part || record.is_err());
            Box::new(own.map(|(_, record)| record))
        })
    }

    /// Joins so many records into each batch. The last of a pass may have fewer.
    pub fn batch(self, records: usize) -> Self {
        self.batches(records, 1)
    }

    /// Like [`batch`](Self::batch), but drops the last if it is short.
    pub fn full_batches(self, records: usize) -> Self {
        self.batches(records, records)
    }

    fn batches(self, most: usize, fewest: usize) -> Self {
        let feeder = self.feeder().clone();
        self.then((most == 0).then(|| "batch: a batch needs at least one record".into()), move |mut records, _| {
            let feeder = feeder.clone();
            stream(move || {
                let records = records.by_ref().take(most).collect::<Result<Vec<_>>>()?;
                (records.len() >= fewest).then(|| feeder.join(&records)).transpose()
            })
        })
    }

    /// Joins as many records as keep each input within `tokens` rows. A record with more is a batch alone.
    pub fn batch_by_tokens(self, tokens: usize) -> Self {
        let feeder = self.feeder().clone();
        self.then((tokens == 0).then(|| "batch_by_tokens: the budget is zero".into()), move |records, _| {
            let feeder = feeder.clone();
            let mut records = records.peekable();
            stream(move || {
                let mut batch = Vec::new();
                let mut rows = vec![0; feeder.slots.len()];
                // An empty sequence counts as a token, so that any number of them is no one batch.
                let mut fits = |record: &Record| {
                    rows.iter_mut().zip(record).for_each(|(rows, tensor)| *rows += tensor.shape()[0].max(1));
                    rows.iter().all(|&rows| rows <= tokens)
                };
                while let Some(record) = records.next_if(|next| next.as_ref().is_ok_and(&mut fits) || batch.is_empty())
                {
                    batch.push(record?);
                }
                (!batch.is_empty()).then(|| feeder.join(&batch)).transpose()
            })
        })
    }

    /// Reads two batches ahead on a thread of its own.
    pub fn double_buffer(self) -> Self {
        let recipe = self.recipe();
        Self::from_recipe(self.feeder().clone(), move |pass| {
            let recipe = recipe.clone();
            prefetch(Box::new(move || recipe(pass)), 1)
        })
    }

    /// Puts the inputs of `other` after its own, record by record, as for images and labels in two files. It
    /// is an error if one of them ends before the other.
    pub fn beside(self, other: Reader) -> Result<Self> {
        Feeder::new(self.feeder().inputs().chain(other.feeder().inputs()))?;
        let feeder = Feeder { slots: [&self.feeder().slots[..], &other.feeder().slots].concat().into() };
        let names = [&self, &other].map(|reader| reader.feeder().slots[0].name.clone());
        let recipes = [self.recipe(), other.recipe()];
        Ok(Self::from_recipe(feeder, move |pass| {
            let [mut left, mut right] = recipes.each_ref().map(|it| it(pass));
            let names = names.clone();
            let mut count = 0..;
            stream(move || match (left.next().transpose()?, right.next().transpose()?, count.next().unwrap_or(0u64)) {
                (Some(left), Some(right), _) => Ok(Some(left.into_iter().chain(right).collect())),
                (None, None, _) => Ok(None),
                (left, _, count) => {
                    let [short, long] = [left.is_some(), left.is_none()].map(|side| &names[usize::from(side)]);
                    Err(error!(Data, "`{short}` ends after {count} records, but `{long}` has more"))
                }
            })
        }))
    }
}
