"""Checks the shell examples and the links of README.md and of all pages under docs/.

Each command of an `sh` block that begins with `rillgraph ` must succeed. A page's commands run in
order, in a folder of its own that starts with the made-up files of `write_files`. No shell is
involved: a command is run up to its first pipe or redirection. Small random models stand in for
those of the Hugging Face Hub, unless `--published` is given.

Each relative link must lead to a file, and each anchor to a heading.

`python checks/manual.py [PAGE...]` checks only some pages, and `--links` only their links.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import onnx
from transformers import AutoModel, AutoModelForCausalLM

from common import COMMAND, ROOT, command
from text_cases import CASES, SMOLLM, quieten, write_csv

#: For each model of the Hub that a page may name, the case and the class of its stand-in.
STAND_INS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("bert", AutoModel),
    "openai-community/gpt2": ("gpt2", AutoModelForCausalLM),
    SMOLLM: ("llama", AutoModelForCausalLM),
}
CHAT_TEMPLATE = "{% for it in messages %}{{ it.role }}: {{ it.content }}\n{% endfor %}assistant:"

#: Each of these files has all of `COLUMNS`.
TABLES = ["train.csv", "test.csv", "new.csv", "reviews.csv", "questions.csv", "pairs.csv"]
COLUMNS: dict[str, list[object]] = {
    "width": [0.5, 1.5, 2.5],
    "height": [2.0, 0.5, 1.0],
    "species": ["ash", "elm", "oak"],
    "review": ["A dull film.", "Not bad, but long.", "What a joy!"],
    "stars": [1, 3, 5],
    "text": ["Prices rose again.", "Thanks, see you soon!", "Add two eggs."],
    "genre": ["news", "email", "recipe"],
    "question": ["Who are you?", "Where do you live?", "What do you eat?"],
    "answer": [" A heron.", " In the reeds.", " Fish."],
}
#: A classifier for the columns `width` and `height`. It is wide enough to be quantised.
MODEL = """
<ir_version: 10, opset_import: ["" : 20]>
classifier (float[batch, 2] x) => (float[batch, 3] logits) {
    projected = MatMul(x, "hidden.weight")
    activated = Relu(projected)
    logits = MatMul(activated, "fc.weight")
}
"""
WEIGHTS = {"hidden.weight": (2, 32), "fc.weight": (32, 3)}

CODE_SPAN = re.compile(r"(`+).+?\1", re.DOTALL)
#: The target of `[text](target)`, of `[label]: target`, or of an HTML attribute.
LINK = re.compile(r'\]\(([^)\s]+)[^)]*\)|^\[[^\]]+\]: +(\S+)|\b(?:href|src)="([^"]+)"', re.M)


@dataclass
class Page:
    path: Path
    #: The page with the lines of its code blocks left empty, so that line numbers still hold.
    prose: str = ""
    #: The commands of its `sh` blocks, by the number of their first line.
    commands: dict[int, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Page":
        page = cls(path)
        fence, language, start = "", "", 0
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1):
            text = line.strip()
            if not fence and (opening := re.fullmatch(r"(`{3,})([^`]*)", text)):
                fence, language = opening.groups()
            elif fence and text == fence:
                fence = ""
            elif not fence:
                page.prose += line
            elif language == "sh" and page.commands.get(start, "").endswith("\\"):
                page.commands[start] = page.commands[start][:-1] + text
            elif language == "sh":
                start = number
                page.commands[start] = text
            page.prose += "\n"
        return page

    def place(self, line: int) -> str:
        return f"{self.path.relative_to(ROOT.resolve())}:{line}"

    def anchors(self) -> set[str]:
        """The anchors of the headings, as GitHub makes them."""
        counts: Counter[str] = Counter()
        for heading in re.findall(r"^#+ +(.*\S)", self.prose, re.M):
            shown = re.sub(r"\]\([^)]*\)", "", heading)
            counts[re.sub(r"[^\w -]", "", shown.lower()).replace(" ", "-")] += 1
        repeats = {f"{name}-{index}" for name, count in counts.items() for index in range(1, count)}
        return set(counts) | repeats

    def links(self) -> Iterator[tuple[int, str]]:
        """The line and the target of each relative link."""
        prose = CODE_SPAN.sub(lambda span: "\n" * span[0].count("\n"), self.prose)
        for link in LINK.finditer(prose):
            target = link[1] or link[2] or link[3]
            if not re.match(r"[a-z]+:", target):
                yield prose.count("\n", 0, link.start()) + 1, target

    def examples(self) -> Iterator[tuple[int, list[str]]]:
        """The line and the arguments of each call of `rillgraph`."""
        for line, text in self.commands.items():
            if text.startswith("rillgraph "):
                words = shlex.split(text, comments=True)[1:]
                yield line, list(takewhile(lambda word: word not in ("|", ">", "2>"), words))


def broken_links(page: Page) -> Iterator[str]:
    for line, target in page.links():
        name, _, anchor = unquote(target).partition("#")
        path = page.path.parent / name if name else page.path
        if not path.exists():
            yield f"{page.place(line)}: {target}: there is no such file"
        elif anchor and (path.suffix != ".md" or anchor not in Page.read(path).anchors()):
            yield f"{page.place(line)}: {target}: there is no such heading"


def write_files(folder: Path) -> None:
    """Writes the files that an example may read without having made them."""
    folder.mkdir()
    for name in TABLES:
        write_csv(folder / name, **COLUMNS)

    random = np.random.default_rng(0)
    np.savez(folder / "batch.npz", x=random.standard_normal((4, 2), np.float32))
    model = onnx.parser.parse_model(MODEL)
    for name, shape in WEIGHTS.items():
        weight = random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, folder / "model.onnx")
    # The tutorial's Rust code writes `traces.rill`.
    for name in ("model.rill", "traces.rill"):
        command("convert", folder / "model.onnx", folder / name)


def with_stand_in(argument: str, models: Path) -> str:
    """Replaces `hf:ORG/NAME` with a folder under `models`, which is made on first use."""
    if not argument.startswith("hf:"):
        return argument
    name = argument.removeprefix("hf:")
    if name not in STAND_INS:
        sys.exit(f"{argument} has no stand-in; add one to STAND_INS in {__file__}")
    folder = models / name
    if not folder.exists():
        case, auto_class = STAND_INS[name]
        CASES[case].save(folder, auto_class)
        if name == SMOLLM:
            (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return str(folder)


def failed_examples(page: Page, files: Path, models: Path | None) -> Iterator[str]:
    """Runs a page's examples on a copy of `files`. Without `models`, they use the Hub."""
    # A relative path would not hold in the examples' folder.
    program = Path(shutil.which(COMMAND) or COMMAND).resolve()
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(files, folder, dirs_exist_ok=True)
        for line, written in page.examples():
            arguments = [with_stand_in(it, models) for it in written] if models else written
            done = subprocess.run(
                [program, *arguments], cwd=folder, capture_output=True, text=True, timeout=600
            )
            if done.returncode != 0:
                summary = f"rillgraph {shlex.join(written)}: status {done.returncode}"
                yield f"{page.place(line)}: {summary}\n{done.stderr.rstrip()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, metavar="PAGE")
    parser.add_argument("--published", action="store_true", help="download the models")
    parser.add_argument("--links", action="store_true", help="run no examples")
    args = parser.parse_args()
    paths = args.pages or [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    pages = [Page.read(path.resolve()) for path in paths]

    failures = [failure for page in pages for failure in broken_links(page)]
    print(f"checked {sum(1 for page in pages for _ in page.links())} links", flush=True)
    if not args.links:
        quieten()
        with tempfile.TemporaryDirectory() as temporary:
            files = Path(temporary, "files")
            models = None if args.published else Path(temporary, "models")
            write_files(files)
            for page in pages:
                failures += failed_examples(page, files, models)
        print(f"ran {sum(1 for page in pages for _ in page.examples())} commands", flush=True)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
