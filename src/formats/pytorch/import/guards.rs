//! What the exporter has assumed about the sizes of the inputs.
//!
//! PyTorch traces one path through a module, and records the conditions under which that is the right one: a range for
//! each symbol, the formulas of sizes that follow from others, and *guards*. All become assumptions of the program.

use rustc_hash::FxHashMap;
use serde_json::Number;

use super::expression::{Reference, apply, parse};
use super::schema::{ExportedProgram, SymInt, TensorMeta};
use super::unit_guards::RecordedSizes;
use crate::erased::{IteratorExt, SliceExt};
use crate::ir::{Applies, Assumption, Dim, Formula, Guard, Token};

/// A value that `forward` takes.
pub(super) struct UserInput<'a> {
    /// Its name in the graph of the archive, and in the program. A constant has neither.
    pub(super) names: Option<(&'a str, String)>,
    /// For a tensor, what was recorded about it, and its shape in the program.
    pub(super) tensor: Option<(&'a TensorMeta, Vec<Dim>)>,
}

/// An axis of an input whose size is not fixed.
struct OpenAxis<'a> {
    /// Such as ``axis 0 of `x` ``.
    place: String,
    size: &'a Dim,
    /// SymPy's text for the size.
    formula: &'a str,
    at_export: Option<usize>,
}

/// Makes each run check all that the exporter has assumed.
pub(super) fn assume_all(g: &Guard, exported: &ExportedProgram, inputs: &[UserInput<'_>]) {
    let axes = open_axes(inputs);
    let symbols = solve_for_symbols(&axes);
    let call = exported.graph_module.module_call_graph.first().and_then(|call| call.signature.as_ref());
    let arguments = call.and_then(|call| call.forward_arg_names.as_deref()).unwrap_or_default();
    let resolve = |reference: Reference<'_>| match reference {
        Reference::Symbol(name) => symbols.get(name).cloned(),
        Reference::Argument { path, axis } => {
            let input = find_input(inputs, arguments, path)?;
            Some(vec![match (&input.tensor, axis) {
                (Some((_, shape)), Some(axis)) => Token::Size(shape.get(axis)?.clone()),
                (None, None) => Token::Input(input.names.as_ref()?.1.clone()),
                _ => return None,
            }])
        }
    };
    let assume = |tokens: Option<Vec<Token>>, claim: String| match tokens.and_then(Formula::new) {
        Some(condition) => g.assume(Assumption { condition, message: refusal(&claim), applies: Applies::Always }),
        None => assume_the_sizes_of_the_export(g, &axes, &claim),
    };

    let mut names: Vec<_> = symbols.keys().collect_dyn();
    names.sort_dyn();
    for name in names {
        let Some(range) = exported.range_constraints.get(name) else { continue };
        let bound = |bound: &Option<Number>| bound.as_ref().and_then(Number::as_i64);
        // PyTorch takes every size to be at least 2, but lets models run with less.
        let least = bound(&range.min_val).filter(|&least| least > 2).map(|least| (least, "less", "at least"));
        let most = bound(&range.max_val).map(|most| (most, "greater", "at most"));
        for (limit, beyond, words) in least.into_iter().chain(most) {
            let tokens = [&symbols[name][..], &[Token::Number(limit as f64), apply(beyond), apply("not")]].concat();
            assume(Some(tokens), format!("{name} of {words} {limit}"));
        }
    }
    for axis in axes.iter().filter(|axis| !axis.formula.starts_with("Symbol(")) {
        // Rounding the symbols makes an odd size fail `2 * s0`.
        let whole = |reference: Reference<'_>| Some([resolve(reference)?, vec![apply("floor")]].concat());
        let equals = [Token::Size(axis.size.clone()), apply("equal")];
        let tokens = parse(axis.formula, &whole).map(|tokens| [&tokens[..], &equals].concat());
        assume(tokens, format!("{} of the size {}", axis.place, without_flags(axis.formula)));
    }
    // A feed has no strides of its own, and the graph's meaning does not depend on them.
    let is_of_layout = |guard: &str| guard.contains(".stride()") || guard.contains(".storage_offset()");
    let axis_names = axes.iter().map(|axis| axis.size.to_string()).collect_dyn();
    let recorded = RecordedSizes::new(&exported.graph_module.graph, axis_names, &|size| parse(size, &resolve));
    for guard in exported.guards_code.iter().filter(|guard| !is_of_layout(guard)) {
        let tokens = parse(guard, &resolve);
        if !tokens.as_ref().is_some_and(|tokens| recorded.is_unit_guard(tokens)) {
            assume(tokens, format!("inputs with {guard}"));
        }
    }
}

fn refusal(claim: &str) -> String {
    format!("the model was exported for {claim}")
}

/// What stands in for a condition that cannot be evaluated: it is known to hold only at the sizes of the export.
fn assume_the_sizes_of_the_export(g: &Guard, axes: &[OpenAxis<'_>], claim: &str) {
    for OpenAxis { place, size, at_export, .. } in axes {
        let Some(known) = *at_export else { continue };
        let condition = Formula::new(vec![Token::Size((*size).clone()), Token::Number(known as f64), apply("equal")]);
        let message = format!("{}, which cannot be checked unless {place} is {known}, as it was then", refusal(claim));
        if let Some(condition) = condition {
            g.assume(Assumption { condition, message, applies: Applies::Always });
        }
    }
}

fn without_flags(formula: &str) -> String {
    formula.replace(", positive=True", "").replace(", nonnegative=True", "").replace(", integer=True", "")
}

fn open_axes<'a>(inputs: &'a [UserInput<'_>]) -> Vec<OpenAxis<'a>> {
    let mut axes = Vec::new();
    for input in inputs {
        let (Some((_, name)), Some((meta, shape))) = (&input.names, &input.tensor) else { continue };
        for (axis, (recorded, size)) in meta.sizes.iter().zip(shape).enumerate() {
            if let SymInt::Expr(expression) = recorded {
                let place = format!("axis {axis} of `{name}`");
                axes.push(OpenAxis { place, size, formula: &expression.expr_str, at_export: recorded.at_export() });
            }
        }
    }
    axes
}

/// The formula of each symbol in terms of the axes. It is an axis itself, or else some axis is a linear function of it.
fn solve_for_symbols(axes: &[OpenAxis<'_>]) -> FxHashMap<String, Vec<Token>> {
    let mut symbols: FxHashMap<String, Vec<Token>> = FxHashMap::default();
    for OpenAxis { size, formula, .. } in axes {
        let Some((name, _)) = formula.split_once("Symbol('").and_then(|(_, rest)| rest.split_once('\'')) else {
            continue;
        };
        let size = Token::Size((*size).clone());
        if formula.starts_with("Symbol(") {
            symbols.insert(name.to_owned(), vec![size]);
            continue;
        }
        let at = |value: f64| {
            let only = |it: Reference<'_>| {
                matches!(it, Reference::Symbol(own) if own == name).then(|| vec![Token::Number(value)])
            };
            Some(Formula::new(parse(formula, &only)?)?.evaluate(&|_| 0, &|_| 0.0))
        };
        if let [Some(offset), Some(next), Some(far)] = [0.0, 1.0, 1000.0].map(at)
            && next != offset
            && far == offset + 1000.0 * (next - offset)
        {
            let solved = vec![size, Token::Number(offset), apply("sub"), Token::Number(next - offset), apply("div")];
            symbols.entry(name.to_owned()).or_insert(solved);
        }
    }
    symbols
}

/// The input that a guard means. The graph names each after its path, and a strict export counts them instead.
/// `arguments` are the names in the signature of `forward`.
fn find_input<'a, 'n>(inputs: &'a [UserInput<'n>], arguments: &[String], path: &[&str]) -> Option<&'a UserInput<'n>> {
    if let ["flat_args", position] = path {
        return inputs.get(position.parse::<usize>().ok()?);
    }
    let words =
        |name: &str| name.to_lowercase().split(|c: char| !c.is_ascii_alphanumeric()).collect_dyn::<Vec<_>>().join("_");
    let named = |wanted: &str| inputs.iter().find(|input| input.names.as_ref().is_some_and(|it| words(it.0) == wanted));
    let wanted = words(&path.join("_"));
    // Names that would be equal are numbered, so `forward(X, x)` has `x` and `x_1`.
    let before = arguments.iter().position(|name| [name.as_str()] == path).map_or(&[][..], |place| &arguments[..place]);
    match before.iter().filter(|name| words(name) == wanted).count() {
        // An item of `**kwargs` may be named by its key alone.
        0 => named(&wanted).or_else(|| named(&words(&path.get(1..)?.join("_")))),
        number => named(&format!("{wanted}_{number}")),
    }
}
