// Runs the training steps of the WebAssembly module, and draws their losses.

const STEPS = 600;
// How long the page trains before it lets the browser draw, in milliseconds.
const FRAME_TIME = 30;

const status = document.getElementById("status");
const x = (step) => 60 + (620 * step) / STEPS;
const y = (loss) => 90 - 70 * Math.log10(Math.max(loss, 0.001));

function drawAxes() {
  const rows = [10, 1, 0.1, 0.01, 0.001].map(
    (loss) => `<line x1="${x(0)}" x2="${x(STEPS)}" y1="${y(loss)}" y2="${y(loss)}"/>
      <text x="${x(0) - 8}" y="${y(loss) + 4}" text-anchor="end">${loss}</text>`,
  );
  const columns = [0, 1, 2, 3].map(
    (third) => `<text x="${x((STEPS * third) / 3)}" y="318" text-anchor="middle">${(STEPS * third) / 3}</text>`,
  );
  const titles = `<text x="${x(STEPS / 2)}" y="336" text-anchor="middle">training step</text>
    <text transform="translate(12 160) rotate(-90)" text-anchor="middle">loss</text>`;
  document.getElementById("axes").innerHTML = [...rows, ...columns, titles].join("");
}

function drawProgress(losses, times) {
  const points = losses.map((loss, step) => `${x(step + 1)},${y(loss)}`);
  document.getElementById("curve").setAttribute("points", points.join(" "));
  const median = times.toSorted((a, b) => a - b)[Math.floor(times.length / 2)];
  const [first, last] = [losses[0], losses.at(-1)].map((loss) => loss.toFixed(4));
  status.textContent = `Step ${losses.length}: the loss fell from ${first} to ${last}, at ${median.toFixed(2)} ms a step.`;
}

async function train() {
  const fail = (address, length) => {
    throw new Error(new TextDecoder().decode(new Uint8Array(instance.exports.memory.buffer, address, length)));
  };
  const { instance } = await WebAssembly.instantiateStreaming(fetch("rillgraph_browser.wasm"), { page: { fail } });
  const losses = [];
  const times = [];
  while (losses.length < STEPS) {
    const frameStart = performance.now();
    do {
      const started = performance.now();
      losses.push(instance.exports.train_step());
      times.push(performance.now() - started);
    } while (losses.length < STEPS && performance.now() - frameStart < FRAME_TIME);
    drawProgress(losses, times);
    await new Promise(requestAnimationFrame);
  }
}

drawAxes();
train()
  .catch((error) => (status.textContent = `Training failed: ${error.message}`))
  .finally(() => status.toggleAttribute("data-finished"));
