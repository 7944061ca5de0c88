//! Telling each replica the sizes of the whole batch.

use std::sync::Arc;

use super::ranks::Ranks;
use crate::error::Result;
use crate::exec::request::{Bindings, longest_length};
use crate::passes::GlobalSize;

/// A symbol or level of which each replica has its own part.
#[derive(Clone, Copy)]
pub(super) struct ShardedSize<'a> {
    pub(super) name: &'a Arc<str>,
    pub(super) is_level: bool,
}

/// For each of some sharded sizes, binds on every replica its [total and its offset](GlobalSize). For a level, it also
/// sets the greatest length to that of the whole batch. The replicas of all ranks count.
pub(super) fn bind_global_sizes(
    replicas: &mut [&mut Bindings<'_>],
    sizes: &[ShardedSize<'_>],
    ranks: Option<&Ranks>,
) -> Result<()> {
    // Each rank reports two numbers for each size: the sum over its replicas, and their greatest length.
    let mut report = Vec::new();
    for &ShardedSize { name, is_level } in sizes {
        let total = replicas.iter().map(|replica| replica.named_size(name)).fold(0, usize::saturating_add);
        let lengths = replicas.iter().filter(|_| is_level).map(|replica| longest_length(replica.named_offsets(name)));
        report.extend([total as u64, lengths.max().unwrap_or(0) as u64]);
    }
    let reports = match ranks {
        Some(ranks) => ranks.gather_numbers(&report)?,
        None => vec![report],
    };

    for (index, &ShardedSize { name, is_level }) in sizes.iter().enumerate() {
        let sum = |reports: &[Vec<u64>]| reports.iter().map(|it| it[2 * index] as usize).fold(0, usize::saturating_add);
        let total = sum(&reports);
        let longest = reports.iter().map(|report| report[2 * index + 1] as usize).max().unwrap_or(0);
        let mut offset = sum(&reports[..ranks.map_or(0, Ranks::rank)]);
        for replica in &mut *replicas {
            replica.define_symbol(GlobalSize::Total.symbol(name), total);
            replica.define_symbol(GlobalSize::Offset.symbol(name), offset);
            if is_level {
                replica.override_longest(name, longest);
            }
            offset = offset.saturating_add(replica.named_size(name));
        }
    }
    Ok(())
}
