const FONT = { size: 12, family: "system-ui, sans-serif" };
const MARGIN = { l: 62, r: 8, t: 8, b: 48 };
const LINE_HEIGHT = 16, MOST_LINES = 3, POINT = 7, RING = 12;
const ruler = document.createElement("canvas").getContext("2d");

function wrapped(text, columns) {
  const lines = text.match(new RegExp(`\\S.{0,${columns - 1}}(?=\\s|$)|\\S{1,${columns}}`, "gu")) ?? [];
  // Long names tend to differ at their end. The table has them whole, under the same number.
  return lines.length > MOST_LINES ? [lines[0] + " …", ...lines.slice(1 - MOST_LINES)] : lines;
}

function share(axis, value) {
  const [low, high] = axis.range;
  return ((axis.type === "log" ? Math.log10(value) : value) - low) / (high - low);
}

const overlap = (a, b) => Math.abs(a.x - b.x) < (a.w + b.w) / 2 && Math.abs(a.y - b.y) < (a.h + b.h) / 2;
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function* boxesAround(point, w, h) {
  for (let gap = RING + 2; gap < 150; gap += 12) {
    for (let step = 0; step < 16; step++) {
      const dx = Math.cos((step * Math.PI) / 8), dy = -Math.sin((step * Math.PI) / 8);
      const reach = Math.min((w / 2 + gap) / Math.abs(dx), (h / 2 + gap) / Math.abs(dy));
      yield { x: point.x + dx * reach, y: point.y + dy * reach, w, h };
    }
  }
}

function leader(point, box) {
  const along = (part) => ({ x: point.x + (box.x - point.x) * part, y: point.y + (box.y - point.y) * part, w: 2, h: 2 });
  return Array.from({ length: 24 }, (_, step) => along((step + 1) / 24));
}

// Each name goes to the nearest free place. One that finds none shrinks to its number.
function annotations({ names, layout }, width, height) {
  const pixels = (one) => ({ x: share(layout.xaxis, one.x) * width, y: (1 - share(layout.yaxis, one.y)) * height });
  const points = names.map((one) => ({ ...pixels(one), w: 2 * (one.best ? RING : POINT), h: 2 * (one.best ? RING : POINT) }));
  const boxes = [], leaders = [], found = [];
  const apart = (point) => points.filter((other) => !overlap(point, other));
  const isFree = (point, box) =>
    box.x > box.w / 2 && box.x < width - box.w / 2 && box.y > box.h / 2 && box.y < height - box.h / 2 &&
    ![...points, ...boxes, ...leaders].some((other) => overlap(box, other)) &&
    !leader(point, box).some((step) => [...boxes, ...apart(point)].some((other) => overlap(step, other)));
  names.forEach((one, index) => {
    const point = points[index], whole = `${one.number}. ${one.name}`;
    ruler.font = `${one.best ? "bold " : ""}${FONT.size}px ${FONT.family}`;
    for (const lines of [wrapped(whole, width < 400 ? 28 : 40), wrapped(whole, 18), [String(one.number)]]) {
      const w = Math.max(...lines.map((line) => ruler.measureText(line).width)) + 6;
      const box = [...boxesAround(point, w, lines.length * LINE_HEIGHT + 4)].find((box) => isFree(point, box));
      if (!box) continue;
      boxes.push(box);
      leaders.push(...leader(point, box));
      const text = lines.map(escaped).join("<br>");
      found.push({
        text: one.best ? `<b>${text}</b>` : text, font: { color: one.best ? "#c2410c" : "#343a40" },
        xref: "paper", yref: "paper", x: point.x / width, y: 1 - point.y / height,
        ax: box.x - point.x, ay: box.y - point.y, xanchor: "center", yanchor: "middle",
        arrowhead: 0, arrowwidth: 1, arrowcolor: "#adb5bd", standoff: point.w / 2 - 2, borderpad: 0, bgcolor: "#ffffffd9",
      });
      break;
    }
  });
  return found;
}

for (const element of document.querySelectorAll(".chart")) {
  const chart = JSON.parse(element.nextElementSibling.textContent);
  let drawn = 0;
  const draw = () => {
    const { clientWidth: width, clientHeight: height } = element;
    if (!width || width === drawn) return;
    drawn = width;
    const named = chart.names ? annotations(chart, width - MARGIN.l - MARGIN.r, height - MARGIN.t - MARGIN.b) : [];
    // Without dragging, a swipe over a chart scrolls the page.
    const shared = { width, height, margin: MARGIN, font: FONT, showlegend: false, dragmode: false, annotations: named };
    Plotly.react(element, chart.data, { ...chart.layout, ...shared }, { displayModeBar: false, doubleClick: false });
  };
  draw();
  new ResizeObserver(draw).observe(element);
}

for (const header of document.querySelectorAll("th")) {
  header.onclick = () => {
    const body = header.closest("table").tBodies[0];
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const keyed = [...body.rows].map((row) => {
      const cell = row.cells[header.cellIndex];
      return [cell.dataset.value ?? cell.textContent, row];
    });
    const compare = header.className === "number" ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
    keyed.sort(([a], [b]) => (a === "") - (b === "") || sign * compare(a, b));
    const sorted = document.createDocumentFragment();
    for (const [, row] of keyed) sorted.append(row);
    body.append(sorted);
  };
}
