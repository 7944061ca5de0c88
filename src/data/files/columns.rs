//! Finding the columns of a file that each input is made of.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::text::excerpt;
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

/// The first position of a name, and the second if it occurs again.
type Occurrences = (usize, Option<usize>);

fn occurrences<K: std::hash::Hash + Eq>(names: impl Iterator<Item = K>) -> HashMap<K, Occurrences> {
    let mut found = HashMap::<K, Occurrences>::new();
    for (index, name) in names.enumerate() {
        found.entry(name).and_modify(|(_, second)| _ = second.get_or_insert(index)).or_insert((index, None));
    }
    found
}

/// The names of a file's columns or arrays, indexed so that finding one does not take longer in a wide file.
pub(super) struct Names<'a> {
    all: &'a [String],
    exact: HashMap<&'a str, Occurrences>,
    /// Made when a name is first missing from `exact`.
    simplified: OnceCell<HashMap<String, Occurrences>>,
}

impl<'a> Names<'a> {
    pub(super) fn new(all: &'a [String]) -> Self {
        Self { all, exact: occurrences(all.iter().map(String::as_str)), simplified: OnceCell::new() }
    }

    /// Where the name is exactly `wanted`, or else is so but for case and gaps.
    fn matches(&self, wanted: &str) -> Option<Occurrences> {
        let index = || self.simplified.get_or_init(|| occurrences(self.all.iter().map(|name| simplified(name))));
        self.exact.get(wanted).or_else(|| index().get(&simplified(wanted))).copied()
    }

    /// The position of the one name that matches. Errors call it a `noun`.
    pub(super) fn find(&self, wanted: &str, noun: &str) -> Result<usize> {
        match self.matches(wanted) {
            Some((only, None)) => Ok(only),
            Some((first, Some(second))) => {
                Err(error!(Data, "{noun}s {} and {} are both named `{wanted}`", first + 1, second + 1))
            }
            None => Err(self.missing(wanted, noun)),
        }
    }

    fn missing(&self, wanted: &str, noun: &str) -> Error {
        const MOST_SHOWN: usize = 12;

        let shown = print::list(self.all.iter().take(MOST_SHOWN).map(|name| excerpt(name)));
        // A name that is far longer cannot be a misspelling, and comparing with it would be slow.
        let similar = self.all.iter().map(String::as_str).filter(|name| name.len() <= wanted.len() + 256);
        let error = Error::unknown_name(noun, wanted, similar).with_kind(ErrorKind::Data);
        error.note(format!("found {shown}{}", if self.all.len() > MOST_SHOWN { ", ..." } else { "" }))
    }
}

/// The names of the inputs' columns, by which a header is known. Numbers are left out, since records have them too.
pub(super) struct WantedNames(HashSet<String>);

impl WantedNames {
    pub(super) fn of(feeder: &Feeder) -> Self {
        let named = feeder.slots.iter().flat_map(Slot::sources).filter(|source| source.parse::<f64>().is_err());
        Self(named.map(|name| simplified(name)).collect())
    }

    pub(super) fn any_among(&self, names: &[String]) -> bool {
        names.iter().any(|name| self.0.contains(&simplified(name)))
    }
}

/// The position of the column that `name` is the number of, among `count` that have no names.
pub(super) fn numbered_column(name: &str, count: usize) -> Result<usize> {
    match name.trim().parse::<usize>() {
        Ok(number) if (1..=count).contains(&number) => Ok(number - 1),
        Ok(number) => Err(error!(Data, "there is no column {number}: they are numbered from 1 to {count}")),
        Err(_) => Err(error!(Data, "there is no column named `{name}`, since the columns have no names")
            .hint(format_args!("give its number, from 1 to {count}"))),
    }
}

impl Slot {
    /// The positions of the columns that it was given, among `count` that have no names.
    fn numbered_columns(&self, count: usize) -> Result<Vec<usize>> {
        self.columns.iter().map(|name| numbered_column(name, count)).collect()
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
        let index = Names::new(names);
        let may_infer_columns = |slot: &Slot| slot.may_infer_columns() && index.matches(&slot.sources()[0]).is_none();
        let open = feeder.slots.iter().position(may_infer_columns);
        let of_slot = |(at, slot): (usize, &Slot)| {
            slot.sources().iter().filter(|_| open != Some(at)).map(|name| index.find(name, "column")).collect()
        };
        let mut columns = Self(feeder.slots.iter().enumerate().map(of_slot).collect::<Result<_>>()?);
        if let Some((open, slot)) = open.map(|open| (open, &feeder.slots[open])) {
            // Dataframes are saved with an index that has no name.
            let is_index =
                |name: &str| name.is_empty() || name.starts_with("Unnamed: ") || name.starts_with("__index_level_");
            let mut left = columns.left_over(names.len());
            left.retain(|&column| !is_index(&names[column]));
            if Some(left.len()) != slot.width() {
                let hint = format!(
                    "{} columns are left over for {}; name its own with `Feeder::columns`",
                    left.len(),
                    slot.ty
                );
                return Err(index.missing(&slot.sources()[0], "column").hint(hint));
            }
            columns.0[open] = left;
        }
        Ok(columns)
    }

    /// The position of each input's first column.
    pub(super) fn firsts(&self) -> Arc<[usize]> {
        self.0.iter().map(|columns| columns[0]).collect()
    }

    /// Those of `count` columns that no input has.
    fn left_over(&self, count: usize) -> Vec<usize> {
        let mut is_taken = vec![false; count];
        self.0.iter().flatten().for_each(|&column| is_taken[column] = true);
        (0..count).filter(|&column| !is_taken[column]).collect()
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

    /// For `count` columns without names. An input that was given columns has those, by their numbers. The others
    /// share the rest in order: one for each input, or else as many for each as it is wide.
    pub(super) fn in_order(feeder: &Feeder, count: usize) -> Result<Self> {
        let mut columns = Self(feeder.slots.iter().map(|slot| slot.numbered_columns(count)).collect::<Result<_>>()?);
        let left = columns.left_over(count);
        let open: Vec<_> = feeder.slots.iter().zip(&mut columns.0).filter(|(_, own)| own.is_empty()).collect();
        let widths: Vec<_> =
            open.iter().map(|(slot, _)| slot.width().filter(|_| left.len() != open.len()).unwrap_or(1)).collect();
        let needed = widths.iter().sum::<usize>();
        if !open.is_empty() && (needed != left.len() || widths.contains(&0)) {
            let error = if left.len() == count {
                error!(Data, "there are {count} columns without names, but the inputs need {needed}")
            } else {
                error!(Data, "{} columns without names are left over, but the other inputs need {needed}", left.len())
            };
            return Err(error.hint("choose columns by their numbers with `Feeder::columns`"));
        }
        let mut left = left.into_iter();
        for ((_, own), width) in open.into_iter().zip(widths) {
            own.extend(left.by_ref().take(width));
        }
        Ok(columns)
    }

    /// The record of one row. `cell` adds the contents of a column, and is told whether that is the only one of its
    /// input. `title` names a column.
    pub(super) fn record(
        &self,
        feeder: &Feeder,
        title: impl Fn(usize) -> String,
        mut cell: impl FnMut(usize, bool, &mut Nested<'_>) -> Result<()>,
    ) -> Result<Record> {
        let tensor = |(slot, columns): (&Slot, &Vec<usize>)| {
            let mut nested = Nested::new(slot);
            let is_alone = columns.len() == 1;
            let at = |column| move |error: Error| (column, error);
            let mut add = |nested: &mut Nested<'_>| {
                columns.iter().try_for_each(|&column| cell(column, is_alone, nested).map_err(at(column)))
            };
            let added = if is_alone { add(&mut nested) } else { nested.list(add) };
            let tensor = added.and_then(|()| nested.into_tensor().map_err(at(columns[0])));
            tensor.map_err(|(column, error)| error.context(format_args!("column {}", title(column))))
        };
        feeder.slots.iter().zip(&self.0).map(tensor).collect()
    }
}

/// For formats whose records are lists of whole tensors: the position of each input's tensor among `count`.
pub(super) fn tensor_positions(feeder: &Feeder, count: usize) -> Result<Vec<usize>> {
    let only = |(slot, own): (&Slot, Vec<usize>)| match own[..] {
        [only] => Ok(only),
        _ => Err(error!(Data, "`{}` cannot be made of several tensors", slot.name)),
    };
    feeder.slots.iter().zip(Columns::in_order(feeder, count)?.0).map(only).collect()
}
