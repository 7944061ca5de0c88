//! Reads typed structs from parsed JSON, with errors that name the field at fault.
//!
//! The deserializers of `serde_json` would serve, but for two things. They report a wrong type by line and column,
//! which says little about a file of one line. And they offer each type every form that it might take, such as a
//! struct written as a list, so that all the code which serde derives is compiled. This one calls a single visitor
//! method for each type, which keeps the build short.

use std::fmt::{self, Display};

use serde::de::value::StrDeserializer;
use serde::de::{self, Deserialize, DeserializeSeed, Visitor};
use serde_json::Value as Json;

use crate::erased::IteratorExt;

/// Reads a `T`. Fields that it does not know are ignored.
pub(super) fn typed<'de, T: Deserialize<'de>>(json: &'de Json) -> Result<T, SchemaError> {
    T::deserialize(Deserializer(json))
}

/// A part of the JSON that does not fit its type.
#[derive(Debug)]
pub(super) struct SchemaError(Box<Mismatch>);

#[derive(Debug)]
struct Mismatch {
    /// The way to the part, such as `.nodes[3].target`. It grows at the front as the error is passed up.
    path: String,
    message: String,
}

impl SchemaError {
    fn unexpected(json: &Json, expected: &str) -> Self {
        let start: String = json.to_string().chars().take(60).collect_dyn();
        de::Error::custom(format_args!("expected {expected}, not {start}"))
    }

    fn in_field(mut self, key: &str) -> Self {
        self.0.path.insert_str(0, &format!(".{key}"));
        self
    }

    fn in_item(mut self, index: usize) -> Self {
        self.0.path.insert_str(0, &format!("[{index}]"));
        self
    }

    /// The same error as one of the library's.
    pub(super) fn into_error(self) -> crate::Error {
        crate::error::error!(Format, "{self}")
    }
}

impl Display for SchemaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Mismatch { path, message } = &*self.0;
        match path.strip_prefix('.').unwrap_or(path) {
            "" => f.write_str(message),
            path => write!(f, "`{path}`: {message}"),
        }
    }
}

impl std::error::Error for SchemaError {}

impl de::Error for SchemaError {
    fn custom<T: Display>(message: T) -> Self {
        Self(Box::new(Mismatch { path: String::new(), message: message.to_string() }))
    }

    fn missing_field(field: &'static str) -> Self {
        Self::custom(format_args!("`{field}` is missing"))
    }
}

struct Deserializer<'de>(&'de Json);

/// Defines methods that accept one kind of JSON value, and pass it to one method of the visitor. Errors call that kind
/// by its name in JSON, since the visitor would give the name of a Rust type.
macro_rules! accept {
    ($($method:ident($($ignored:ty),*): $expected:literal, $view:expr => $visit:ident;)+) => {$(
        fn $method<V: Visitor<'de>>(self, $(_: $ignored,)* visitor: V) -> Result<V::Value, SchemaError> {
            match $view(self.0) {
                Some(value) => visitor.$visit(value),
                None => Err(SchemaError::unexpected(self.0, $expected)),
            }
        }
    )+};
}

impl<'de> de::Deserializer<'de> for Deserializer<'de> {
    type Error = SchemaError;

    accept! {
        deserialize_bool(): "a boolean", Json::as_bool => visit_bool;
        deserialize_i64(): "an integer", Json::as_i64 => visit_i64;
        deserialize_u64(): "a non-negative integer", Json::as_u64 => visit_u64;
        deserialize_string(): "a string", Json::as_str => visit_str;
        deserialize_seq(): "a list", Items::of => visit_seq;
        deserialize_map(): "an object", Fields::of => visit_map;
        deserialize_struct(&'static str, &'static [&'static str]): "an object", Fields::of => visit_map;
        deserialize_enum(&'static str, &'static [&'static str]):
            "a name, or an object with one key", Variant::of => visit_enum;
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, SchemaError> {
        match self.0 {
            Json::Null => visitor.visit_unit(),
            Json::Bool(truth) => visitor.visit_bool(*truth),
            Json::Number(_) if self.0.is_u64() => self.deserialize_u64(visitor),
            Json::Number(_) if self.0.is_i64() => self.deserialize_i64(visitor),
            Json::Number(number) => visitor.visit_f64(number.as_f64().unwrap_or(f64::NAN)),
            Json::String(text) => visitor.visit_str(text),
            Json::Array(_) => self.deserialize_seq(visitor),
            Json::Object(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, SchemaError> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, SchemaError> {
        match Items::of(self.0) {
            Some(list) if list.items.len() == len => visitor.visit_seq(list),
            _ => Err(SchemaError::unexpected(self.0, &format!("a list of {len}"))),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, SchemaError> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 u8 u16 u32 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct tuple_struct identifier
    }
}

/// The items of a list.
struct Items<'de> {
    items: &'de [Json],
    next: usize,
}

impl<'de> Items<'de> {
    fn of(json: &'de Json) -> Option<Self> {
        Some(Self { items: json.as_array()?, next: 0 })
    }
}

impl<'de> de::SeqAccess<'de> for Items<'de> {
    type Error = SchemaError;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, SchemaError> {
        let index = self.next;
        let Some(item) = self.items.get(index) else { return Ok(None) };
        self.next += 1;
        match seed.deserialize(Deserializer(item)) {
            Ok(value) => Ok(Some(value)),
            Err(error) => Err(error.in_item(index)),
        }
    }
}

/// The entries of an object.
struct Fields<'de> {
    entries: serde_json::map::Iter<'de>,
    /// The key that was read last.
    key: &'de str,
    value: &'de Json,
}

impl<'de> Fields<'de> {
    fn of(json: &'de Json) -> Option<Self> {
        Some(Self { entries: json.as_object()?.iter(), key: "", value: &Json::Null })
    }

    /// Moves to the next entry, and returns whether there is one.
    fn advance(&mut self) -> bool {
        let Some((key, value)) = self.entries.next() else { return false };
        self.key = key;
        self.value = value;
        true
    }
}

impl<'de> de::MapAccess<'de> for Fields<'de> {
    type Error = SchemaError;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, SchemaError> {
        if !self.advance() {
            return Ok(None);
        }
        match seed.deserialize(StrDeserializer::new(self.key)) {
            Ok(key) => Ok(Some(key)),
            Err(error) => Err(error),
        }
    }

    fn next_value_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<T::Value, SchemaError> {
        field(self.key, self.value, seed)
    }
}

fn field<'de, T: DeserializeSeed<'de>>(key: &str, value: &'de Json, seed: T) -> Result<T::Value, SchemaError> {
    match seed.deserialize(Deserializer(value)) {
        Err(error) => Err(error.in_field(key)),
        value => value,
    }
}

/// A variant of an enum: its name alone, or an object whose only key is its name.
#[derive(Clone, Copy)]
struct Variant<'de> {
    name: &'de str,
    contents: &'de Json,
}

impl<'de> Variant<'de> {
    fn of(json: &'de Json) -> Option<Self> {
        match json {
            Json::String(name) => Some(Self { name, contents: &Json::Null }),
            Json::Object(entries) if entries.len() == 1 => {
                entries.iter().next().map(|(name, contents)| Self { name, contents })
            }
            _ => None,
        }
    }
}

impl<'de> de::EnumAccess<'de> for Variant<'de> {
    type Error = SchemaError;
    type Variant = Self;

    fn variant_seed<V: DeserializeSeed<'de>>(self, seed: V) -> Result<(V::Value, Self), SchemaError> {
        match seed.deserialize(StrDeserializer::new(self.name)) {
            Ok(variant) => Ok((variant, self)),
            Err(error) => Err(error),
        }
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'de> {
    type Error = SchemaError;

    fn unit_variant(self) -> Result<(), SchemaError> {
        match self.contents {
            Json::Null => Ok(()),
            contents => Err(SchemaError::unexpected(contents, "null").in_field(self.name)),
        }
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value, SchemaError> {
        field(self.name, self.contents, seed)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, SchemaError> {
        de::Deserializer::deserialize_tuple(Deserializer(self.contents), len, visitor)
            .map_err(|error| error.in_field(self.name))
    }

    fn struct_variant<V: Visitor<'de>>(self, _: &'static [&'static str], visitor: V) -> Result<V::Value, SchemaError> {
        de::Deserializer::deserialize_map(Deserializer(self.contents), visitor)
            .map_err(|error| error.in_field(self.name))
    }
}
