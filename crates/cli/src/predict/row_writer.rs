//! Writing the rows of the input with further columns, as CSV or JSON Lines.

use std::borrow::Cow;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rillgraph::data::{Cell, TableRow};
use rillgraph_recipe::extension;
use serde_json::Value as Json;

use super::Output;
use crate::paths::cannot_write;

pub(crate) struct RowWriter {
    output: Output,
    /// None for JSON Lines.
    delimiter: Option<u8>,
    /// The names of the columns that are added.
    added: &'static [&'static str],
    /// The names of the input's columns, once the header of a CSV file is written.
    header: Option<Vec<String>>,
}

impl RowWriter {
    pub(crate) fn check_extension(path: &Path) -> Result<()> {
        let is_known = ["csv", "tsv", "jsonl", "ndjson"].contains(&extension(path).as_str());
        ensure!(is_known, "{}: predictions are written as .csv, .tsv or .jsonl", path.display());
        Ok(())
    }

    pub(crate) fn new(output: Output, added: &'static [&'static str]) -> Self {
        let delimiter = match extension(&output.path).as_str() {
            "csv" => Some(b','),
            "tsv" => Some(b'\t'),
            _ => None,
        };
        Self { output, delimiter, added, header: None }
    }

    /// Writes a row of the input, if that has columns, with a value for each added column.
    pub(crate) fn write(&mut self, row: Option<&TableRow>, values: &[Json]) -> Result<()> {
        let cells = Vec::from_iter(row.into_iter().flat_map(TableRow::cells));
        if self.delimiter.is_none() {
            return self.write_object(&cells, values).with_context(|| cannot_write(&self.output.path));
        }
        if self.header.is_none() {
            self.write_header(cells.iter().map(|(name, _)| (*name).to_owned()).collect())?;
        }
        let header = self.header.as_deref().unwrap_or_default();
        let mut texts = Vec::from_iter(cells.iter().map(|(_, cell)| Cow::from(cell.text())));
        // The keys of JSON Lines may differ from line to line, and the columns of several files from file to file.
        if !cells.iter().map(|(name, _)| name).eq(header) {
            texts = vec![Cow::from(""); header.len()];
            for (name, cell) in &cells {
                let Some(column) = header.iter().position(|own| own == name) else {
                    let place = row.map(TableRow::place).unwrap_or_default();
                    bail!("{place}: the first row has no column `{name}`, so CSV cannot hold it; write .jsonl instead");
                };
                texts[column] = cell.text().into();
            }
        }
        self.write_record(texts.into_iter().chain(values.iter().map(|value| cell_text(value).into())))
    }

    pub(crate) fn finish(mut self) -> Result<()> {
        if self.delimiter.is_some() && self.header.is_none() {
            self.write_header(Vec::new())?;
        }
        self.output.finish()
    }

    fn write_header(&mut self, names: Vec<String>) -> Result<()> {
        let own = Vec::from_iter(names.iter().map(|name| self.renamed(name).into_owned().into()));
        self.write_record(own.into_iter().chain(self.added.iter().map(|&name| name.into())))?;
        self.header = Some(names);
        Ok(())
    }

    /// What a column of the input is called in the output. It gives way to an added one, as that of an earlier run does.
    fn renamed<'a>(&self, name: &'a str) -> Cow<'a, str> {
        let is_taken = self.added.contains(&name.trim_start_matches("input_"));
        if is_taken { format!("input_{name}").into() } else { name.into() }
    }

    fn write_record<'a>(&mut self, texts: impl Iterator<Item = Cow<'a, str>>) -> Result<()> {
        const BUFFER: usize = 256;

        let mut builder = csv::WriterBuilder::new();
        let mut line =
            builder.delimiter(self.delimiter.unwrap_or(b',')).buffer_capacity(BUFFER).from_writer(Vec::new());
        line.write_record(texts.map(escape_formula))?;
        self.output.writer.write_all(&line.into_inner()?).with_context(|| cannot_write(&self.output.path))
    }

    fn write_object(&mut self, cells: &[(&str, &Cell)], values: &[Json]) -> std::io::Result<()> {
        let own = cells.iter().map(|(name, cell)| match cell {
            Cell::Text(text) => format!("{}:{}", Json::from(self.renamed(name)), Json::from(text.as_str())),
            Cell::Json(json) => format!("{}:{json}", Json::from(self.renamed(name))),
        });
        let added = self.added.iter().zip(values).map(|(name, value)| format!("\"{name}\":{value}"));
        let entries = Vec::from_iter(own.chain(added)).join(",");
        writeln!(self.output.writer, "{{{entries}}}")
    }
}

/// Tags have spaces between them, as in data files. Any other list is JSON.
fn cell_text(value: &Json) -> String {
    match value {
        Json::String(text) => text.clone(),
        Json::Array(items) if items.iter().all(Json::is_string) => {
            Vec::from_iter(items.iter().map(cell_text)).join(" ")
        }
        other => other.to_string(),
    }
}

/// Puts an apostrophe before text that a spreadsheet would take for a formula. A negative number stays one, and so
/// does a lone sign, which is a common label.
fn escape_formula(text: Cow<'_, str>) -> String {
    let is_number = text.ends_with(|c: char| c.is_ascii_digit()) && text.replace(',', ".").parse::<f64>().is_ok();
    let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula && !is_number && !matches!(&*text, "+" | "-") { format!("'{text}") } else { text.into_owned() }
}
