//! What a program shows to the outside: inputs, state, and the values that can be fetched.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use super::evaluation::EvaluationCache;
use super::{Assumption, Atom, Block, Dim, GRADIENT_SUFFIX, Init, PerValue, StateRole, Type, Value};
use crate::erased::IteratorExt;
use crate::error::{Error, Result, ensure, error};
use crate::origin::{Origin, outer_scopes};
use crate::tensor::Source;
use crate::unique::unique;

/// Stands for a value after its guard has ended, to feed or fetch it without a name.
///
/// It belongs to the program that it was made in, and to later copies of that program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub(super) u64);

/// A name or a [`Handle`]. Both convert into this, so it is needed only to mix them in one list.
#[derive(Clone, Copy, Debug)]
pub struct Key<'a>(Target<'a>);

#[derive(Clone, Copy, Debug)]
enum Target<'a> {
    Name(&'a str),
    Handle(Handle),
}

impl<'a> From<&'a str> for Key<'a> {
    fn from(name: &'a str) -> Self {
        Key(Target::Name(name))
    }
}

impl<'a> From<&'a String> for Key<'a> {
    fn from(name: &'a String) -> Self {
        Key(Target::Name(name))
    }
}

impl<'a> Key<'a> {
    pub(crate) fn name(self) -> Option<&'a str> {
        if let Target::Name(name) = self.0 { Some(name) } else { None }
    }
}

impl From<Handle> for Key<'_> {
    fn from(handle: Handle) -> Self {
        Key(Target::Handle(handle))
    }
}

/// A parameter of the program's block.
#[derive(Clone, Debug)]
pub(crate) struct Declaration {
    pub(crate) value: Value,
    pub(crate) kind: Kind,
    /// The value that replaces the state after a run, if the program assigns one.
    pub(crate) update: Option<Value>,
    pub(crate) origin: Origin,
    /// Is the same in the copies of a program and in its callers, and different for all other declarations. It is not
    /// saved.
    pub(crate) identity: u64,
}

impl Declaration {
    pub(crate) fn new(value: Value, kind: Kind, origin: &Origin) -> Self {
        Self { value, kind, update: None, origin: origin.clone(), identity: unique() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    Input,
    /// State that gets a gradient.
    Parameter(Init),
    /// State that gets no gradient.
    State(Init, StateRole),
}

impl Kind {
    pub(crate) fn noun(&self) -> &'static str {
        match self {
            Kind::Input => "input",
            Kind::Parameter(_) => "parameter",
            Kind::State(..) => "state",
        }
    }

    /// Checks that state of this kind can have the type.
    pub(crate) fn check(&self, ty: &Type) -> Result<()> {
        let Some(init) = self.init() else { return Ok(()) };
        ensure!(ty.fixed_shape().is_some(), Type, "the shape must be fixed, unlike {ty}");
        if matches!(self, Kind::Parameter(_)) {
            ty.require_float()?;
        }
        init.check(ty)
    }

    pub(crate) fn init(&self) -> Option<&Init> {
        match self {
            Kind::Input => None,
            Kind::Parameter(init) | Kind::State(init, _) => Some(init),
        }
    }

    /// The role of state. Inputs and parameters have none.
    pub(crate) fn role(&self) -> Option<StateRole> {
        match self {
            Kind::Input | Kind::Parameter(_) => None,
            Kind::State(_, role) => Some(*role),
        }
    }
}

/// The names of a program. They only label values: nodes refer to their operands by number, never by name.
#[derive(Clone, Debug, Default)]
pub(crate) struct Interface {
    /// In the order of the block's parameters.
    pub(crate) declarations: IndexMap<String, Declaration>,
    pub(crate) labels: IndexMap<String, Value>,
    /// The labels that are gradients, each with the name of the value that it is the gradient of.
    pub(super) gradients: IndexMap<String, String>,
    pub(crate) handles: IndexMap<Handle, Value>,
    /// Each value that was ever assigned, with the position of its state.
    pub(super) assigned: IndexMap<Value, usize>,
    /// How many automatic names each stem has had.
    pub(crate) counters: IndexMap<String, usize>,
    /// The symbols and levels that inputs bind or nodes define, by name. A name that is used both as a plain symbol
    /// and as a level maps to the level.
    pub(super) sizes: IndexMap<Arc<str>, Dim>,
    pub(crate) seed: u64,
    pub(crate) readers: Vec<ReaderBinding>,
    /// The names of the values that it was imported with or pruned to.
    pub(crate) outputs: Vec<String>,
    /// The parameters that optimizers leave alone.
    pub(crate) frozen: BTreeSet<String>,
    /// The second name of each declaration that an importer found with a generated one.
    pub(crate) readable_names: IndexMap<String, String>,
    /// What an importer has taken for granted about the feeds.
    pub(crate) assumptions: Vec<Assumption>,
    /// What an importer has found the stored values that are not trained to be, by name. This is not saved.
    pub(crate) untrained_notes: BTreeMap<String, &'static str>,
    pub(super) evaluation: EvaluationCache,
}

/// A reader with the inputs that it feeds.
#[derive(Clone, Debug)]
pub(crate) struct ReaderBinding {
    pub(crate) source: Arc<dyn Source>,
    /// The position of the declaration for each tensor of a record.
    pub(crate) inputs: Vec<usize>,
}

/// Whether `pattern` is `name` or one of its scopes, where `*` stands for any text.
fn matches_pattern(pattern: &str, name: &str) -> bool {
    let is_whole = |text: &str| {
        let Some((head, tail)) = pattern.rsplit_once('*') else { return pattern == text };
        let mut pieces = head.split('*');
        let between = pieces.next().and_then(|first| text.strip_prefix(first)?.strip_suffix(tail));
        between.and_then(|rest| pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1))).is_some()
    };
    is_whole(name) || outer_scopes(name).any(is_whole)
}

impl Interface {
    /// The stems under which computed sizes and random draws are counted.
    pub(super) const SIZE_STEM: &str = "#size";
    pub(super) const DRAW_STEM: &str = "#draw";

    /// The next number for automatic names with this stem.
    pub(super) fn count(&mut self, stem: String) -> usize {
        let count = self.counters.entry(stem).or_default();
        std::mem::replace(count, count.wrapping_add(1))
    }

    /// Replaces the counters of layer names, and returns the old counters. Those that number computed sizes and
    /// random draws go on counting.
    pub(super) fn swap_layer_counts(&mut self, mut counters: IndexMap<String, usize>) -> IndexMap<String, usize> {
        let own = self.counters.iter().filter(|(stem, _)| stem.starts_with(Atom::COMPUTED));
        counters.extend(own.map(|(stem, &count)| (stem.clone(), count)));
        std::mem::replace(&mut self.counters, counters)
    }

    /// Derives the sizes and assigned values from the declarations and from their block.
    pub(crate) fn reindex(&mut self, block: &Block) -> Result<()> {
        self.sizes.clear();
        let inputs = self.declarations.values().filter(|declared| declared.kind == Kind::Input);
        let types: Vec<_> = inputs.map(|declared| &block.types[declared.value]).collect_dyn();
        types.into_iter().try_for_each(|ty| self.bind_sizes(ty))?;
        let defined = block.nodes.iter().filter_map(|node| node.op.defines());
        self.sizes.extend(defined.filter_map(|size| Some((size.atom()?.name()?.clone(), size.clone()))));
        let updates = self.declarations.values().enumerate();
        self.assigned = updates.filter_map(|(position, declared)| Some((declared.update?, position))).collect_dyn();
        Ok(())
    }

    /// Forgets the names and handles of all values but the `kept` ones, and all readers.
    pub(crate) fn retain(&mut self, kept: &PerValue<bool>) {
        self.readers.clear();
        self.declarations.retain(|_, declared| kept[declared.value]);
        self.frozen.retain(|name| self.declarations.contains_key(name));
        self.readable_names.retain(|name, _| self.declarations.contains_key(name));
        self.labels.retain(|_, value| kept[*value]);
        self.untrained_notes.retain(|name, _| self.labels.contains_key(name) || self.declarations.contains_key(name));
        self.gradients.retain(|label, _| self.labels.contains_key(label));
        self.handles.retain(|_, value| kept[*value]);
        self.declarations.values_mut().for_each(|declared| _ = declared.update.take_if(|update| !kept[*update]));
        self.outputs.retain(|name| self.labels.contains_key(name) || self.declarations.contains_key(name));
    }

    /// Whether a [pattern](matches_pattern) matches either name of a declaration.
    pub(crate) fn matches(&self, pattern: &str, name: &str) -> bool {
        matches_pattern(pattern, name) || self.readable_names.get(name).is_some_and(|it| matches_pattern(pattern, it))
    }

    /// Fails unless a pattern matches a parameter.
    pub(crate) fn require_match(&self, pattern: &str) -> Result<()> {
        self.require_match_among(pattern, &|name| self.is_parameter(name))
    }

    /// Fails unless a pattern matches one of the declarations whose names are `eligible`.
    pub(crate) fn require_match_among(&self, pattern: &str, eligible: &dyn Fn(&str) -> bool) -> Result<()> {
        let declared = self.declarations.keys().filter(|name| eligible(name));
        if declared.clone().any(|name| self.matches(pattern, name)) {
            return Ok(());
        }
        let names = declared.flat_map(|name| self.readable_names.get(name).into_iter().chain([name]));
        let scopes = names.flat_map(|name| outer_scopes(name).chain([name.as_str()]));
        Err(Error::unknown_name("parameter or scope", pattern, scopes.collect_dyn::<IndexSet<_>>()))
    }

    /// The name that a readable name stands for. That holds for names such as `W@GRAD` that are derived from it, too.
    fn first_name(&self, readable: &str) -> Option<String> {
        let (stem, suffix) = readable.split_at(readable.find('@').unwrap_or(readable.len()));
        let (name, _) = self.readable_names.iter().find(|(_, known)| *known == stem)?;
        Some(format!("{name}{suffix}"))
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.declarations.contains_key(name) || self.labels.contains_key(name)
    }

    pub(crate) fn require_free(&self, name: &str) -> Result<()> {
        ensure!(!name.is_empty(), Name, "a name cannot be empty");
        ensure!(!self.contains(name), Name, "the name `{name}` is already taken");
        Ok(())
    }

    /// Names a value. `gradient_of` is the name of the value that it is the gradient of, if it is a gradient.
    pub(crate) fn add_label(&mut self, label: &str, value: Value, gradient_of: Option<&str>) -> Result<()> {
        self.require_free(label)?;
        self.labels.insert(label.to_owned(), value);
        self.set_gradient_of(label, gradient_of);
        Ok(())
    }

    pub(crate) fn set_gradient_of(&mut self, label: &str, target: Option<&str>) {
        match target {
            Some(target) => self.gradients.insert(label.to_owned(), target.to_owned()),
            None => self.gradients.swap_remove(label),
        };
    }

    /// The name of the value that `label` is the gradient of, if it is a gradient.
    pub(crate) fn gradient_of(&self, label: &str) -> Option<&str> {
        self.gradients.get(label).map(String::as_str)
    }

    pub(crate) fn is_gradient(&self, label: &str) -> bool {
        self.gradient_of(label).is_some()
    }

    /// Forgets the labels of all gradients.
    pub(crate) fn remove_gradients(&mut self) {
        let gradients = std::mem::take(&mut self.gradients);
        self.labels.retain(|label, _| !gradients.contains_key(label));
    }

    /// Whether `name` is state that is no part of the model: that of an optimizer, or the run counter.
    pub(crate) fn is_training_state(&self, name: &str) -> bool {
        let role = self.declarations.get(name).and_then(|declared| declared.kind.role());
        matches!(role, Some(StateRole::Optimizer | StateRole::RunCounter))
    }

    fn by_handle(&self, handle: Handle) -> Result<Value> {
        let value = self.handles.get(&handle).copied();
        value.ok_or_else(|| error!(Name, "the handle was made in another program"))
    }

    /// The value for a key. For state, that is its value after any update.
    pub(crate) fn value(&self, key: Key<'_>) -> Result<Value> {
        let latest = |declared: &Declaration| declared.update.unwrap_or(declared.value);
        match key.0 {
            Target::Handle(handle) => {
                let value = self.by_handle(handle)?;
                Ok(self.declaration_of(value).map_or(value, |(_, _, declared)| latest(declared)))
            }
            Target::Name(name) => {
                let find = |name: &str| self.labels.get(name).copied().or(self.declarations.get(name).map(latest));
                find(name).or_else(|| find(&self.first_name(name)?)).ok_or_else(|| self.unknown(name))
            }
        }
    }

    fn unknown(&self, name: &str) -> Error {
        let known = self.declarations.keys().chain(self.labels.keys()).chain(self.readable_names.values());
        let error = Error::unknown_name("value", name, known.map(String::as_str));
        match name.strip_suffix(GRADIENT_SUFFIX).filter(|base| self.contains(base)) {
            Some(base) if self.is_parameter(base) => error.hint("call `append_backward` first"),
            Some(base) => error.hint(format!("ask for it with `Backward::also(\"{base}\")`")),
            None => error,
        }
    }

    fn is_parameter(&self, name: &str) -> bool {
        matches!(self.declarations.get(name), Some(Declaration { kind: Kind::Parameter(_), .. }))
    }

    /// The position of the input or state that a key stands for, if it is one.
    pub(crate) fn position(&self, key: Key<'_>) -> Option<usize> {
        match key.0 {
            Target::Handle(handle) => Some(self.declaration_of(*self.handles.get(&handle)?)?.0),
            Target::Name(name) if self.contains(name) => self.declarations.get_index_of(name),
            Target::Name(name) => self.declarations.get_index_of(&self.first_name(name)?),
        }
    }

    /// The position of the input or state that a feed is for, or an error that says why the key cannot be fed.
    pub(crate) fn declared(&self, key: Key<'_>) -> Result<usize> {
        self.position(key).ok_or_else(|| match key.0 {
            Target::Handle(handle) => match self.by_handle(handle) {
                Ok(_) => error!(Feed, "the handle's value is computed, so it cannot be fed"),
                Err(error) => error,
            },
            Target::Name(name) if self.labels.contains_key(name) => {
                error!(Feed, "`{name}` is computed, so it cannot be fed")
            }
            Target::Name(name) => Error::unknown_name("input", name, self.declarations.keys().map(String::as_str)),
        })
    }

    /// The position, name and declaration of a value that is an input or state. Values are numbered as they are made,
    /// so the declarations are sorted by value and can be searched.
    pub(crate) fn declaration_of(&self, value: Value) -> Option<(usize, &str, &Declaration)> {
        let index = self.declarations.binary_search_by_key(&value, |_, declared| declared.value).ok()?;
        self.declarations.get_index(index).map(|(name, declared)| (index, name.as_str(), declared))
    }

    /// The position of the declaration that a value is, or was assigned to.
    pub(super) fn state_of(&self, value: Value) -> Option<usize> {
        let assigned = self.assigned.get(&value).copied();
        assigned.or_else(|| self.declaration_of(value).map(|(index, ..)| index))
    }

    pub(crate) fn name_of(&self, value: Value) -> Option<&str> {
        let label = || self.labels.iter().find(|&(_, &named)| named == value).map(|(name, _)| name.as_str());
        self.declaration_of(value).map(|(_, name, _)| name).or_else(label)
    }

    /// The type of an input, with a new name for each size after the first that follows from those of other inputs.
    pub(super) fn with_named_sizes(&self, input: &str, ty: &Type) -> Type {
        let is_derived = |dim: &Dim| {
            let is_unknown = |name: &Arc<str>| !self.sizes.contains_key(name);
            let is_simple = dim.number().is_some() || dim.atom().is_some_and(|atom| atom.name().is_some());
            !(is_simple || dim.is_computed() || dim.any_atom(&mut |atom| atom.name().is_some_and(is_unknown)))
        };
        let stem = input.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let derived = ty.shape().iter().enumerate().skip(1).filter(|(_, dim)| is_derived(dim));
        derived.fold(ty.clone(), |ty, (axis, _)| {
            let mut name = format!("axis{axis}_of_{stem}");
            while self.sizes.contains_key(name.as_str()) {
                name.push('_');
            }
            ty.with_dim(axis, Atom::Symbol(name.into()))
        })
    }

    /// Records the symbols and levels of an input, each of whose sizes a feed must be able to bind.
    pub(super) fn bind_sizes(&mut self, ty: &Type) -> Result<()> {
        for (axis, dim) in ty.shape().iter().enumerate() {
            ensure!(axis == 0 || !dim.is_ragged(), Type, "only the first axis can have sequence levels");
            ensure!(!dim.is_computed(), Type, "the size {dim} is computed in mid-run, so no feed can have it");
            for part in dim.levels().into_iter().chain([dim.root()]).filter(|part| part.fixed().is_none()) {
                let Some(Atom::Symbol(name) | Atom::Level { name, .. }) = part.atom() else {
                    return Err(error!(Type, "the size {part} of an input must be a number or a name"));
                };
                let known = self.sizes.entry(name.clone()).or_insert_with(|| part.clone());
                if part.is_ragged() {
                    let clash = known.is_ragged() && known != part;
                    ensure!(!clash, Type, "the level `{name}` is written both as {known} and as {part}");
                    *known = part.clone();
                }
            }
        }
        Ok(())
    }

    /// Refuses a size that no input binds and no node defines.
    pub(super) fn require_bound(&self, dim: &Dim) -> Result<()> {
        let unbound = &mut |atom: &Atom| match atom {
            Atom::Symbol(name) => !self.sizes.contains_key(name),
            Atom::Level { name, parent } => self.sizes.get(name).is_none_or(|known| {
                !known.is_ragged() || (known.parent() != Some(parent) && !parent.mentions_active())
            }),
            Atom::Active | Atom::Longest(_) | Atom::Apply(..) => false,
        };
        ensure!(!dim.any_atom(unbound), Type, "no input gives the size {dim}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::matches_pattern;

    #[test]
    fn patterns_match_whole_names_and_scopes() {
        let matches = |pattern| matches_pattern(pattern, "encoder.l10.b");
        assert!(
            ["encoder", "encoder.l10", "encoder.l10.b", "*", "*.b", "enc*", "*.l1*.b", "*.l10"]
                .into_iter()
                .all(matches)
        );
        assert!(!["", "enc", "encoder.l1", "b", "*.w", "encoder.l10.b*b", "*l10*l10*"].into_iter().any(matches));
    }
}
