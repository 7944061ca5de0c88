//! Reading nodes, and the bodies of loops and custom gradients.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::cursor::Cursor;
use super::ops::{Signature, has_no_operands};
use crate::erased::IteratorExt;
use crate::error::{Error, Result, ensure, error};
use crate::ir::ops::{Control, CustomGradient, Loop, Role, Rounds, Span, Yield};
use crate::ir::print::list;
use crate::ir::{Atom, Block, Dim, Interface, Op, Type, Value, Values};
use crate::limits::{DEPTH, NODES};
use crate::origin::Origin;

/// How the text refers to a value.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Reference {
    /// As in `%3`. Such a value has no name in the program.
    Number(usize),
    Name(String),
}

/// A block that is being read.
#[derive(Default)]
pub(super) struct Frame {
    pub(super) block: Block,
    values: FxHashMap<Reference, Value>,
    /// For each parameter of a body, the value of the enclosing block that it stands for, and in what role.
    operands: Values,
    roles: Vec<Role>,
}

/// A value that is about to be defined, with where it stands.
struct Definition<'t> {
    start: Cursor<'t>,
    reference: Reference,
}

pub(super) struct Parser<'t> {
    pub(super) cursor: Cursor<'t>,
    pub(super) interface: Interface,
    /// The program's block, and then the bodies that are open.
    pub(super) frames: Vec<Frame>,
    pub(super) origin: Origin,
    /// The name of the level that each level is directly inside, as far as any type has shown that.
    outer_levels: FxHashMap<Arc<str>, Arc<str>>,
}

impl<'t> Parser<'t> {
    pub(super) fn new(text: &'t str, origin: Origin) -> Self {
        let frames = vec![Frame::default()];
        Self {
            cursor: Cursor::new(text),
            interface: Interface::default(),
            frames,
            origin,
            outer_levels: FxHashMap::default(),
        }
    }

    fn frame(&mut self) -> &mut Frame {
        self.frames.last_mut().expect("the program's block is always open")
    }

    pub(super) fn ty(&mut self) -> Result<Type> {
        let ty = self.cursor.ty()?;
        for level in ty.shape().iter().flat_map(Dim::levels) {
            let outer = level.parent().and_then(Dim::level_name);
            self.outer_levels.extend(level.level_name().cloned().zip(outer.cloned()));
        }
        Ok(ty)
    }

    fn reference(&mut self) -> Result<Reference> {
        if self.cursor.eat("%") {
            self.cursor.count().map(Reference::Number)
        } else {
            self.cursor.name().map(Reference::Name)
        }
    }

    /// Reads `name: type`.
    fn definition(&mut self) -> Result<(Definition<'t>, Type)> {
        let definition = Definition { start: self.cursor, reference: self.reference()? };
        self.cursor.require(":")?;
        Ok((definition, self.ty()?))
    }

    /// Lets the rest of the innermost block refer to a value.
    pub(super) fn define(&mut self, reference: Reference, value: Value) -> Result<()> {
        ensure!(self.frame().values.insert(reference, value).is_none(), Name, "this value is already defined");
        Ok(())
    }

    /// Reads a reference to a value, and returns that value as the innermost block has it.
    pub(super) fn operand(&mut self) -> Result<Value> {
        self.operand_in(self.frames.len() - 1)
    }

    /// Like [`operand`](Self::operand), for the block at `depth`. A body takes a value from outside as an invariant.
    fn operand_in(&mut self, depth: usize) -> Result<Value> {
        let start = self.cursor;
        let reference = self.reference()?;
        let mut frames = self.frames[..=depth].iter().enumerate().rev();
        let Some((home, mut value)) = frames.find_map(|(home, frame)| Some((home, *frame.values.get(&reference)?)))
        else {
            let known = self.interface.declarations.keys().chain(self.interface.labels.keys()).map(String::as_str);
            return Err(start.locate(match reference {
                Reference::Name(name) => Error::unknown_name("value", &name, known),
                Reference::Number(number) => error!(Name, "`%{number}` is not defined here"),
            }));
        };
        for inner in home + 1..=depth {
            let ty = self.frames[inner - 1].block.types[value].clone();
            value = self.frames[inner].add_param(Role::Invariant, value, ty);
            self.frames[inner].values.insert(reference.clone(), value);
        }
        Ok(value)
    }

    /// Reads one statement `results = op ...`, and adds its node to the innermost block.
    pub(super) fn node(&mut self) -> Result<()> {
        let (mut definitions, mut types) = (Vec::new(), Vec::new());
        while !self.cursor.eat("=") {
            if !types.is_empty() && !self.cursor.eat(",") {
                return Err(self.cursor.expected("`,` or `=`"));
            }
            let (definition, ty) = self.definition()?;
            definitions.push(definition);
            types.push(ty);
        }
        let start = self.cursor;
        let (op, operands) = match self.cursor.word(".") {
            "" => return Err(start.expected("the name of an op")),
            name @ ("scan" | "while" | "when" | "repeat" | "custom_gradient") => {
                self.op_with_body(name, types.len())?
            }
            name if types.is_empty() => return Err(start.locate(error!(Format, "{name} needs a result"))),
            name => self.plain_op(name, start, &types)?,
        };
        let name = op.printed_name();
        let results = self.add_node(op, operands, &types).map_err(|error| start.locate(error.context(name)))?;
        for (Definition { start, reference }, value) in definitions.into_iter().zip(results) {
            if let (Reference::Name(name), 1) = (&reference, self.frames.len()) {
                self.add_label(name, value).map_err(|error| start.locate(error))?;
            }
            self.define(reference, value).map_err(|error| start.locate(error))?;
        }
        self.cursor.end_line()
    }

    fn add_node(&mut self, op: Op, operands: Values, declared: &[Type]) -> Result<Values> {
        if let Some((size, name)) = op.defines().and_then(|size| Some((size, size.atom()?.name()?))) {
            self.interface.sizes.insert(name.clone(), size.clone());
        }
        op.dims().iter().try_for_each(|dim| self.interface.require_bound(dim))?;
        let origin = self.origin.clone();
        let block = &mut self.frame().block;
        ensure!(block.nodes.len() < NODES, Build, "the program has more than {NODES} nodes");
        let results = Values::from(block.add_inferred(op, operands, &origin)?);
        let inferred = block.types_of(&results);
        ensure!(inferred.iter().copied().eq(declared), Type, "gives {}, not {}", list(&inferred), list(declared));
        Ok(results)
    }

    fn plain_op(&mut self, name: &str, start: Cursor<'t>, results: &[Type]) -> Result<(Op, Values)> {
        let mut operands = Values::new();
        let mut has_next = !has_no_operands(name, self.cursor);
        while has_next {
            operands.push(self.operand()?);
            has_next = self.cursor.eat(",");
        }
        let block = &self.frames[self.frames.len() - 1].block;
        let op = Signature { name, start, operands: &block.types_of(&operands), results }.read_op(&mut self.cursor)?;
        Ok((op, operands))
    }

    /// Reads the attributes and the body of a loop or a custom gradient that has so many `results`.
    fn op_with_body(&mut self, name: &str, results: usize) -> Result<(Op, Values)> {
        if name == "custom_gradient" {
            let (frame, yields) = self.body(&[("gradient", Role::Carry)], "gradient")?;
            let targets =
                yields.into_iter().filter_map(|how| if let Yield::Carry(target) = how { Some(target) } else { None });
            return Ok((
                CustomGradient { results, body: frame.block, targets: targets.collect_dyn() }.into(),
                frame.operands,
            ));
        }
        let extent = if name == "scan" { self.cursor.size()? } else { self.cursor.key("rounds")?.size()? };
        let reverse = matches!(name, "scan" | "repeat") && self.cursor.eat_word("reverse");
        let condition = if name == "when" { Role::Invariant } else { Role::Carry };
        let keywords =
            [("step", Role::Step), ("static", Role::Static), ("carry", Role::Carry), ("condition", condition)];
        let keywords = &keywords[..if matches!(name, "while" | "when") { 4 } else { 3 }];
        let (Frame { block: body, operands, roles, .. }, yields) = self.body(keywords, "carry")?;

        if name == "scan" {
            let mut step_levels = BTreeSet::new();
            for (inner, _) in self.outer_levels.iter().filter(|(_, outer)| Some(*outer) == extent.level_name()) {
                step_levels.insert(inner.clone());
            }
            return Ok((
                Loop { span: Span { level: extent, reverse, step_levels }, body, roles, yields }.into(),
                operands,
            ));
        }
        let mut locals = BTreeSet::new();
        for name in body.nodes.iter().filter_map(|node| node.op.defines()?.atom().and_then(Atom::name)) {
            self.interface.sizes.swap_remove(name);
            locals.insert(name.clone());
        }
        let control = match name {
            "while" => Control::While,
            "when" => Control::When,
            _ => Control::Counted { reverse },
        };
        Ok((Loop { span: Rounds { control, count: extent, locals }, body, roles, yields }.into(), operands))
    }

    /// Reads a body in braces. `keywords` introduce its parameters, and `targeted` the results that go to one of those.
    fn body(&mut self, keywords: &[(&str, Role)], targeted: &str) -> Result<(Frame, Vec<Yield>)> {
        if self.frames.len() > DEPTH {
            return Err(self.cursor.locate(error!(Build, "loops and branches nest more than {DEPTH} deep")));
        }
        self.cursor.require("{")?;
        self.cursor.end_line()?;
        self.frames.push(Frame::default());
        while let Some(&(_, role)) = keywords.iter().find(|(keyword, _)| self.cursor.eat_word(keyword)) {
            let (Definition { start, reference }, ty) = self.definition()?;
            self.cursor.require("=")?;
            let operand = self.operand_in(self.frames.len() - 2)?;
            let param = self.frame().add_param(role, operand, ty);
            self.define(reference, param).map_err(|error| start.locate(error))?;
            self.cursor.end_line()?;
        }
        while !self.cursor.eat_word("yield") {
            if self.cursor.is_at("}") {
                return Err(self.cursor.expected("`yield`"));
            }
            self.node()?;
        }
        let mut yields = Vec::new();
        while !self.cursor.is_at_line_end() {
            self.cursor.require(if yields.is_empty() { "" } else { "," })?;
            yields.push(self.yielded(targeted)?);
        }
        self.cursor.end_line()?;
        self.cursor.require("}")?;
        Ok((self.frames.pop().expect("it was pushed above"), yields))
    }

    /// Reads `stack(value)`, `sum(value)` or `targeted(parameter = value)`, and adds the value to the body's results.
    fn yielded(&mut self, targeted: &str) -> Result<Yield> {
        let forms = [(targeted, None), ("stack", Some(Yield::Stack)), ("sum", Some(Yield::Sum))];
        let form = self.cursor.one_of(&forms[..if targeted == "carry" { 3 } else { 1 }])?;
        self.cursor.require("(")?;
        let how = match form {
            Some(how) => how,
            None => {
                let start = self.cursor;
                let target = self.operand()?;
                self.cursor.require("=")?;
                let position = self.frame().block.params.binary_search(&target);
                Yield::Carry(position.map_err(|_| start.expected("a value from outside the body"))?)
            }
        };
        let value = self.operand()?;
        self.frame().block.results.push(value);
        self.cursor.require(")").map(|()| how)
    }
}

impl Frame {
    fn add_param(&mut self, role: Role, operand: Value, ty: Type) -> Value {
        self.operands.push(operand);
        self.roles.push(role);
        self.block.add_param(ty)
    }
}
