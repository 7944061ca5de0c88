//! From a request to the plans that serve it.

use std::fmt;

use super::plan::{Plan, Target, lower};
use super::request::{Request, Task};
use crate::error::Result;
use crate::ir::{Block, Graph, Type, print};
use crate::passes::{Pipeline, split_settled};

/// A plan with the types of the results that it writes to new tensors.
pub(super) struct Routine {
    pub(super) plan: Plan,
    pub(super) fresh: Vec<Type>,
}

impl Routine {
    fn new(block: &Block, targets: &[Target]) -> Self {
        let fresh = block.results.iter().zip(targets).filter(|(_, target)| **target == Target::Fresh);
        Self { plan: lower(block, targets), fresh: fresh.map(|(&result, _)| block.types[result].clone()).collect() }
    }
}

pub(super) struct Compiled {
    pub(super) task: Task,
    /// Computes what depends only on constants and on state that the task leaves alone.
    pub(super) once: Routine,
    /// Takes the results of `once` after the declarations. Its fresh results are the fetches, and
    /// then the state in `created`.
    pub(super) main: Routine,
    /// The positions of the state that is updated without being read.
    pub(super) created: Vec<usize>,
}

/// Compiles a request, showing `observer` the block after each pass.
pub(super) fn compile(
    graph: &Graph,
    request: &Request,
    optimizes: bool,
    observer: &mut dyn FnMut(&'static str, &Block),
) -> Result<Compiled> {
    let task = Task::new(graph, request)?;
    observer("prune", &task.block);
    let mut settled = vec![false; graph.interface.declarations.len()];
    task.reads.iter().for_each(|&position| settled[position] = true);
    task.updates.iter().for_each(|&position| settled[position] = false);

    let mut pipeline = Pipeline { evaluator: &super::reference::evaluate, settled: &settled, observer };
    let legal = pipeline.legalize(task.block.clone())?;
    let (once, main) = match optimizes {
        true => split_settled(&pipeline.optimize(legal)?, &settled),
        false => (Block { types: legal.types.clone(), params: legal.params.clone(), ..Block::default() }, legal),
    };

    let is_read = |position: &usize| task.reads.binary_search(position).is_ok();
    let update = |position: &usize| {
        if is_read(position) { Target::Overwrite(*position) } else { Target::Fresh }
    };
    let targets: Vec<_> =
        request.fetches.iter().map(|_| Target::Fresh).chain(task.updates.iter().map(update)).collect();
    let created = task.updates.iter().copied().filter(|position| !is_read(position)).collect();
    let once = Routine::new(&once, &vec![Target::Fresh; once.results.len()]);
    Ok(Compiled { task, once, main: Routine::new(&main, &targets), created })
}

/// What the compiler makes of a run, from [`Executor::explain`](super::Executor::explain).
///
/// It displays as the IR after each pass that changed it. That text is for reading, and may differ
/// in any release.
#[derive(Clone, Debug, Default)]
pub struct Explanation {
    passes: Vec<(&'static str, String)>,
    pub(super) peak_memory: usize,
}

impl Explanation {
    pub(super) fn observe(&mut self, graph: &Graph, pass: &'static str, block: &Block) {
        self.passes.push((pass, print::function(block, graph.interface.declarations.keys().map(String::as_str))));
    }

    /// The name of each pass, in the order run, with the IR that it left.
    pub fn passes(&self) -> impl Iterator<Item = (&str, &str)> {
        self.passes.iter().map(|(pass, text)| (*pass, text.as_str()))
    }

    /// The IR after the last pass, which is what runs.
    pub fn final_ir(&self) -> &str {
        self.passes.last().map_or("", |(_, text)| text)
    }

    /// The bytes that a run on these feeds needs for intermediate values and results. Feeds, state
    /// and the 2 MB or less that each thread's kernels use come on top.
    pub fn peak_memory(&self) -> usize {
        self.peak_memory
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut previous = "";
        for (pass, text) in self.passes() {
            match std::mem::replace(&mut previous, text) == text {
                true => writeln!(f, "; {pass} changed nothing")?,
                false => write!(f, "; after {pass}\n{text}")?,
            }
        }
        writeln!(f, "; peak memory: {} bytes", self.peak_memory)
    }
}
