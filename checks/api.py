"""Compares the public API, as `cargo doc` has drawn it, with `api.txt`.

`python api.py --update` takes in additions. A line that goes or changes is a break for users, so
that takes an edit of the file.
"""

import argparse
import html
import re
import sys
from pathlib import Path

DOCS = Path(__file__).parents[1] / "target/doc"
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


def current() -> set[str]:
    lines = set()
    for crate, prefix in CRATES.items():
        index = (DOCS / crate / "all.html").read_text()
        for link in re.findall(r'<li><a href="([^"#]+\.html)">', index):
            path = re.sub(r"\w+\.(\w+)\.html", r"\1", link).replace("/", "::")
            lines |= {f"{prefix}{path}: {text}" for text in signatures(DOCS / crate / link)}
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true")
    args = parser.parse_args()
    known, found = set(SNAPSHOT.read_text().splitlines()), current()
    if args.update:
        known |= found
        SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(known)))
    for line in sorted(known ^ found):
        print("gone:" if line in known else "new: ", line)
    return int(known != found)


if __name__ == "__main__":
    sys.exit(main())
