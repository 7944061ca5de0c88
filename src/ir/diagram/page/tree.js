// Sorting the nodes of a program into nested groups.
//
// A leaf is an op, an input, an output, state, or a value that enters or leaves a loop. Its `operands` are other leaves.
// A group has `children`, and is a name scope, a loop, a fused region, the gradients or the optimizer. Both have a `key`,
// which stays the same when the tree is built again.

// These stand in a path where a scope's name would. They are objects so that no name can equal them.
const GRADIENTS = { title: "gradients", kind: "training" };
const OPTIMIZER = { title: "optimizer", kind: "training" };
const UNUSED = { title: "unused", kind: "scope" };

/** The root group of a program, with lists of all the leaves and groups in it. */
function buildTree(graph, showsSizes) {
  const reader = { producers: new Map(), named: new Map(), outputs: new Set(graph.outputs), showsSizes };
  const declared = graph.params.map((param) => makeLeaf(reader, param.kind, param.kind, [param], []));
  const entries = readNodes(reader, graph, "");

  // State is drawn beside the first op that reads it. Inputs and outputs are never folded.
  const placed = new Set();
  for (const entry of entries) {
    for (const leaf of entry.operands) {
      if (!isState(leaf) || placed.has(leaf)) continue;
      placed.add(leaf);
      entry.items.unshift(leaf);
      entry.results.push(leaf);
    }
  }
  const unplaced = declared.filter((leaf) => !placed.has(leaf));
  const first = unplaced.map((leaf) => leafEntry(leaf, isState(leaf) ? [UNUSED] : []));
  const last = graph.outputs.filter((name) => reader.named.has(name)).map((name, index) => {
    const { id, type } = reader.named.get(name);
    const value = { id: `output ${index}`, name, type };
    return leafEntry(makeLeaf(reader, "output", "output", [value], [reader.producers.get(id)]), []);
  });
  const root = { key: "", kind: "root", children: partition([...first, ...entries, ...last], 0, "") };

  const tree = { root, leaves: [], groups: [] };
  collect(tree, root);
  for (const leaf of tree.leaves) {
    for (const operand of leaf.operands) operand.readers.push(leaf);
  }
  return tree;
}

const isState = (leaf) => leaf.kind === "parameter" || leaf.kind === "state";
const namesOf = (value) => [value.name ?? [], value.aliases ?? []].flat();
const titleOf = (node) => `${node.op} ${node.attributes}`.trim();
const pathOf = (scope) => (scope ? scope.split(".") : []);

function makeLeaf(reader, kind, title, values, operands, node = {}) {
  const names = values.flatMap(namesOf);
  const isOutput = names.some((name) => reader.outputs.has(name));
  const replaces = values.flatMap((value) => value.replaces ?? []);
  const leaf = {
    key: `value ${values[0].id}`,
    isHidden: Boolean(node.size) && !reader.showsSizes && !isOutput && !replaces.length,
    types: values.map((value) => value.type),
    readers: [],
    kind,
    title,
    names,
    replaces,
    operands,
    node,
  };
  for (const value of values) {
    reader.producers.set(value.id, leaf);
    namesOf(value).forEach((name) => reader.named.set(name, value));
  }
  return leaf;
}

// An entry is what one node adds to its block: some `items`, the `path` of the group that they belong in, the leaves of
// the block that it reads, and the leaves that it gives to the block.
const leafEntry = (leaf, path) => ({ items: [leaf], path, operands: leaf.operands, results: [leaf] });

/** The entries of a block's nodes. `outer` is the scope of the loop that it is the body of, or null in a fused region. */
function readNodes(reader, block, outer) {
  const entries = [];
  for (const node of block.nodes) {
    const operands = node.operands.map((id) => reader.producers.get(id));
    const path = outer === null ? [] : placeOf(node, operands, outer);
    if (node.yields || node.op === "fused") {
      entries.push({ ...readBody(reader, node, operands), path, operands });
      continue;
    }
    const leaf = makeLeaf(reader, "op", titleOf(node), node.results, operands, node);
    if (!leaf.isHidden) entries.push(leafEntry(leaf, path));
  }
  return entries;
}

/** The path of the group that a node belongs in. */
function placeOf(node, operands, outer) {
  const scope = node.scope ?? "";
  if (node.optimizes !== undefined) return [OPTIMIZER, ...pathOf(node.optimizes)];
  // The sum of the terms of a gradient belongs to no forward op, so only its operands show what it is.
  const data = operands.filter((leaf) => !leaf.node.size);
  node.gradient ||= !scope && data.length > 0 && data.every((leaf) => leaf.node.gradient);
  if (node.gradient) return [GRADIENTS, ...pathOf(scope)];
  return pathOf(outer && `${scope}.`.startsWith(`${outer}.`) ? scope.slice(outer.length + 1) : scope);
}

/** The group of a loop or a fused region, and the leaves that give its results. */
function readBody(reader, node, operands) {
  const isFused = node.op === "fused";
  const entering = [];
  node.body.params.forEach((param, index) => {
    if (param.kind === "operand") reader.producers.set(param.id, operands[index]);
    else entering.push(makeLeaf(reader, "port", param.kind, [param], [operands[index]]));
  });
  const inner = readNodes(reader, node.body, isFused ? null : (node.scope ?? ""));
  const results = node.results.map((value, index) => {
    const title = isFused ? "result" : `yield ${node.yields[index]}`;
    return makeLeaf(reader, "port", title, [value], [reader.producers.get(node.body.results[index])], node);
  });
  const key = `body ${node.results[0].id}`;
  const bare = (leaf) => leafEntry(leaf, []);
  const children = partition([...entering.map(bare), ...inner, ...results.map(bare)], 0, key);
  const ops = new Set(inner.flatMap((entry) => entry.items).map((item) => item.node.op));
  const title = isFused ? `fused ${[...ops].join(" ")}` : titleOf(node);
  return { items: [{ key, kind: isFused ? "fused" : "loop", title, children, node }], results };
}

/**
 * Groups entries, which are in the order of the program, by the part of their paths at `depth`.
 *
 * If data leaves a scope and comes back to it, the scope is drawn as two groups. So groups never form a cycle.
 */
function partition(entries, depth, outerKey) {
  const units = [];
  const latest = new Map();
  const unitOf = new Map();
  for (const entry of entries) {
    const name = entry.path[depth];
    const sources = new Set(entry.operands.map((leaf) => unitOf.get(leaf)).filter(Boolean));
    let unit = latest.get(name);
    if (!unit || dependsOn([...sources].filter((source) => source !== unit && !unit.sources.has(source)), unit)) {
      unit = { name, number: (unit?.number ?? 0) + 1, entries: [], sources: new Set() };
      units.push(unit);
      if (name !== undefined) latest.set(name, unit);
    }
    unit.entries.push(entry);
    for (const source of sources) if (source !== unit) unit.sources.add(source);
    for (const leaf of entry.results) unitOf.set(leaf, unit);
  }
  return units.flatMap((unit) => (unit.name === undefined ? unit.entries[0].items : makeGroup(unit, depth, outerKey)));
}

/** Whether any of `units` reads `target`, directly or not. */
function dependsOn(units, target) {
  const seen = new Set(units);
  for (const unit of seen) {
    if (unit === target) return true;
    for (const source of unit.sources) seen.add(source);
  }
  return false;
}

function makeGroup({ name, number, entries }, depth, outerKey) {
  const key = outerKey + JSON.stringify([name, number]);
  const children = partition(entries, depth + 1, key);
  const suffix = number > 1 ? ` (${number})` : "";
  if (typeof name !== "string") return { key, kind: name.kind, title: name.title + suffix, children };
  // A scope that has nothing but one inner scope is drawn as one group, such as `encoder.layer`.
  const [only] = children;
  if (children.length === 1 && only.kind === "scope") return { ...only, title: `${name}${suffix}.${only.title}` };
  return { key, kind: "scope", title: name + suffix, children };
}

/** Lists what is in a group, links it to its parent, and counts the group's ops and the elements of its parameters. */
function collect(tree, group) {
  group.ops = 0;
  group.weights = 0;
  for (const child of group.children) {
    child.parent = group;
    if (child.children) {
      tree.groups.push(child);
      collect(tree, child);
    } else {
      tree.leaves.push(child);
      child.ops = child.kind === "op" ? 1 : 0;
      child.weights = child.kind === "parameter" ? elementCount(child.types[0]) : 0;
    }
    group.ops += child.ops;
    group.weights += child.weights;
  }
}

const elementCount = (type) => (type.slice(type.indexOf("[")).match(/\d+/g) ?? []).reduce((count, size) => count * size, 1);

/** The groups around an item, outermost first, and then the item. The root is left out. */
function lineage(item) {
  const items = [];
  for (let at = item; at.parent; at = at.parent) items.unshift(at);
  return items;
}

/**
 * The keys of the groups that are open at first: as many levels as fit in a few screens. Groups of one size open
 * together, so that the layers of a model look alike.
 */
function firstOpenGroups(root) {
  const MOST_BOXES = 32;
  const open = new Set();
  let boxes = root.children.length;
  let level = root.children;
  while (level.length) {
    const closed = level.filter((item) => item.kind === "scope" || item.kind === "loop");
    const sizes = [...new Set(closed.map((group) => group.children.length))].sort((a, b) => a - b);
    level = [];
    for (const size of sizes) {
      const alike = closed.filter((group) => group.children.length === size);
      if (boxes + size * alike.length > MOST_BOXES) continue;
      boxes += size * alike.length;
      alike.forEach((group) => open.add(group.key));
      level = level.concat(alike.flatMap((group) => group.children));
    }
  }
  return open;
}

