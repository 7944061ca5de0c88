// Placing the boxes that are visible, and routing the edges between them.
//
// Each open group is laid out alone, innermost first, in rows from top to bottom. An edge that crosses the frame of a
// group does so at a port. An edge that skips rows gets a lane in each of them, so that it passes no box.

const GAP = 24, LANE = 10, LINE = 15, PAD = 8, GLYPH = 7.3;
/** The most characters of a line in a box, and of a value's name. */
const LONGEST_LINE = 56, LONGEST_NAME = 36;
/** A row of boxes that is wider than this is broken into several. */
const WIDEST_ROW = 1100;
/** An edge that skips more rows than this gets no lanes, since many such edges would make the page wide and slow. */
const MOST_LANES = 60;

/** The box of the root. A box has an `item`, a position and a size, and if it is open also `boxes` and `links`. */
function layOut(tree, openKeys) {
  const boxes = new Map();
  const root = makeBox(tree.root, openKeys, boxes);
  const seen = new Set();
  for (const leaf of tree.leaves) {
    const to = visibleBoxes(leaf, boxes);
    for (const operand of leaf.operands.filter((operand) => !operand.isHidden)) {
      const from = visibleBoxes(operand, boxes);
      const pair = `${from.at(-1).id} ${to.at(-1).id}`;
      if (from.at(-1) !== to.at(-1) && !seen.has(pair)) addEdge(root, from, to);
      seen.add(pair);
    }
  }
  placeInside(root);
  return { root, boxes };
}

const visibleBoxes = (leaf, boxes) => lineage(leaf).map((item) => boxes.get(item)).filter(Boolean);
const shorten = (line) => (line.length > LONGEST_LINE ? line.slice(0, LONGEST_LINE - 1) + "…" : line);
/** A name keeps its end, since the groups around it show its start. */
const shortenName = (name) => (name.length > LONGEST_NAME ? "…" + name.slice(1 - LONGEST_NAME) : name);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function sizeOfGroup(group) {
  return counted(group.ops, "op") + (group.weights ? `, ${counted(group.weights, "weight")}` : "");
}

function makeBox(item, openKeys, boxes) {
  const isOpen = !item.parent || openKeys.has(item.key);
  let lines = [];
  if (!item.children) {
    const updates = item.replaces.map((name) => `→ ${shortenName(name)}`);
    lines = [item.title, ...item.names.map(shortenName), ...item.types, ...updates].map(shorten);
  } else if (item.parent) {
    lines = isOpen ? [`− ${shorten(item.title)}`] : [`+ ${shorten(item.title)}`, sizeOfGroup(item)];
  }
  const width = lines.reduce((most, line) => Math.max(most, line.length * GLYPH), 0) + 2 * PAD;
  const box = { id: boxes.size, item, lines, width, height: lines.length * LINE + PAD };
  boxes.set(item, box);
  if (isOpen) {
    box.boxes = item.children.map((child) => makeBox(child, openKeys, boxes));
    Object.assign(box, { links: new Map(), entries: new Map(), exits: new Map() });
  }
  return box;
}

/** Adds an edge as one link in each group that it passes through. `from` and `to` list boxes from the outermost in. */
function addEdge(root, from, to) {
  const ends = [...from, ...to];
  // The gradients and the optimizer read nearly all that comes before them. Only outermost boxes show those edges.
  if (from[0] !== to[0] && to[0].item.kind === "training") {
    addLink(root, { box: from[0] }, { box: to[0] }, ends).isSummary = true;
    return;
  }
  const source = from.at(-1);
  const shared = from.findIndex((box, depth) => box !== to[depth]);
  const portIn = (ports) => {
    if (!ports.has(source)) ports.set(source, { id: `port ${source.id}`, width: 0, height: 0 });
    return ports.get(source);
  };
  let start = { box: source };
  for (const group of from.slice(shared, -1).reverse()) {
    const port = portIn(group.exits);
    addLink(group, start, { box: port }, [source, to.at(-1)]);
    start = { box: group, port };
  }
  let end = { box: to.at(-1) };
  for (const group of to.slice(shared, -1).reverse()) {
    const port = portIn(group.entries);
    addLink(group, { box: port }, end, [source, to.at(-1)]);
    end = { box: group, port };
  }
  addLink(from[shared - 1] ?? root, start, end, [source, to.at(-1)]);
}

const endKey = ({ box, port }) => `${box.id} ${port?.id}`;
/** How far the end of a link is from the middle of its box. */
const offsetOf = ({ box, port }) => (port ? port.x - box.width / 2 : 0);

/** `ends` are the boxes whose selection highlights the link. */
function addLink(group, from, to, ends) {
  const key = `${endKey(from)} ${endKey(to)}`;
  if (!group.links.has(key)) group.links.set(key, { from, to, ends: new Set() });
  const link = group.links.get(key);
  ends.forEach((end) => link.ends.add(end));
  return link;
}

/** Sizes an open group, and gives its boxes and ports an `x`, which is their middle, and a `y`, which is their top. */
function placeInside(group) {
  group.boxes.filter((box) => box.boxes).forEach(placeInside);
  const links = [...group.links.values()];
  const rows = [[...group.entries.values()], ...assignRows(group, links), [...group.exits.values()]];
  rows.forEach((row, index) => row.forEach((box) => Object.assign(box, { row: index, above: [], below: [] })));
  addLanes(rows, links);

  rows.forEach((row) => placeRow(row, () => []));
  for (let round = 0; round < 4; round++) {
    rows.forEach((row) => placeRow(row, (box) => box.above));
    rows.toReversed().forEach((row) => placeRow(row, (box) => box.below));
  }
  rows.forEach((row) => placeRow(row, (box) => (box.above.length ? box.above : box.below)));

  const all = rows.flat();
  const left = all.reduce((least, box) => Math.min(least, box.x - box.width / 2), all[0]?.x ?? 0);
  const right = all.reduce((most, box) => Math.max(most, box.x + box.width / 2), left);
  group.width = Math.max(group.width, right - left + 3 * PAD);
  all.forEach((box) => (box.x += (group.width - left - right) / 2));

  // The ports at the top are on the frame, so their row is as high as the title.
  let y = 0;
  group.rows = rows.map((row, index) => {
    const height = index === 0 ? group.lines.length * LINE : row.reduce((most, box) => Math.max(most, box.height), 0);
    const top = y;
    row.forEach((box) => (box.y = top));
    y += height + (index === 0 || index === rows.length - 2 ? GAP * 0.75 : GAP);
    return { top, bottom: top + height };
  });
  group.height = group.rows.at(-1).top;
}

/** Puts each box in the row after its operands. What no input goes into waits until it is needed. */
function assignRows(group, links) {
  const facts = new Map(group.boxes.map((box) => [box, { row: 0, waiting: 0, readers: [], isFed: box.item.kind === "input" }]));
  for (const { from, to } of links.filter((link) => facts.has(link.to.box))) {
    if (facts.has(from.box)) {
      facts.get(from.box).readers.push(facts.get(to.box));
      facts.get(to.box).waiting++;
    } else {
      facts.get(to.box).isFed = true;
    }
  }
  const order = [...facts.values()].filter((own) => own.waiting === 0);
  for (const own of order) {
    for (const reader of own.readers) {
      reader.row = Math.max(reader.row, own.row + 1);
      reader.isFed ||= own.isFed;
      if (--reader.waiting === 0) order.push(reader);
    }
  }
  for (const own of order.toReversed().filter((own) => !own.isFed && own.readers.length)) {
    own.row = own.readers.reduce((first, reader) => Math.min(first, reader.row), Infinity) - 1;
  }
  const rows = [];
  for (const [box, { row }] of facts) (rows[row] ??= []).push(box);
  return rows.flatMap(breakRow);
}

function breakRow(row) {
  const rows = [];
  let width = Infinity;
  for (const box of row) {
    if (width + box.width > WIDEST_ROW) {
      rows.push([]);
      width = 0;
    }
    rows.at(-1).push(box);
    width += box.width + GAP;
  }
  return rows;
}

/** Gives each link its `lanes`, and each box and lane its neighbours. Links with one source share their lanes. */
function addLanes(rows, links) {
  const join = (from, to) => {
    // Two groups line up by their middles and not by their ports, which keeps a stack of layers straight.
    const shift = from.box.item && to.box.item ? 0 : offsetOf(from) - offsetOf(to);
    // Boxes line up with boxes and lanes with lanes. If they pulled at each other as hard, both would drift sideways.
    const weight = Boolean(from.box.item) === Boolean(to.box.item) ? 1 : 0.01;
    to.box.above.push({ box: from.box, shift, weight });
    from.box.below.push({ box: to.box, shift: -shift, weight });
  };
  const bySource = new Map();
  for (const link of links) {
    const { from, to } = link;
    const count = to.box.row - from.box.row - 1;
    link.lanes = [];
    if (count > MOST_LANES) continue;
    if (!bySource.has(endKey(from))) bySource.set(endKey(from), []);
    const lanes = bySource.get(endKey(from));
    const after = (length) => (length ? { box: lanes[length - 1] } : from);
    while (lanes.length < count) {
      const lane = { width: 0, height: 0, row: from.box.row + lanes.length + 1, above: [], below: [] };
      join(after(lanes.length), { box: lane });
      rows[lane.row].push(lane);
      lanes.push(lane);
    }
    join(after(count), to);
    link.lanes = lanes.slice(0, count);
  }
}

/** Moves each box of a row as near to the middle of its neighbours as it can be without overlapping another. */
function placeRow(row, neighboursOf) {
  for (const box of row) {
    const neighbours = neighboursOf(box);
    const sum = neighbours.reduce((sum, { box, shift, weight }) => sum + (box.x + shift) * weight, 0);
    const weights = neighbours.reduce((sum, { weight }) => sum + weight, 0);
    box.wish = weights ? sum / weights : (box.x ?? 0);
    box.weight = (weights || 0.01) * (box.item ? 10 : 1);
  }
  row.sort((a, b) => a.wish - b.wish);

  // This is isotonic regression: boxes that would overlap join into a run, which sits at the weighted mean of their
  // wishes. Lanes weigh little, so they make way for boxes.
  const runs = [];
  let packed = 0;
  row.forEach((box, index) => {
    const before = row[index - 1];
    if (before) packed += (before.width + box.width) / 2 + (before.width && box.width ? GAP : LANE);
    box.x = packed;
    const run = { start: index, end: index + 1, weight: box.weight, sum: (box.wish - packed) * box.weight };
    while (runs.length && runs.at(-1).sum / runs.at(-1).weight > run.sum / run.weight) {
      const { start, weight, sum } = runs.pop();
      Object.assign(run, { start, weight: run.weight + weight, sum: run.sum + sum });
    }
    runs.push(run);
  });
  for (const { start, end, weight, sum } of runs) row.slice(start, end).forEach((box) => (box.x += sum / weight));
}

/** The SVG path of a link in a group that has been laid out. */
function routeOf(group, { from, to, lanes }) {
  let x = from.box.x + offsetOf(from);
  let y = group.rows[from.box.row].bottom;
  let path = `M${x} ${from.box.y + from.box.height}V${y}`;
  for (const end of [...lanes.map((box) => ({ box })), to]) {
    const { top, bottom } = group.rows[end.box.row];
    const next = end.box.x + offsetOf(end);
    const middle = (y + top) / 2;
    path += `C${x} ${middle} ${next} ${middle} ${next} ${top}` + (end === to ? "" : `V${bottom}`);
    x = next;
    y = bottom;
  }
  return path;
}

