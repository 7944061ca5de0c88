//! The signature of a program: its inputs, weights and outputs, and what it changes in place.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::archive::{Archive, Place};
use super::graph::{Frame, Importer};
use super::guards::{UserInput, assume_all};
use super::node::Arg;
use super::schema::{Argument, ExportedProgram, InputSpec, OutputSpec, SymInt, TensorMeta};
use super::values::Slot;
use crate::error::{Result, ensure, error};
use crate::ir::{Atom, Dim, Guard, Init, IntoType, Kind, StateRole, Type, Var};
use crate::tensor::DType;

/// The names that the caller records in the interface of the program.
#[derive(Default)]
pub(super) struct InterfaceNames {
    pub(super) outputs: Vec<String>,
    /// The parameters that do not require a gradient.
    pub(super) frozen: BTreeSet<String>,
}

/// A tensor that the graph is given.
struct Given<'g> {
    name: String,
    role: Role,
    slot: Slot,
    /// Its value before any write.
    first: Var<'g>,
    /// The entry of the archive that it lies in.
    storage: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Input,
    Parameter,
    State,
    Constant,
}

struct Signature<'s, 'a, 'g> {
    importer: &'s Importer<'a, 'g>,
    frame: Frame<'a, 'g>,
    given: Vec<Given<'g>>,
    /// The slots of the weights by their places, to find those that are tied.
    places: FxHashMap<Place, Slot>,
    /// The final values of given tensors, which a decomposed graph lists as outputs instead of changing them in place.
    changes: Vec<(Slot, Var<'g>)>,
    names: InterfaceNames,
}

/// A parameter keeps its name, so an input or output of the same gets underscores.
fn free_name(g: &Guard, name: &str) -> String {
    let mut name = name.to_owned();
    while g.has_name(&name) {
        name.push('_');
    }
    name
}

/// Declares the inputs and weights, builds the nodes, and names the results.
pub(super) fn build<'a>(
    importer: &Importer<'a, '_>,
    exported: &'a ExportedProgram,
    archive: &mut Archive<'_>,
) -> Result<InterfaceNames> {
    let module = &exported.graph_module;
    let mut signature = Signature {
        importer,
        frame: Frame::new(&module.graph),
        given: Vec::new(),
        places: FxHashMap::default(),
        changes: Vec::new(),
        names: InterfaceNames::default(),
    };
    let mut inputs = Vec::new();
    for spec in &module.signature.input_specs {
        let (role, name, tensor) = match spec {
            InputSpec::Parameter(spec) => (Role::Parameter, &spec.parameter_name, &spec.arg),
            InputSpec::Buffer(spec) if spec.persistent => (Role::State, &spec.buffer_name, &spec.arg),
            InputSpec::Buffer(spec) => (Role::Constant, &spec.buffer_name, &spec.arg),
            InputSpec::TensorConstant(spec) => (Role::Constant, &spec.tensor_constant_name, &spec.arg),
            InputSpec::UserInput(spec) => {
                inputs.push(signature.input(&spec.arg)?);
                continue;
            }
            // The graph has its value wherever it is used.
            InputSpec::ConstantInput(_) => {
                inputs.push(UserInput { names: None, tensor: None });
                continue;
            }
            InputSpec::Unknown(kind) => {
                return Err(error!(Unsupported, "an input of the kind `{kind}` is not supported"));
            }
        };
        signature.weight(role, name, &tensor.name, archive).map_err(|error| error.context(format_args!("`{name}`")))?;
    }
    assume_all(importer.g, exported, &inputs);
    let named = importer.nodes(&mut signature.frame);
    if importer.g.has_failed() {
        return Ok(signature.names);
    }
    signature.outputs(&module.signature.output_specs)?;
    signature.mutations()?;
    for (name, var) in named {
        // A label on a weight itself would make it look like a tied weight.
        if !importer.g.has_name(name) && var.producer().is_some() {
            importer.g.label_imported(name, var);
        }
    }
    Ok(signature.names)
}

impl<'a, 'g> Signature<'_, 'a, 'g> {
    fn give(&mut self, name: String, role: Role, first: Var<'g>, storage: Option<String>) -> Slot {
        let slot = self.importer.values.add(first, matches!(role, Role::Input | Role::Parameter));
        self.given.push(Given { name, role, slot, first, storage });
        slot
    }

    /// Declares a parameter, buffer or constant. `name` is its name in the module, and `own` that in the graph.
    fn weight(&mut self, role: Role, name: &str, own: &'a str, archive: &mut Archive<'_>) -> Result<()> {
        let g = self.importer.g;
        let place = archive.place(name)?;
        let is_state = role != Role::Constant;
        if let Some(&slot) = self.places.get(&place).filter(|_| is_state) {
            g.label_imported(name, self.importer.values.read(self.importer, slot)?);
            self.frame.define_tensor(own, slot);
            return Ok(());
        }
        let value = archive.tensor(&place)?;
        let ty = Type::of(&value);
        let init = Init::Value(value.clone());
        let first = match role {
            Role::Parameter if value.dtype().is_float() => {
                if self.frame.meta(own).is_some_and(|meta| !meta.requires_grad) {
                    self.names.frozen.insert(name.to_owned());
                }
                g.declare(name.to_owned(), Ok(ty), Kind::Parameter(init))
            }
            _ if is_state => g.declare(name.to_owned(), Ok(ty), Kind::State(init, StateRole::Model)),
            _ => g.label_imported(name, g.constant(&value)),
        };
        let has_elements = value.scalars().len() > 0;
        let slot = self.give(name.to_owned(), role, first, has_elements.then(|| place.entry.clone()));
        if is_state && has_elements {
            self.places.insert(place, slot);
        }
        self.frame.define_tensor(own, slot);
        Ok(())
    }

    fn input(&mut self, argument: &'a Argument) -> Result<UserInput<'a>> {
        let g = self.importer.g;
        let Some(own) = argument.name() else { return Ok(UserInput { names: None, tensor: None }) };
        let name = free_name(g, own);
        let names = Some((own, name.clone()));
        if !matches!(argument, Argument::Tensor(_)) {
            let dtype = if matches!(argument, Argument::SymFloat(_)) { DType::F64 } else { DType::I64 };
            self.frame.define_number(own, g.input(&name, Type::scalar(dtype)));
            return Ok(UserInput { names, tensor: None });
        }
        let meta = self.frame.meta(own).ok_or_else(|| error!(Format, "`tensor_values` lacks the input `{own}`"))?;
        let first = g.declare(name.clone(), input_type(own, meta), Kind::Input);
        let slot = self.give(name, Role::Input, first, None);
        self.frame.define_tensor(own, slot);
        Ok(UserInput { names, tensor: Some((meta, first.ty().shape().to_vec())) })
    }

    /// Records that the graph's tensor `result` is the final value of the given tensor `target`.
    fn change(&mut self, target: &str, result: &str) -> Result<()> {
        let given = self.given.iter().find(|given| given.name == target);
        let slot = given.ok_or_else(|| error!(Format, "there is no `{target}` to change"))?.slot;
        let value = self.importer.values.read(self.importer, self.frame.slot(result)?)?;
        self.changes.push((slot, value));
        Ok(())
    }

    fn outputs(&mut self, specs: &'a [OutputSpec]) -> Result<()> {
        // Our name for each value of the graph that is an output, since one value may be returned twice.
        let mut named = Vec::new();
        for spec in specs {
            match spec {
                OutputSpec::UserOutput(spec) => self.output(&spec.arg, &mut named),
                OutputSpec::BufferMutation(spec) => self.change(&spec.buffer_name, &spec.arg.name),
                OutputSpec::ParameterMutation(spec) => self.change(&spec.parameter_name, &spec.arg.name),
                OutputSpec::UserInputMutation(spec) => self.change(&spec.user_input_name, &spec.arg.name),
                OutputSpec::Unknown(kind) => {
                    Err(error!(Unsupported, "an output of the kind `{kind}` is not supported"))
                }
            }?;
        }
        Ok(())
    }

    fn output(&mut self, output: &'a Argument, named: &mut Vec<(&'a str, String)>) -> Result<()> {
        let g = self.importer.g;
        let own = output.name();
        let argument = self.importer.argument(&self.frame, output)?;
        if matches!(argument, Arg::None) {
            return Ok(());
        }
        let value =
            argument.as_var(g).ok_or_else(|| error!(Unsupported, "an output is neither a tensor nor a number"))?;
        let earlier = named.iter().find(|(known, _)| Some(*known) == own).map(|(_, name)| name);
        // An input that is returned unchanged keeps its name.
        let input = self.given.iter().find(|given| given.role == Role::Input && given.first.is(value));
        let input = input.map(|given| &given.name).filter(|name| Some(name.as_str()) == own);
        let name = earlier.or(input).cloned().unwrap_or_else(|| {
            let name = free_name(g, own.unwrap_or(&format!("output_{}", self.names.outputs.len())));
            g.label_imported(&name, value);
            name
        });
        if let Some(own) = own {
            named.push((own, name.clone()));
        }
        self.names.outputs.push(name);
        Ok(())
    }

    /// Makes each change in place an update of state, or for an input `x` the value `x.after`.
    fn mutations(&self) -> Result<()> {
        for given @ Given { name, first, .. } in &self.given {
            let listed = self.changes.iter().find(|(slot, _)| *slot == given.slot).map(|&(_, value)| value);
            let last = listed.map_or_else(|| self.importer.values.read(self.importer, given.slot), Ok)?;
            if last.is(*first) {
                continue;
            }
            let sharing = self.given.iter().filter(|other| given.storage.is_some() && other.storage == given.storage);
            ensure!(
                sharing.count() <= 1,
                Unsupported,
                "`{name}` is changed in place, and shares its storage with another tensor"
            );
            match given.role {
                Role::Input => _ = self.importer.g.label_imported(&format!("{name}.after"), last),
                Role::Parameter | Role::State => self.importer.g.assign(*first, last.stop_gradient()),
                Role::Constant => {
                    let error = error!(Unsupported, "`{name}` is changed in place, but is not in the `state_dict`");
                    return Err(error.hint("make it a persistent buffer"));
                }
            }
        }
        Ok(())
    }
}

/// A size that is no plain symbol is named after its input and axis. An assumption says how it relates to others.
fn input_type(name: &str, meta: &TensorMeta) -> Result<Type> {
    let mut shape = Vec::new();
    for (axis, size) in meta.sizes.iter().enumerate() {
        shape.push(match size {
            SymInt::Int(fixed) => Dim::integer(*fixed),
            SymInt::Expr(expression) => {
                let symbol = expression.expr_str.strip_prefix("Symbol('").and_then(|rest| rest.split_once('\''));
                let symbol = symbol.map_or_else(|| format!("{name}_{axis}"), |(symbol, _)| symbol.to_owned());
                Atom::Symbol(symbol.into()).into()
            }
            SymInt::Unknown(form) => return Err(error!(Unsupported, "a size of the form `{form}` is not supported")),
        });
    }
    Type::new(meta.dtype()?, shape).into_type()
}
