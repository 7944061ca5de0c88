//! Tests of the public interface, in one binary so that they link once.

mod errors;
mod executor;
mod fluid;
mod founding;
mod gradients;
mod instruction_sets;
mod layers;
mod loops;
mod ops;
mod optimizers;
mod passes;
mod pitfalls;
mod random;
mod support;
mod tensor;
mod text;
