//! Reading sizes, types, elements, tensors and initializers.

use num_complex::Complex64;

use super::cursor::Cursor;
use crate::error::{Result, error};
use crate::ir::{Atom, Dim, Function, Init, Type};
use crate::limits::{SIZE_ATOMS, SIZE_DEPTH};
use crate::tensor::{DType, Scalar, Tensor};

/// Reads one size, and counts what it is made of so that a long one is refused before it is worked out.
struct SizeReader<'a, 't> {
    cursor: &'a mut Cursor<'t>,
    factors: usize,
}

impl SizeReader<'_, '_> {
    /// Reads a polynomial, such as `2*n*m - k + 1`.
    fn sum(&mut self, depth: usize) -> Result<Dim> {
        let mut sum = Dim::from(0);
        let mut is_negative = self.cursor.eat("-");
        loop {
            let mut term = self.factor(depth)?;
            while self.cursor.eat("*") {
                term = term * self.factor(depth)?;
            }
            sum = if is_negative { sum - term } else { sum + term };
            is_negative = self.cursor.eat("-");
            if !is_negative && !self.cursor.eat("+") {
                return Ok(sum);
            }
        }
    }

    /// Reads a number, a symbol, a function or a size in brackets, and then any levels under it.
    fn factor(&mut self, mut depth: usize) -> Result<Dim> {
        self.count_factor(depth)?;
        let mut size = self.root(depth)?;
        while self.cursor.eat("/") {
            depth += 1;
            self.count_factor(depth)?;
            size = Atom::Level { parent: size, name: self.name("the name of a level")?.into() }.into();
        }
        Ok(size)
    }

    fn root(&mut self, depth: usize) -> Result<Dim> {
        let start = *self.cursor;
        if self.cursor.eat("(") {
            let inner = self.sum(depth + 1)?;
            self.cursor.require(")")?;
            // Only a level can follow, so that no product of sums needs to be multiplied out.
            return if self.cursor.is_at("/") { Ok(inner) } else { Err(self.cursor.expected("`/`")) };
        }
        if let Ok(number) = self.cursor.parsed("", "") {
            return Ok(Dim::integer(number));
        }
        *self.cursor = start;
        let name = self.name("a size")?;
        if !self.cursor.eat("(") {
            return Ok(if name == "active" { Dim::active() } else { Atom::Symbol(name.into()).into() });
        }
        let mut arguments = vec![self.sum(depth + 1)?];
        while self.cursor.eat(",") {
            arguments.push(self.sum(depth + 1)?);
        }
        self.cursor.require(")")?;
        match (name.as_str(), &arguments[..]) {
            ("longest", [level]) if level.is_ragged() => Ok(level.longest()),
            ("broadcast", _) => Ok(Function::Broadcast.of(arguments)),
            ("quotient", [_, _]) => Ok(Function::Quotient.of(arguments)),
            ("min", [_, _, ..]) => Ok(Function::Min.of(arguments)),
            _ => Err(start.expected("`longest` of a level, or `broadcast`, `quotient` or `min` of sizes")),
        }
    }

    fn name(&mut self, what: &str) -> Result<String> {
        let start = *self.cursor;
        let name = self.cursor.word("#");
        let is_name = name.starts_with(|c: char| c.is_alphabetic() || c == '_');
        if is_name { Ok(name.to_owned()) } else { Err(start.expected(what)) }
    }

    fn count_factor(&mut self, depth: usize) -> Result<()> {
        self.factors += 1;
        // Each atom may have a coefficient.
        if self.factors > 2 * SIZE_ATOMS || depth > SIZE_DEPTH {
            return Err(self.cursor.locate(error!(Format, "the size is too involved to work with")));
        }
        Ok(())
    }
}

/// The elements of a tensor, or only their checksum.
pub(super) enum Elements {
    Given(Tensor),
    Omitted(u32),
}

impl Cursor<'_> {
    pub(super) fn size(&mut self) -> Result<Dim> {
        SizeReader { cursor: self, factors: 0 }.sum(0)
    }

    pub(super) fn ty(&mut self) -> Result<Type> {
        let start = *self;
        let dtype = self.parsed("", "a dtype")?;
        self.require("[")?;
        let ty = Type::new(dtype, self.list("]", &mut Self::size)?);
        ty.require_sane().map_err(|error| start.locate(error))?;
        Ok(ty)
    }

    /// Reads an element. A float is rounded to the dtype, and an integer must fit it.
    pub(super) fn element(&mut self, dtype: DType) -> Result<Scalar> {
        let start = *self;
        let text = self.word(".+-");
        let element = match dtype {
            DType::F64 => text.parse().ok().map(Scalar::Real),
            // Going through an f64 would round twice.
            _ if dtype.is_float() => text.parse::<f32>().ok().map(|x| Scalar::of(dtype, x.into())),
            DType::Complex64 => complex(text).map(Scalar::Complex),
            DType::Bool if text == "true" || text == "false" => Some(Scalar::Int((text == "true").into())),
            _ => text.parse().ok().map(Scalar::Int).filter(|&integer| integer.to_dtype(dtype) == integer),
        };
        element.ok_or_else(|| start.expected(&format!("a value of {dtype}")))
    }

    /// Reads `[1, 2]` or a checksum such as `#811c9dc5`, for a tensor of type `ty`.
    pub(super) fn elements(&mut self, ty: &Type) -> Result<Elements> {
        let start = *self;
        if self.eat("#") {
            let checksum = u32::from_str_radix(self.word(""), 16);
            return checksum.map(Elements::Omitted).map_err(|_| start.expected("a checksum of eight hex digits"));
        }
        self.require("[")?;
        let elements = self.list("]", &mut |cursor| cursor.element(ty.dtype()))?;
        let shape = ty.fixed_shape().filter(|shape| shape.iter().product::<usize>() == elements.len());
        let shape =
            shape.ok_or_else(|| start.locate(error!(Format, "{} elements do not fill {ty}", elements.len())))?;
        let tensor = Tensor::from_scalars(ty.dtype(), &shape, &mut elements.into_iter());
        tensor.map(Elements::Given).map_err(|error| start.locate(error))
    }

    pub(super) fn init(&mut self, ty: &Type) -> Result<Init> {
        let start = *self;
        let name = self.word("");
        if name == "value" {
            self.require("(")?;
            let elements = self.elements(ty)?;
            self.require(")")?;
            return Ok(match elements {
                Elements::Given(tensor) => Init::Value(tensor),
                Elements::Omitted(checksum) => Init::Omitted(checksum),
            });
        }
        let numbers = if self.eat("(") { self.list(")", &mut Self::float)? } else { Vec::new() };
        match (name, &numbers[..]) {
            ("zeros", []) => Ok(Init::Zeros),
            ("xavier", []) => Ok(Init::Xavier),
            ("orthogonal", []) => Ok(Init::Orthogonal),
            ("constant", &[value]) => Ok(Init::Constant(value)),
            ("uniform", &[low, high]) => Ok(Init::Uniform(low, high)),
            ("normal", &[mean, deviation]) => Ok(Init::Normal(mean, deviation)),
            _ => Err(start.expected("an initializer, such as `zeros` or `uniform(-1, 1)`")),
        }
    }
}

/// A number such as `1-2i`. A negative zero is printed as `1+-0i`.
fn complex(text: &str) -> Option<Complex64> {
    let text = text.strip_suffix('i')?;
    let sign = text.char_indices().skip(1).find(|(_, c)| matches!(c, '+' | '-'))?.0;
    let (real, imaginary) = text.split_at(sign);
    let part = |text: &str| text.parse::<f32>().ok().map(f64::from);
    Some(Complex64::new(part(real)?, part(imaginary.strip_prefix('+').unwrap_or(imaginary))?))
}
