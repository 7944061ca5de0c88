"""Checks that the modules of `src/exec` import each other in the documented order, in no cycle.

It also checks that `src/generate` uses only the crate's public names, and its errors.
"""

import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

EXEC = Path(__file__).resolve().parent.parent / "src" / "exec"
# Each may import only from those after it. docs/architecture.md has the same list.
ORDER = [
    "executor",
    "serving",
    "parallel",
    "inspect",
    "session",
    "cpu",
    "compile",
    "reference",
    "request",
    "scope",
    "settings",
]
USE = re.compile(r"^(?:pub(?:\(\w+\))? )?use (crate::exec|super|self)::([^;]+);", re.MULTILINE)

Module = tuple[str, ...]


def imports_of(module: Module, source: str, modules: set[Module]) -> set[Module]:
    """The modules of `src/exec` that a file's top-level `use` declarations take something from."""
    imported = set()
    for root, path in USE.findall(source):
        base = {"crate::exec": (), "super": module[:-1], "self": module}[root]
        prefix, _, group = path.partition("{")
        for item in group.rstrip("}").split(","):
            if group and not item.strip():
                continue
            target = base + tuple((prefix + item.strip()).split("::"))
            while target not in modules:
                target = target[:-1]
            imported.add(target)
    return imported - {module}


def check_public_use(folder: Path) -> None:
    for file in folder.rglob("*.rs"):
        for module in set(re.findall(r"\bcrate::([a-z_]+)::", file.read_text())) - {"error"}:
            sys.exit(
                f"{folder.name}/{file.name} imports from `{module}`, not from the crate's root"
            )


def main() -> None:
    check_public_use(EXEC.parent / "generate")
    files = {}
    for file in EXEC.rglob("*.rs"):
        parts = file.relative_to(EXEC).with_suffix("").parts
        if parts[-1] != "tests":
            files[parts[:-1] if parts[-1] == "mod" else parts] = file
    graph = {
        module: imports_of(module, file.read_text(), set(files)) for module, file in files.items()
    }

    for module, imported in graph.items():
        for target in imported:
            if module and target and ORDER.index(target[0]) < ORDER.index(module[0]):
                sys.exit(f"{'::'.join(module)} imports {'::'.join(target)}, which is above it")
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        sys.exit(
            "import cycle: " + " <- ".join("::".join(module) or "exec" for module in error.args[1])
        )
    print(f"{len(graph)} modules of src/exec import in order")


if __name__ == "__main__":
    main()
