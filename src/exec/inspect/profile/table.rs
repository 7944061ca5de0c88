//! The text of a profile.

use std::fmt;
use std::time::Duration;

use indexmap::{IndexMap, IndexSet};

use super::totals::{ProfileRow, Totals};
use crate::erased::{IteratorExt, SliceExt};
use crate::exec::compile::Label;
use crate::exec::cpu::CallTotal;
use crate::origin::outer_scopes;

/// The most rows of a table in the short form.
const ROWS: usize = 10;
/// The table of scopes has more, since a scope and those inside it each take a row.
const SCOPE_ROWS: usize = 20;
/// The most characters of a call's description in the short form.
const DESCRIPTION_WIDTH: usize = 56;

/// Writes the four tables, in full if the format is `{:#}`.
pub(super) fn write_all(f: &mut fmt::Formatter<'_>, totals: &Totals) -> fmt::Result {
    let limit = |short: usize| if f.alternate() { usize::MAX } else { short };
    let (rows, scope_rows, width) = (limit(ROWS), limit(SCOPE_ROWS), limit(DESCRIPTION_WIDTH));
    let all = totals.time();

    write_calls(f, totals, rows, width)?;
    write_totals(f, "by op", &totals.by_op(), rows, all)?;
    write_totals(f, "by scope", &as_tree(totals.by_scope(), scope_rows), scope_rows, all)?;
    write_totals(f, "by source", &totals.by_source(), rows, all)?;
    writeln!(f, "\n{:>10.3} in all", milliseconds(all))
}

fn write_calls(f: &mut fmt::Formatter<'_>, totals: &Totals, limit: usize, max_width: usize) -> fmt::Result {
    let all = totals.time();
    let shown = &totals.calls[..limit.min(totals.calls.len())];
    let descriptions: Vec<_> = shown.iter().map(|call| describe(&call.label, max_width)).collect_dyn();
    let width = descriptions.iter().map(|text| text.chars().count()).max().unwrap_or(0).min(u16::MAX.into());
    writeln!(f, "{:>10} {:>8} {:>8} {:>8}  {:width$}  source", "ms", "share", "GFLOP/s", "calls", "op")?;
    for (CallTotal { label, calls, time, flops, .. }, description) in shown.iter().zip(descriptions) {
        let share = if label.op == "scan" { format!("({})", share(*time, all)) } else { share(*time, all) };
        let rate = if *flops > 0.0 { format!("{:.1}", flops / time.as_nanos().max(1) as f64) } else { String::new() };
        let ms = milliseconds(*time);
        let source = printable(&totals.source_of_call(label));
        writeln!(f, "{ms:>10.3} {share:>8} {rate:>8} {calls:>8}  {description:width$}  {source}")?;
    }
    write_omitted(f, totals.calls.len() - shown.len(), 39)
}

fn write_totals(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    rows: &[ProfileRow],
    limit: usize,
    all: Duration,
) -> fmt::Result {
    writeln!(f, "\n{:>10} {:>8} {:>8}  {title}", "ms", "share", "calls")?;
    for ProfileRow { name, time, calls } in rows.iter().take(limit) {
        writeln!(f, "{:>10.3} {:>8} {calls:>8}  {}", milliseconds(*time), share(*time, all), printable(name))?;
    }
    write_omitted(f, rows.len().saturating_sub(limit), 30)
}

fn write_omitted(f: &mut fmt::Formatter<'_>, count: usize, indent: usize) -> fmt::Result {
    if count == 0 { Ok(()) } else { writeln!(f, "{:indent$}... and {count} more", "") }
}

/// Puts the slowest `limit` scopes in the order of a tree, each indented under the scope around it. The others follow.
fn as_tree(mut rows: Vec<ProfileRow>, limit: usize) -> Vec<ProfileRow> {
    // A scope with nothing but one inner scope would only repeat that one's numbers.
    let numbers: IndexMap<_, _> = rows.iter().map(|row| (row.name.clone(), (row.time, row.calls))).collect_dyn();
    let repeats = numbers.iter().filter_map(|(name, own)| {
        let (outer, _) = name.rsplit_once('.')?;
        (numbers.get(outer) == Some(own)).then_some(outer)
    });
    let repeats: IndexSet<_> = repeats.collect_dyn();
    rows.retain(|row| !repeats.contains(row.name.as_str()));

    let omitted = rows.split_off(limit.min(rows.len()));
    let ranks: IndexSet<_> = rows.iter().map(|row| row.name.as_str()).collect_dyn();
    let with_path = |(rank, row): (usize, &ProfileRow)| {
        let outer_ranks = outer_scopes(&row.name).filter_map(|outer| ranks.get_index_of(outer));
        let path: Vec<_> = outer_ranks.chain([rank]).collect_dyn();
        let name = "  ".repeat(path.len() - 1) + &row.name;
        (path, ProfileRow { name, ..*row })
    };
    let mut tree: Vec<_> = rows.iter().enumerate().map(with_path).collect_dyn();
    tree.sort_dyn_by_key(|(path, _)| path.clone());
    tree.into_iter().map(|(_, row)| row).chain(omitted).collect_dyn()
}

/// A call's op and details, in at most `width` characters.
fn describe(label: &Label, width: usize) -> String {
    let text = printable(&format!("{}{} {}", if label.in_loop { "> " } else { "" }, label.op, label.detail));
    if text.chars().count() <= width { text } else { text.chars().take(width - 3).chain("...".chars()).collect_dyn() }
}

/// Escapes control characters, since a name from a file could otherwise break a row or drive the terminal.
fn printable(name: &str) -> String {
    let mut text = String::new();
    for character in name.chars() {
        if character.is_control() { text.extend(character.escape_default()) } else { text.push(character) }
    }
    text
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

fn share(time: Duration, all: Duration) -> String {
    format!("{:.1}%", if all.is_zero() { 0.0 } else { 100.0 * time.div_duration_f64(all) })
}
