//! Parsing the text that [`print`](super::print) writes. `docs/text.md` has the grammar.
//!
//! Blocks are put together directly and not through a guard, so that each node stays where the text has it.

mod blocks;
mod cursor;
mod literals;
mod ops;

use std::sync::Arc;

use self::blocks::{Parser, Reference};
use super::ops::{Distribution, Random};
use super::{
    Applies, Assumption, Atom, Block, Declaration, Formula, Graph, Interface, Kind, Op, Operator, Program,
    ReaderBinding, StateRole, Token, Value, implied_gradient, verify_graph,
};
use crate::error::{Error, Result, ensure, error};
use crate::origin::{Origin, outer_scopes};
use crate::tensor::{Record, Source};

impl Program {
    /// Reads the text of a program, as `Display` writes it. Printing the result gives the same text.
    ///
    /// `{}` writes only the checksum of a tensor of more than eight elements, and a run that needs such a tensor fails.
    /// `{:#}` writes all elements, and the seed, the frozen parameters and an import's assumptions too. An error has
    /// the kind [`Format`](crate::ErrorKind::Format), and starts with the line and the column.
    ///
    /// ```
    /// # use rillgraph::{Executor, Program, Tensor};
    /// let program = Program::parse("
    ///     program {
    ///       input x: f32[n]
    ///       %0: f32[n] = mul x, x    ; Comments start with a semicolon.
    ///       y: f32[] = sum %0 axes=[0]
    ///     }
    /// ")?;
    /// let [y] = Executor::new().run(&program, [("x", &Tensor::new([2], [3f32, 4.0])?)], ["y"])?;
    /// assert_eq!(y.item::<f32>()?, 25.0);
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn parse(text: &str) -> Result<Self> {
        Parser::new(text, Origin::caller()).program().map(|graph| Self { graph: Arc::new(graph) })
    }
}

/// Reads a statement of the program's own block, after its keyword.
type Statement = fn(&mut Parser<'_>) -> Result<()>;

const STATEMENTS: [(&str, Statement); 11] = [
    ("input", |parser| parser.declaration("input")),
    ("parameter", |parser| parser.declaration("parameter")),
    ("state", |parser| parser.declaration("state")),
    ("read", |parser| parser.reader()),
    ("alias", |parser| parser.alias()),
    ("assign", |parser| parser.assignment()),
    ("seed", |parser| parser.cursor.parsed("", "a whole number").map(|seed| parser.interface.seed = seed)),
    ("frozen", |parser| parser.declared_name().map(|(_, name)| _ = parser.interface.frozen.insert(name))),
    ("output", |parser| parser.output()),
    ("readable", |parser| parser.readable_name()),
    ("assume", |parser| parser.assumption()),
];

impl Parser<'_> {
    fn program(mut self) -> Result<Graph> {
        self.cursor.skip_empty_lines();
        self.cursor.require_word("program")?;
        self.cursor.require("{")?;
        self.cursor.skip_empty_lines();
        while !self.cursor.is_at("}") {
            if self.cursor.is_at_end() {
                return Err(self.cursor.expected("`}`"));
            }
            match STATEMENTS.iter().find(|(keyword, _)| self.cursor.eat_word(keyword)) {
                Some((_, statement)) => statement(&mut self).and_then(|()| self.cursor.end_line())?,
                None => self.node()?,
            }
        }
        let end = self.cursor;
        self.cursor.require("}")?;
        self.cursor.end_line()?;
        if !self.cursor.is_at_end() {
            return Err(self.cursor.expected("the end of the text"));
        }

        let mut graph = Graph { block: self.frames.remove(0).block, interface: self.interface };
        restore_counters(&graph.block, &mut graph.interface);
        let checked = graph.interface.reindex(&graph.block).and_then(|()| verify_graph(&graph));
        checked.map_err(|error| end.locate(error.unlocated()))?;
        Ok(graph)
    }

    fn declaration(&mut self, keyword: &str) -> Result<()> {
        let start = self.cursor;
        let name = self.cursor.name()?;
        self.cursor.require(":")?;
        let ty = self.ty()?;
        let mut init = || self.cursor.require("=").and_then(|()| self.cursor.init(&ty));
        let kind = match keyword {
            "input" => Kind::Input,
            "parameter" => Kind::Parameter(init()?),
            _ => Kind::State(init()?, StateRole::implied_by(&name)),
        };
        let mut declare = || {
            self.interface.require_free(&name)?;
            if kind == Kind::Input { self.interface.bind_sizes(&ty) } else { kind.check(&ty) }?;
            let value = self.frames[0].block.add_param(ty.clone());
            self.define(Reference::Name(name.clone()), value).map(|()| value)
        };
        let value = declare().map_err(|error| start.locate(error))?;
        self.interface.declarations.insert(name, Declaration::new(value, kind, &self.origin));
        Ok(())
    }

    pub(super) fn add_label(&mut self, name: &str, value: Value) -> Result<()> {
        self.interface.add_label(name, value, implied_gradient(name))
    }

    /// Reads the name of an input or state, and returns it with its position.
    fn declared_name(&mut self) -> Result<(usize, String)> {
        let start = self.cursor;
        let name = self.cursor.name()?;
        let declarations = &self.interface.declarations;
        let unknown = || Error::unknown_name("input or state", &name, declarations.keys().map(String::as_str));
        let position = declarations.get_index_of(&name).ok_or_else(|| start.locate(unknown()))?;
        Ok((position, name))
    }

    fn reader(&mut self) -> Result<()> {
        let mut inputs = Vec::new();
        while inputs.is_empty() || self.cursor.eat(",") {
            let start = self.cursor;
            let (position, _) = self.declared_name()?;
            if self.interface.declarations[position].kind != Kind::Input {
                return Err(start.expected("an input"));
            }
            inputs.push(position);
        }
        self.interface.readers.push(ReaderBinding { source: Arc::new(MissingReader), inputs });
        Ok(())
    }

    fn alias(&mut self) -> Result<()> {
        let start = self.cursor;
        let name = self.cursor.name()?;
        self.cursor.require("=")?;
        let value = self.operand()?;
        let added = self.add_label(&name, value).and_then(|()| self.define(Reference::Name(name), value));
        added.map_err(|error| start.locate(error))
    }

    fn assignment(&mut self) -> Result<()> {
        let start = self.cursor;
        let (position, name) = self.declared_name()?;
        self.cursor.require("=")?;
        let update = self.operand()?;
        let types = &self.frames[0].block.types;
        let declared = &mut self.interface.declarations[position];
        let mut assign = || {
            let (held, given) = (&types[declared.value], &types[update]);
            ensure!(declared.kind != Kind::Input, Build, "the input `{name}` cannot be assigned");
            ensure!(held == given, Type, "`{name}` is {held}, but the value is {given}");
            ensure!(declared.update.replace(update).is_none(), Build, "`{name}` is already assigned");
            Ok(())
        };
        assign().map_err(|error| start.locate(error))
    }

    fn output(&mut self) -> Result<()> {
        let start = self.cursor;
        let name = self.cursor.name()?;
        self.interface.value((&name).into()).map_err(|error| start.locate(error))?;
        self.interface.outputs.push(name);
        Ok(())
    }

    fn readable_name(&mut self) -> Result<()> {
        let readable = self.cursor.name()?;
        self.cursor.require("=")?;
        let (_, name) = self.declared_name()?;
        self.interface.readable_names.insert(name, readable);
        Ok(())
    }

    fn assumption(&mut self) -> Result<()> {
        let cursor = &mut self.cursor;
        let start = *cursor;
        cursor.require("[")?;
        let tokens = cursor.list("]", &mut |cursor| {
            let start = *cursor;
            if cursor.eat_word("size") {
                cursor.size().map(Token::Size)
            } else if cursor.eat_word("input") {
                cursor.name().map(Token::Input)
            } else {
                let word = cursor.word(".+-");
                let token = Operator::named(word).map(Token::Apply).or_else(|| word.parse().ok().map(Token::Number));
                token.ok_or_else(|| start.expected("a number, an operator, `size` or `input`"))
            }
        })?;
        let condition = Formula::new(tokens).ok_or_else(|| start.expected("a formula over the sizes of inputs"))?;
        let message = cursor.quoted()?;
        let applies = if cursor.eat_key("if_computed") {
            Applies::IfComputed(cursor.name()?)
        } else if cursor.eat_key("if_fetched") {
            Applies::IfFetched(cursor.name()?)
        } else {
            Applies::Always
        };
        self.interface.assumptions.push(Assumption { condition, message, applies });
        Ok(())
    }
}

/// Sets the counters of automatic names past all that the program has, so that later guards make new layers, sizes and
/// random draws.
fn restore_counters(block: &Block, interface: &mut Interface) {
    let mut taken = Vec::new();
    for name in interface.declarations.keys() {
        let scopes = outer_scopes(name).filter_map(|scope| scope.rsplit_once('_'));
        taken.extend(scopes.filter_map(|(stem, number)| Some((stem.to_owned(), number.parse::<u32>().ok()?))));
    }
    let mut keys = 0;
    block.walk(&mut |block| {
        for node in &block.nodes {
            let name = node.op.defines().and_then(|size| size.atom()?.name());
            let number = name.and_then(|name| name.rsplit(Atom::COMPUTED).next()?.parse().ok());
            taken.extend(number.map(|number| (Interface::SIZE_STEM.to_owned(), number)));
            // Each draw derives at least one key.
            keys += u32::from(matches!(node.op, Op::Random(Random { distribution: Distribution::Keys, .. })));
        }
    });
    taken.extend(keys.checked_sub(1).map(|last| (Interface::DRAW_STEM.to_owned(), last)));
    for (stem, number) in taken {
        let count = interface.counters.entry(stem).or_default();
        *count = (*count).max(number as usize + 1);
    }
}

/// Stands in for a reader, of which the text has only the inputs.
#[derive(Debug)]
struct MissingReader;

impl Source for MissingReader {
    fn take(&self, _: usize) -> Result<Vec<Record>> {
        let error = error!(Feed, "the program was parsed from text, which does not have its reader");
        Err(error.hint("feed the inputs, or attach a reader with `Program::reading`"))
    }

    fn put_back(&self, _: Vec<Record>) {}

    #[cfg(feature = "formats")]
    fn position(&self) -> crate::tensor::Position {
        Default::default()
    }
}
