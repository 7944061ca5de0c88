//! `Serialize` and `Deserialize` for programs, types and tensors, through the schema of `.rill` files.
//!
//! Each is a struct that starts with the format's version, so what one release writes, all later ones read. The schema
//! needs a format that describes itself. Binary formats may not, so they get the schema's JSON as one string.

use serde::de::Error as _;
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::{ByteBuf, Bytes};
use serde_json::Value as Json;

use super::convert::{Reader, Saved, Writer};
use super::{VERSION, invalid_program, load_program, require_readable, write};
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::exec::Scope;
use crate::formats::json::{SchemaError, typed};
use crate::ir::{Interface, Program, Type};
use crate::origin::Origin;
use crate::tensor::Tensor;

/// The version of the format, which is checked as soon as it has been read.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "u64", try_from = "u64")]
struct Version(u64);

impl From<Version> for u64 {
    fn from(version: Version) -> u64 {
        version.0
    }
}

impl TryFrom<u64> for Version {
    type Error = crate::Error;

    fn try_from(version: u64) -> Result<Self> {
        require_readable(version).map(|()| Self(version))
    }
}

/// A part of the schema.
struct Embedded(Json);

impl Serialize for Embedded {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            self.0.serialize(serializer)
        } else {
            self.0.to_string().serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Embedded {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return Json::deserialize(deserializer).map(Self);
        }
        serde_json::from_str(&String::deserialize(deserializer)?).map(Self).map_err(D::Error::custom)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "Program")]
struct SavedProgram {
    version: Version,
    program: Embedded,
    /// The constants and initial values that the program refers to by name.
    tensors: Vec<(String, Tensor)>,
}

impl SavedProgram {
    fn new(program: &Program) -> Result<Self> {
        let mut tensors = Scope::new();
        let program =
            Embedded(serde_json::from_str(&write(&program.graph, &mut tensors)?).expect("`write` has read it back"));
        let tensors = tensors.iter().map(|(name, tensor)| (name.to_owned(), tensor.clone())).collect_dyn();
        Ok(Self { version: Version(VERSION), program, tensors })
    }

    fn load(self, origin: Origin) -> Result<Program> {
        let tensors = self.tensors.into_iter().collect_dyn();
        let saved = typed(&self.program.0).map_err(SchemaError::into_error);
        let graph = saved.and_then(|saved| load_program(&saved, &Reader { tensors: &tensors, origin }));
        Ok(Program { graph: graph.map_err(invalid_program)?.into() })
    }
}

/// Writes what a `.rill` file has of a program, with its initializers and without trained state. This needs the feature
/// `formats`.
impl Serialize for Program {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        SavedProgram::new(self).map_err(S::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Program {
    #[track_caller]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        SavedProgram::deserialize(deserializer)?.load(Origin::caller()).map_err(D::Error::custom)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "Type")]
struct SavedType {
    version: Version,
    r#type: Embedded,
}

impl SavedType {
    fn new(ty: &Type) -> Self {
        let saved = ty.save(&mut Writer::new(&Interface::default(), &mut Scope::new()));
        Self {
            version: Version(VERSION),
            r#type: Embedded(serde_json::to_value(saved).expect("the schema is plain data")),
        }
    }

    fn load(self) -> Result<Type> {
        let saved = typed(&self.r#type.0).map_err(SchemaError::into_error)?;
        Type::load(&saved, &Reader { tensors: &Scope::new(), origin: Origin::caller() })
    }
}

/// This needs the feature `formats`.
impl Serialize for Type {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        SavedType::new(self).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Type {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        SavedType::deserialize(deserializer)?.load().map_err(D::Error::custom)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "Tensor")]
struct SavedTensor<Data> {
    version: Version,
    dtype: String,
    shape: Vec<usize>,
    /// The offsets of each level, outermost first.
    offsets: Vec<Vec<usize>>,
    /// The elements in row-major order, each little-endian.
    data: Data,
}

impl SavedTensor<ByteBuf> {
    fn load(self) -> Result<Tensor> {
        let dense = Tensor::from_bytes(self.dtype.parse()?, self.shape, &self.data)?;
        self.offsets.into_iter().rev().try_fold(dense, Tensor::with_offsets)
    }
}

/// Writes the elements as bytes, so that they keep their bits in any format. This needs the feature `formats`.
impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let saved = SavedTensor {
            version: Version(VERSION),
            dtype: self.dtype().to_string(),
            shape: self.shape().to_vec(),
            offsets: self.offsets().to_vec(),
            data: Bytes::new(self.as_bytes()),
        };
        saved.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        SavedTensor::<ByteBuf>::deserialize(deserializer)?.load().map_err(D::Error::custom)
    }
}
