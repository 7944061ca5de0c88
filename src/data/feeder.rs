//! Which inputs a record has, and making tensors fit them.

use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};

use indexmap::IndexSet;

use super::nested::{Nested, exactly};
use super::{Batch, Row};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::ir::{Dim, IntoType, Program, Type, print};
use crate::tensor::{DType, Record, Scalar, Tensor};

/// Turns rows into tensors, for some inputs whose first axis is the batch.
///
/// ```
/// # use rillgraph::{Program, data::Feeder};
/// let mut program = Program::new();
/// program.guard(|g| _ = (g.input("frames", "f32[clips/frames, 2]"), g.input("label", "u8[clips]")))?;
/// let batch = Feeder::new(program.inputs())?.batch([(vec![[0.5, 1.0]], 3), (vec![], 7)])?;
/// assert_eq!(batch.get("frames")?.lengths(), [[1, 0]]);
/// # Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Feeder {
    pub(super) slots: Arc<[Slot]>,
}

/// One input of a feeder.
#[derive(Clone, Debug)]
pub(super) struct Slot {
    pub(super) name: String,
    pub(super) ty: Type,
    /// The columns of a file that it is made of, if they were given.
    pub(super) columns: Vec<String>,
    /// The column that it is made of if none were given. Usually that has the input's own name.
    default_column: String,
    /// The columns of the first file that no other input took. All later files must have the same ones.
    pub(super) inferred_columns: Arc<OnceLock<Vec<String>>>,
    /// How many columns the first CSV file with a header had, and the positions of its own among them.
    #[cfg_attr(not(feature = "formats"), expect(dead_code, reason = "only files have columns"))]
    pub(super) named_positions: Arc<OnceLock<(usize, Vec<usize>)>>,
    /// How many sequence levels it has.
    pub(super) levels: usize,
    bounds: Option<Bounds>,
    /// The labels that its cells have in place of the numbers of classes, if they do.
    pub(super) classes: Option<Arc<IndexSet<String>>>,
}

/// The numbers that an input may have, if those are fewer than its dtype holds.
#[derive(Clone, Debug)]
struct Bounds {
    range: RangeInclusive<f64>,
    /// What a number in the range is, for errors.
    meaning: String,
}

impl Feeder {
    /// A feeder for inputs of these names and types, such as [`Program::inputs`] gives.
    pub fn new<'a>(inputs: impl IntoIterator<Item = (&'a str, impl IntoType)>) -> Result<Self> {
        let mut program = Program::new();
        program.guard(|g| inputs.into_iter().for_each(|(name, ty)| _ = g.input(name, ty))).map_err(Error::unlocated)?;
        let slot = |(name, ty): (&str, &Type)| {
            ensure!(ty.rank() > 0, Type, "`{name}` is {ty}, and has no axis for a batch");
            Ok(Slot {
                name: name.to_owned(),
                ty: ty.clone(),
                columns: Vec::new(),
                default_column: name.to_owned(),
                bounds: None,
                classes: None,
                inferred_columns: Arc::default(),
                named_positions: Arc::default(),
                levels: ty.shape()[0].levels().len(),
            })
        };
        let slots: Arc<[Slot]> = program.inputs().map(slot).collect::<Result<_>>()?;
        ensure!(!slots.is_empty(), Config, "a feeder needs at least one input");
        Ok(Self { slots })
    }

    /// Makes an input of these columns of a file, side by side, rather than of the one with its own name.
    ///
    /// Where columns have no names, as in CSV without a header, they go by their numbers, from `"1"`. Any other name is
    /// then an error.
    pub fn columns(self, input: &str, columns: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        let columns = columns.into_iter().map(Into::into).collect();
        self.changing(input, |slot| slot.columns = columns)
    }

    /// Gives an input the column of another name than its own. Unlike [`columns`](Self::columns), this is only a
    /// default: where columns have no names, they still go in order.
    #[doc(hidden)]
    pub fn default_column(self, input: &str, column: &str) -> Result<Self> {
        self.changing(input, |slot| slot.default_column = column.to_owned())
    }

    /// Makes a number outside `range` an error of the record that has it for this input. The error says that the number
    /// "is not" `meaning`.
    #[doc(hidden)]
    pub fn within(self, input: &str, range: RangeInclusive<f64>, meaning: &str) -> Result<Self> {
        self.changing(input, |slot| slot.bounds = Some(Bounds { range, meaning: meaning.to_owned() }))
    }

    /// Has an input's cells in CSV, JSON Lines and Parquet be labels, each of which stands for its position in `labels`.
    #[doc(hidden)]
    pub fn classes(self, input: &str, labels: &[String]) -> Result<Self> {
        self.changing(input, |slot| slot.classes = Some(Arc::new(labels.iter().cloned().collect())))
    }

    fn changing(self, input: &str, change: impl FnOnce(&mut Slot)) -> Result<Self> {
        let mut slots = self.slots.to_vec();
        let slot = slots.iter_mut().find(|slot| slot.name == input);
        change(slot.ok_or_else(|| Error::unknown_name("input", input, self.inputs().map(|(name, _)| name)))?);
        Ok(Self { slots: slots.into() })
    }

    /// Each input with the names of its columns, including any that it has taken from the first file.
    #[doc(hidden)]
    pub fn sources(&self) -> impl Iterator<Item = (&str, &[String])> {
        self.slots.iter().map(|slot| (slot.name.as_str(), slot.sources()))
    }

    /// Its inputs, in the order of a row.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = (&str, &Type)> {
        self.slots.iter().map(|slot| (slot.name.as_str(), &slot.ty))
    }

    /// One batch of all rows, of which there must be at least one.
    pub fn batch(&self, rows: impl IntoIterator<Item = impl Row>) -> Result<Batch> {
        let records = rows.into_iter().enumerate().map(|(index, row)| self.record(index, row));
        let records = records.collect::<Result<Vec<_>>>()?;
        ensure!(!records.is_empty(), Data, "a batch needs at least one row");
        Ok(Batch { feeder: self.clone(), tensors: self.join(&records)? })
    }

    /// The record of the row with this number.
    pub(super) fn record(&self, index: usize, row: impl Row) -> Result<Record> {
        row.record(&|cells| {
            let given = cells.len();
            let wanted = self.slots.len();
            ensure!(given == wanted, Data, "row {index} has {given} values, but there are {wanted} inputs");
            let tensors = self.slots.iter().zip(cells).map(|(slot, cell)| {
                let mut nested = Nested::new(slot);
                let tensor = cell.fill(&mut nested).and_then(|()| nested.into_tensor());
                tensor.map_err(|error| error.context(format_args!("row {index}, input `{}`", slot.name)))
            });
            tensors.collect()
        })
    }

    /// One record of at least one.
    pub(super) fn join(&self, records: &[Record]) -> Result<Record> {
        let join = |(index, slot): (usize, &Slot)| {
            let parts: Vec<_> = records.iter().map(|record| &record[index]).collect();
            let failure =
                |error: Error| error.with_kind(ErrorKind::Data).context(format_args!("cannot batch `{}`", slot.name));
            Tensor::join(&parts, 0, "record").map_err(failure)
        };
        self.slots.iter().enumerate().map(join).collect()
    }
}

impl Slot {
    /// The sizes of one row.
    pub(super) fn row(&self) -> &[Dim] {
        &self.ty.shape()[1..]
    }

    /// The names of its columns.
    pub(super) fn sources(&self) -> &[String] {
        let columns = Some(&self.columns).filter(|given| !given.is_empty()).or(self.inferred_columns.get());
        columns.map_or(std::slice::from_ref(&self.default_column), Vec::as_slice)
    }

    /// Fails if a number is outside the input's bounds, as NaN always is.
    pub(super) fn admit(&self, number: Scalar) -> Result<()> {
        match &self.bounds {
            Some(Bounds { range, meaning }) if !range.contains(&number.real()) => {
                Err(error!(Data, "{number} is not {meaning}"))
            }
            _ => Ok(()),
        }
    }

    /// Fails at the first element that is outside the input's bounds.
    fn admit_all(&self, tensor: &Tensor) -> Result<()> {
        if self.bounds.is_none() {
            return Ok(());
        }
        let is_alone = tensor.scalars().len() == 1;
        tensor.scalars().enumerate().try_for_each(|(index, number)| {
            self.admit(number)
                .map_err(|error| if is_alone { error } else { error.context(format_args!("element {index}")) })
        })
    }

    /// Like [`fit`](Self::fit), for a tensor of a numbered record, or the failure to read that.
    pub(super) fn fit_record(&self, number: impl std::fmt::Display, tensor: Result<Tensor>) -> Result<Tensor> {
        tensor
            .and_then(|it| self.fit(it))
            .and_then(|it| self.admit_all(&it).map(|()| it))
            .map_err(|error| error.context(format_args!("record {number}, input `{}`", self.name)))
    }

    /// Gives some items the dtype and the shape of a row. That may differ from theirs by axes of size 1,
    /// or be flat where theirs is not, or the other way round. One open size then takes the elements that are left.
    pub(super) fn fit(&self, tensor: Tensor) -> Result<Tensor> {
        let levels = tensor.offsets().len();
        let ty = &self.ty;
        let Some((&rows, given)) = tensor.shape().split_first() else {
            return Err(error!(Data, "a scalar has no rows"));
        };
        ensure!(levels == self.levels, Data, "{} has {levels} sequence levels, unlike {ty}", tensor.describe());
        let is_exact = given.len() == self.row().len()
            && self.row().iter().zip(given).all(|(wanted, &size)| wanted.fixed().is_none_or(|wanted| wanted == size));
        let mut tensor = if is_exact {
            tensor
        } else {
            let long = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
            let fixed = self.row().iter().filter_map(Dim::fixed).fold(1, usize::saturating_mul);
            let is_fixed = self.row().iter().all(|size| size.fixed().is_some());
            let mut left = given.iter().product::<usize>().checked_div(fixed);
            let sizes = self.row().iter().map(|size| size.fixed().or_else(|| left.take()));
            let wanted = sizes.collect::<Option<Vec<_>>>().filter(|wanted| {
                let (a, b) = (long(wanted), long(given));
                a.iter().product::<usize>() == b.iter().product::<usize>()
                    && (a == b || b.len() == 1 || (a.len() == 1 && is_fixed))
            });
            let wanted = wanted
                .ok_or_else(|| error!(Data, "expected the shape [{}], not {given:?}", print::list(self.row())))?;
            tensor.reshape([&[rows], &wanted[..]].concat())?.with_levels(tensor.offsets().to_vec())
        };
        if tensor.dtype() != ty.dtype() {
            if !(tensor.dtype().is_integer() && matches!(ty.dtype(), DType::F32 | DType::F64)) {
                tensor.scalars().try_for_each(|number| exactly(number, ty.dtype()).map(drop))?;
            }
            tensor = tensor.cast(ty.dtype())?;
        }
        Ok(tensor)
    }
}
