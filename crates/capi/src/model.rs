//! A model with its loss, optimizer and executor. This is all that a network is, without pointers.

use anyhow::{Context, Result, ensure};
use rillgraph::formats::Model;
use rillgraph::nn::Fc;
use rillgraph::optim::Optimizer;
use rillgraph::precision::{Conversion, ConversionReport};
use rillgraph::{DType, Executor, Key, NO_FEEDS, NO_FETCHES, Program, Scope, Tensor, append_backward};
use rillgraph_recipe::{Loss, Metric, Objective, first_state, optimizer, with_program};

use crate::batch::Batch;

/// How a model is trained.
pub(crate) struct Training<'a> {
    pub(crate) loss: Loss<'a>,
    /// The name of the optimizer, and its learning rate.
    pub(crate) optimizer: Option<(&'a str, f64)>,
}

pub(crate) struct Network {
    /// The model as it was given, without any loss or optimizer. Its scope is empty, since the executor has the state.
    model: Model,
    objective: Option<Objective>,
    training: Option<Program>,
    evaluation: Program,
    executor: Executor,
    /// The names of the parameters and running statistics.
    weights: Vec<String>,
}

/// Two layers, from the 784 pixels of an image to the logits of 10 classes.
pub(crate) fn mnist(seed: u64) -> Result<Model> {
    let mut program = Program::with_seed(seed);
    program.guard(|g| {
        let hidden = Fc::new(256).name("hidden").apply(g.input("images", "f32[batch, 784]")).relu();
        Fc::new(10).name("output").apply(hidden).named("logits");
    })?;
    Ok(Model::new(&program, &Scope::new()))
}

impl Network {
    pub(crate) fn new(given: &Model, how: Option<Training<'_>>) -> Result<Self> {
        let forward = given.program.without_optimizer()?;
        let mut model = with_program(given, &forward, &given.scope);
        // Its threads start with the first run that has work for them.
        let executor = Executor::new().with_scope(first_state(&forward, &std::mem::take(&mut model.scope))?);
        let floats = executor.scope().iter().filter(|(_, tensor)| tensor.dtype().is_float());
        let mut weights = Vec::from_iter(floats.map(|(name, _)| name.to_owned()));
        weights.sort();

        let mut program = forward;
        let mut objective = None;
        let mut training = None;
        if let Some(Training { loss, optimizer: method }) = how {
            let metrics = &mut objective.insert(loss.attach(&mut program)?).metrics;
            if metrics.len() == 1 && program.type_of("accuracy").is_ok_and(|ty| ty.dtype().is_float()) {
                metrics.push(Metric { name: "accuracy", value: program.guard(|g| g.var("accuracy").mean().handle())? });
            }
            match method {
                Some((name, rate)) => optimizer(name, rate, None)?.minimize(&mut program, metrics[0].value)?,
                None => append_backward(&mut program, metrics[0].value)?,
            };
            if program.type_of("loss").is_err() {
                program.guard(|g| _ = g.var(metrics[0].value).named("loss"))?;
            }
            training = method.map(|_| program.clone());
        }
        Ok(Self { evaluation: program.for_evaluation(), model, objective, training, executor, weights })
    }

    pub(crate) fn set_threads(&mut self, threads: usize) -> Result<()> {
        let mut executor = Executor::new().with_threads(threads);
        executor.run(&Program::new(), NO_FEEDS, NO_FETCHES)?;
        self.executor = executor.with_scope(self.executor.scope().clone());
        Ok(())
    }

    /// Narrows all its programs and its state. A network with a loss keeps the weights that it can train in f32.
    pub(crate) fn narrow(&mut self, conversion: Conversion) -> Result<ConversionReport> {
        let conversion = if self.objective.is_some() { conversion.for_training() } else { conversion };
        let apply = |program: &Program| {
            let (mut program, mut scope) = (program.clone(), self.executor.scope().clone());
            conversion.apply(&mut program, &mut scope).map(|narrowed| (program, scope, narrowed))
        };
        let (program, scope, narrowed) = apply(self.program())?;
        let forward = if self.objective.is_some() { apply(&self.model.program)?.0 } else { program.clone() };

        self.model.program = forward;
        self.evaluation = program.for_evaluation();
        self.training = self.training.is_some().then_some(program);
        self.weights.retain(|name| scope.get(name).is_ok_and(|weight| weight.dtype().is_float()));
        *self.executor.scope_mut() = scope;
        Ok(narrowed)
    }

    pub(crate) fn run(&mut self, trains: bool, feeds: &[(&str, Tensor)], fetches: Vec<Key<'_>>) -> Result<Vec<Tensor>> {
        let is_empty = |(_, tensor): &(_, Tensor)| tensor.shape().first() == Some(&0);
        ensure!(!trains || feeds.is_empty() || !feeds.iter().all(is_empty), "the batch is empty");
        let program =
            if trains { self.training.as_ref().context("the network has no optimizer")? } else { &self.evaluation };
        Ok(self.executor.run(program, feeds.iter().map(|(name, tensor)| (*name, tensor)), fetches)?)
    }

    /// The loss, and the accuracy or NaN.
    pub(crate) fn measure(&mut self, trains: bool, batch: &Batch<'_>) -> Result<[f32; 2]> {
        let Objective { metrics, inputs, .. } = self.objective.clone().context("the network has no loss")?;
        let fetches = metrics.iter().take(if trains { 1 } else { 2 }).map(|metric| metric.value.into()).collect();
        let mut numbers = [f32::NAN; 2];
        for (number, result) in numbers.iter_mut().zip(self.run(trains, &batch.feeds(&inputs)?, fetches)?) {
            *number = result.cast(DType::F32)?.item()?;
        }
        Ok(numbers)
    }

    /// The weights by name, converted to f32.
    pub(crate) fn weights(&self) -> Result<Scope> {
        self.weights.iter().map(|name| Ok((name, self.executor.scope().get(name)?.cast(DType::F32)?))).collect()
    }

    /// The names and shapes of the weights.
    pub(crate) fn layout(&self) -> Vec<(&str, &[usize])> {
        self.weights.iter().filter_map(|name| Some((&**name, self.executor.scope().get(name).ok()?.shape()))).collect()
    }

    /// Replaces the weights. The new ones must have the names and shapes of [`layout`](Self::layout).
    pub(crate) fn set_weights(&mut self, weights: &Scope) -> Result<()> {
        let scope = self.executor.scope_mut();
        let cast = weights.iter().map(|(name, tensor)| Ok((name, tensor.cast(scope.get(name)?.dtype())?)));
        let cast = cast.collect::<Result<Scope>>()?;
        scope.set_all(&cast);
        Ok(())
    }

    /// The model with its present weights.
    pub(crate) fn model(&self) -> Model {
        with_program(&self.model, &self.model.program, self.executor.scope())
    }

    /// The program with its loss and optimizer.
    pub(crate) fn program(&self) -> &Program {
        self.training.as_ref().unwrap_or(&self.evaluation)
    }
}
