//! Finding the columns of a file that each input is made of.

use crate::data::Feeder;
use crate::data::feeder::Slot;
use crate::data::nested::Nested;
use crate::error::{Error, ErrorKind, Result, error};
use crate::ir::{Dim, print};
use crate::tensor::Record;

/// A name without its case, and with one kind of gap between its words.
fn simplified(name: &str) -> String {
    let words = name.split(|c: char| c.is_whitespace() || matches!(c, '_' | '-' | '\u{feff}'));
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ").to_lowercase()
}

/// The positions of the names that are exactly `wanted`, or else are so but for case and gaps.
fn matches(names: &[String], wanted: &str) -> Vec<usize> {
    let positions =
        |test: &dyn Fn(&str) -> bool| (0..names.len()).filter(|&index| test(&names[index])).collect::<Vec<_>>();
    let exact = positions(&|name| name == wanted);
    if exact.is_empty() { positions(&|name| simplified(name) == simplified(wanted)) } else { exact }
}

/// The position of the one name that matches. Errors call it a `noun`.
pub(super) fn find(names: &[String], wanted: &str, noun: &str) -> Result<usize> {
    const MOST_SHOWN: usize = 12;

    match matches(names, wanted)[..] {
        [only] => Ok(only),
        [first, second, ..] => Err(error!(Data, "{noun}s {} and {} are both named `{wanted}`", first + 1, second + 1)),
        [] => {
            let shown = print::list(names.iter().take(MOST_SHOWN).map(|name| super::text::excerpt(name)));
            let error = Error::unknown_name(noun, wanted, names.iter().map(String::as_str)).with_kind(ErrorKind::Data);
            Err(error.note(format!("found {shown}{}", if names.len() > MOST_SHOWN { ", ..." } else { "" })))
        }
    }
}

/// Whether any of these names is that of a column of an input.
pub(super) fn names_any(feeder: &Feeder, names: &[String]) -> bool {
    let named = feeder.slots.iter().flat_map(Slot::sources).filter(|source| source.parse::<f64>().is_err());
    named.into_iter().any(|source| !matches(names, source).is_empty())
}

impl Slot {
    /// The names of its columns.
    pub(super) fn sources(&self) -> &[String] {
        let columns = Some(&self.columns).filter(|given| !given.is_empty()).or(self.inferred_columns.get());
        columns.map_or(std::slice::from_ref(&self.name), Vec::as_slice)
    }

    /// Whether it may yet take the columns that are left over.
    pub(super) fn may_infer_columns(&self) -> bool {
        self.columns.is_empty() && self.inferred_columns.get().is_none() && self.width() > Some(1)
    }

    /// How many numbers each item has, if that is fixed.
    pub(super) fn width(&self) -> Option<usize> {
        Dim::product(self.row()).fixed().filter(|_| self.levels == 0)
    }
}

/// For each input, the positions of its columns.
pub(super) struct Columns(pub(super) Vec<Vec<usize>>);

impl Columns {
    /// If one wide input has no column of its name, and as many named columns are left over as it is wide,
    /// it takes those.
    pub(super) fn named(feeder: &Feeder, names: &[String]) -> Result<Self> {
        let may_infer_columns = |slot: &Slot| slot.may_infer_columns() && matches(names, &slot.name).is_empty();
        let open = feeder.slots.iter().position(may_infer_columns);
        let of_slot = |(index, slot): (usize, &Slot)| {
            slot.sources().iter().filter(|_| open != Some(index)).map(|name| find(names, name, "column")).collect()
        };
        let mut columns: Vec<Vec<usize>> = feeder.slots.iter().enumerate().map(of_slot).collect::<Result<_>>()?;
        if let Some((open, slot)) = open.map(|open| (open, &feeder.slots[open])) {
            // Dataframes are saved with an index that has no name.
            let is_index =
                |name: &str| name.is_empty() || name.starts_with("Unnamed: ") || name.starts_with("__index_level_");
            let is_left =
                |&index: &usize| !is_index(&names[index]) && !columns.iter().any(|taken| taken.contains(&index));
            let left: Vec<_> = (0..names.len()).filter(is_left).collect();
            if Some(left.len()) != slot.width() {
                let hint = format!(
                    "{} columns are left over for {}; name its own with `Feeder::columns`",
                    left.len(),
                    slot.ty
                );
                return find(names, &slot.name, "column").map(|_| Self(columns)).map_err(|error| error.hint(hint));
            }
            columns[open] = left;
        }
        Ok(Self(columns))
    }

    /// Records the names of the columns that an input took because they were left over, so that later files use the
    /// same.
    pub(super) fn remember_inferred(&self, feeder: &Feeder, names: &[String]) {
        for (slot, columns) in
            feeder.slots.iter().zip(&self.0).filter(|(slot, own)| slot.may_infer_columns() && own.len() > 1)
        {
            let taken: Option<Vec<_>> = columns.iter().map(|&column| names.get(column).cloned()).collect();
            _ = taken.map(|taken| slot.inferred_columns.set(taken));
        }
    }

    /// For `count` columns without names: one for each input, or else as many for each as it is wide.
    pub(super) fn in_order(feeder: &Feeder, count: usize) -> Result<Self> {
        let slots = &feeder.slots;
        let widths: Vec<_> =
            slots.iter().map(|slot| slot.width().filter(|_| count != slots.len()).unwrap_or(1)).collect();
        let mut next = 0..;
        let needed = widths.iter().sum::<usize>();
        if needed != count || widths.contains(&0) {
            return Err(error!(Data, "there are {count} columns without names, but the inputs need {needed}"));
        }
        Ok(Self(widths.into_iter().map(|width| next.by_ref().take(width).collect()).collect()))
    }

    /// The record of one row. `cell` adds the contents of a column for an input, and `title` names one.
    pub(super) fn record(
        &self,
        feeder: &Feeder,
        title: impl Fn(usize) -> String,
        mut cell: impl FnMut(usize, &Slot, &mut Nested) -> Result<()>,
    ) -> Result<Record> {
        let tensor = |(slot, columns): (&Slot, &Vec<usize>)| {
            let mut nested = Nested::default();
            let at = |column| move |error: Error| (column, error);
            let mut add = |nested: &mut Nested| {
                columns.iter().try_for_each(|&column| cell(column, slot, nested).map_err(at(column)))
            };
            let added = if columns.len() == 1 { add(&mut nested) } else { nested.list(add) };
            let tensor = added.and_then(|()| nested.into_tensor(slot).map_err(at(columns[0])));
            tensor.map_err(|(column, error)| error.context(format_args!("column {}", title(column))))
        };
        feeder.slots.iter().zip(&self.0).map(tensor).collect()
    }
}
