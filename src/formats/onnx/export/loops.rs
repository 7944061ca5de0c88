//! `while` as `Loop`, and `when` as `If`.

use super::graph::{Builder, graph, value_info};
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{Control, While, Yield};
use crate::ir::{Dim, Type};
use crate::tensor::DType;

impl Builder<'_> {
    /// Ends an inner graph, which must make each of its outputs itself.
    fn close(mut self, inputs: &[(String, Type)], outputs: Vec<(String, Type)>) -> super::proto::Graph {
        let outputs = outputs.iter().map(|(name, ty)| value_info(&self.add("Identity", &[name]), ty)).collect_dyn();
        self.finish(inputs.iter().map(|(name, ty)| value_info(name, ty)).collect_dyn(), outputs)
    }

    pub(super) fn data_dependent_loop(&mut self, looped: &While, operands: Vec<String>) -> Result<Vec<String>> {
        let body = &looped.body;
        let mut inner = Builder::new(self.names, self.scope.clone());
        let typed = |names: Vec<String>| {
            names.into_iter().zip(body.types_of(&body.results).into_iter().cloned()).collect_dyn::<Vec<_>>()
        };
        let carry =
            |result: usize| if let Yield::Carry(operand) = looped.yields[result] { Some(operand) } else { None };
        let (carried, stacked): (Vec<_>, Vec<_>) = (0..body.results.len()).partition(|&result| carry(result).is_some());
        let carries: Vec<_> = carried.iter().filter_map(|&result| carry(result)).collect_dyn();
        let starts: Vec<_> = carries.iter().map(|&operand| operands[operand].clone()).collect_dyn();
        if looped.span.control == Control::When {
            let results = inner.block(body, operands.clone(), None)?;
            let other = Builder::new(self.names, self.scope.clone());
            let branches = vec![
                graph("then_branch", inner.close(&[], typed(results))),
                graph("else_branch", other.close(&[], typed(starts))),
            ];
            return Ok(self.add_many("If", &[&operands[0]], branches, carried.len()));
        }

        // The first carried value counts the rounds.
        let scalars = [DType::I64, DType::Bool, DType::I64].map(Type::scalar);
        let types = scalars.iter().chain(carries.iter().map(|&operand| &body.types[body.params[operand]]));
        let (inputs, mut params): (Vec<_>, _) =
            (types.map(|ty| (self.names.fresh("carry"), ty.clone())).collect_dyn(), operands.clone());
        for (&operand, input) in carries.iter().zip(&inputs[3..]) {
            params[operand] = input.0.clone();
        }
        let results = typed(inner.block(body, params, None)?);
        let one = inner.number(DType::I64, 1.0);
        let count = (inner.add("Add", &[&inputs[2].0, &one]), scalars[0].clone());
        let condition = carried.iter().filter(|&&result| carry(result) == Some(0));
        let outputs = condition
            .map(|&result| results[result].clone())
            .chain([count])
            .chain(carried.iter().chain(&stacked).map(|&result| results[result].clone()));
        let body_graph = graph("body", inner.close(&inputs, outputs.collect_dyn()));

        let zero = self.number(DType::I64, 0.0);
        let inputs: Vec<_> =
            ["", &operands[0], &zero].into_iter().chain(starts.iter().map(String::as_str)).collect_dyn();
        let outputs = self.add_many("Loop", &inputs, vec![body_graph], 1 + results.len());
        let rounds = self.reshape(&outputs[0], &[Dim::ONE]);
        self.scope.shapes.insert(vec![looped.span.count.clone()], rounds);
        let mut placed = vec![String::new(); results.len()];
        for (&result, name) in carried.iter().chain(&stacked).zip(&outputs[1..]) {
            placed[result] = name.clone();
        }
        // After no round, a runtime cannot know the other sizes of a stack.
        for result in stacked {
            placed[result] = self.reshape(
                &placed[result],
                &[std::slice::from_ref(&looped.span.count), results[result].1.shape()].concat(),
            );
        }
        Ok(placed)
    }
}
