//! From the names that a caller feeds and fetches to the block that a run computes.

use smallvec::SmallVec;

use super::Scope;
use crate::error::{Result, ensure, error};
use crate::ir::{Block, Declaration, Dim, Graph, Key, Kind, Program, ReaderBinding, Type, Value};
use crate::passes::prune;
use crate::tensor::Tensor;

/// The feeds of a run that has none.
pub const NO_FEEDS: [(&str, &Tensor); 0] = [];
/// The fetches of a run that only updates state.
pub const NO_FETCHES: [&str; 0] = [];

/// The names or handles to fetch. An array gives an array of tensors, and a slice or `Vec` a `Vec`.
pub trait Fetches<'k>: sealed::Sealed<'k> {
    /// The fetched tensors, in order.
    type Output;

    #[doc(hidden)]
    fn collect(tensors: Vec<Tensor>) -> Self::Output;
}

pub(super) mod sealed {
    pub trait Sealed<'k> {
        fn keys(&self) -> impl Iterator<Item = super::Key<'k>>;
    }
}

macro_rules! fetches {
    ($([$($generics:tt)*] $list:ty => $output:ty;)+) => {$(
        impl<'k, K: Into<Key<'k>> + Copy, $($generics)*> sealed::Sealed<'k> for $list {
            fn keys(&self) -> impl Iterator<Item = Key<'k>> {
                self.iter().map(|&key| key.into())
            }
        }

        impl<'k, K: Into<Key<'k>> + Copy, $($generics)*> Fetches<'k> for $list {
            type Output = $output;

            fn collect(tensors: Vec<Tensor>) -> $output {
                <$output>::try_from(tensors).ok().expect("there is a tensor for each fetch")
            }
        }
    )+};
}

fetches! {
    [const N: usize] [K; N] => [Tensor; N];
    [] &[K] => Vec<Tensor>;
    [] &Vec<K> => Vec<Tensor>;
    [] Vec<K> => Vec<Tensor>;
}

/// Fed tensors with the positions of their declarations.
pub(super) type Feeds<'a> = [(usize, &'a Tensor)];
pub(super) type FeedList<'a> = SmallVec<[(usize, &'a Tensor); 8]>;

/// What is fed and fetched. With the program, this decides what a run computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Request {
    pub(super) fed: SmallVec<[usize; 8]>,
    pub(super) fetches: SmallVec<[Value; 8]>,
}

impl Request {
    pub(super) fn resolve<'a, 'k, 'f>(
        graph: &Graph,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        fetches: impl Iterator<Item = Key<'f>>,
    ) -> Result<(Self, FeedList<'a>)> {
        let interface = &graph.interface;
        let feed = |(key, tensor)| {
            Ok((interface.declared(Into::into(key)).map_err(|it| it.with_kind(crate::ErrorKind::Feed))?, tensor))
        };
        let mut feeds: FeedList<'a> = feeds.into_iter().map(feed).collect::<Result<_>>()?;
        feeds.sort_unstable_by_key(|&(position, _)| position);
        if let Some(pair) = feeds.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(error!(Feed, "`{}` is fed twice", declaration(graph, pair[0].0).0));
        }
        let fed: SmallVec<[usize; 8]> = feeds.iter().map(|&(position, _)| position).collect();
        // Fed state is not updated, so its name gives the fed value.
        let overrides = fed.iter().any(|&position| interface.declarations[position].update.is_some());
        let fetch = |key| match overrides.then(|| interface.declared(key)) {
            Some(Ok(position)) if fed.contains(&position) => Ok(interface.declarations[position].value),
            _ => interface.value(key),
        };
        let fetches = fetches.map(fetch).collect::<Result<_>>()?;
        Ok((Self { fed, fetches }, feeds))
    }
}

/// The name, type and rest of the declaration at a position.
pub(super) fn declaration(graph: &Graph, position: usize) -> (&str, &Type, &Declaration) {
    let (name, declared) = graph.interface.declarations.get_index(position).expect("a valid position");
    (name, &graph.block.types[declared.value], declared)
}

/// A request, checked and cut down to what it needs.
pub(super) struct Task {
    /// Takes every declaration, and gives the fetches and then the updates.
    pub(super) block: Block,
    /// The positions of the state that is read from the scope.
    pub(super) reads: Vec<usize>,
    /// The positions of the state that is updated.
    pub(super) updates: Vec<usize>,
    /// The readers that give it a batch.
    pub(super) pulls: Vec<ReaderBinding>,
}

impl Task {
    pub(super) fn new(graph: &Graph, request: &Request) -> Result<Self> {
        let declarations = graph.interface.declarations.values().enumerate();
        let unfed = declarations.filter(|(position, _)| request.fed.binary_search(position).is_err());
        let updated = unfed.clone().filter_map(|(position, declared)| Some((position, declared.update?)));
        let (updates, new_values): (Vec<_>, Vec<_>) = updated.unzip();
        let results = request.fetches.iter().copied().chain(new_values).collect();
        let block = prune(&Block { results, ..graph.block.clone() });

        let used = block.used();
        let is_fed = |position: &usize| request.fed.binary_search(position).is_ok();
        let needed = unfed.filter(|(_, declared)| used[declared.value]).map(|(position, _)| position);
        let (mut missing, reads): (Vec<_>, Vec<_>) =
            needed.partition(|&position| declaration(graph, position).2.kind == Kind::Input);
        let mut readers: Vec<_> = graph.interface.readers.iter().filter(|it| !it.inputs.iter().any(is_fed)).collect();
        let mut pulls: Vec<ReaderBinding> = Vec::new();
        loop {
            pulls.extend(readers.extract_if(.., |it| it.inputs.iter().any(|input| missing.contains(input))).cloned());
            let given = request.fed.iter().chain(pulls.iter().flat_map(|supply| &supply.inputs));
            missing.retain(|input| !given.clone().any(|given| given == input));
            // An input may be needed for its sizes alone.
            let unbound = Graph::unbound_size(&block, given.map(|&position| declaration(graph, position).1));
            let Some(atom) = unbound.filter(|_| missing.is_empty()) else { break };
            let inputs = readers.iter().flat_map(|supply| supply.inputs.iter().copied());
            let mut candidates = inputs.chain(0..graph.interface.declarations.len());
            let Some(binder) = candidates.find(|&position| declaration(graph, position).1.binds(&atom)) else { break };
            missing.push(binder);
        }
        if let Some(&first) = missing.first() {
            let (name, ty, declared) = declaration(graph, first);
            let error = error!(Feed, "the input `{name}`, {ty}, is needed but not fed").at(declared.origin);
            let has_reader = graph.interface.readers.iter().any(|supply| supply.inputs.contains(&first));
            let error =
                if has_reader { error.hint("a run that feeds one input of a reader must feed all") } else { error };
            let others = missing[1..].iter().map(|&position| declaration(graph, position));
            return Err(others.fold(error, |error, (name, ty, _)| error.note(format!("nor is `{name}`, {ty}"))));
        }
        Ok(Self { block, reads, updates, pulls })
    }

    /// Checks the stored state that the task reads, and returns the program that makes the rest.
    pub(super) fn startup(&self, program: &Program, scope: &Scope, any_float: bool) -> Result<Option<Program>> {
        let mut missing = std::collections::BTreeSet::new();
        for &position in &self.reads {
            let (name, ty, declared) = declaration(&program.graph, position);
            match scope.find(name) {
                Some(tensor) => require_state(name, ty, tensor, any_float).map_err(|e| e.at(declared.origin))?,
                None => _ = missing.insert(name),
            }
        }
        Ok((!missing.is_empty()).then(|| program.startup_of(|name| missing.contains(name))))
    }
}

pub(crate) fn require_state(name: &str, ty: &Type, tensor: &Tensor, any_float: bool) -> Result<()> {
    let fits = super::bindings::dtype_fits(ty, tensor, any_float)
        && tensor.offsets().is_empty()
        && ty.shape().iter().map(Dim::fixed).eq(tensor.shape().iter().copied().map(Some));
    ensure!(fits, State, "`{name}` is declared as {ty}, but its value is {}", tensor.describe());
    Ok(())
}
