"""Checks that nothing has gone from the interface: Rust items, C declarations and flags.

The Rust items are those that `cargo doc` has drawn. Tests keep the C header and the snapshot of
`--help` up to date, so those are read here. All are compared with the list in `api.txt`, and with
the files of the first release in `fixtures/released`.

`python api.py --update` takes additions into the list. A line that goes or changes is a break for
users, so that takes an edit of the file.
"""

import argparse
import html
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "target/doc"
HEADER = ROOT / "crates/capi/include/rillgraph.h"
HELP = ROOT / "crates/cli/tests/snapshots/command__help.snap"
RELEASED = ROOT / "fixtures/released"
#: Each crate, and what stands before the paths of its items.
CRATES = {"rillgraph": "", "rillgraph_text": "rillgraph_text::"}
SNAPSHOT = Path(__file__).with_name("api.txt")
PART = re.compile(
    r'<(pre) class="rust item-decl">(.*?)</pre>|<(h[34]) class="code-header">(.*?)</h', re.S
)
# These differ between releases of Rust, or follow from the others.
UNPROMISED = re.compile(
    r"\b(Freeze|Unpin|UnsafeUnpin|UnwindSafe|RefUnwindSafe|StructuralPartialEq) for|!"
)


def plain(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|ⓘ", "", markup).replace("<div", " <div")
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())
    return text.replace("( ", "(").replace(", )", ")")


def signatures(page: Path) -> set[str]:
    """The declaration of an item, with its own methods and the traits that it has."""
    own = page.read_text().split('id="blanket-implementations"')[0]
    found, is_inherent = set(), False
    for declared, declaration, level, header in PART.findall(own):
        text = plain(declaration or header)
        if declared and "pub enum" in text:
            head, variants = text.removesuffix("}").split("{", 1)
            found |= {head.strip(), *re.findall(r"\w+(?:\([^)]*\)| \{[^}]*\})?", variants)}
        elif level == "h3" and text.startswith("impl"):
            is_inherent = " for " not in text
            found |= set() if is_inherent or UNPROMISED.search(text) else {text}
        elif declared or is_inherent:
            found.add(text)
    return found


def documented_items() -> Iterator[str]:
    for crate, prefix in CRATES.items():
        index = (DOCS / crate / "all.html").read_text()
        for link in re.findall(r'<li><a href="([^"#]+\.html)">', index):
            path = re.sub(r"\w+\.(\w+)\.html", r"\1", link).replace("/", "::")
            yield from (f"{prefix}{path}: {text}" for text in signatures(DOCS / crate / link))


def rust_lines(items: Iterable[str]) -> Iterator[str]:
    """Gives each provided method of a trait a line of its own, since adding one breaks nothing."""
    for item in items:
        required, *provided = re.split(r" // Provided methods? ", item)
        yield required + " }" * len(provided)
        for method in re.findall(r"fn .*?(?= \{ \.\.\. \})", "".join(provided)):
            yield f"{item.split(': ')[0]}: provided {method}"


def c_lines(header: str) -> Iterator[str]:
    """A line for each macro, function, struct and other type, and for each constant of an enum."""
    code = re.sub(r"/\*.*?\*/|//[^\n]*", "", header, flags=re.S)
    yield from (f"C: {macro}" for macro in re.findall(r"#define .*\S", code))
    code = " ".join(re.sub(r'^#.*|^extern "C" \{|^\} *$', "", code, flags=re.M).split())
    for declaration in re.findall(r"\w(?:[^;{]|\{[^}]*\})*;", code):
        if enum := re.match(r"(?:typedef )?enum (\w+)[^{;]*\{(.*)\}", declaration):
            yield from (f"C: enum {enum[1]}: {it}" for it in re.findall(r"\w+ = -?\w+", enum[2]))
        else:
            yield f"C: {declaration}"


def command_lines(pages: str) -> Iterator[str]:
    """A line for each flag of each subcommand, with its default, and for each of its choices."""
    for name, page in re.findall(r"Usage: rillgraph (\w*)(.*?)(?=Usage: |\Z)", pages, re.S):
        for option in re.split(r"\n +(?=(?:-\w, )?--[a-z-]+(?: <|  |\n))", page)[1:]:
            flag = f"rillgraph {name} {re.split(r'  |$', option, flags=re.M)[0]}"
            yield flag
            # A default of several words describes a rule, and may be reworded.
            yield from (f"{flag} {it}" for it in re.findall(r"\[default: \S+\]", option))
            listed = ", ".join(re.findall(r"\[possible values: (.*?)\]", option))
            choices = re.findall(r"[\w-]+", listed) + re.findall(r"^ +- ([\w-]+):", option, re.M)
            yield from (f"{flag} may be {choice}" for choice in choices)


def interface(items: Iterable[str], header: Path, pages: Path) -> set[str]:
    return {*rust_lines(items), *c_lines(header.read_text()), *command_lines(pages.read_text())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true")
    args = parser.parse_args()
    found = interface(documented_items(), HEADER, HELP)
    known = set(SNAPSHOT.read_text().splitlines())
    if args.update:
        known |= found
        SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(known)))
    released_items = (RELEASED / "api.txt").read_text().splitlines()
    known |= interface(released_items, RELEASED / "rillgraph.h", RELEASED / "help.txt")
    for line in sorted(known ^ found):
        print("gone:" if line in known else "new: ", line)
    return int(known != found)


if __name__ == "__main__":
    sys.exit(main())
