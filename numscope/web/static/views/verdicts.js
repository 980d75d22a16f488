// Layer × recipe: which format each layer can use, and why not.

import { byId, element, present } from "../dom.js";
import { figure } from "../figure.js";
import { labels, layerAxis } from "../heatmap.js";
import { card, field, heading, link, notes, row, select } from "../parts.js";
import { go, href, pick, toTensor } from "../state.js";
import { count, layerName, number, plain } from "../text.js";
import { colour } from "../theme.js";

const SIGNS = { safe: "✓", marginal: "~", unsafe: "✕", unknown: "?" };
const GRADES = Object.keys(SIGNS);
const LIMITS = { sqnr_db: ["SQNR under", "dB"], underflow_pct: ["Underflow over", "%"], overflow_pct: ["Overflow over", "%"] };
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

// A layer that was never captured has no tensor, so its cell leads to the reasons instead.
const opened = (verdict) => verdict.tensor_id === null ? { only: verdict.recipe, page: null } : toTensor(verdict.tensor_id, { recipe: verdict.recipe, element: null, lanes: null });
const badge = (grade, words = grade) => element(`span.badge.${grade}`, {}, `${SIGNS[grade]} ${words}`);

export const recipesField = (values) =>
  field("Recipes", (recipes) => ({ recipes, only: null }), values.recipes, { placeholder: "as captured", size: 16, title: "Such as e5m2, fp8:shift=-1" });

const top = (values, page) => heading(
  "Which format can each layer use?",
  page && element("span", { id: "caveat" }, page.caveat),
  recipesField(values),
  page && !values.only && select("Order", (order) => ({ order, page: null }), [["", "by depth"], ["worst", "worst first"]], values.order),
);

export default {
  title: "Verdicts",
  top,
  sources: (values, where) => [["verdicts", { ...where, ...pick(values, "recipes", "only", "order", "page", ...Object.keys(LIMITS)) }]],
  render: (page, { values }) => [
    top(values, page),
    summary(page),
    thresholds(page.thresholds, values),
    values.only ? answer(page, values.only) : map(page),
    card(matrix(page, values), pager(page, values), notes(page.notes)),
    !values.only && element("div.card", { id: "reason", role: "status" },
      element("p.muted", {}, "Point at a cell for its reason, and click it for its tensor. Click a recipe for the layers that cannot take it. Arrow keys move between cells.")),
  ],
  shown() {
    const holder = byId("matrix").parentNode;
    holder.classList.toggle("overflowing", holder.scrollWidth > holder.clientWidth);
  },
};

function summary({ summary: words, non_finite: broken, complete }) {
  return (broken || !complete) && element(`p.banner.${broken ? "bad" : "unsure"}`, { id: "summary" }, words);
}

function thresholds(given, values) {
  const pair = ([name, [words, unit]]) => {
    const input = (index) => {
      // The other limit gives way, so that they can be edited in either order.
      const changes = (text) => {
        const [value, other, worse] = [Number(text), given[name][1 - index], name === "sqnr_db" ? -1 : 1];
        const crossed = worse * (index ? other - value : value - other) > 0;
        return { [name]: text === null ? null : given[name].map((old, i) => (i === index || crossed ? value : old)).join(",") };
      };
      const label = `${words}: ${GRADES[index + 1]}`;
      const range = unit === "%" ? { min: 0, max: 100 } : {};
      return field(badge(GRADES[index + 1], ""), changes, given[name][index], { type: "number", step: "any", "aria-label": label, "data-focus": label, ...range });
    };
    return element("span.chips", {}, element("span", {}, `${words} `), input(0), input(1), element("span.muted", {}, unit));
  };
  const reset = Object.fromEntries(Object.keys(LIMITS).map((name) => [name, null]));
  return row(
    element("span.chips", {}, GRADES.map((grade) => badge(grade))),
    element("div.row.end", {}, Object.entries(LIMITS).map(pair), Object.keys(LIMITS).some((name) => values[name]) && link(reset, "Reset")),
  );
}

function map({ layers, recipes, total }) {
  const [x, y] = [labels(layers.map((layer) => layer.module)), recipes.map(plain)];
  const cells = (of, blank = null) => recipes.map((_, i) => layers.map((layer, j) => (layer.verdicts[i] ? of(layer.verdicts[i], j) : blank)));
  return figure("verdicts", {
    title: layers.length < total ? "The layers of this page, each by its worst tensor" : `All ${count(total, "layer")}, each by its worst tensor`,
    height: 34 + Math.min(15 * recipes.length, 300),
    spec: () => ({
      data: [{
        type: "heatmap", x, y, zmin: 0, zmax: GRADES.length - 1, showscale: false, hoverongaps: false, ygap: 2, xgap: layers.length < 150 ? 1 : 0,
        z: cells((verdict) => GRADES.indexOf(verdict.verdict)),
        text: cells((verdict) => (verdict.verdict === "safe" ? "" : SIGNS[verdict.verdict]), ""),
        texttemplate: layers.length < 100 ? "%{text}" : "",
        customdata: cells((verdict, j) => `${x[j]}<br><b>${plain(verdict.recipe)}: ${verdict.verdict}</b><br>${plain(verdict.reason)}`),
        hovertemplate: "%{customdata}<extra></extra>",
        colorscale: GRADES.map((grade, index) => [index / (GRADES.length - 1), colour(grade === "safe" ? "safe-tint" : grade)]),
      }],
      layout: {
        margin: { l: 10, r: 4, t: 4, b: 22 },
        xaxis: layerAxis(layers.map((layer) => layer.module), { tickangle: 0, dtick: Math.ceil(layers.length / 5), tick0: Math.floor(layers.length / 10) }),
        yaxis: { type: "category", autorange: "reversed", dtick: 1, showgrid: false, fixedrange: true },
      },
    }),
    onClick: ({ pointNumber: [i, j] }) => go(opened(layers[j].verdicts[i])),
  });
}

function answer({ counts }, recipe) {
  const { safe, marginal, unsafe, unknown } = counts[recipe];
  const are = (n) => `${number(n)} ${n === 1 ? "is" : "are"}`;
  const words = `${number(unsafe)} of ${count(safe + marginal + unsafe + unknown, "layer")} cannot take ${recipe}, and ${are(marginal)} marginal.${unknown ? ` ${are(unknown)} unknown.` : ""}`;
  return element("p.banner", { id: "answer" }, element("b", {}, words), " The worst come first.", link({ only: null, page: null }, "Show all recipes"));
}

function matrix({ layers, recipes, counts }, { only }) {
  const head = (recipe) => {
    const parts = GRADES.filter((grade) => counts[recipe][grade]);
    const meter = parts.map((grade) => element("span", { style: `flex: ${counts[recipe][grade]}; background: var(--${grade})` }));
    return element("th", { scope: "col", "data-recipe": recipe },
      only ? recipe : element("a", { href: href({ only: recipe, page: null }), title: `The layers that cannot take ${recipe}` }, recipe),
      element("div.meter", {}, meter),
      element("small", {}, parts.map((grade) => `${counts[recipe][grade]}${SIGNS[grade]}`).join(" · ")));
  };
  const cell = (verdict) => {
    if (!verdict) return element("td.muted", { title: "It does not apply, or was not asked for" }, "–");
    const attributes = {
      href: href(opened(verdict)),
      tabindex: -1,
      "aria-label": `${verdict.recipe}: ${verdict.verdict}. ${verdict.reason}`,
      "data-focus": `${verdict.module} ${verdict.recipe}`,
      onfocus: () => explain(verdict),
      onmouseenter: () => explain(verdict),
    };
    const unknown = verdict.verdict === "unknown";
    const words = `${SIGNS[verdict.verdict]} ${verdict.figure}${verdict.complete || unknown ? "" : ", in part"}`;
    return element("td", {}, element(`a.${verdict.verdict}`, attributes, element("span", {}, words), !unknown && element("small", {}, `@${verdict.step}`)));
  };
  const why = (verdict) => element("td.why", {}, verdict.reason, " ", element("span.muted", {}, verdict.gemms.map((own) => `${SIGNS[own.verdict]} ${own.gemm}`).join(" ")));
  const rows = layers.map(({ module, verdicts }) =>
    element("tr", {}, element("th", { scope: "row" }, layerName(module)), verdicts.map(cell), only && why(verdicts[0])));
  const corner = element("th", { scope: "col" }, "Layer", element("small", {}, "its worst figure, @ the step"));
  const node = element("table", { id: "matrix", onkeydown: move },
    element("thead", {}, element("tr", {}, corner, recipes.map(head), only && element("th", { scope: "col" }, "Why"))),
    element("tbody", {}, rows));
  // One stop for the Tab key, and arrows from there.
  node.querySelector("td a").tabIndex = 0;
  return node;
}

function move(event) {
  const [from, [down, right] = []] = [event.target.closest("td"), ARROWS[event.key]];
  if (!from || down === undefined || event.altKey) return;
  event.preventDefault();
  const { rows } = from.closest("tbody");
  let [i, j, to] = [from.parentNode.sectionRowIndex, from.cellIndex];
  while (!to && rows[(i += down)]?.cells[(j += right)]) to = rows[i].cells[j].querySelector("a");
  to?.focus();
}

function explain(verdict) {
  const gemms = verdict.gemms.map((own) => element("span.muted", {}, `${SIGNS[own.verdict]} ${own.gemm}: ${own.reason}`));
  byId("reason")?.replaceChildren(...present([
    element("p", {}, badge(verdict.verdict), " ", element("b", {}, `${layerName(verdict.module)} in ${verdict.recipe}. `), verdict.reason, !verdict.exact && " (approximate)"),
    row(gemms),
  ]));
}

function pager({ total, page_size: size }, values) {
  const last = Math.ceil(total / size) - 1;
  const page = Math.min(Number(values.page ?? 0), last);
  return last > 0 && row(
    element("span.muted", {}, `Layers ${number(page * size + 1)} to ${number(Math.min(total, (page + 1) * size))} of ${number(total)}`),
    page > 0 && link({ page: page - 1 }, "‹ Previous"),
    page < last && link({ page: page + 1 }, "Next ›"),
  );
}
