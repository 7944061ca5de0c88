//! Resolving the names and handles that a caller feeds and fetches.

use smallvec::SmallVec;

use super::declared::Declared;
use crate::error::{ErrorKind, Result, error};
use crate::exec::scope::Scope;
use crate::ir::{Graph, Init, Key, Kind, Value};
use crate::tensor::{Scalar, Tensor};

/// A tensor that is fed to a run.
#[derive(Clone, Copy)]
pub(crate) struct Feed<'a> {
    /// The position of its declaration.
    pub(crate) position: usize,
    pub(crate) tensor: &'a Tensor,
}

/// The feeds of a run. They are stored inline, so that a usual run does not allocate for them.
pub(crate) type FeedList<'a> = SmallVec<[Feed<'a>; 8]>;

/// What is fed and fetched. With the program, this decides what a run computes, so it is the key of the plan cache.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Request {
    /// The positions of the declarations that are fed, in ascending order.
    pub(crate) fed: SmallVec<[usize; 8]>,
    pub(crate) fetches: SmallVec<[Value; 8]>,
    /// The positions of the scalar parameters that are compiled as constants.
    pub(crate) folded: Vec<usize>,
}

impl Request {
    /// Looks up the keys of feeds and fetches. The feeds are returned in the order of their declarations.
    pub(crate) fn resolve<'a, 'k, 'f>(
        graph: &Graph,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        mut fetches: impl Iterator<Item = Key<'f>>,
    ) -> Result<(Self, FeedList<'a>)> {
        Self::resolve_keys(graph, &mut feeds.into_iter().map(|(key, tensor)| (key.into(), tensor)), &mut fetches)
    }

    /// The body of [`resolve`](Self::resolve). It is not generic, so callers do not each compile a copy.
    fn resolve_keys<'a, 'k, 'f>(
        graph: &Graph,
        keyed_feeds: &mut dyn Iterator<Item = (Key<'k>, &'a Tensor)>,
        fetch_keys: &mut dyn Iterator<Item = Key<'f>>,
    ) -> Result<(Self, FeedList<'a>)> {
        let interface = &graph.interface;
        let mut feeds = FeedList::new();
        for (key, tensor) in keyed_feeds {
            let position = interface.declared(key).map_err(|error| error.with_kind(ErrorKind::Feed))?;
            feeds.insert(feeds.partition_point(|feed| feed.position < position), Feed { position, tensor });
        }
        if let Some(pair) = feeds.windows(2).find(|pair| pair[0].position == pair[1].position) {
            return Err(error!(Feed, "`{}` is fed twice", Declared::at(graph, pair[0].position).name));
        }

        let mut request = Self { fed: feeds.iter().map(|feed| feed.position).collect(), ..Self::default() };
        // The name of state usually stands for its updated value. But state that is fed is not updated, so its name
        // then stands for the fed value.
        let overrides_state = request.fed.iter().any(|&position| interface.declarations[position].update.is_some());
        for key in fetch_keys {
            let value = match overrides_state.then(|| interface.declared(key)) {
                Some(Ok(position)) if request.is_fed(position) => interface.declarations[position].value,
                _ => interface.value(key)?,
            };
            request.fetches.push(value);
        }
        Ok((request, feeds))
    }

    /// The parameters that are folded, each with its value.
    pub(crate) fn folded_values(&self, graph: &Graph) -> Vec<(Value, Scalar)> {
        let initial_value = |&position: &usize| {
            let declared = &graph.interface.declarations[position];
            let Some(Init::Value(tensor)) = declared.kind.init() else { return None };
            Some((declared.value, tensor.scalars().next()?))
        };
        self.folded.iter().filter_map(initial_value).collect()
    }

    /// Folds each frozen scalar parameter that still has its initial value, as those of an imported model usually do.
    /// Setting or feeding one makes another request, which reads it at run time.
    pub(crate) fn with_folded_scalars(mut self, graph: &Graph, scope: &Scope) -> Self {
        let interface = &graph.interface;
        for name in &interface.frozen {
            if let Some((position, _, declared)) = interface.declarations.get_full(name)
                && let Kind::Parameter(Init::Value(initial)) = &declared.kind
                && initial.shape().iter().all(|&size| size == 1)
                && declared.update.is_none()
                && !self.is_fed(position)
                && scope.find(name).is_none_or(|stored| stored == initial)
            {
                self.folded.push(position);
            }
        }
        self
    }

    pub(crate) fn is_fed(&self, position: usize) -> bool {
        self.fed.binary_search(&position).is_ok()
    }
}
