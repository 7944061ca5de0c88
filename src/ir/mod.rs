//! The intermediate representation, and the builder that users and passes make it with.

mod block;
mod dim;
mod dot;
mod guard;
mod init;
mod interface;
pub(crate) mod ops;
pub(crate) mod print;
mod program;
mod types;
mod var;
mod verify;

pub(crate) use self::block::{Block, Node, PerValue, Value, Values};
pub(crate) use self::dim::Atom;
pub use self::dim::Dim;
pub(crate) use self::guard::Vars;
pub use self::guard::{Guard, Memory, Rnn};
pub use self::init::Init;
pub(crate) use self::interface::{Declaration, Kind};
pub use self::interface::{Handle, Key};
pub(crate) use self::ops::Op;
pub(crate) use self::program::Graph;
pub use self::program::Program;
pub use self::types::{IntoType, Type};
pub use self::var::{Operand, Pool, Var};
pub(crate) use self::verify::verify;
