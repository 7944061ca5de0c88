//! The intermediate representation, and the builder that users and passes make it with.

mod assumption;
mod block;
mod custom;
mod diagram;
mod dim;
mod evaluation;
mod guard;
mod init;
mod interface;
pub(crate) mod ops;
mod parse;
pub(crate) mod print;
mod program;
mod role;
mod types;
mod var;
mod verify;
pub(crate) mod view;

pub(crate) use self::assumption::{Applies, Assumption, Formula, Operator, Token};
pub(crate) use self::block::{Block, Node, PerValue, Value, Values};
pub(crate) use self::custom::registered;
pub use self::custom::{CustomOp, OpError, register};
pub use self::diagram::Diagram;
pub use self::dim::Dim;
pub(crate) use self::dim::{Atom, Function, sample_values};
pub use self::guard::{Bundle, Guard, Memory, Rnn};
pub(crate) use self::guard::{Copier, RUN_COUNTER, Substitution, Vars};
pub use self::init::Init;
pub(crate) use self::interface::{Declaration, Interface, Kind, ReaderBinding};
pub use self::interface::{Handle, Key};
pub(crate) use self::ops::Op;
pub(crate) use self::program::Graph;
pub use self::program::Program;
pub(crate) use self::role::{GRADIENT_SUFFIX, StateRole, implied_gradient};
pub use self::types::{IntoType, Type};
pub use self::var::{Operand, Pool, Var};
pub(crate) use self::verify::{verify, verify_graph};
#[cfg(feature = "formats")]
pub(crate) use self::{guard::FrameId, guard::Ref, var::unify_shapes};
