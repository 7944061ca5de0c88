"""Runs the example page in headless Chromium, and compares it with the same training run natively.

Build the page first, with `examples/browser/build`. This needs `playwright`, and `chromium` on the
PATH. It prints the size of the download, and the median time of a step on both sides.
"""

import argparse
import gzip
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

from playwright.sync_api import Page, expect, sync_playwright

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "target/page"
NATIVE = ["cargo", "run", "--quiet", "--release", "--example", "brackets"]
SUMMARY = re.compile(r"Step (\d+): the loss fell from (\S+) to (\S+), at (\S+) ms a step\.")


@dataclass
class Training:
    steps: int
    first_loss: float
    last_loss: float
    step_milliseconds: float

    @classmethod
    def of_summary(cls, text: str) -> "Training":
        found = SUMMARY.search(text) or sys.exit(f"unexpected summary: {text}")
        return cls(int(found[1]), float(found[2]), float(found[3]), float(found[4]))


class Handler(SimpleHTTPRequestHandler):
    def end_headers(self) -> None:
        # A browser gives a precise clock only to a page that is isolated from other origins.
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def train_in(page: Page, port: int) -> Training:
    page.goto(f"http://127.0.0.1:{port}/")
    status = page.locator("#status[data-finished]")
    expect(status).to_be_visible(timeout=300_000)
    training = Training.of_summary(status.inner_text())
    points = page.locator("#curve").get_attribute("points") or ""
    assert len(points.split()) == training.steps, "the curve must have a point for each step"
    return training


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--screenshot", type=Path)
    args = parser.parse_args()

    module = (PAGE / "rillgraph_browser.wasm").read_bytes()
    print(f"module: {len(module) / 1e6:.2f} MB, or {len(gzip.compress(module)) / 1e6:.2f} gzipped")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=str(PAGE)))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    chromium = shutil.which("chromium") or sys.exit("chromium is not on the PATH")

    times: dict[str, list[float]] = {"browser": [], "native": []}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        for _ in range(args.rounds):
            native = Training.of_summary(subprocess.check_output(NATIVE, cwd=ROOT, text=True))
            browser = train_in(page, server.server_port)
            # The two start from the same weights and data, but round differently and drift apart.
            assert abs(browser.first_loss - native.first_loss) < 2e-4, (browser, native)
            assert max(browser.last_loss, native.last_loss) < 0.05, (browser, native)
            times["browser"].append(browser.step_milliseconds)
            times["native"].append(native.step_milliseconds)
        if args.screenshot:
            page.screenshot(path=args.screenshot)
    for side, milliseconds in times.items():
        print(f"{side}: {median(milliseconds):.2f} ms a step")


if __name__ == "__main__":
    main()
