//! The program of a `.rill` file as plain data. `docs/file-format.md` describes it.
//!
//! These types are the file format: their field names are its keys, and are written in the order declared. They know
//! nothing of the IR. The attributes of each op are declared in the table of [`ops`](super::ops).

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value as Json;

use super::ops::Op;
use crate::formats::json::typed;

/// The newest version of the format, which is the one written.
pub(in crate::formats) const VERSION: u64 = 1;

/// The number of a value in its block. The parameters come first, and then the results of each node.
pub(super) type ValueNumber = usize;

/// The name of a tensor that is stored in the same file.
pub(super) type TensorName = String;

/// The name of a dtype, such as `f32`.
pub(super) type DType = String;

/// A dtype and a shape.
pub(super) type Type = (DType, Vec<Dim>);

#[derive(Serialize, Deserialize)]
pub(super) struct Program {
    pub(super) block: Block,
    /// One for each parameter of the block.
    pub(super) declarations: Vec<Declaration>,
    pub(super) labels: Vec<(String, ValueNumber)>,
    /// How many automatic names each stem has had.
    pub(super) counters: Vec<(String, usize)>,
    pub(super) outputs: Vec<String>,
    /// The parameters that optimizers leave alone.
    pub(super) frozen: Vec<String>,
    pub(super) seed: u64,
    /// The tensors of the file that are constants of the program, and no state.
    pub(super) embedded: Vec<TensorName>,
    /// Labels whose names mislead, each with the name of the value that it is the gradient of, if any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) gradient_of: Vec<(String, Option<String>)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) assumptions: Vec<Assumption>,
    /// Declarations with generated names, each with its second name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) readable_names: Vec<(String, String)>,
}

/// A condition on the feeds, which a run checks.
#[derive(Serialize, Deserialize)]
pub(super) struct Assumption {
    /// A formula in postfix order, which holds unless it gives zero.
    pub(super) condition: Vec<Token>,
    pub(super) message: String,
    pub(super) applies: Applies,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Token {
    Number(Float),
    Size(Dim),
    /// The name of a scalar input.
    Input(String),
    /// The name of an operator.
    Apply(String),
}

/// The runs that check an assumption: all, or those that compute or fetch a named value.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Applies {
    Always,
    IfComputed(String),
    IfFetched(String),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Declaration {
    pub(super) name: String,
    pub(super) kind: Kind,
    /// Required unless this is an input.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) init: Option<Init>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) update: Option<ValueNumber>,
    /// Only for state whose role is not the one that its name implies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) role: Option<StateRole>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Input,
    Parameter,
    State,
}

/// A role that a file can state. The run counter has none, because it is always the state named `@random`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum StateRole {
    Model,
    Optimizer,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Init {
    Zeros,
    Xavier,
    Orthogonal,
    Constant(Float),
    /// The lower and the upper bound.
    Uniform([Float; 2]),
    /// The mean and the standard deviation.
    Normal([Float; 2]),
    Value(TensorName),
    /// The checksum of a tensor that the text which the program was parsed from omits.
    Omitted(u32),
}

/// A user's op, which must have been registered with this name and these attributes.
#[derive(Serialize, Deserialize)]
pub(super) struct CustomOp {
    pub(super) name: String,
    pub(super) attributes: String,
}

/// Only the types of the parameters are stored. All others are inferred on loading, which also checks the nodes.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Block {
    pub(super) params: Vec<Type>,
    pub(super) nodes: Vec<Node>,
    pub(super) results: Vec<ValueNumber>,
    /// The names of the imported nodes that its nodes come from. Each has the position of the first node of a run of
    /// nodes, and holds up to the next entry.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) sources: Vec<(usize, Option<String>)>,
    /// The name scopes that its nodes were built in, for runs of nodes as in `sources`. The outermost scope is empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) scopes: Vec<(usize, String)>,
    /// The parts of a training step that its nodes belong to, for runs of nodes again. The first is `forward`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) parts: Vec<(usize, Part)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Part {
    Forward,
    Gradient,
    Optimizer,
}

/// One object with the attributes of the op, then its name as `op`, and then `operands`.
pub(super) struct Node {
    pub(super) op: Op,
    pub(super) operands: Vec<ValueNumber>,
}

impl Serialize for Node {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Flat<'a> {
            #[serde(flatten)]
            attributes: &'a Op,
            op: &'a str,
            operands: &'a Vec<ValueNumber>,
        }

        Flat { attributes: &self.op, op: self.op.name(), operands: &self.operands }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Common {
            op: String,
            operands: Vec<ValueNumber>,
        }

        // The attributes come before the name that says what they are, so the node is buffered and read twice.
        let json = Json::deserialize(deserializer)?;
        let Common { op, operands } = typed(&json).map_err(de::Error::custom)?;
        Ok(Node { op: Op::from_attributes(op, &json).map_err(de::Error::custom)?, operands })
    }
}

/// The size of an axis.
#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Dim {
    Number(i64),
    /// A symbol, or `active`.
    Name(String),
    Expression(Expression),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Expression {
    /// The number of outermost sequences, and the names of the levels inside them.
    Levels(Box<Dim>, Vec<String>),
    /// The greatest length in a level.
    Longest(Box<Dim>),
    Broadcast(Vec<Dim>),
    Quotient(Vec<Dim>),
    Min(Vec<Dim>),
    /// The terms of a polynomial, each a coefficient and its factors.
    Sum(Vec<(i64, Vec<Dim>)>),
}

// Untagged enums have visitors of their own. The derived ones would only report that no variant matches.
impl<'de> Deserialize<'de> for Dim {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct DimVisitor;

        impl<'de> Visitor<'de> for DimVisitor {
            type Value = Dim;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a size")
            }

            fn visit_i64<E>(self, number: i64) -> Result<Dim, E> {
                Ok(Dim::Number(number))
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Dim, E> {
                let too_large = |_| E::invalid_value(de::Unexpected::Unsigned(number), &self);
                number.try_into().map(Dim::Number).map_err(too_large)
            }

            fn visit_str<E>(self, name: &str) -> Result<Dim, E> {
                Ok(Dim::Name(name.to_owned()))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Dim, A::Error> {
                Expression::deserialize(MapAccessDeserializer::new(map)).map(Dim::Expression)
            }
        }

        deserializer.deserialize_any(DimVisitor)
    }
}

/// A float that is written as text, which keeps every bit and can be infinite.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(super) struct Float(pub(super) f64);

impl From<Float> for String {
    fn from(float: Float) -> String {
        format!("{:?}", float.0)
    }
}

impl TryFrom<String> for Float {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().map(Float).map_err(|_| format!("expected a float as text, not {text:?}"))
    }
}

/// One element of any dtype.
#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Scalar {
    Unsigned(u64),
    Signed(i64),
    Real(Float),
    /// The real and the imaginary part.
    Complex([Float; 2]),
}

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ScalarVisitor;

        impl<'de> Visitor<'de> for ScalarVisitor {
            type Value = Scalar;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an integer, a float as text, or a pair of floats")
            }

            fn visit_u64<E>(self, number: u64) -> Result<Scalar, E> {
                Ok(Scalar::Unsigned(number))
            }

            fn visit_i64<E>(self, number: i64) -> Result<Scalar, E> {
                Ok(Scalar::Signed(number))
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Scalar, E> {
                Float::try_from(text.to_owned()).map(Scalar::Real).map_err(E::custom)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut parts: A) -> Result<Scalar, A::Error> {
                match [parts.next_element()?, parts.next_element()?, parts.next_element()?] {
                    [Some(real), Some(imaginary), None] => Ok(Scalar::Complex([real, imaginary])),
                    _ => Err(de::Error::invalid_value(de::Unexpected::Seq, &self)),
                }
            }
        }

        deserializer.deserialize_any(ScalarVisitor)
    }
}

/// What a loop does with a result of its body.
pub(super) enum Yield {
    /// Written as the number of the operand that it replaces.
    Carry(usize),
    Stack,
    Sum,
}

impl Serialize for Yield {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Yield::Carry(operand) => operand.serialize(serializer),
            Yield::Stack => serializer.serialize_str("stack"),
            Yield::Sum => serializer.serialize_str("sum"),
        }
    }
}

impl<'de> Deserialize<'de> for Yield {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Json::deserialize(deserializer)?;
        match json.as_str() {
            Some("stack") => Ok(Yield::Stack),
            Some("sum") => Ok(Yield::Sum),
            _ => typed(&json)
                .map(Yield::Carry)
                .map_err(|_| de::Error::custom("expected `stack`, `sum` or the number of an operand")),
        }
    }
}
