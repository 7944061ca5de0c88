//! What each format gives a [table](super::table): the cells of its rows, as text.

use std::sync::Arc;

use super::columns::{Columns, Names, numbered_column};
use crate::data::Feeder;
use crate::error::Result;

/// The contents of a cell.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cell {
    /// Any cell of CSV, or a string of another format.
    Text(String),
    /// Any other value, such as a number or a list, written in JSON.
    Json(String),
}

impl Cell {
    /// The contents as text. A null is empty.
    pub fn text(&self) -> &str {
        match self {
            Cell::Json(json) if json == "null" => "",
            Cell::Text(text) | Cell::Json(text) => text,
        }
    }
}

/// One row of a file.
#[derive(Clone, Debug)]
pub(super) struct Cells {
    /// Such as `("line", 7)`.
    pub(super) place: (&'static str, u64),
    pub(super) names: Arc<[String]>,
    pub(super) cells: Vec<Cell>,
    /// The positions of the wanted columns.
    pub(super) chosen: Arc<[usize]>,
}

pub(super) type Rows = Box<dyn Iterator<Item = Result<Cells>> + Send>;

/// The columns that a file must have.
#[derive(Clone, Debug)]
pub(super) enum Wanted {
    /// These, by name, or by number where columns have no names.
    Columns(Vec<String>),
    /// Those of these inputs. The first of each is the one that is chosen.
    Inputs(Feeder),
}

impl Wanted {
    /// Their positions among columns with these names.
    pub(super) fn named(&self, names: &[String]) -> Result<Arc<[usize]>> {
        let index = Names::new(names);
        match self {
            Wanted::Columns(wanted) => wanted.iter().map(|name| index.find(name, "column")).collect(),
            Wanted::Inputs(feeder) => Ok(Columns::named(feeder, names)?.firsts()),
        }
    }

    /// Whether a column is wanted by a number, which a cell of any row may have too.
    pub(super) fn has_numbers(&self) -> bool {
        matches!(self, Wanted::Columns(names) if names.iter().any(|name| name.parse::<usize>().is_ok()))
    }

    /// Their positions among `count` columns without names.
    pub(super) fn numbered(&self, count: usize) -> Result<Arc<[usize]>> {
        match self {
            Wanted::Columns(wanted) => wanted.iter().map(|name| numbered_column(name, count)).collect(),
            Wanted::Inputs(feeder) => Ok(Columns::in_order(feeder, count)?.firsts()),
        }
    }
}

/// What columns without names are called.
pub(super) fn numbered_names(count: usize) -> Arc<[String]> {
    (1..=count).map(|number| number.to_string()).collect()
}
