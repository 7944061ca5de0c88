//! Dealing the items of a batch out to replicas.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::bindings::Bindings;
use super::request::{Feeds, declaration};
use super::settings::Strategy;
use crate::error::{ErrorKind, Result, ensure};
use crate::ir::{Graph, ReaderBinding};
use crate::passes::Sharding;
use crate::tensor::{Record, Tensor};

pub(super) type FeedVec<'a> = Vec<(usize, &'a Tensor)>;

/// What the caller feeds.
#[derive(Clone, Copy)]
pub(super) enum Given<'a> {
    Whole(&'a Feeds<'a>),
    /// The same inputs for each replica.
    Each(&'a [FeedVec<'a>]),
}

impl<'a> Given<'a> {
    /// The feeds of a run that shards nothing.
    pub(super) fn undivided(self, graph: &Graph) -> Result<&'a Feeds<'a>> {
        match self {
            Given::Whole(feeds) => Ok(feeds),
            Given::Each(each) => require_alike(graph, each, |_| Ok(None)).map(|()| &each[0][..]),
        }
    }
}

/// Fails unless the replicas' feeds differ only along the sharded axis of each declaration.
fn require_alike(graph: &Graph, each: &[FeedVec<'_>], axis: impl Fn(usize) -> Result<Option<usize>>) -> Result<()> {
    for (index, &(position, first)) in each[0].iter().enumerate() {
        let (name, axis) = (declaration(graph, position).0, axis(position)?);
        for (replica, own) in each.iter().map(|feeds| feeds[index].1).enumerate() {
            match axis {
                Some(axis) => {
                    let [own_type, first_type] = [own, first].map(|tensor| move || tensor.describe());
                    ensure!(
                        own.joins_with(first, axis),
                        Feed,
                        "`{name}` is {} on replica {replica}, but {} on replica 0",
                        own_type(),
                        first_type()
                    );
                }
                None => {
                    ensure!(
                        own == first,
                        Feed,
                        "`{name}` is not shared out, but differs between replicas 0 and {replica}"
                    );
                }
            }
        }
    }
    Ok(())
}

/// The feeds of one replica, with the positions of their declarations.
type Hand = Vec<(usize, Tensor)>;

pub(super) struct Dealer<'a> {
    pub(super) graph: &'a Graph,
    pub(super) sharding: &'a Sharding,
    pub(super) strategy: &'a Strategy,
}

impl<'a> Dealer<'a> {
    pub(super) fn axis(&self, position: usize) -> Result<Option<usize>> {
        let (name, ty, declared) = declaration(self.graph, position);
        self.sharding
            .axis(ty)
            .map_err(|error| error.context(format_args!("cannot share out `{name}`")).at(declared.origin))
    }

    /// Each replica gets a batch of each reader, or an empty one. They are joined and split again if they are
    /// to be balanced, or must line up with a feed that is split.
    pub(super) fn deal(
        &self,
        given: Given<'_>,
        readers: &[ReaderBinding],
        batches: &[Vec<Record>],
    ) -> Result<Vec<Hand>> {
        let replicas = self.strategy.replicas;
        let owned = |feeds: &Feeds<'_>| -> Hand {
            feeds.iter().map(|&(position, tensor)| (position, tensor.clone())).collect()
        };
        let read = readers.iter().zip(batches).flat_map(|(supply, batches)| {
            let parts = |slot: usize| batches.iter().map(|batch| &batch[slot]).collect::<Vec<_>>();
            supply.inputs.iter().enumerate().map(move |(slot, &position)| (position, parts(slot)))
        });
        let is_short = |batches: &Vec<Record>| {
            batches.get(replicas - 1).is_none_or(|last| last[0].items(0) < batches[0][0].items(0))
        };
        let splits = |feeds: &Feeds<'_>| {
            feeds.iter().any(|feed| !matches!(self.axis(feed.0), Ok(None)))
                || (self.strategy.balances && batches.iter().any(is_short))
        };
        let mut hands = match given {
            Given::Whole(feeds) if splits(feeds) => {
                let mut whole = owned(feeds);
                for (position, parts) in read {
                    let failure = |error: crate::Error| {
                        error
                            .with_kind(ErrorKind::Feed)
                            .context(format_args!("`{}`", declaration(self.graph, position).0))
                    };
                    whole.push((position, Tensor::join(&parts, 0, "batch").map_err(failure)?));
                }
                return self.split(&whole);
            }
            Given::Whole(feeds) => vec![owned(feeds); replicas],
            Given::Each(each) => each.iter().map(|feeds| owned(feeds)).collect(),
        };
        for (position, parts) in read {
            for (replica, hand) in hands.iter_mut().enumerate() {
                hand.push((
                    position,
                    parts.get(replica).map_or_else(|| parts[0].part(0, 0..0), |&part| Ok(part.clone()))?,
                ));
            }
        }
        Ok(hands)
    }

    /// Gives each replica a run of items with about as many rows as any other's.
    fn split(&self, whole: &Hand) -> Result<Vec<Hand>> {
        let feeds: FeedVec<'_> = whole.iter().map(|(position, tensor)| (*position, tensor)).collect();
        let (bindings, names) = (Bindings::new(self.graph, &feeds, false)?, &self.sharding.names);
        // Where each item of a root starts, in its own terms and in those of each level under it.
        let mut starts = FxHashMap::<&Arc<str>, Vec<usize>>::default();
        for (name, parent) in names {
            let own = match parent {
                Some(parent) => starts[parent].iter().map(|&entry| bindings.named_offsets(name)[entry]).collect(),
                None => (0..=bindings.named_size(name)).collect(),
            };
            starts.insert(name, own);
        }
        // Roots with as many items are cut alike, since the program may pair those.
        let cuts = |name: &Arc<str>| {
            let alike = starts.values().filter(|other| other.len() == starts[name].len());
            let weights: Vec<usize> =
                (0..starts[name].len()).map(|item| alike.clone().map(|starts| starts[item]).sum()).collect();
            even_cuts(&weights, self.strategy.replicas).into_iter().map(|item| starts[name][item]).collect::<Vec<_>>()
        };
        let mut hands = vec![Hand::new(); self.strategy.replicas];
        for (position, tensor) in whole {
            let (axis, shape) = (self.axis(*position)?, declaration(self.graph, *position).1.shape());
            let cut = axis.and_then(|axis| Some((axis, cuts(shape[axis].root().atom()?.name()?))));
            for (replica, hand) in hands.iter_mut().enumerate() {
                let part = cut.as_ref().map(|(axis, cuts)| tensor.part(*axis, cuts[replica]..cuts[replica + 1]));
                hand.push((*position, part.unwrap_or_else(|| Ok(tensor.clone()))?));
            }
        }
        Ok(hands)
    }

    /// The sizes of each replica, with what it knows of the others'.
    pub(super) fn bind<'f>(&self, each: &[FeedVec<'f>]) -> Result<Vec<Bindings<'f>>>
    where
        'a: 'f,
    {
        let own = |(replica, feeds): (usize, &FeedVec<'f>)| {
            Bindings::new(self.graph, feeds, false).map_err(|error| error.note(format!("on replica {replica}")))
        };
        let mut bindings = each.iter().enumerate().map(own).collect::<Result<Vec<_>>>()?;
        require_alike(self.graph, each, |position| self.axis(position))?;
        let names: Vec<_> = self.sharding.names.iter().map(|(name, parent)| (name, parent.is_some())).collect();
        Bindings::tally(&mut Vec::from_iter(&mut bindings), &names, self.strategy.ranks.as_deref())?;
        Ok(bindings)
    }

    /// How many items of the batch a replica has.
    pub(super) fn items(&self, bindings: &Bindings<'_>) -> usize {
        self.sharding.names.first().map_or(0, |(root, _)| bindings.named_size(root))
    }
}

/// Where each of `parts` runs of items starts, and the last ends. `totals` has the weight before each item,
/// and of all. Each run takes an even share of what is left, so any empty ones come last.
fn even_cuts(totals: &[usize], parts: usize) -> Vec<usize> {
    let (count, mut cuts) = (totals.len() - 1, vec![0]);
    for left in (1..=parts).rev() {
        let start = cuts[cuts.len() - 1];
        let goal = totals[start] + (totals[count] - totals[start]).div_ceil(left);
        let end = totals.partition_point(|&total| total < goal);
        let is_too_far = end > start + 1 && goal - totals[end - 1] < totals[end] - goal;
        cuts.push(end - usize::from(is_too_far));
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
