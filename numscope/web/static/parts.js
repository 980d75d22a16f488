// Pieces that several views are made of. Controls write to the URL, which then draws the page.

import { element } from "./dom.js";
import { go, href } from "./state.js";

export const link = (changes, ...children) => element("a", { href: href(changes) }, children);

export const card = (...children) => element("section.card.stack", {}, children);
export const row = (...children) => element("div.row", {}, children);
export const columns = (kind, ...children) => element(`div.columns${kind && `.${kind}`}`, {}, children);
export const notes = (texts) => texts?.length > 0 && element("p.note", {}, texts.join(" "));

export const heading = (title, about, ...controls) =>
  row(element("div", {}, element("h2", {}, title), element("p.muted", {}, about)), element("div.row.end", {}, controls));

export const empty = (title, advice, ...actions) =>
  element("section.card.empty", {}, element("h2", {}, title), element("p", {}, advice), actions);

export const tiles = (pairs) =>
  element("dl.tiles", {}, pairs.filter(Boolean).map(([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", { "data-tile": name }, value))));

// Each choice is a value, or a value and its words.
export function options(choices, chosen) {
  return choices.map((choice) => {
    const [value, words = value] = [choice].flat();
    return element("option", { value, selected: String(value) === String(chosen ?? "") }, String(words));
  });
}

// `changes` is a key of the URL, or makes changes from the new value.
const onChange = (changes) => (event) => {
  const value = event.target.value === "" ? null : event.target.value;
  go(typeof changes === "string" ? { [changes]: value } : changes(value));
};

export const select = (label, changes, choices, chosen) =>
  element("label", {}, label, element("select", { "data-focus": label, "aria-label": label, onchange: onChange(changes) }, options(choices, chosen)));

export const field = (label, changes, value, attributes = {}) =>
  element("label", {}, label, element("input", { "data-focus": label, value, onchange: onChange(changes), ...attributes }));

// Each chip is its words, the changes that it makes, and whether it is on.
export const chips = (label, each) =>
  element("div.chips", { role: "group", "aria-label": label }, each.map(([words, changes, on]) =>
    element("a.button", { href: href(changes), "aria-current": String(Boolean(on)), "data-focus": `${label} ${words}` }, words)));

export const toggled = (list, item) => (list.includes(item) ? list.filter((other) => other !== item) : [...list, item]);

// A heading that begins with # is of numbers.
export function table(headings, rows, attributes = {}) {
  const cell = (tag) => (content, i) =>
    element(headings[i].startsWith("#") ? `${tag}.number` : tag, { scope: tag === "th" && "col" }, content);
  const body = rows.map((cells) => element("tr", { class: cells.chosen && "chosen" }, cells.map(cell("td"))));
  const head = element("tr", {}, headings.map((words) => words.replace(/^[# ]/, "")).map(cell("th")));
  return element("div.scroll", { tabindex: 0 }, element("table.data", attributes, element("thead", {}, head), element("tbody", {}, body)));
}

export function metricControls({ metric, metrics, recipe }, overview) {
  const recipes = [...new Set([...overview.recipes, recipe])];
  return [
    select("Metric", "metric", metrics.map((one) => [one.name, one.label]), metric.name),
    recipe && select("Recipe", "recipe", recipes, recipe),
  ];
}

export const rowsControl = (by) => select("By", "by", ["module", "block"], by);
