// Heat maps, and the axes of layers and of steps that they lie on.

import { axis, figure } from "./figure.js";
import { go, toTensor } from "./state.js";
import { finite, layerName, number, plain, real, span } from "./text.js";

const LONGEST_LABEL = 38;

export const labels = (names) => names.map((name) => plain(layerName(name)));

// Plotly thins a category's labels as it has room, also under a zoom.
export function layerAxis(names, more = {}) {
  const short = (name) => (name.length > LONGEST_LABEL ? `…${name.slice(1 - LONGEST_LABEL)}` : name);
  const labelalias = Object.fromEntries(names.map((name) => [plain(name), plain(short(name.replace(/^(model|transformer)\./, "")))]));
  return { type: "category", categoryorder: "array", categoryarray: labels(names), labelalias, showgrid: false, ...more };
}

export const rowsAxis = (names, more = {}) => layerAxis(names, { range: [names.length - 0.5, -0.5], ...more });

export const heightFor = (rows, most = 420) => Math.min(most, 70 + 20 * rows);

// Column j lies from j × stride on.
export function columnAxis(title, { columns, stride }, zoom, { end = columns.length * stride, most = 14 } = {}) {
  const [low, high] = zoom ?? [0, end];
  const seen = columns.map(([first], j) => [j * stride + 0.5, first]).filter(([at]) => at >= low && at <= high);
  const ticks = seen.filter((_, index) => index % Math.ceil(seen.length / most) === 0);
  const [tickvals, ticktext] = [0, 1].map((side) => ticks.map((tick) => tick[side]));
  return axis(title, { range: [0, end], tickvals, ticktext: ticktext.map(String), showgrid: false });
}

// The worst is always the brightest. `hover(i, j)` names a cell.
export function heat(values, { label, logarithmic, worst }, hover, more = {}, coloured = values) {
  const scaled = coloured.map((row) => row.map((v) => (v === null ? null : logarithmic ? Math.log10(real(v)) : real(v))));
  let [low, high] = [Infinity, -Infinity];
  for (const value of scaled.flat().filter(Number.isFinite)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  if (low > high) [low, high] = [0, 1];
  if (worst === "farthest from zero") [low, high] = [-Math.max(-low, high), Math.max(-low, high)];
  if (low === high) [low, high] = worst === "smallest" ? [low - 1, high] : [low, high + 1];
  const marks = [0, 0.25, 0.5, 0.75, 1].map((share) => low + share * (high - low));
  const rounded = (at) => number(Number((10 ** at).toPrecision(high - low > 0.5 ? 2 : 3)));
  return {
    type: "heatmap",
    z: scaled.map((row) => row.map((v) => (v === null || Number.isNaN(v) ? null : Math.min(high, Math.max(low, v))))),
    zmin: low,
    zmax: high,
    text: values.map((row, i) => row.map((value, j) => `${hover(i, j)}<br>${plain(label)}: <b>${number(value)}</b>`)),
    hovertemplate: "%{text}<extra></extra>",
    hoverongaps: false,
    colorscale: worst === "farthest from zero" ? "RdBu" : "Viridis",
    reversescale: worst === "smallest",
    ...more,
    colorbar: {
      title: { text: plain(label), side: "right" },
      thickness: 10,
      outlinewidth: 0,
      ypad: 4,
      ...(logarithmic && { tickvals: marks, ticktext: marks.map(rounded) }),
      ...more.colorbar,
    },
  };
}

// A grid from the server, with a cross on each cell that has a NaN or an inf.
export function gridTraces(grid, metric, noun, { end = grid.columns.length * grid.stride, coloured, ...more } = {}) {
  const y = labels(grid.rows);
  const x = [...grid.columns.map((_, j) => j * grid.stride), end];
  const name = (i, j) => `${y[i]}<br>${noun} ${span(grid.columns[j])}`;
  const crosses = {
    type: "scatter",
    mode: "markers",
    yaxis: more.yaxis,
    x: grid.non_finite.map(([, j]) => (x[j] + x[j + 1]) / 2),
    y: grid.non_finite.map(([i]) => y[i]),
    customdata: grid.non_finite,
    text: grid.non_finite.map(([i, j]) => `${name(i, j)}<br><b>NaN or inf</b>`),
    hovertemplate: "%{text}<extra></extra>",
    marker: { symbol: "x", size: grid.rows.length > 80 ? 5 : 9, color: "#ff5a1f", line: { color: "#000000", width: 0.6 } },
  };
  return [heat(grid.values, metric, name, { x, y, ...more }, coloured), crosses];
}

export function openCell(grid, point, changes) {
  const [i, j] = point.data.type === "heatmap" ? point.pointNumber : point.customdata;
  if (grid.tensor_ids[i][j] !== null) go(toTensor(grid.tensor_ids[i][j], changes));
}

export function gridFigure(key, grid, metric, noun, { changes, ...about }) {
  return figure(key, {
    height: Math.max(220, heightFor(grid.rows.length)),
    ...about,
    spec: (zoom) => ({
      data: gridTraces(grid, metric, noun),
      layout: { xaxis: columnAxis(noun, grid, zoom.xaxis, { most: 16 }), yaxis: rowsAxis(grid.rows) },
    }),
    onClick: (point) => openCell(grid, point, changes),
  });
}

// A curve has a gap where it is not finite, and a cross over each such step.
export function curveTraces({ name, steps, values }, look, { x = steps, ...more } = {}) {
  const y = values.map(finite);
  const top = Math.max(...y.filter((value) => value !== null));
  const bad = steps.map((_, index) => index).filter((index) => y[index] === null);
  const text = steps.map((step, index) => `step ${step}<br>${plain(name)}: <b>${number(values[index])}</b>`);
  const shared = { type: "scatter", hovertemplate: "%{text}<extra></extra>", legendgroup: plain(name), ...more };
  return [
    { ...shared, x, y, text, name: plain(name), mode: steps.length < 12 ? "lines+markers" : "lines", line: { width: 1.6, color: look.color, dash: look.dash }, marker: { size: 5 } },
    {
      ...shared,
      x: bad.map((index) => x[index]),
      y: bad.map(() => (Number.isFinite(top) ? top : 1)),
      text: bad.map((index) => text[index]),
      mode: "markers",
      showlegend: false,
      marker: { symbol: "x", size: 7, color: "#ff5a1f" },
    },
  ];
}
