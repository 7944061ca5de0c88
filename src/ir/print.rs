//! The text form of the IR. Users snapshot it, so it depends on nothing but the program: unnamed
//! values are numbered in print order, and no location or address shows.

use std::fmt::Display;

use super::ops::{AttentionGrad, Role, Yield};
use super::{Applies, Assumption, Block, Graph, Init, Interface, Node, Op, PerValue, Token, Value};
use crate::erased::IteratorExt;
use crate::tensor::{DType, Scalar, Tensor};

/// The items with commas between them.
pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect_dyn::<Vec<_>>().join(", ")
}

/// The name as it is if it is plain, and otherwise quoted and escaped.
pub(super) fn quoted(name: &str) -> String {
    let plain = name.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_alphanumeric() || "_.@".contains(c));
    if plain { name.to_owned() } else { format!("{name:?}") }
}

/// The printed name of each value of a block. That of an unnamed value is empty until the value is first printed.
pub(super) type Names = PerValue<String>;

/// The first name of each named value.
pub(super) fn names(Graph { block, interface }: &Graph) -> Names {
    let mut names = block.table(String::new());
    let declared = interface.declarations.iter().map(|(name, declared)| (name, &declared.value));
    for (name, &value) in declared.chain(&interface.labels).rev() {
        names[value] = quoted(name);
    }
    names
}

pub(super) fn program(graph: &Graph) -> String {
    program_text(graph, false)
}

/// The text of a program. Only the full text has large tensors, every digit of each number, and the program's settings.
pub(super) fn program_text(graph: &Graph, is_full: bool) -> String {
    let Graph { block, interface } = graph;
    let mut printer = Printer { is_full, ..Printer::open("program") };
    let mut names = names(graph);
    for declared in interface.declarations.values() {
        let init = declared.kind.init().map(|init| format!(" = {}", printer.init(init))).unwrap_or_default();
        let typed = printer.define(block, &mut names, &[declared.value]);
        printer.line(format!("{} {typed}{init}", declared.kind.noun()));
    }
    for reader in &interface.readers {
        let inputs = reader.inputs.iter().map(|&position| &names[interface.declarations[position].value]);
        printer.line(format!("read {}", list(inputs)));
    }
    printer.nodes(block, &mut names);
    for (label, &value) in &interface.labels {
        if names[value] != quoted(label) {
            printer.line(format!("alias {} = {}", quoted(label), names[value]));
        }
    }
    for declared in interface.declarations.values() {
        if let Some(update) = declared.update {
            printer.line(format!("assign {} = {}", names[declared.value], names[update]));
        }
    }
    if is_full {
        printer.settings(interface);
    }
    printer.close();
    printer.text
}

/// The text of a bare block, such as a pass produces. `params` names its leading parameters.
pub(crate) fn function<'a>(block: &Block, params: impl IntoIterator<Item = Option<&'a str>>) -> String {
    let mut printer = Printer::open("function");
    let mut names = block.table(String::new());
    for (&param, name) in block.params.iter().zip(params) {
        names[param] = name.map(quoted).unwrap_or_default();
    }
    let used = block.used();
    for &param in block.params.iter().filter(|&&param| used[param]) {
        let typed = printer.define(block, &mut names, &[param]);
        printer.line(format!("take {typed}"));
    }
    printer.nodes(block, &mut names);
    printer.line(format!("return {}", list(block.results.iter().map(|&value| &names[value]))));
    printer.close();
    printer.text
}

/// An element with all the digits that its dtype needs.
fn element(value: Scalar, dtype: DType) -> String {
    if dtype == DType::F64 { format!("{:?}", value.real()) } else { value.to_string() }
}

fn all_elements(tensor: &Tensor) -> String {
    format!("[{}]", list(tensor.scalars().map(|value| element(value, tensor.dtype()))))
}

struct Printer {
    text: String,
    depth: usize,
    next_number: usize,
    is_full: bool,
}

impl Printer {
    fn open(keyword: &str) -> Self {
        Printer { text: format!("{keyword} {{\n"), depth: 1, next_number: 0, is_full: false }
    }

    fn close(&mut self) {
        self.depth -= 1;
        self.line("}".to_owned());
    }

    fn line(&mut self, line: String) {
        self.text.extend(["  ".repeat(self.depth).as_str(), line.trim_end(), "\n"]);
    }

    fn name(&mut self, names: &mut Names, value: Value) -> String {
        if names[value].is_empty() {
            names[value] = format!("%{}", self.next_number);
            self.next_number += 1;
        }
        names[value].clone()
    }

    fn define(&mut self, block: &Block, names: &mut Names, values: &[Value]) -> String {
        list(values.iter().map(|&value| format!("{}: {}", self.name(names, value), block.types[value])))
    }

    fn init(&self, init: &Init) -> String {
        match init {
            Init::Value(tensor) if self.is_full => format!("value({})", all_elements(tensor)),
            Init::Uniform(low, high) if self.is_full => format!("uniform({low:?}, {high:?})"),
            Init::Normal(mean, deviation) if self.is_full => format!("normal({mean:?}, {deviation:?})"),
            _ => init.to_string(),
        }
    }

    fn attributes(&self, op: &Op) -> String {
        let usual = || op.def().attributes();
        // An f64 that an f32 can hold is usually written with only the digits of that.
        let with_all_digits =
            |key: &str, x: Scalar| usual().replace(&format!("{key}={x}"), &format!("{key}={:?}", x.real()));
        match op {
            _ if !self.is_full => usual(),
            Op::Constant(constant) => all_elements(&constant.0),
            Op::Fill(fill) => element(fill.value, fill.ty.dtype()),
            Op::Normalize(normalize) => with_all_digits("epsilon", normalize.epsilon),
            Op::Attention(attention) | Op::AttentionGrad(AttentionGrad(attention)) => {
                with_all_digits("scale", attention.scale)
            }
            _ => usual(),
        }
    }

    /// Prints what is no part of the computation, but changes how it is run or trained.
    fn settings(&mut self, interface: &Interface) {
        self.line(format!("seed {}", interface.seed));
        interface.frozen.iter().for_each(|name| self.line(format!("frozen {}", quoted(name))));
        interface.outputs.iter().for_each(|name| self.line(format!("output {}", quoted(name))));
        for (name, readable) in &interface.readable_names {
            self.line(format!("readable {} = {}", quoted(readable), quoted(name)));
        }
        for Assumption { condition, message, applies } in &interface.assumptions {
            let tokens = condition.tokens().iter().map(|token| match token {
                Token::Number(number) => format!("{number:?}"),
                Token::Size(size) => format!("size {size}"),
                Token::Input(name) => format!("input {}", quoted(name)),
                Token::Apply(operator) => operator.name().to_owned(),
            });
            let applies = match applies {
                Applies::Always => String::new(),
                Applies::IfComputed(name) => format!("if_computed={}", quoted(name)),
                Applies::IfFetched(name) => format!("if_fetched={}", quoted(name)),
            };
            self.line(format!("assume [{}] {message:?} {applies}", list(tokens)));
        }
    }

    fn nodes(&mut self, block: &Block, names: &mut Names) {
        for node in &block.nodes {
            let results = self.define(block, names, &node.results);
            let name = node.op.printed_name();
            let attributes = self.attributes(&node.op);
            match node.op.body() {
                Some(body) => {
                    self.line(format!("{} {{", format!("{results} = {name} {attributes}").trim_end()));
                    self.body(node, body, names);
                }
                None if node.operands.is_empty() => self.line(format!("{results} = {name} {attributes}")),
                None => {
                    let operands = list(node.operands.iter().map(|&operand| &names[operand]));
                    self.line(format!("{results} = {name} {operands} {attributes}"));
                }
            }
        }
    }

    /// Prints the body of a loop or region. A parameter that is just its operand, as an invariant is, is printed
    /// under the name of that operand.
    fn body(&mut self, node: &Node, body: &Block, outer: &Names) {
        self.depth += 1;
        let mut names = body.table(String::new());
        for (index, (&param, &operand)) in body.params.iter().zip(&node.operands).enumerate() {
            match keyword(&node.op, index) {
                Some(keyword) => {
                    let typed = self.define(body, &mut names, &[param]);
                    self.line(format!("{keyword} {typed} = {}", outer[operand]));
                }
                None => names[param] = outer[operand].clone(),
            }
        }
        self.nodes(body, &mut names);
        let results = body.results.iter().enumerate().map(|(index, &value)| {
            let value = &names[value];
            if let Op::CustomGradient(custom) = &node.op {
                return format!("gradient({} = {value})", names[body.params[custom.targets[index]]]);
            }
            match node.op.ports().map(|(_, yields)| yields[index]) {
                Some(Yield::Carry(param)) => {
                    format!("carry({} = {value})", names[body.params[param]])
                }
                Some(Yield::Stack) => format!("stack({value})"),
                Some(Yield::Sum) => format!("sum({value})"),
                None => value.clone(),
            }
        });
        self.line(format!("yield {}", list(results)));
        self.close();
    }
}

/// The keyword for the role of a body's parameter in its loop. A parameter that is just its operand has none.
pub(super) fn keyword(op: &Op, param: usize) -> Option<&'static str> {
    if let Op::CustomGradient(custom) = op {
        return (param < custom.results).then_some("gradient");
    }
    let (roles, _) = op.ports()?;
    match roles[param] {
        _ if param == 0 && op.defines().is_some() => Some("condition"),
        Role::Step => Some("step"),
        Role::Static => Some("static"),
        Role::Carry => Some("carry"),
        Role::Invariant => None,
    }
}
