//! The JSON files of a `.pt2` archive as plain data, with the names of PyTorch's `torch/_export/serde/schema.py`.
//!
//! Only the fields that the importer reads are here, and every archive since PyTorch 2.9 has them all. Later releases
//! add fields, which are ignored, and variants, which are kept by name so that an error can say what is not supported.

use std::fmt;

use rustc_hash::FxHashMap;
use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Number;

/// Declares an enum for one of PyTorch's unions, which is written as an object with a single key. Each row has the keys
/// of a variant. Any other key gives the variant `Unknown`, which keeps the key. A derived enum cannot do that.
macro_rules! union {
    (
        $(#[$attribute:meta])*
        enum $union:ident { $($(#[$doc:meta])* $($key:literal)|+ => $variant:ident($contents:ty),)+ }
    ) => {
        $(#[$attribute])*
        pub(super) enum $union {
            $($(#[$doc])* $variant($contents),)+
            Unknown(String),
        }

        impl<'de> Deserialize<'de> for $union {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                struct UnionVisitor;

                impl<'de> Visitor<'de> for UnionVisitor {
                    type Value = $union;

                    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                        f.write_str("an object with one key")
                    }

                    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<$union, A::Error> {
                        let Some(key) = map.next_key::<String>()? else {
                            return Err(de::Error::invalid_length(0, &self));
                        };
                        let variant = match key.as_str() {
                            $($($key)|+ => $union::$variant(map.next_value()?),)+
                            _ => {
                                map.next_value::<IgnoredAny>()?;
                                $union::Unknown(key)
                            }
                        };
                        match map.next_key::<String>()? {
                            Some(_) => Err(de::Error::invalid_length(2, &self)),
                            None => Ok(variant),
                        }
                    }
                }

                deserializer.deserialize_map(UnionVisitor)
            }
        }
    };
}

/// The part of a program's file that is read first, since the version decides the form of the rest.
#[derive(Deserialize)]
pub(super) struct Versioned {
    pub(super) schema_version: SchemaVersion,
}

#[derive(Deserialize)]
pub(super) struct SchemaVersion {
    pub(super) major: u64,
}

#[derive(Deserialize)]
pub(super) struct ExportedProgram {
    pub(super) graph_module: GraphModule,
    pub(super) range_constraints: RangeConstraints,
    /// Python's text of each further condition on the inputs.
    #[serde(default)]
    pub(super) guards_code: Vec<String>,
}

/// The bounds that the exporter has assumed, by the name of the symbol.
type RangeConstraints = FxHashMap<String, RangeConstraint>;

/// A bound that is absent means none. Python's integers have no limit, so a bound need not fit an `i64`.
#[derive(Deserialize)]
pub(super) struct RangeConstraint {
    pub(super) min_val: Option<Number>,
    pub(super) max_val: Option<Number>,
}

#[derive(Deserialize)]
pub(super) struct GraphModule {
    pub(super) graph: Graph,
    pub(super) signature: GraphSignature,
    /// The first entry is the whole module.
    #[serde(default)]
    pub(super) module_call_graph: Vec<ModuleCall>,
}

#[derive(Deserialize)]
pub(super) struct ModuleCall {
    pub(super) signature: Option<CallSignature>,
}

#[derive(Deserialize)]
pub(super) struct CallSignature {
    pub(super) forward_arg_names: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub(super) struct Graph {
    pub(super) inputs: Vec<Argument>,
    pub(super) outputs: Vec<Argument>,
    /// In the order of execution.
    pub(super) nodes: Vec<Node>,
    /// What was recorded about each tensor, intermediate ones included.
    pub(super) tensor_values: FxHashMap<String, TensorMeta>,
}

#[derive(Deserialize)]
pub(super) struct Node {
    /// The operator, such as `torch.ops.aten.add.Tensor`.
    pub(super) target: String,
    pub(super) inputs: Vec<NamedArgument>,
    pub(super) outputs: Vec<Argument>,
    #[serde(default)]
    metadata: NodeMetadata,
}

#[derive(Default, Deserialize)]
struct NodeMetadata {
    /// The modules that were running, outermost first and with semicolons between them. Each is `key,path,class`.
    nn_module_stack: Option<String>,
}

impl Node {
    /// The path of the innermost module that called the operator, such as `layers.0.self_attn`.
    pub(super) fn module_path(&self) -> Option<&str> {
        self.metadata.nn_module_stack.as_ref()?.rsplit(';').next()?.split(',').nth(1).filter(|path| !path.is_empty())
    }
}

#[derive(Deserialize)]
pub(super) struct NamedArgument {
    /// Empty for the positional arguments of a higher-order operator.
    pub(super) name: String,
    pub(super) arg: Argument,
}

union! {
    /// An input or output of a node. This also stands for the smaller unions inside one, such as `SymIntArgument` and
    /// `OptionalTensorArgument`, which use the same keys.
    enum Argument {
        "as_none" => None(IgnoredAny),
        "as_tensor" => Tensor(TensorArgument),
        "as_tensors" => Tensors(Vec<TensorArgument>),
        "as_int" => Int(i64),
        "as_ints" => Ints(Vec<i64>),
        "as_float" => Float(Float),
        "as_floats" => Floats(Vec<Float>),
        "as_bool" => Bool(bool),
        "as_bools" => Bools(Vec<bool>),
        "as_string" => String(String),
        "as_strings" => Strings(Vec<String>),
        "as_complex" => Complex(ComplexValue),
        "as_graph" => Graph(GraphArgument),
        /// A number that the graph computes. It occurs inside the two symbolic variants.
        "as_name" => Name(String),
        "as_sym_int" | "as_sym_bool" => SymInt(Box<Argument>),
        "as_sym_float" => SymFloat(Box<Argument>),
        "as_optional_tensor" => OptionalTensor(Box<Argument>),
        "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors" => List(Vec<Argument>),
        /// What these choose shows in the recorded types of the results, so they are not read.
        "as_scalar_type" | "as_device" | "as_layout" | "as_memory_format" => TensorOption(IgnoredAny),
    }
}

impl Argument {
    /// The name of the value, if this is a single tensor or a computed number.
    pub(super) fn name(&self) -> Option<&str> {
        match self {
            Argument::Tensor(TensorArgument { name }) | Argument::Name(name) => Some(name),
            Argument::SymInt(number) | Argument::SymFloat(number) => number.name(),
            _ => None,
        }
    }

    /// The names of the tensors among it.
    pub(super) fn tensor_names(&self) -> Vec<&str> {
        match self {
            Argument::Tensor(tensor) => vec![&tensor.name],
            Argument::Tensors(all) => all.iter().map(|tensor| tensor.name.as_str()).collect(),
            Argument::OptionalTensor(inner) => inner.tensor_names(),
            Argument::List(all) => all.iter().flat_map(Argument::tensor_names).collect(),
            _ => Vec::new(),
        }
    }
}

#[derive(Deserialize)]
pub(super) struct TensorArgument {
    pub(super) name: String,
}

#[derive(Deserialize)]
pub(super) struct GraphArgument {
    pub(super) graph: Box<Graph>,
}

#[derive(Deserialize)]
pub(super) struct ComplexValue {
    pub(super) real: Float,
    pub(super) imag: Float,
}

/// A number, or one of the strings `Infinity`, `-Infinity` and `NaN`, for which JSON has no number.
#[derive(Clone, Copy)]
pub(super) struct Float(pub(super) f64);

impl<'de> Deserialize<'de> for Float {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = serde_json::Value::deserialize(deserializer)?;
        let number = json.as_f64().or_else(|| json.as_str()?.parse().ok());
        number.map(Float).ok_or_else(|| de::Error::custom(format_args!("expected a float, not {json}")))
    }
}

#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
pub(super) struct TensorMeta {
    /// The code of a `ScalarType`.
    pub(super) dtype: u64,
    pub(super) sizes: Vec<SymInt>,
    pub(super) requires_grad: bool,
    /// In elements, as is the offset.
    pub(super) strides: Vec<SymInt>,
    pub(super) storage_offset: SymInt,
    /// The code of a `Layout`, which tells strided tensors from sparse ones.
    pub(super) layout: u64,
}

union! {
    #[derive(Clone, PartialEq, Eq, Hash)]
    enum SymInt {
        "as_int" => Int(i64),
        "as_expr" => Expr(SymExpr),
    }
}

#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
pub(super) struct SymExpr {
    /// In SymPy's notation, such as `Symbol('s77', positive=True, integer=True)`.
    pub(super) expr_str: String,
    /// Its value for the example inputs of the export. A size that depends on data has none.
    pub(super) hint: Option<Box<SymInt>>,
}

#[derive(Deserialize)]
pub(super) struct GraphSignature {
    pub(super) input_specs: Vec<InputSpec>,
    pub(super) output_specs: Vec<OutputSpec>,
}

union! {
    enum InputSpec {
        "user_input" => UserInput(UserSpec),
        "parameter" => Parameter(ParameterSpec),
        "buffer" => Buffer(BufferSpec),
        "tensor_constant" => TensorConstant(TensorConstantSpec),
        "constant_input" => ConstantInput(IgnoredAny),
    }
}

union! {
    /// A mutation is the new value of a tensor that the module changes in place.
    enum OutputSpec {
        "user_output" => UserOutput(UserSpec),
        "buffer_mutation" => BufferMutation(BufferMutationSpec),
        "parameter_mutation" => ParameterMutation(ParameterSpec),
        "user_input_mutation" => UserInputMutation(UserInputMutationSpec),
    }
}

/// An argument or result of the module's `forward`.
#[derive(Deserialize)]
pub(super) struct UserSpec {
    pub(super) arg: Argument,
}

#[derive(Deserialize)]
pub(super) struct ParameterSpec {
    pub(super) arg: TensorArgument,
    pub(super) parameter_name: String,
}

#[derive(Deserialize)]
pub(super) struct TensorConstantSpec {
    pub(super) arg: TensorArgument,
    pub(super) tensor_constant_name: String,
}

#[derive(Deserialize)]
pub(super) struct BufferMutationSpec {
    pub(super) arg: TensorArgument,
    pub(super) buffer_name: String,
}

#[derive(Deserialize)]
pub(super) struct UserInputMutationSpec {
    pub(super) arg: TensorArgument,
    pub(super) user_input_name: String,
}

#[derive(Deserialize)]
pub(super) struct BufferSpec {
    pub(super) arg: TensorArgument,
    pub(super) buffer_name: String,
    /// Whether it is in the `state_dict`.
    pub(super) persistent: bool,
}

/// The table of contents of the weights, or of the constants.
#[derive(Default, Deserialize)]
pub(super) struct PayloadConfig {
    pub(super) config: FxHashMap<String, PayloadMeta>,
}

#[derive(Deserialize)]
pub(super) struct PayloadMeta {
    /// The entry that has the bytes of the whole storage.
    pub(super) path_name: String,
    pub(super) use_pickle: bool,
    /// Absent for an object that is no tensor.
    pub(super) tensor_meta: Option<TensorMeta>,
}
