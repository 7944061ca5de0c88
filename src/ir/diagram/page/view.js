// Drawing the layout, and answering clicks and searches. Names reach the page only as `textContent`, never as markup.

const $ = (selector) => document.querySelector(selector);
const svg = $("svg"), main = $("main");
const graph = JSON.parse($("#graph").textContent);

let tree = buildTree(graph, false);
let openKeys = firstOpenGroups(tree.root);
let layout, drawnLinks;
/** The selected leaf, the leaves that match the search, and the position of the selected one among those. */
let chosen, found = [], current = 0;
let scale = 1;

function shape(parent, tag, attributes) {
  const made = parent.appendChild(document.createElementNS(svg.namespaceURI, tag));
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  return made;
}

function redraw() {
  layout = layOut(tree, openKeys);
  drawnLinks = [];
  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 ${layout.root.width} ${layout.root.height}`);
  drawInside(svg, layout.root);
  resize();
  highlight();
}

function resize() {
  svg.style.width = `${layout.root.width * scale}px`;
  svg.style.height = `${layout.root.height * scale}px`;
}

function drawInside(parent, group) {
  const layer = shape(parent, "g", {});
  for (const link of group.links.values()) {
    link.path = shape(layer, "path", { d: routeOf(group, link), class: link.isSummary ? "summary" : "" });
    drawnLinks.push(link);
  }
  group.boxes.forEach((box) => drawBox(parent, box));
}

function drawBox(parent, box) {
  const { item, width, height } = box;
  const classes = [item.kind, item.children && "group", box.boxes && "open", item.node?.size && "size"];
  const transform = `translate(${box.x - width / 2} ${box.y})`;
  box.element = shape(parent, "g", { class: classes.filter(Boolean).join(" "), transform });
  // Of an open group only the title bar takes clicks, so that a click that misses a box does not close it.
  if (box.boxes) shape(box.element, "rect", { class: "inside", width, height, rx: 5 });
  box.button = shape(box.element, "rect", { width, height: box.boxes ? LINE + PAD : height, rx: 5, tabindex: 0, role: "button" });
  shape(box.button, "title", {}).textContent = item.children ? `${item.title}: ${sizeOfGroup(item)}` : describe(item);
  if (item.children) box.button.setAttribute("aria-expanded", Boolean(box.boxes));
  const activate = () => (item.children ? toggle(item) : choose(item));
  box.button.onclick = activate;
  box.button.onkeydown = ({ key }) => key === "Enter" && activate();
  if (box.boxes) drawInside(box.element, box);
  box.lines.forEach((line, index) => {
    shape(box.element, "text", { x: PAD, y: LINE * (index + 1) }).textContent = line;
  });
}

/** The box of a leaf, or of the closed group that it is in. */
const boxOf = (leaf) => visibleBoxes(leaf, layout.boxes).at(-1);
const describe = (leaf) => [leaf.title, ...leaf.names, ...leaf.types].join("  ");

/** Opens or closes a group, and keeps its title where it is on the screen. */
function toggle(group) {
  const button = () => layout.boxes.get(group).button;
  const before = button().getBoundingClientRect();
  if (!openKeys.delete(group.key)) openKeys.add(group.key);
  redraw();
  const after = button().getBoundingClientRect();
  main.scrollBy(after.x + after.width / 2 - before.x - before.width / 2, after.y - before.y);
  button().focus({ preventScroll: true });
}

function highlight() {
  const foundBoxes = new Set(found.map(boxOf));
  const chosenBox = chosen && boxOf(chosen);
  for (const box of layout.boxes.values()) {
    box.element?.classList.toggle("found", foundBoxes.has(box));
    box.element?.classList.toggle("chosen", box === chosenBox);
  }
  for (const { path, ends } of drawnLinks) {
    // Links share lanes, so a highlighted one is moved above the others.
    if (path.classList.toggle("near", ends.has(chosenBox))) path.parentNode.append(path);
  }
}

/** Selects a leaf or nothing, and lists its details. */
function choose(leaf) {
  chosen = leaf;
  highlight();
  $("aside").replaceChildren();
  if (!leaf) return;
  const line = (text, target) => {
    const element = $("aside").appendChild(document.createElement(target ? "button" : "div"));
    element.textContent = text;
    if (target) element.onclick = () => reveal(target);
  };
  line(describe(leaf));
  if (leaf.node.scope) line(`in ${leaf.node.scope}`);
  if (leaf.node.imported) line(`imported from ${leaf.node.imported}`);
  for (const name of leaf.replaces) line(`replaces ${name}`);
  for (const operand of leaf.operands) line(`reads ${describe(operand)}`, !operand.isHidden && operand);
  for (const reader of new Set(leaf.readers)) line(`read by ${describe(reader)}`, reader);
}

/** Opens the groups around a leaf, selects it and scrolls to it. */
function reveal(leaf) {
  const closed = lineage(leaf).filter((item) => item.children && !openKeys.has(item.key));
  closed.forEach((group) => openKeys.add(group.key));
  if (closed.length) redraw();
  choose(leaf);
  boxOf(leaf).button.scrollIntoView({ block: "center", inline: "center" });
}

/** Scrolls to the top, with the inputs in the middle. */
function showInputs() {
  const inputs = layout.root.boxes.filter((box) => box.item.kind === "input");
  const middle = inputs.length ? inputs.reduce((sum, box) => sum + box.x, 0) / inputs.length : layout.root.width / 2;
  main.scrollTo(middle * scale - main.clientWidth / 2, 0);
}

/** Marks what matches the search. That opens no group, so that typing a name leaves no trail of open groups. */
function search() {
  const text = $("#search").value;
  const wanted = text.toLowerCase();
  const texts = (leaf) => [leaf.title, ...leaf.names, leaf.node.scope ?? "", leaf.node.imported ?? ""];
  found = wanted ? tree.leaves.filter((leaf) => texts(leaf).some((own) => own.toLowerCase().includes(wanted))) : [];
  found.sort((a, b) => b.names.includes(text) - a.names.includes(text));
  current = -1;
  $("output").textContent = wanted && `${found.length || "nothing"} found`;
  choose(undefined);
  if (found.length) boxOf(found[0]).button.scrollIntoView({ block: "center", inline: "center" });
}

$("#search").oninput = search;
$("#search").onkeydown = ({ key, shiftKey }) => {
  if (key !== "Enter" || !found.length) return;
  current = (shiftKey ? Math.max(current, 0) - 1 + found.length : current + 1) % found.length;
  $("output").textContent = `${current + 1} of ${found.length}`;
  reveal(found[current]);
};

$("#sizes").onchange = ({ target }) => {
  const key = chosen?.key;
  tree = buildTree(graph, target.checked);
  chosen = undefined;
  found = [];
  redraw();
  showInputs();
  search();
  const again = tree.leaves.find((leaf) => leaf.key === key);
  if (again) reveal(again);
};

function openOnly(groups) {
  openKeys = new Set(groups.map((group) => group.key));
  redraw();
  showInputs();
}
$("#open").onclick = () => openOnly(tree.groups);
$("#close").onclick = () => openOnly([]);

/** Zooms about the middle of the window. */
function zoom(factor) {
  const { clientWidth, clientHeight, scrollTop } = main;
  const middle = main.getBoundingClientRect().x + clientWidth / 2 - svg.getBoundingClientRect().x;
  scale *= factor;
  resize();
  main.scrollTo(middle * factor - clientWidth / 2, scrollTop && (scrollTop + clientHeight / 2) * factor - clientHeight / 2);
}
$("#in").onclick = () => zoom(1.25);
$("#out").onclick = () => zoom(0.8);
main.onclick = ({ target }) => target.hasAttribute("role") || choose(undefined);

redraw();
showInputs();
