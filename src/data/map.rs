//! Changing each record of a reader with a function.

use super::row::user_error;
use super::{Batch, Feeder, Position, Reader};
use crate::error::{Result, ensure};
use crate::tensor::{Record, Tensor};

impl Reader {
    /// Replaces each record with what `change` makes of it: a tensor for each input of `feeder`, in its order.
    ///
    /// A record is a batch, usually of one item, so the tensors on both sides have the batch's axis, and this works
    /// before and after [`batch`](Self::batch). `change` may also give a [`Batch`], such as [`Feeder::batch`] makes of
    /// rows. Its results are converted and checked as those of a file are, and an error from it fails the reader.
    ///
    /// `change` also gets the number of the pass and that of the record in it. Seed any random choices with those:
    /// resuming calls it again for the earlier records of the pass, and is exact only if it gives the same results.
    /// Ahead of a [`double_buffer`](Self::double_buffer), it runs on that thread.
    ///
    /// ```
    /// # use rillgraph::data::{Feeder, Reader};
    /// # use rillgraph::Tensor;
    /// let bytes = Feeder::new([("pixels", "u8[n, 2]"), ("label", "i64[n]")])?;
    /// let floats = Feeder::new([("image", "f32[n, 2]"), ("label", "i64[n]")])?;
    /// let mut reader = Reader::new(&bytes, || [([0, 255], 7)]).map_records(&floats, |record, _| {
    ///     let pixels = record.get("pixels")?;
    ///     let scaled: Vec<f32> = pixels.as_slice::<u8>()?.iter().map(|&byte| f32::from(byte) / 255.0).collect();
    ///     Ok([Tensor::new(pixels.shape(), scaled)?, record.get("label")?.clone()])
    /// });
    /// assert_eq!(reader.next().unwrap()?.get("image")?.as_slice::<f32>()?, [0.0, 1.0]);
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    // The name `map` would hide `Iterator::map`, which readers have.
    #[doc(alias("map", "transform"))]
    pub fn map_records<T: AsRef<[Tensor]>>(
        self,
        feeder: &Feeder,
        change: impl Fn(Batch, Position) -> Result<T, Box<dyn std::error::Error>> + Send + Sync + 'static,
    ) -> Self {
        let recipe = self.recipe();
        let (source, target) = (self.feeder().clone(), feeder.clone());
        let convert = std::sync::Arc::new(move |tensors: Record, position: Position| {
            let number = position.batches;
            let changed = change(Batch { feeder: source.clone(), tensors }, position);
            let changed = changed.map_err(|why| user_error(why).context(format_args!("record {number}")));
            changed.and_then(|it| fitted(&target, number, it.as_ref())).map_err(|error| error.context("map_records"))
        });
        Self::from_recipe(feeder.clone(), move |pass| {
            let convert = convert.clone();
            Box::new(recipe(pass).zip(0..).map(move |(record, number)| convert(record?, Position::new(pass, number))))
        })
    }
}

/// The record with this number, from a tensor for each input of `feeder`.
fn fitted(feeder: &Feeder, number: u64, tensors: &[Tensor]) -> Result<Record> {
    let slots = &feeder.slots;
    let (given, wanted) = (tensors.len(), slots.len());
    ensure!(given == wanted, Data, "record {number} has {given} tensors, but there are {wanted} inputs");
    let record = slots.iter().zip(tensors).map(|(slot, tensor)| slot.fit_record(number, Ok(tensor.clone())));
    let record = record.collect::<Result<Record>>()?;
    // Once records are joined, differences in their numbers of items could cancel out and pair the wrong items.
    for (index, slot) in slots.iter().enumerate() {
        let batch = slot.ty.shape()[0].root();
        let first = slots.iter().position(|other| other.ty.shape()[0].root() == batch).unwrap_or(index);
        let [expected, own] = [first, index].map(|input| record[input].items(0));
        let [other, name] = [&slots[first].name, &slot.name];
        ensure!(own == expected, Data, "record {number} has {expected} items of `{other}`, but {own} of `{name}`");
    }
    Ok(record)
}
