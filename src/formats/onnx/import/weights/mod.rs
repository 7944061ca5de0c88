//! Telling weights from the other tensors that a model stores, by how they are used.
//!
//! ONNX does not say what is meant to be trained, and names cannot be trusted. The evidence is of three kinds:
//!
//! | file | evidence |
//! | --- | --- |
//! | `operands` | what the specification of an op says that its operand is, such as the variance of a batch norm |
//! | `uses` | what the imported IR does with the tensor, wherever the ONNX graph had that |
//! | `contents` | its elements, where a use alone would fit both a weight and a mask or a table |
//!
//! A constant turns out to be a weight only once the model is built. The importer then builds the model again, with
//! that constant *promoted* to a parameter.

mod contents;
mod operands;
mod purpose;
mod uses;

use std::cell::RefCell;
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use self::contents::Contents;
use self::purpose::Purpose;
use self::uses::Uses;
use super::node::Item;
use crate::erased::IteratorExt;
use crate::ir::ops::Constant;
use crate::ir::{Graph, Guard, Init, Kind, Op, Ref, Type, Var};
use crate::passes::{Dataflow, Definition};
use crate::tensor::Tensor;

/// Identifies a tensor of the decoded model in every build, by the address of the message that holds it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Address(usize);

impl Address {
    pub(super) fn of<T>(message: &T) -> Self {
        Self(std::ptr::from_ref(message).addr())
    }
}

/// Where a model keeps a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Storage {
    /// An initializer of the main graph, or any other tensor that is a parameter already.
    Initializer,
    /// Any other initializer of a subgraph.
    LocalInitializer(Address),
    /// A `Constant` node of the main graph.
    Constant(Address),
    /// A `Constant` node of a subgraph or a function.
    LocalConstant(Address),
}

/// What a second build of a model does differently.
#[derive(Default)]
pub(super) struct Revision {
    /// The constants to build as parameters, with their names and values.
    promoted: FxHashMap<Address, (String, Tensor)>,
    /// The initializers that are both a weight and a statistic, as the ones of a fresh batch norm are if the exporter
    /// stores equal tensors once. The statistic, or likewise a placeholder, gets a constant copy.
    shared: BTreeSet<String>,
    /// Whether the first build found no weight among the initializers.
    lacks_initializer_weights: bool,
}

impl Revision {
    pub(super) fn is_empty(&self) -> bool {
        self.promoted.is_empty() && self.shared.is_empty()
    }
}

struct Entry {
    name: String,
    tensor: Tensor,
    storage: Storage,
    /// What the ops that take it say that it is.
    stated: Vec<Purpose>,
    /// Whether an op reads a copy of it in another form, so that the program may have no use for it.
    is_replaced: bool,
}

/// The tensors that one build of a model has met.
pub(super) struct StoredTensors<'a, 'g> {
    revision: &'a Revision,
    entries: RefCell<Vec<Entry>>,
    index_of: RefCell<FxHashMap<Ref, usize>>,
    /// The parameters outside the main graph's initializers. A function may be called again, and then shares them.
    parameters: RefCell<FxHashMap<Address, Var<'g>>>,
}

/// The outcome of [`StoredTensors`], which outlives the guard.
pub(super) struct Inventory {
    entries: Vec<Entry>,
    /// As in [`Revision`]. The entries no longer show it, since promoted constants count as initializers.
    lacks_initializer_weights: bool,
}

pub(super) fn parameter<'g>(g: &'g Guard, name: &str, value: &Tensor) -> Var<'g> {
    g.declare(name.to_owned(), Ok(Type::of(value)), Kind::Parameter(Init::Value(value.clone())))
}

impl<'a, 'g> StoredTensors<'a, 'g> {
    pub(super) fn new(revision: &'a Revision) -> Self {
        Self { revision, entries: RefCell::default(), index_of: RefCell::default(), parameters: RefCell::default() }
    }

    /// The parameter for the tensor at `address`, if it has been promoted or is one already.
    pub(super) fn parameter_at(&self, g: &'g Guard, address: Address) -> Option<Var<'g>> {
        let known = self.parameters.borrow().get(&address).copied();
        known
            .or_else(|| self.revision.promoted.get(&address).map(|(name, value)| self.declare(g, address, name, value)))
    }

    /// Makes the tensor at `address` a parameter.
    pub(super) fn declare(&self, g: &'g Guard, address: Address, name: &str, value: &Tensor) -> Var<'g> {
        let var = parameter(g, name, value);
        self.add(var, name, value, Storage::Initializer);
        self.parameters.borrow_mut().insert(address, var);
        var
    }

    /// Records that `var`, which is state or a constant, holds `tensor`.
    pub(super) fn add(&self, var: Var<'_>, name: &str, tensor: &Tensor, storage: Storage) {
        let mut entries = self.entries.borrow_mut();
        self.index_of.borrow_mut().insert(var.id, entries.len());
        entries.push(Entry {
            name: name.to_owned(),
            tensor: tensor.clone(),
            storage,
            stated: Vec::new(),
            is_replaced: false,
        });
    }

    /// The tensor that `var` was recorded to hold.
    pub(super) fn tensor_of(&self, var: Var<'_>) -> Option<Tensor> {
        Some(self.entries.borrow()[*self.index_of.borrow().get(&var.id)?].tensor.clone())
    }

    /// Records that an op reads a copy of the stored tensor `var` in another form.
    pub(super) fn note_replaced(&self, var: Var<'_>) {
        if let Some(&index) = self.index_of.borrow().get(&var.id) {
            self.entries.borrow_mut()[index].is_replaced = true;
        }
    }

    /// Whether `var` was recorded as an initializer of this name, and so has that name already.
    pub(super) fn is_named(&self, var: Var<'_>, name: &str) -> bool {
        let entries = self.entries.borrow();
        let entry = self.index_of.borrow().get(&var.id).map(|&index| &entries[index]);
        entry.is_some_and(|entry| entry.storage == Storage::Initializer && entry.name == name)
    }

    /// Records what a standard op says about those of its inputs that are stored tensors, or copies of them. An input
    /// that is [shared](Revision::shared) with a weight is replaced by a constant.
    pub(super) fn note_operands(&self, op: &str, inputs: &mut [Item<'g>]) {
        let index_of = |var: Var<'g>| self.index_of.borrow().get(&operands::original(var).id).copied();
        let contents = |var: Var<'g>| Some(Contents::of(&self.entries.borrow()[index_of(var)?].tensor));
        for &(place, purpose) in operands::purposes(op, inputs, &contents) {
            let Some(&Item::Tensor(var)) = inputs.get(place) else { continue };
            let Some(index) = index_of(var) else { continue };
            let entry = &mut self.entries.borrow_mut()[index];
            if purpose.must_stay_fixed() && var.producer().is_none() && self.revision.shared.contains(&entry.name) {
                // The copy must have data of its own, by which `purposes` tells it from the parameter.
                let copy = Tensor::from_bytes(entry.tensor.dtype(), entry.tensor.shape(), entry.tensor.as_bytes());
                inputs[place] =
                    copy.map_or_else(|error| var.guard().fail(error), |it| var.guard().constant(&it)).into();
            } else {
                entry.stated.push(purpose);
            }
        }
    }

    pub(super) fn into_inventory(self) -> Inventory {
        Inventory {
            entries: self.entries.into_inner(),
            lacks_initializer_weights: self.revision.lacks_initializer_weights,
        }
    }
}

impl Inventory {
    /// The names of the tensors that ops read in another form.
    pub(super) fn replaced(&self) -> Vec<String> {
        self.entries.iter().filter(|entry| entry.is_replaced).map(|entry| entry.name.clone()).collect_dyn()
    }

    /// Freezes the parameters of `graph` that are no weights, and notes why. Returns what to revise.
    ///
    /// The constants to promote are the weights among the initializers of subgraphs, and those among `Constant` nodes
    /// if no initializer is a weight.
    pub(super) fn classify(self, graph: &mut Graph) -> Revision {
        let Self { entries, lacks_initializer_weights } = self;
        let mut purposes = purposes(&entries, graph);
        fall_back_on_single_elements(&entries, &mut purposes);
        let is_node = |entry: &Entry| matches!(entry.storage, Storage::Constant(_) | Storage::LocalConstant(_));
        let judged = || entries.iter().zip(&purposes).filter_map(|(entry, all)| Some((entry, *all.first()?, all)));
        let has_initializer_weights =
            !lacks_initializer_weights && judged().any(|(entry, purpose, _)| purpose.is_weight() && !is_node(entry));

        let interface = &mut graph.interface;
        let mut promoted = FxHashMap::default();
        let mut shared = BTreeSet::new();
        let mut new_names = BTreeSet::new();
        for (entry, purpose, all) in judged() {
            let Entry { name, tensor, storage, .. } = entry;
            let mut note = |text| _ = interface.untrained_notes.insert(name.clone(), text);
            match *storage {
                Storage::Initializer | Storage::Constant(_) if purpose == Purpose::IntegerWeight => {
                    note(purpose.text())
                }
                Storage::Initializer if !purpose.is_weight() => {
                    note(purpose.text());
                    if matches!(interface.declarations.get(name), Some(it) if matches!(it.kind, Kind::Parameter(_))) {
                        interface.frozen.insert(name.clone());
                    }
                    if purpose.must_stay_fixed() && all.contains(&Purpose::StatedWeight) {
                        shared.insert(name.clone());
                    }
                }
                Storage::Initializer => {}
                Storage::Constant(_) if !purpose.is_weight() && !has_initializer_weights => note(purpose.text()),
                _ if !purpose.is_weight() => {}
                // Such a model has put its weights in initializers, so these are meant to be constant.
                Storage::Constant(_) if has_initializer_weights => {
                    if !Contents::of(tensor).is_uniform {
                        note("Constant nodes, in a model whose weights are initializers");
                    }
                }
                Storage::LocalConstant(_) if has_initializer_weights => {}
                Storage::Constant(address) => _ = promoted.insert(address, (name.clone(), tensor.clone())),
                Storage::LocalInitializer(address) | Storage::LocalConstant(address) => {
                    // Other graphs may use the name for something else.
                    let numbered = (2..).map(|number| format!("{name}_{number}"));
                    let mut names = std::iter::once(name.clone()).chain(numbered);
                    promoted.entry(address).or_insert_with(|| {
                        let free = names.find(|name| !interface.contains(name) && new_names.insert(name.clone()));
                        (free.expect("there are endless names"), tensor.clone())
                    });
                }
            }
        }
        Revision { promoted, shared, lacks_initializer_weights: !has_initializer_weights }
    }
}

/// In a model without any other weight, such as a calibration of logits, an initializer of one element is a weight if
/// it has axes. Exporters write the numbers in a model's source without axes.
fn fall_back_on_single_elements(entries: &[Entry], purposes: &mut [BTreeSet<Purpose>]) {
    let is_any_weight = |purpose: &Purpose| purpose.is_weight() || *purpose == Purpose::IntegerWeight;
    if purposes.iter().filter_map(BTreeSet::first).any(is_any_weight) {
        return;
    }
    for (entry, all) in entries.iter().zip(purposes) {
        let has_axes = !entry.tensor.shape().is_empty();
        if entry.storage == Storage::Initializer && has_axes && all.first() == Some(&Purpose::Scalar) {
            *all = BTreeSet::from([Purpose::Weight]);
        }
    }
}

/// What the uses of each entry say that it is for. The first purpose is the one that counts.
fn purposes(entries: &[Entry], graph: &Graph) -> Vec<BTreeSet<Purpose>> {
    // A value of the IR shares its data with the entry that it was made from.
    let address = Tensor::data_address;
    let is_judged = |entry: &Entry| entry.tensor.dtype().is_float() && !entry.tensor.shape().contains(&0);
    let judged = entries.iter().enumerate().filter(|(_, entry)| is_judged(entry));
    let index_at: FxHashMap<_, _> = judged.map(|(index, entry)| (address(&entry.tensor), index)).collect_dyn();

    let flow = Dataflow::new(graph);
    let entry_of = |definition| match definition {
        Definition::Declared(declared) => match declared.kind.init()? {
            Init::Value(tensor) => index_at.get(&address(tensor)).copied(),
            _ => None,
        },
        Definition::Op(Op::Constant(Constant(tensor))) => index_at.get(&address(tensor)).copied(),
        _ => None,
    };
    let held: Vec<_> = flow.values.iter().map(|value| entry_of(value.definition)).collect_dyn();
    let uses = Uses::new(&flow, &|id| held[id].is_some());
    let mut found: Vec<Vec<Purpose>> = entries.iter().map(|entry| entry.stated.clone()).collect_dyn();
    for (id, index) in held.iter().enumerate().filter_map(|(id, index)| Some((id, (*index)?))) {
        found[index].extend(uses.purposes(id, &Contents::of(&entries[index].tensor)));
    }
    let decide = |(entry, found): (&Entry, Vec<Purpose>)| {
        let is_float = entry.tensor.dtype().is_float();
        found.into_iter().filter(|&purpose| (purpose == Purpose::IntegerWeight) != is_float).collect_dyn()
    };
    entries.iter().zip(found).map(decide).collect_dyn()
}
