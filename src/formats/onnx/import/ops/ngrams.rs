//! `TfIdfVectorizer` on integers, which counts the n-grams of a pool in each row.

use super::Node;
use crate::error::{Result, ensure, error};
use crate::formats::build::{iota, size};
use crate::ir::Var;
use crate::ir::ops::ScatterAdd;
use crate::tensor::{DType, Tensor};

table! { n;
    TfIdfVectorizer "max_gram_length min_gram_length max_skip_count mode=TF|IDF|TFIDF ngram_counts ngram_indexes pool_int64s weights" => vectorize(n)?;
}

/// An n-gram of the pool, and its column in the result.
type Entry<'a> = (&'a [i64], usize);

fn vectorize<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let g = n.g();
    let x = n.x(0)?;
    let rank = x.ty().require_integer()?.rank();
    ensure!(matches!(rank, 1 | 2), Type, "expected a vector or a matrix, not {}", x.ty());
    let rows = if rank == 1 { x.unsqueeze(0) } else { x }.cast(DType::I64);
    let pool = n.required("pool_int64s", n.ints("pool_int64s"))?;
    let (starts, columns) = (n.counts("ngram_counts")?, n.counts("ngram_indexes")?);
    let lengths = n.count("min_gram_length")?..=n.count("max_gram_length")?;
    let skips = n.count("max_skip_count")?;
    let width = columns.iter().max().map_or(0, |last| last + 1);

    let misfit = || error!(Format, "`ngram_counts` and `ngram_indexes` do not fit the pool");
    let mut counts = g.fill(crate::Type::new(DType::F32, [rows.dim(0), width.into()]), 0.0);
    let mut columns_left = &columns[..];
    for (len, &start) in (1..).zip(&starts) {
        let grams = pool.get(start..starts.get(len).copied().unwrap_or(pool.len()));
        let grams = grams.filter(|grams| grams.len().is_multiple_of(len)).ok_or_else(misfit)?;
        let own = columns_left.split_off(..grams.len() / len).ok_or_else(misfit)?;
        if lengths.contains(&len) && !own.is_empty() {
            let mut entries = Vec::from_iter(grams.chunks(len).zip(own.iter().copied()));
            entries.sort_unstable();
            counts = counts + occurrences(rows, &entries, if len == 1 { 0 } else { skips }, width)?;
        }
    }
    let mut values = if n.text("mode") == "IDF" { counts.minimum(1.0) } else { counts };
    if let Some(weights) = n.floats("weights").filter(|_| n.text("mode") != "TF") {
        ensure!(weights.len() == columns.len(), Format, "needs a weight for each n-gram of the pool");
        let mut by_column = vec![0.0; width];
        columns.iter().zip(weights).for_each(|(&column, &weight)| by_column[column] = weight);
        values = values * g.constant(&Tensor::new([width], by_column)?);
    }
    Ok(if rank == 1 { values.squeeze(0) } else { values })
}

/// How often each n-gram occurs in each row, with up to `skips` items between its neighbours, as `[rows, width]`. The
/// entries are sorted and of one length, and each candidate is found among them by bisection.
fn occurrences<'g>(rows: Var<'g>, entries: &[Entry<'_>], skips: usize, width: usize) -> Result<Var<'g>> {
    let g = rows.guard();
    let len = entries[0].0.len();
    let list = |item: &dyn Fn(&Entry<'_>) -> i64| {
        Tensor::new([entries.len()], Vec::from_iter(entries.iter().map(item))).map(|it| g.constant(&it))
    };
    // A candidate has a stride and a start: `[rows, strides, starts]`.
    let steps = size(g, &rows.dim(1));
    let place =
        |offset: usize| rows.indices_along(1) + (iota(g, &(skips + 1).into()).unsqueeze(1) + 1.0) * offset as f64;
    let mut items = Vec::new();
    for offset in 0..len {
        items.push((rows.gather_along(1, place(offset).minimum(steps - 1.0)), list(&|entry| entry.0[offset])?));
    }
    let mut found = items[0].0.fill_like(0.0);
    for bit in (0..=entries.len().ilog2()).rev() {
        let next = (found + (1u64 << bit) as f64).minimum((entries.len() - 1) as f64);
        let is_at_most = items.iter().rev().fold(g.fill("bool[]", 1.0), |rest, &(given, pool)| {
            pool.gather(next).less(given) | (pool.gather(next).equal(given) & rest)
        });
        found = is_at_most.select(next, found);
    }
    let is_match =
        items.iter().fold(place(len - 1).less(steps), |all, &(given, pool)| all & pool.gather(found).equal(given));
    let cells = rows.indices_along(0).aligned_first(3) * width as f64 + list(&|entry| entry.1 as i64)?.gather(found);
    let counts = is_match.cast(DType::F32).apply_with(ScatterAdd { rows: rows.dim(0) * width }, cells);
    Ok(counts.reshaped(&[rows.dim(0), width.into()]))
}
