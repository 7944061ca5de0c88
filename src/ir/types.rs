//! The types of values, and their text form.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::dim::{Atom, Dim};
use super::print::list;
use crate::erased::IteratorExt;
use crate::error::{Error, Result, ensure, error};
use crate::limits::{ELEMENTS, LEVELS, RANK};
use crate::tensor::{DType, Tensor};

/// A dtype and a shape, written like `f32[seqs/words, 32]`.
///
/// Each axis is a number or a symbol. The first may go on with sequence levels, outermost first:
/// `docs/sentences/words` is a batch of `docs` documents made of sentences made of words, with one
/// row per word.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Type {
    dtype: DType,
    shape: Arc<[Dim]>,
}

impl Type {
    /// The type with this dtype and shape.
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        Self { dtype, shape: shape.into_iter().map(Into::into).collect_dyn() }
    }

    pub(crate) fn scalar(dtype: DType) -> Self {
        Self { dtype, shape: [].into() }
    }

    /// The type of a tensor, without its levels.
    pub(crate) fn of(tensor: &Tensor) -> Self {
        Self::new(tensor.dtype(), tensor.shape().iter().copied())
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[Dim] {
        &self.shape
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The shape, if it is the same in every run.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(Dim::fixed).collect()
    }

    pub(crate) fn count(&self) -> Dim {
        Dim::product(self.shape())
    }

    pub(crate) fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, shape: self.shape.clone() }
    }

    pub(crate) fn with_shape(&self, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        Self::new(self.dtype, shape)
    }

    pub(crate) fn with_dim(&self, axis: usize, dim: impl Into<Dim>) -> Self {
        let mut shape = self.shape.to_vec();
        shape[axis] = dim.into();
        self.with_shape(shape)
    }

    /// Whether some run could give it this shape.
    pub(crate) fn may_have_shape(&self, shape: &[Dim]) -> bool {
        self.rank() == shape.len() && self.shape.iter().zip(shape).all(|(own, other)| own.may_equal(other))
    }

    /// Whether feeding an input of this type gives a symbol's size or a level's offsets.
    pub(crate) fn binds(&self, wanted: &Atom) -> bool {
        let gives = &mut |own: &Atom| match (wanted, own) {
            (Atom::Symbol(name), Atom::Symbol(other) | Atom::Level { name: other, .. }) => name == other,
            (Atom::Level { name, .. }, Atom::Level { name: other, .. }) => name == other,
            _ => false,
        };
        self.shape.iter().any(|dim| dim.any_atom(gives))
    }

    pub(crate) fn mentions_active(&self) -> bool {
        self.shape.iter().any(Dim::mentions_active)
    }

    /// The size of an axis, or an error if there is no such axis.
    pub(crate) fn dim(&self, axis: usize) -> Result<&Dim> {
        self.shape.get(axis).ok_or_else(|| error!(Type, "{self} has no axis {axis}"))
    }

    /// The axis that a user means, counting from the end if it is negative.
    pub(crate) fn axis(&self, axis: isize) -> Result<usize> {
        let index = if axis < 0 { self.rank().checked_add_signed(axis) } else { Some(axis as usize) };
        index.filter(|&index| index < self.rank()).ok_or_else(|| error!(Type, "there is no axis {axis}"))
    }

    /// The ragged first axis, and the number of its innermost sequences.
    pub(crate) fn require_ragged(&self) -> Result<(&Dim, &Dim)> {
        let ragged = self.shape.first().and_then(|rows| Some((rows, rows.parent()?)));
        ragged.ok_or_else(|| {
            error!(Type, "the rows are not grouped into sequences")
                .hint("declare a sequence level, as in `f32[seqs/steps, 32]`")
        })
    }

    pub(crate) fn require_float(&self) -> Result<&Self> {
        ensure!(self.dtype.is_float(), Type, "expected floats, not {}", self.dtype);
        Ok(self)
    }

    pub(crate) fn require_integer(&self) -> Result<&Self> {
        ensure!(self.dtype.is_integer(), Type, "expected integers, not {}", self.dtype);
        Ok(self)
    }

    /// Refuses too many axes, and sizes that are negative or absurd in every run.
    pub(crate) fn require_sane(&self) -> Result<()> {
        ensure!(self.rank() <= RANK, Type, "a type has {} axes, but the limit is {RANK}", self.rank());
        ensure!(Dim::are_simple(&self.shape), Type, "the sizes of a type are too involved to work with");
        let mut count = 1u64;
        for number in self.shape.iter().filter_map(Dim::number) {
            ensure!(number >= 0, Type, "{self} has a negative size");
            count = count.saturating_mul(number.unsigned_abs().max(1));
        }
        ensure!(count <= ELEMENTS, Type, "{self} has too many elements");
        Ok(())
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype, list(self.shape()))
    }
}

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Type {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text).map_err(|error| error.context(format_args!("in the type {text:?}")))
    }
}

fn parse(text: &str) -> Result<Type> {
    let parts = text.trim().strip_suffix(']').and_then(|text| text.split_once('['));
    let (dtype, axes) = parts.ok_or_else(|| error!(Type, "expected a dtype and sizes, as in `f32[batch, 32]`"))?;
    let axes = axes.split(',').filter(|_| !axes.trim().is_empty());
    let shape = axes.map(parse_axis).collect_dyn::<Result<Vec<_>>>()?;
    let stray_level = shape.iter().skip(1).any(Dim::is_ragged);
    ensure!(!stray_level, Type, "only the first axis can have sequence levels");
    let ty = Type::new(dtype.trim().parse()?, shape);
    ty.require_sane()?;
    Ok(ty)
}

fn parse_axis(text: &str) -> Result<Dim> {
    let (root, levels) = text.split_once('/').map_or((text, None), |(root, rest)| (root, Some(rest)));
    let mut dim = match root.trim().parse::<usize>() {
        Ok(size) => Dim::from(size),
        Err(_) => Atom::Symbol(parse_name(root, "a size or a name")?).into(),
    };
    for (depth, level) in levels.into_iter().flat_map(|levels| levels.split('/')).enumerate() {
        ensure!(depth < LEVELS, Type, "there are more than {LEVELS} sequence levels");
        dim = Atom::Level { parent: dim, name: parse_name(level, "the name of a level")? }.into();
    }
    Ok(dim)
}

fn parse_name(text: &str, expected: &str) -> Result<Arc<str>> {
    let name = text.trim();
    let valid = name.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_alphanumeric() || c == '_');
    if !valid {
        let error = error!(Type, "expected {expected}, found {name:?}");
        let unknown = matches!(name, "-1" | "?" | "*");
        return Err(if unknown { error.hint("give a size that varies a name, such as `batch`") } else { error });
    }
    ensure!(name != "active", Type, "`active` is reserved for the running sequences of a loop");
    Ok(name.into())
}

/// A way to write a [`Type`]: its text, the type itself, or the shape of an f32 tensor.
pub trait IntoType: sealed::Sealed {
    /// The type, or an error if its text is malformed.
    fn into_type(self) -> Result<Type>;
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for super::Type {}
    impl Sealed for &super::Type {}
    impl Sealed for &str {}
    impl Sealed for String {}
    impl Sealed for &[usize] {}
    impl<const N: usize> Sealed for [usize; N] {}
}

impl IntoType for Type {
    fn into_type(self) -> Result<Type> {
        self.require_sane().map(|()| self)
    }
}

impl IntoType for &Type {
    fn into_type(self) -> Result<Type> {
        self.clone().into_type()
    }
}

impl IntoType for &str {
    fn into_type(self) -> Result<Type> {
        self.parse()
    }
}

impl IntoType for String {
    fn into_type(self) -> Result<Type> {
        self.parse()
    }
}

impl IntoType for &[usize] {
    fn into_type(self) -> Result<Type> {
        Type::new(DType::F32, self.iter().copied()).into_type()
    }
}

impl<const N: usize> IntoType for [usize; N] {
    fn into_type(self) -> Result<Type> {
        self.as_slice().into_type()
    }
}
