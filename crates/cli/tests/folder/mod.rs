//! A folder to call the command in.

use std::path::PathBuf;
use std::process::Command;

use rillgraph::formats::Model;
use rillgraph::{Guard, Program, Scope};

pub(crate) struct Folder(tempfile::TempDir);

impl Folder {
    /// With `model.rill`.
    pub(crate) fn new(ops: impl FnOnce(&Guard)) -> Self {
        let (folder, mut program) = (Self(tempfile::tempdir().unwrap()), Program::new());
        program.guard(ops).unwrap();
        Model::new(&program, &Scope::new()).save(folder.path("model.rill")).unwrap();
        folder
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path(name), text).unwrap();
    }

    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rillgraph"));
        command.current_dir(self.0.path()).args(line.split(' '));
        command
    }

    /// What a command writes to standard error, after a check of its exit status.
    #[allow(dead_code, reason = "not every file of tests needs it")]
    #[track_caller]
    pub(crate) fn said(&self, line: &str, status: i32) -> String {
        let output = self.command(line).output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{text}");
        text
    }
}
