// The tensor view's histogram over the ranges of formats, and the sweep that its slider moves along.

import { element } from "../dom.js";
import { axis, figure, logAxis } from "../figure.js";
import { chips, columns, notes, row, select, tiles, toggled } from "../parts.js";
import { remember } from "../state.js";
import { decibels, finite, number, percent, plain, power, real } from "../text.js";
import { colour, kindMarker, series } from "../theme.js";

const BANDS = ["underflow", "subnormal", "normal", "overflow"];
// An edge that lies just past the data is shown, but the data is not squeezed for a far one.
const REACH = 8;
// As in the rules of thumb for a marginal tensor.
const MUCH_UNDERFLOW_PCT = 25;

export function scaleFigures({ view, scales, recipe, elements }, values) {
  const { sweep } = scales;
  const points = sweep?.points ?? [];
  let point = points.find(({ exponent }) => String(exponent) === values.scale) ?? sweep?.best;
  const offered = [...new Set(view.ranges.map((held) => held.recipe))];
  const chosen = values.lanes?.split(",") ?? offered.filter((name) => [recipe, "fp8", "fp16"].includes(name));
  // Both GEMMs that read a tensor give its blocks much the same scales.
  const own = view.ranges.filter((held) => chosen.includes(held.recipe) && held.gemm === view.ranges.find((first) => first.recipe === held.recipe).gemm);
  const lanes = () => [
    ...(point ? [lane(`${scales.element} at ${power(point.exponent)}`, scales.range, point.exponent)] : []),
    ...own.map((held) => lane(held.block ? `${held.recipe}, ${held.block} block` : held.recipe, held, 0)),
  ];
  const extent = histogramExtent(view.histogram.exponents, lanes());

  const histogram = figure("histogram", {
    title: "Magnitudes against the range of each format",
    about: `Zeros, NaNs and infs are counted above.${own.some((held) => held.block) ? " A block recipe gives each block its own range, between the two that are shown." : ""}`,
    above: offered.length > 0 && row(chips("Ranges", offered.map((name) => [name, { lanes: toggled(chosen, name).join(",") }, chosen.includes(name)]))),
    height: 270 + 24 * lanes().length,
    spec: () => histogramSpec(view.histogram, lanes(), extent, Boolean(point)),
  });
  const format = select("Format", (name) => ({ element: name, scale: null }), elements, scales.element);
  if (!sweep) {
    return columns("left", histogram, element("section.card.stack", {}, element("h3", {}, "What scale should it have?"), row(format), notes(scales.notes)));
  }

  const readout = element("div", { id: "readout" });
  const slider = element("input", {
    type: "range", min: points[0].exponent, max: points.at(-1).exponent, value: point.exponent,
    "aria-label": "Exponent of the scale", "data-focus": "scale",
    oninput: () => move(Number(slider.value)), onchange: () => remember({ scale: slider.value }),
  });
  const choose = (exponent) => (move(exponent), remember({ scale: exponent }));
  const curve = figure("sweep", {
    title: "What scale should it have?",
    above: [
      element("p.banner", { id: "best-scale", style: "margin-top: 6px" }, advice(sweep, scales.element)),
      row(format, slider, element("button", { type: "button", "data-focus": "best", onclick: () => choose(sweep.best.exponent) }, "Best")),
      readout,
    ],
    below: notes(scales.notes),
    height: 220,
    spec: () => sweepSpec(sweep, point),
    onClick: ({ x }) => choose(x),
  });
  function read() {
    const shares = ["Underflow", "Subnormal", "Overflow"].map((name) => [name, percent(point[`${name.toLowerCase()}_pct`])]);
    readout.replaceChildren(tiles([["Scale", power(point.exponent)], ["SQNR", decibels(point.sqnr_db)], ...shares]));
  }
  function move(exponent) {
    point = points.find((other) => other.exponent === exponent);
    slider.value = exponent;
    read();
    histogram.redraw();
    curve.redraw();
  }
  read();
  return columns("left", histogram, curve);
}

function advice({ best, points, fitting_exponent: fitting }, format) {
  const near = points.filter((point) => real(point.sqnr_db) >= real(best.sqnr_db) - 0.1).map((point) => point.exponent);
  return [
    element("b", {}, `In ${format}, divide it by ${power(best.exponent)}`),
    ` before the cast, for ${decibels(best.sqnr_db)} with one scale for all its values.`,
    near.length > 1 && ` From ${power(near[0])} to ${power(near.at(-1))} is within 0.1 dB of that.`,
    real(best.underflow_pct) > MUCH_UNDERFLOW_PCT && element("b", {}, ` But ${percent(best.underflow_pct)} of its values then become zero: it needs a scale for each block, or more range.`),
    ` Nothing is past the format's maximum from ${power(fitting)} up.`,
  ];
}

const lane = (name, held, shift) => ({ name, block: held.block, edges: [held.zero_below, held.normal_from, held.largest].map((edge) => Math.log2(edge) + shift) });

function histogramExtent(exponents, lanes) {
  const [left, right] = [exponents[0] - 1, exponents.at(-1) + 2];
  const edges = lanes.flatMap((own) => own.edges).filter((edge) => edge > left - REACH && edge < right + REACH);
  return [Math.min(left, ...edges.map((edge) => edge - 2)), Math.max(right + 1, ...edges.map((edge) => edge + 3))];
}

function histogramSpec({ exponents, counts }, lanes, [left, right], shaded) {
  const clamped = (edges) => [left, ...edges.map((edge) => Math.min(right, Math.max(left, edge))), right];
  const words = (edges, band) =>
    [band > 0 && `from ${number(2 ** edges[band - 1])}`, band < 3 && `to ${number(2 ** edges[band])}`].filter(Boolean).join(" ");
  const bands = BANDS.map((name, band) => ({
    type: "bar", orientation: "h", name, yaxis: "y2", width: 0.7, marker: kindMarker(name),
    y: lanes.map((own) => plain(own.name)),
    base: lanes.map((own) => clamped(own.edges)[band]),
    // Values above the smallest block's range are in other blocks, and do not overflow.
    x: lanes.map((own) => (band === 3 && own.block === "smallest" ? 0 : clamped(own.edges)[band + 1] - clamped(own.edges)[band])),
    customdata: lanes.map((own) => words(own.edges, band)),
    hovertemplate: `%{y}<br>${name}: %{customdata}<extra></extra>`,
  }));
  const share = (24 * lanes.length) / (200 + 24 * lanes.length);
  const shade = (band) => ({
    type: "rect", layer: "below", line: { width: 0 }, opacity: 0.16, fillcolor: kindMarker(BANDS[band]).color,
    x0: clamped(lanes[0].edges)[band], x1: clamped(lanes[0].edges)[band + 1], yref: "y domain", y0: 0, y1: 1,
  });
  const bars = {
    type: "bar", x: exponents, y: counts, offset: 0.05, width: 0.9, showlegend: false, marker: { color: colour("muted") },
    customdata: exponents.map((exponent) => `${power(exponent)} to ${power(exponent + 1)}`),
    hovertemplate: "%{y:,} values from %{customdata}<extra></extra>",
  };
  return {
    data: [bars, ...(lanes.length ? bands : [])],
    layout: {
      showlegend: true,
      barmode: "overlay",
      shapes: shaded ? [0, 1, 3].map(shade) : [],
      xaxis: axis("log₂ of magnitude", { range: [left, right], anchor: lanes.length ? "y2" : "y" }),
      yaxis: logAxis("values", { domain: [share + 0.02, 1], dtick: 1, fixedrange: true, range: [-0.3, Math.log10(Math.max(10, ...counts)) + 0.2] }),
      ...(lanes.length && { yaxis2: { domain: [0, share], type: "category", autorange: "reversed", fixedrange: true, dtick: 1 } }),
    },
  };
}

function sweepSpec({ points, best }, point) {
  const top = Math.max(0, ...points.map((own) => finite(own.sqnr_db) ?? 0)) + 10;
  const height = (own) => finite(own.sqnr_db) ?? top;
  const text = (own) => `${power(own.exponent)}: ${decibels(own.sqnr_db)}`;
  const trace = (own, more) => ({ type: "scatter", x: own.map((p) => p.exponent), y: own.map(height), text: own.map(text), hovertemplate: "%{text}<extra></extra>", ...more });
  return {
    data: [
      trace(points, { mode: "lines+markers", line: { color: series(0).color }, marker: { size: 4 } }),
      trace([best], { mode: "markers", marker: { symbol: "star", size: 13, color: series(1).color } }),
    ],
    layout: {
      shapes: [{ type: "line", x0: point.exponent, x1: point.exponent, yref: "paper", y0: 0, y1: 1, line: { color: colour("text"), width: 1, dash: "dot" } }],
      xaxis: axis("log₂ of the scale (★ best)"),
      yaxis: axis("SQNR (dB)"),
    },
  };
}
