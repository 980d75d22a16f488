// The filter bar. It stays in the page, so that typing in it is never interrupted.

import { byId } from "./dom.js";
import { options } from "./parts.js";
import { FILTERS, go, href, state, toNearest } from "./state.js";

const form = byId("filters");
const TYPING_MS = 400;
const none = (keys) => Object.fromEntries(keys.map((key) => [key, null]));
// These name something of one run.
const WITHOUT_RUN_KEYS = none([...FILTERS.filter((name) => name !== "modules"), "recipe", "recipes", "only", "lanes", "choices", "at", "metric", "other", "curves", "family"]);

// A tensor that is on show gives way to the one most like it under the new filter.
function toNearestTensor() {
  const { tensor, like, module } = state();
  return { page: null, ...toNearest(tensor ?? like ?? null, tensor ? null : module) };
}

export const cleared = () => ({ ...none(FILTERS), page: null });

export function startFilters() {
  let timer;
  const apply = ({ name, value }) => {
    clearTimeout(timer);
    const given = (name === "run" ? value : value.trim()) || null;
    if (given !== (state()[name] ?? null)) go({ ...(name === "run" && WITHOUT_RUN_KEYS), ...toNearestTensor(), [name]: given });
  };
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("change", ({ target }) => apply(target));
  form.modules.addEventListener("input", ({ target }) => {
    clearTimeout(timer);
    timer = setTimeout(() => apply(target), TYPING_MS);
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input, textarea, select")) return;
    event.preventDefault();
    form.modules.select();
  });
}

function fill(select, choices, chosen) {
  const known = chosen === undefined || choices.some((choice) => String([choice].flat()[0]) === chosen);
  const listed = JSON.stringify([choices, known || chosen]);
  // New options would close a list that is open.
  if (select.listed !== listed) select.replaceChildren(...options(known ? choices : [...choices, chosen]));
  Object.assign(select, { listed, value: chosen ?? "" });
}

export function drawRuns(runs) {
  fill(form.run, runs, state().run);
}

export function drawFilters(enabled, overview, typed) {
  const values = state();
  const attempts = Array.from({ length: overview?.attempts ?? 1 }, (_, index) => index);
  for (const name of ["ranks", "micro_batches", "roles"]) fill(form[name], [["", "all"], ...(overview?.[name] ?? [])], values[name]);
  fill(form.attempt, [["", "latest"], ...attempts], values.attempt);
  form.attempt.parentNode.hidden = attempts.length < 2 && !values.attempt;
  for (const input of [form.steps, form.modules, form.except]) {
    if (typed && (typed === "always" || input !== document.activeElement)) input.value = values[input.name] ?? "";
  }
  form.steps.placeholder = overview?.captured_steps ? `${overview.first_step}-${overview.last_step}` : "all";
  for (const name of FILTERS) form[name].disabled = !enabled.includes(name);
  byId("clear").href = href(cleared());
  byId("clear").hidden = !FILTERS.some((name) => values[name]);
}
