// Moves from one tensor to its neighbours: another layer, role, step, rank or expert.

import { element } from "./dom.js";
import { chips, row, select } from "./parts.js";
import { href, toNearest, toTensor } from "./state.js";
import { layerName } from "./text.js";

const WORDS = { name: "", expert: "expert ", call: "call ", rank: "rank ", micro_batch: "micro-batch " };

// A module's parameters share their roles, so only the name tells its weight from its bias.
export const tensorTitle = (tensor) =>
  [layerName((tensor.role.startsWith("param") && tensor.name) || tensor.module), tensor.expert !== null && `expert ${tensor.expert}`, tensor.role, `step ${tensor.step}`].filter(Boolean).join(" · ");

export function picker(view, tensor, { modules, roles, others, earlier, later }, ...more) {
  const to = (id) => toTensor(id, { view });
  const step = (words, id) =>
    element("a.button", id === null ? { "aria-disabled": "true" } : { href: href(to(id)), "data-focus": words }, words);
  const differing = Object.keys(WORDS).filter((key) => others.some((other) => other[key] !== others[0][key]));
  const words = (other) => differing.map((key) => `${WORDS[key]}${other[key] ?? "–"}`).join(", ") || `tensor ${other.tensor_id}`;
  return [
    row(
      element("h2", { id: "subject" }, tensorTitle(tensor)),
      element("div.row.end", {}, element("div.chips", {}, step("‹ Earlier", earlier), step("Later ›", later)), more),
    ),
    row(
      select("Module", (module) => toNearest(tensor.tensor_id, module ?? ""), modules.map((name) => [name, layerName(name)]), tensor.module),
      others.length > 1 && select("Of", to, others.map((other) => [other.tensor_id, words(other)]), tensor.tensor_id),
      chips("Roles", roles.map((one) => [one.role, to(one.role === tensor.role ? tensor.tensor_id : one.tensor_id), one.role === tensor.role])),
    ),
  ];
}
