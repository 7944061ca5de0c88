//! Restating what a called program assumes about its feeds in terms of the caller's feeds.

use super::Arguments;
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::ir::{Applies, Assumption, Atom, Formula, Graph, Guard, Op, PerValue, Substitution, Token, Value};

/// Adds to the caller those assumptions of the callee that bear on the `used` values and on the arguments.
pub(super) fn carry_over(
    g: &Guard,
    callee: &Graph,
    used: &PerValue<bool>,
    outputs: &[Value],
    arguments: &Arguments<'_, '_>,
    sizes: &Substitution,
) -> Result<()> {
    let interface = &callee.interface;
    let argument = |name: &str| arguments.get(&interface.declarations.get(name)?.value).map(|argument| argument.var);
    let is_given = |token: &Token| match token {
        Token::Size(size) => !size.any_atom(&mut |atom: &Atom| atom.name().is_some() && sizes.get(atom).is_none()),
        Token::Input(name) => argument(name).is_some(),
        Token::Number(_) | Token::Apply(_) => true,
    };
    let restated = |token: &Token| match token {
        Token::Size(size) => Some(Token::Size(sizes.dim(size))),
        Token::Input(name) => match argument(name)?.producer() {
            Some((Op::Fill(fill), _)) => Some(Token::Number(fill.value.real())),
            Some((Op::Constant(constant), _)) => Some(Token::Number(constant.0.scalars().next()?.real())),
            _ => g.input_name(argument(name)?).map(Token::Input),
        },
        Token::Number(_) | Token::Apply(_) => Some(token.clone()),
    };
    for Assumption { condition, message, applies } in &interface.assumptions {
        let applies = match applies {
            Applies::Always => true,
            Applies::IfComputed(name) => interface.labels.get(name).is_some_and(|&value| used[value]),
            Applies::IfFetched(name) => interface.labels.get(name).is_some_and(|value| outputs.contains(value)),
        };
        if !applies || !condition.tokens().iter().all(is_given) {
            continue;
        }
        let tokens = condition.tokens().iter().map(restated).collect_dyn::<Option<Vec<_>>>();
        let Some(condition) = tokens.and_then(Formula::new) else {
            let error = error!(Unsupported, "the program has a condition that a run could not check before it starts");
            let error = error.note(format!("the condition guards against this: {message}"));
            return Err(error.hint("give it arguments whose sizes are those of inputs"));
        };
        g.assume(Assumption { condition, message: message.clone(), applies: Applies::Always });
    }
    Ok(())
}
