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

    /// Runs a command here, checks its exit status, and gives its standard output and standard error.
    #[track_caller]
    pub(crate) fn printed(&self, mut command: Command, status: i32) -> [String; 2] {
        let output = command.current_dir(self.0.path()).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(status), "{command:?}: {stderr}");
        [stdout, stderr]
    }
}
