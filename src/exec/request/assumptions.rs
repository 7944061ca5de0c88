//! Checking what an imported program assumes about its feeds.

use super::bindings::Bindings;
use super::declared::Declared;
use super::feeds::{Feed, Request};
use crate::error::{Result, error};
use crate::ir::{Applies, Assumption, Atom, Block, Graph, Token};

/// The positions of those assumptions of a program that matter to one request.
pub(crate) struct AssumptionChecks(Vec<usize>);

impl AssumptionChecks {
    /// Selects them for a request whose pruned block is `block`. `given` are the positions of the declarations that it
    /// or a reader feeds. An assumption about any other input is left out.
    pub(super) fn new(graph: &Graph, request: &Request, block: &Block, given: &[usize]) -> Self {
        let interface = &graph.interface;
        if interface.assumptions.is_empty() {
            return Self(Vec::new());
        }
        let used = block.used();
        let given = || given.iter().map(|&position| Declared::at(graph, position));
        let matters = |Assumption { condition, applies, .. }: &Assumption| {
            let is_unbound = |atom: &Atom| atom.name().is_some() && !given().any(|it| it.ty.binds(atom));
            let is_fed = |token: &Token| match token {
                Token::Size(size) => !size.any_atom(&mut |atom| is_unbound(atom)),
                Token::Input(name) => given().any(|it| it.name == name),
                Token::Number(_) | Token::Apply(_) => true,
            };
            let applies = match applies {
                Applies::Always => true,
                Applies::IfComputed(name) => interface.labels.get(name).is_some_and(|&value| used[value]),
                Applies::IfFetched(name) => interface.labels.get(name).is_some_and(|it| request.fetches.contains(it)),
            };
            applies && condition.tokens().iter().all(is_fed)
        };
        Self((0..interface.assumptions.len()).filter(|&index| matters(&interface.assumptions[index])).collect())
    }

    /// Checks them, given the size in the whole batch of each symbol and level. `bindings` give the greatest lengths.
    /// One that is undefined for these sizes holds.
    pub(crate) fn run(
        &self,
        graph: &Graph,
        feeds: &[Feed<'_>],
        bindings: &Bindings<'_>,
        symbol: &dyn Fn(&str) -> usize,
    ) -> Result<()> {
        let atom = |atom: &Atom| atom.name().map_or_else(|| bindings.size(&atom.clone().into()), |name| symbol(name));
        let input = |name: &str| {
            let feed = feeds.iter().find(|feed| Declared::at(graph, feed.position).name == name);
            feed.and_then(|feed| feed.tensor.scalars().next()).map_or(f64::NAN, |value| value.real())
        };
        let mut all = self.0.iter().map(|&index| &graph.interface.assumptions[index]);
        let Some(broken) = all.find(|it| it.condition.evaluate(&atom, &input) == 0.0) else { return Ok(()) };
        let mut error = error!(Run, "{}", broken.message);
        for name in broken.condition.symbols() {
            let place = feeds.iter().map(|feed| Declared::at(graph, feed.position)).find_map(|declared| {
                let is_named = |size: &crate::ir::Dim| size.atom().and_then(Atom::name).is_some_and(|it| **it == *name);
                Some(format!(", axis {} of `{}`,", declared.ty.shape().iter().position(is_named)?, declared.name))
            });
            error = error.note(format!("{name}{} is {}", place.unwrap_or_default(), symbol(name)));
        }
        Err(error)
    }
}
