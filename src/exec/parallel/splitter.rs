//! Dividing the items of a batch between replicas.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::global_sizes::{ShardedSize, bind_global_sizes};
use super::ranks::Ranks;
use super::strategy::Strategy;
use crate::error::{ErrorKind, Result, ensure};
use crate::exec::request::{Batches, Bindings, Declared, Feed, FeedList};
use crate::ir::Graph;
use crate::passes::Sharding;
use crate::tensor::{Record, Tensor};

/// What the caller feeds.
#[derive(Clone, Copy)]
pub(super) enum CallerFeeds<'a, 't> {
    /// The whole batch, which has yet to be divided.
    Whole(&'a [Feed<'t>]),
    /// The feeds of each replica. All of them feed the same inputs.
    PerReplica(&'a [FeedList<'t>]),
}

impl<'a, 't> CallerFeeds<'a, 't> {
    /// The feeds of a run that shards nothing, in which all replicas must be fed the same.
    pub(super) fn undivided(self, graph: &Graph) -> Result<&'a [Feed<'t>]> {
        match self {
            CallerFeeds::Whole(feeds) => Ok(feeds),
            CallerFeeds::PerReplica(each) => require_alike(graph, each, &|_| Ok(None)).map(|()| &each[0][..]),
        }
    }
}

/// The feeds of one replica, which owns its parts of them.
pub(super) type ReplicaFeeds = Vec<OwnedFeed>;

#[derive(Clone)]
pub(super) struct OwnedFeed {
    position: usize,
    tensor: Tensor,
}

fn owned(feeds: &[Feed<'_>]) -> ReplicaFeeds {
    feeds.iter().map(|feed| OwnedFeed { position: feed.position, tensor: feed.tensor.clone() }).collect()
}

pub(super) fn borrowed(feeds: &ReplicaFeeds) -> FeedList<'_> {
    feeds.iter().map(|feed| Feed { position: feed.position, tensor: &feed.tensor }).collect()
}

/// Fails unless the replicas' feeds differ only along the axis that is sharded. `sharded_axis` gives that axis for the
/// position of a declaration.
fn require_alike(
    graph: &Graph,
    each: &[FeedList<'_>],
    sharded_axis: &dyn Fn(usize) -> Result<Option<usize>>,
) -> Result<()> {
    for (index, &Feed { position, tensor: first }) in each[0].iter().enumerate() {
        let name = Declared::at(graph, position).name;
        let axis = sharded_axis(position)?;
        for (replica, own) in each.iter().map(|feeds| feeds[index].tensor).enumerate() {
            if let Some(axis) = axis {
                ensure!(
                    own.joins_with(first, axis),
                    Feed,
                    "`{name}` is {} on replica {replica}, but {} on replica 0",
                    own.describe(),
                    first.describe()
                );
            } else {
                ensure!(own == first, Feed, "`{name}` is not shared out, but differs between replicas 0 and {replica}");
            }
        }
    }
    Ok(())
}

pub(super) struct BatchSplitter<'a> {
    pub(super) graph: &'a Graph,
    pub(super) sharding: &'a Sharding,
}

impl<'a> BatchSplitter<'a> {
    /// The axis along which replicas have their own parts of the declaration at this position, if there is one.
    pub(super) fn sharded_axis(&self, position: usize) -> Result<Option<usize>> {
        let Declared { name, ty, origin, .. } = Declared::at(self.graph, position);
        self.sharding.axis(ty).map_err(|error| error.context(format_args!("cannot share out `{name}`")).at(origin))
    }

    /// The feeds of each replica.
    ///
    /// Usually each replica gets one batch of each reader, or an empty one if the reader has run out. But the batches
    /// are joined and split again if they are to be balanced, or must line up with a feed that is split.
    pub(super) fn split(
        &self,
        strategy: &Strategy,
        feeds: CallerFeeds<'_, '_>,
        batches: &Batches<'_>,
    ) -> Result<Vec<ReplicaFeeds>> {
        let replicas = strategy.replicas;
        let is_short =
            |batches: &[Record]| batches.get(replicas - 1).is_none_or(|last| last[0].items(0) < batches[0][0].items(0));
        let needs_balancing = || strategy.balances && batches.iter().any(|(_, batches)| is_short(batches));
        let is_sharded = |feed: &Feed<'_>| !matches!(self.sharded_axis(feed.position), Ok(None));
        let mut each = match feeds {
            CallerFeeds::Whole(feeds) if feeds.iter().any(is_sharded) || needs_balancing() => {
                return self.split_evenly(&self.joined(feeds, batches)?, replicas);
            }
            CallerFeeds::Whole(feeds) => vec![owned(feeds); replicas],
            CallerFeeds::PerReplica(each) => each.iter().map(|feeds| owned(feeds)).collect(),
        };
        for (reader, batches) in batches.iter() {
            for (column, &position) in reader.inputs.iter().enumerate() {
                for (replica, feeds) in each.iter_mut().enumerate() {
                    let tensor = match batches.get(replica) {
                        Some(batch) => batch[column].clone(),
                        None => batches[0][column].part(0, 0..0)?,
                    };
                    feeds.push(OwnedFeed { position, tensor });
                }
            }
        }
        Ok(each)
    }

    /// The caller's feeds, and the batches of each reader joined into one.
    fn joined(&self, feeds: &[Feed<'_>], batches: &Batches<'_>) -> Result<ReplicaFeeds> {
        let mut whole = owned(feeds);
        for (reader, batches) in batches.iter() {
            for (column, &position) in reader.inputs.iter().enumerate() {
                let parts: Vec<_> = batches.iter().map(|batch| &batch[column]).collect();
                let tensor = Tensor::join(&parts, 0, "batch").map_err(|error| {
                    let name = Declared::at(self.graph, position).name;
                    error.with_kind(ErrorKind::Feed).context(format_args!("`{name}`"))
                })?;
                whole.push(OwnedFeed { position, tensor });
            }
        }
        Ok(whole)
    }

    /// Gives each replica consecutive items of the batch, with about as many rows as every other replica gets.
    fn split_evenly(&self, whole: &ReplicaFeeds, replicas: usize) -> Result<Vec<ReplicaFeeds>> {
        let bindings = Bindings::new(self.graph, &borrowed(whole))?;
        // For each sharded symbol or level, the entry at which each item of the batch starts, and then the total.
        let mut item_starts = FxHashMap::<&Arc<str>, Vec<usize>>::default();
        for (name, parent) in &self.sharding.names {
            let starts = match parent {
                Some(parent) => item_starts[parent].iter().map(|&entry| bindings.named_offsets(name)[entry]).collect(),
                None => (0..=bindings.named_size(name)).collect(),
            };
            item_starts.insert(name, starts);
        }
        // Sizes with the same number of items are cut at the same items, since the program may pair those up.
        let cuts_of = |name: &Arc<str>| {
            let own = &item_starts[name];
            let alike = item_starts.values().filter(|other| other.len() == own.len());
            let weights: Vec<usize> =
                (0..own.len()).map(|item| alike.clone().map(|starts| starts[item]).sum()).collect();
            even_cuts(&weights, replicas).into_iter().map(|item| own[item]).collect::<Vec<_>>()
        };

        let mut each = vec![ReplicaFeeds::new(); replicas];
        for &OwnedFeed { position, ref tensor } in whole {
            let shape = Declared::at(self.graph, position).ty.shape();
            let cut =
                self.sharded_axis(position)?.and_then(|axis| Some((axis, cuts_of(shape[axis].root().atom()?.name()?))));
            for (replica, feeds) in each.iter_mut().enumerate() {
                let tensor = match &cut {
                    Some((axis, cuts)) => tensor.part(*axis, cuts[replica]..cuts[replica + 1])?,
                    None => tensor.clone(),
                };
                feeds.push(OwnedFeed { position, tensor });
            }
        }
        Ok(each)
    }

    /// Checks the feeds of each replica, and binds its own sizes and those of the whole batch.
    pub(super) fn bind(&self, each: &[FeedList<'a>], ranks: Option<&Ranks>) -> Result<Vec<Bindings<'a>>> {
        let mut bindings = Vec::new();
        for (replica, feeds) in each.iter().enumerate() {
            bindings
                .push(Bindings::new(self.graph, feeds).map_err(|error| error.note(format!("on replica {replica}")))?);
        }
        require_alike(self.graph, each, &|position| self.sharded_axis(position))?;
        let sizes = self.sharding.names.iter().map(|(name, parent)| ShardedSize { name, is_level: parent.is_some() });
        bind_global_sizes(&mut Vec::from_iter(&mut bindings), &Vec::from_iter(sizes), ranks)?;
        Ok(bindings)
    }

    /// How many items of the batch a replica with these bindings has.
    pub(super) fn item_count(&self, bindings: &Bindings<'_>) -> usize {
        self.sharding.names.first().map_or(0, |(root, _)| bindings.named_size(root))
    }
}

/// Cuts some items into `parts` consecutive ranges of about the same weight, and returns where each starts and the last
/// ends. `totals` has the weight before each item, and then that of all.
///
/// Each range takes an even share of what is left, so any empty ones come last.
fn even_cuts(totals: &[usize], parts: usize) -> Vec<usize> {
    let total = totals[totals.len() - 1];
    let mut cuts = vec![0];
    for parts_left in (1..=parts).rev() {
        let start = cuts[cuts.len() - 1];
        let goal = totals[start] + (total - totals[start]).div_ceil(parts_left);
        let end = totals.partition_point(|&total| total < goal);
        let overshoots = end > start + 1 && goal - totals[end - 1] < totals[end] - goal;
        cuts.push(end - usize::from(overshoots));
    }
    cuts
}

#[cfg(test)]
mod tests {
    use super::even_cuts;

    #[test]
    fn cuts_are_even() {
        assert_eq!(even_cuts(&[0, 1, 2, 3, 4, 5, 6, 7, 8], 3), [0, 3, 6, 8]);
        assert_eq!(even_cuts(&[0, 1, 2], 4), [0, 1, 2, 2, 2]);
        assert_eq!(even_cuts(&[0, 90, 92, 94, 96], 2), [0, 1, 4]);
        assert_eq!(even_cuts(&[0], 2), [0, 0, 0]);
    }
}
