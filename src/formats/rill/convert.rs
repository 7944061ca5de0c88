//! Conversions between the IR and the schema, for lists, sizes, types, tensors and initializers.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use num_complex::Complex64;
use rustc_hash::FxHashMap;

use super::schema::{self, Expression, Float};
use crate::erased::IteratorExt;
use crate::error::{ErrorKind, Result, ensure};
use crate::exec::Scope;
use crate::ir::{Atom, Dim, Function, Init, Interface, IntoType, Type};
use crate::origin::Origin;
use crate::tensor::{DType, Scalar, Tensor};

/// A part of the IR that has a counterpart in the schema.
pub(super) trait Saved: Sized {
    type Schema;

    fn save(&self, cx: &mut Writer<'_>) -> Self::Schema;

    /// Fails if the saved data has the right form but no meaning, as a dtype that does not exist.
    fn load(saved: &Self::Schema, cx: &Reader<'_>) -> Result<Self>;
}

/// Collects the tensors that a program refers to while it is saved.
pub(super) struct Writer<'a> {
    /// Its names must not be given to constants.
    interface: &'a Interface,
    /// The tensors of the file.
    tensors: &'a mut Scope,
    /// For each distinct tensor among those, the first of its names in alphabetical order.
    names: FxHashMap<ByContents, String>,
    /// The names of those that were added for the program.
    pub(super) embedded: Vec<String>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(interface: &'a Interface, tensors: &'a mut Scope) -> Self {
        let mut names = FxHashMap::<_, String>::default();
        for (name, tensor) in tensors.iter() {
            let first = names.entry(ByContents(tensor.clone())).or_insert_with(|| name.to_owned());
            if name < first.as_str() {
                name.clone_into(first);
            }
        }
        Self { interface, tensors, names, embedded: Vec::new() }
    }
}

/// A tensor as the key of a hash map.
#[derive(PartialEq, Eq)]
struct ByContents(Tensor);

impl Hash for ByContents {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0.shape(), crc32fast::hash(self.0.as_bytes())).hash(state);
    }
}

pub(super) struct Reader<'a> {
    /// The tensors of the file.
    pub(super) tensors: &'a Scope,
    /// The line that loads the program, which all its nodes get as their location.
    pub(super) origin: Origin,
}

/// Loads the value of a field, and names the field in any error.
pub(super) fn load_field<T: Saved>(key: &str, saved: &T::Schema, cx: &Reader<'_>) -> Result<T> {
    match T::load(saved, cx) {
        // An op that is not registered is no fault of the field.
        Err(error) if error.kind() != ErrorKind::Unsupported => {
            Err(error.context(format_args!("`{}`", key.trim_start_matches("r#"))))
        }
        loaded => loaded,
    }
}

/// Implements [`Saved`] for types whose conversions need no context and cannot fail.
macro_rules! plain {
    ($($type:ty as $schema:ty: |$own:ident| $save:expr, |$saved:ident| $load:expr;)+) => {$(
        impl Saved for $type {
            type Schema = $schema;

            fn save(&self, _: &mut Writer<'_>) -> $schema {
                let $own = self;
                $save
            }

            fn load($saved: &$schema, _: &Reader<'_>) -> Result<Self> {
                Ok($load)
            }
        }
    )+};
}

// All the usual integers are here, so that a new op with such a field needs no change to this file.
plain! {
    bool as bool: |flag| *flag, |flag| *flag;
    usize as usize: |count| *count, |count| *count;
    u32 as u32: |number| *number, |number| *number;
    u64 as u64: |number| *number, |number| *number;
    i64 as i64: |number| *number, |number| *number;
    isize as i64: |offset| *offset as i64, |offset| *offset as isize;
    Cow<'static, str> as String: |text| text.to_string(), |text| text.clone().into();
    BTreeSet<Arc<str>> as Vec<String>:
        |names| names.iter().map(|name| name.to_string()).collect_dyn(),
        |names| set_of(names);
}

/// Inserts the names one by one, since collecting a set would compile a sort as well.
pub(super) fn set_of<T: Ord + From<String>>(names: &[String]) -> BTreeSet<T> {
    let mut set = BTreeSet::new();
    for name in names {
        set.insert(name.clone().into());
    }
    set
}

impl<T: Saved> Saved for Vec<T> {
    type Schema = Vec<T::Schema>;

    fn save(&self, cx: &mut Writer<'_>) -> Self::Schema {
        save_all(self, cx)
    }

    fn load(saved: &Self::Schema, cx: &Reader<'_>) -> Result<Self> {
        let mut items = Vec::with_capacity(saved.len());
        for item in saved {
            items.push(T::load(item, cx)?);
        }
        Ok(items)
    }
}

fn save_all<T: Saved>(items: &[T], cx: &mut Writer<'_>) -> Vec<T::Schema> {
    let mut saved = Vec::with_capacity(items.len());
    for item in items {
        saved.push(item.save(cx));
    }
    saved
}

impl<T: Saved> Saved for [T; 2] {
    type Schema = [T::Schema; 2];

    fn save(&self, cx: &mut Writer<'_>) -> Self::Schema {
        [self[0].save(cx), self[1].save(cx)]
    }

    fn load([first, second]: &Self::Schema, cx: &Reader<'_>) -> Result<Self> {
        Ok([T::load(first, cx)?, T::load(second, cx)?])
    }
}

impl Saved for DType {
    type Schema = schema::DType;

    fn save(&self, _: &mut Writer<'_>) -> String {
        self.to_string()
    }

    fn load(name: &String, _: &Reader<'_>) -> Result<Self> {
        name.parse()
    }
}

impl Saved for Scalar {
    type Schema = schema::Scalar;

    fn save(&self, _: &mut Writer<'_>) -> schema::Scalar {
        match *self {
            Scalar::Int(x) => u64::try_from(x).map_or(schema::Scalar::Signed(x as i64), schema::Scalar::Unsigned),
            Scalar::Real(x) => schema::Scalar::Real(Float(x)),
            Scalar::Complex(z) => schema::Scalar::Complex([Float(z.re), Float(z.im)]),
        }
    }

    fn load(saved: &schema::Scalar, _: &Reader<'_>) -> Result<Self> {
        Ok(match *saved {
            schema::Scalar::Unsigned(x) => Scalar::Int(x.into()),
            schema::Scalar::Signed(x) => Scalar::Int(x.into()),
            schema::Scalar::Real(Float(x)) => Scalar::Real(x),
            schema::Scalar::Complex([Float(re), Float(im)]) => Scalar::Complex(Complex64::new(re, im)),
        })
    }
}

/// A tensor is stored beside the program, which has its name. Equal tensors are stored once.
impl Saved for Tensor {
    type Schema = schema::TensorName;

    fn save(&self, cx: &mut Writer<'_>) -> String {
        let embed = || {
            let name = (cx.embedded.len()..)
                .map(|number| format!("@constant.{number}"))
                .find(|name| !cx.interface.contains(name) && cx.tensors.find(name).is_none())
                .expect("only finitely many names are taken");
            cx.tensors.set(&name, self.clone());
            cx.embedded.push(name.clone());
            name
        };
        cx.names.entry(ByContents(self.clone())).or_insert_with(embed).clone()
    }

    fn load(name: &String, cx: &Reader<'_>) -> Result<Self> {
        cx.tensors.get(name).cloned()
    }
}

impl Saved for Dim {
    type Schema = schema::Dim;

    fn save(&self, cx: &mut Writer<'_>) -> schema::Dim {
        if let Some(number) = self.number() {
            return schema::Dim::Number(number);
        }
        schema::Dim::Expression(match self.atom() {
            Some(Atom::Active) => return schema::Dim::Name("active".to_owned()),
            Some(Atom::Symbol(name)) => return schema::Dim::Name(name.to_string()),
            Some(Atom::Level { .. }) => {
                let names = self.levels().into_iter().filter_map(Dim::level_name).map(|name| name.to_string());
                Expression::Levels(Box::new(self.root().save(cx)), names.collect_dyn())
            }
            Some(Atom::Longest(level)) => Expression::Longest(Box::new(level.save(cx))),
            Some(Atom::Apply(Function::Broadcast, dims)) => Expression::Broadcast(dims.save(cx)),
            Some(Atom::Apply(Function::Quotient, dims)) => Expression::Quotient(dims.save(cx)),
            Some(Atom::Apply(Function::Min, dims)) => Expression::Min(dims.save(cx)),
            None => {
                let mut terms = Vec::new();
                for term in self.terms() {
                    let mut factors = Vec::new();
                    for factor in term.factors {
                        factors.push(Dim::from(factor).save(cx));
                    }
                    terms.push((term.coefficient, factors));
                }
                Expression::Sum(terms)
            }
        })
    }

    fn load(saved: &schema::Dim, cx: &Reader<'_>) -> Result<Self> {
        let expression = match saved {
            schema::Dim::Number(number) => return Ok(Dim::integer(*number)),
            schema::Dim::Name(name) if name == "active" => return Ok(Dim::active()),
            schema::Dim::Name(name) => return Ok(Atom::Symbol(name.as_str().into()).into()),
            schema::Dim::Expression(expression) => expression,
        };
        Ok(match expression {
            Expression::Levels(root, names) => {
                ensure!(names.len() <= 4 * crate::limits::LEVELS, Format, "a size has {} levels", names.len());
                let mut level = Dim::load(root, cx)?;
                for name in names {
                    level = Atom::Level { parent: level, name: name.as_str().into() }.into();
                }
                level
            }
            Expression::Longest(level) => {
                let level = Dim::load(level, cx)?;
                ensure!(level.is_ragged(), Format, "`longest` needs a sequence level");
                level.longest()
            }
            Expression::Broadcast(dims) => Function::Broadcast.of(Vec::load(dims, cx)?),
            Expression::Quotient(dims) => Function::Quotient.of(Vec::load(dims, cx)?),
            Expression::Min(dims) => Function::Min.of(Vec::load(dims, cx)?),
            Expression::Sum(terms) => {
                let mut sum = Dim::integer(0);
                for (coefficient, factors) in terms {
                    let is_sum = |factor: &schema::Dim| matches!(factor, schema::Dim::Expression(Expression::Sum(_)));
                    ensure!(!factors.iter().any(is_sum), Format, "a sum of sizes is not multiplied out");
                    sum = sum + Dim::product(&Vec::<Dim>::load(factors, cx)?) * Dim::integer(*coefficient);
                }
                sum
            }
        })
    }
}

impl Saved for Type {
    type Schema = schema::Type;

    fn save(&self, cx: &mut Writer<'_>) -> schema::Type {
        (self.dtype().save(cx), save_all(self.shape(), cx))
    }

    fn load(saved: &schema::Type, cx: &Reader<'_>) -> Result<Self> {
        let (dtype, shape) = saved;
        Type::new(DType::load(dtype, cx)?, Vec::<Dim>::load(shape, cx)?).into_type()
    }
}

impl Saved for Init {
    type Schema = schema::Init;

    fn save(&self, cx: &mut Writer<'_>) -> schema::Init {
        match *self {
            Init::Zeros => schema::Init::Zeros,
            Init::Xavier => schema::Init::Xavier,
            Init::Orthogonal => schema::Init::Orthogonal,
            Init::Constant(value) => schema::Init::Constant(Float(value)),
            Init::Uniform(low, high) => schema::Init::Uniform([Float(low), Float(high)]),
            Init::Normal(mean, deviation) => schema::Init::Normal([Float(mean), Float(deviation)]),
            Init::Value(ref tensor) => schema::Init::Value(tensor.save(cx)),
            Init::Omitted(checksum) => schema::Init::Omitted(checksum),
        }
    }

    fn load(saved: &schema::Init, cx: &Reader<'_>) -> Result<Self> {
        Ok(match *saved {
            schema::Init::Zeros => Init::Zeros,
            schema::Init::Xavier => Init::Xavier,
            schema::Init::Orthogonal => Init::Orthogonal,
            schema::Init::Constant(Float(value)) => Init::Constant(value),
            schema::Init::Uniform([Float(low), Float(high)]) => Init::Uniform(low, high),
            schema::Init::Normal([Float(mean), Float(deviation)]) => Init::Normal(mean, deviation),
            schema::Init::Value(ref name) => Init::Value(Tensor::load(name, cx)?),
            schema::Init::Omitted(checksum) => Init::Omitted(checksum),
        })
    }
}
