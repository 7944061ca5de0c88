"""The sentences of the English Web Treebank, each with the genre of its document."""

import csv
import gzip
from pathlib import Path

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = 256

Row = tuple[str, str]


def sentences(treebank: Path, split: str) -> list[Row]:
    rows, genre = [], ""
    with gzip.open(treebank / f"en_ewt-ud-{split}.conllu.gz", "rt", encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("# sent_id = "):
                genre = line.removeprefix("# sent_id = ").split("-")[0]
            elif line.startswith("# text = "):
                rows.append((line.removeprefix("# text = ").strip(), genre))
    return rows


def write(path: Path, rows: list[Row]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "genre"), *rows])
    return path


def read(path: Path) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        return [(row["text"], row["genre"]) for row in csv.DictReader(file)]
