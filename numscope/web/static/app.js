// Draws what the URL says, and draws it again when the run has changed.

import { get, RequestError, viewUrl } from "./api.js";
import { byId, element, present } from "./dom.js";
import { applyTyped, drawProblems, forgetEdits, handsOff, hasOpenList, isHandling, redraw, repeatWaitingClick, settleEdits, undoRefused } from "./edits.js";
import { drawFigures, loadPlotly } from "./figure.js";
import { cleared, drawFilters, drawRuns, startFilters } from "./filters.js";
import { drawDisconnected, drawLive, drawPause } from "./live.js";
import { empty, link } from "./parts.js";
import { covered, FILTERS, go, href, query, remember, state, toAlert, toTensor, traces, visit } from "./state.js";
import { count, number } from "./text.js";
import { startTheme } from "./theme.js";
import { VIEWS } from "./views/index.js";
import { renderUncaptured } from "./views/uncaptured.js";

const POLL_MS = 2000;
const REFUSALS = [400, 404, 422];
const main = byId("view");
// What is on show, and the load that is under way.
let shown = {};
let loading = null;
// The server's latest status, which is newer than the one on show during a pause.
let latest = null;
let nextPoll;

const viewName = (values) => (Object.hasOwn(VIEWS, values.view) ? values.view : traces.has(values.run) ? "compare" : "verdicts");

// A view is a title, the filters that it heeds, its sources, and a function that renders them.
function current(values = state()) {
  const view = VIEWS[viewName(values)];
  const filters = view.filters?.(values) ?? FILTERS;
  return { values, view, filters, sources: view.sources(values, covered(values, filters)) };
}

function askStatus({ values, sources }, signal) {
  const views = [...new Set(["overview", ...sources.map(([name]) => name)])];
  const other_run = sources.find(([, parameters]) => parameters.other_run)?.[1].other_run;
  return get("status", { run: values.run, tensor: values.run ? null : values.tensor, views, other_run }, signal);
}

// Asks the server for all that a view needs to show these values of the URL.
async function fetchView(given, status, signal) {
  const { values, view, filters, sources } = current(given);
  const isTrace = traces.has(values.run);
  const overview = isTrace ? null : await get("overview", { run: values.run, steps: values.steps }, signal);
  const missingData = isTrace && view !== VIEWS.compare
    ? ["This run is a trace", "A trace is compared with another. Other views need a run of capture.attach(model).", link({ view: "compare" }, "Compare it")]
    : view.missingData?.(values, overview, status);
  if (missingData) return { overview, missingData };
  const namesTensor = sources.some(([, parameters]) => parameters.tensor || parameters.alert);
  if (overview?.nearest_steps.length && filters.includes("steps") && !namesTensor && !values.attempt) {
    const seen = await get("health", covered(values, ["steps", "ranks"]), signal);
    if (!seen.scalars.length || (view.needsCapture?.(values) ?? true)) return { overview, seen };
  }
  const answers = Promise.all(sources.map(([name, parameters]) => get(name, parameters, signal)));
  if (view.figures !== false) loadPlotly().catch(() => {});
  const data = await answers;
  return { overview, data, more: await view.more?.(data, values, signal) };
}

async function load(refresh = false) {
  loading?.abort();
  const { signal } = (loading = new AbortController());
  const started = performance.now();
  const next = {};
  busy(true, refresh);
  drawFrame(shown.overview);
  try {
    // Asked first: data that is newer than its version only costs one more refresh.
    next.status = await askStatus(current(), signal);
    // A link should go on showing this run when a newer one begins.
    remember({ run: next.status.run });
    drawStatus(next.status);
    remember(current().view.opening?.(state(), next.status));
    Object.assign(next, await fetchView(state(), next.status, signal));
  } catch (error) {
    next.error = error;
    const attempt = (values) => fetchView(values, next.status, signal).then(() => null, (refusal) => refusal);
    if (next.status && REFUSALS.includes(error.status) && (await undoRefused(error, attempt, signal))) return load();
  }
  await handsOff();
  if (signal.aborted) return;
  // The filter bar follows a tensor that was opened outside it, so that the two never disagree.
  const { outside } = next.data?.[0].neighbours ?? {};
  if (Object.entries(outside ?? {}).some(([name, value]) => (state()[name === "exclude" ? "except" : name] ?? null) !== value)) {
    const { exclude, ...others } = outside;
    remember({ ...others, ...("exclude" in outside && { except: exclude }) });
    return load();
  }
  // What is on show is still worth reading while the server is away.
  if (refresh && next.error?.status === 0 && !shown.error) drawDisconnected();
  else await show(next);
  if (signal.aborted) return;
  shown.took = performance.now() - started;
  loading = null;
  busy(false);
  drawPause(pause());
  repeatWaitingClick();
}

async function show(next) {
  const { values, view } = current();
  const moved = shown.view !== view;
  if (next.error) next.overview = shown.overview?.run === values.run ? shown.overview : null;
  // No run of this name is there, so what was said of the last one no longer holds.
  if (!next.status && REFUSALS.includes(next.error.status)) drawLive((latest = { live: false, now: Date.now() / 1000, stopped: [] }));
  shown = Object.assign(next, { view });
  const [scroll, inner] = [scrollY, [...main.querySelectorAll(".scroll")].map((node) => [node.scrollLeft, node.scrollTop])];
  const unfolded = [...main.querySelectorAll("details[open] > summary")].map((node) => node.textContent);
  settleEdits();
  drawFrame(next.overview);
  byId("warning").replaceChildren(...present(next.overview && warning(next.overview, values)));
  try {
    if (next.error) throw next.error;
    const context = { values, overview: next.overview, status: next.status, more: next.more };
    const body = next.data
      ? view.render(...next.data, context)
      : [view.top?.(values, next.overview), next.seen ? renderUncaptured(next.seen, context) : empty(...next.missingData)];
    redraw(main, present(body), !moved);
    if (!moved) {
      for (const node of main.querySelectorAll("summary")) node.parentNode.open ||= unfolded.includes(node.textContent);
      main.querySelectorAll(".scroll").forEach((node, index) => node.scrollTo(...(inner[index] ?? [0, 0])));
    }
    scrollTo(0, moved ? 0 : scroll);
    if (next.data) view.shown?.();
    await drawFigures(query({ ...state(), scale: null, at: null }));
  } catch (error) {
    redraw(main, present([view.top?.(values, next.overview), failure(error, view, values)]), false);
  }
}

function failure(error, view, values) {
  const action = (changes, words) => element("a.button", { href: href(changes) }, words);
  const own = Object.keys(values).filter((key) => !["view", "run", ...FILTERS].includes(key));
  const actions = [
    FILTERS.some((name) => values[name]) && action(cleared(), "Clear the filter"),
    own.length > 0 && action(Object.fromEntries(own.map((key) => [key, null])), "Reset this view"),
    !shown.status && values.run && action({ run: null }, "Open the latest run"),
    element("button", { type: "button", onclick: () => load() }, "Try again"),
  ];
  if (!(error instanceof RequestError)) console.error(error);
  const title = { 400: "That cannot be shown", 404: "Nothing to show", 422: "That cannot be shown" }[error.status] ?? `${view.title} did not load`;
  const node = empty(title, error.message, element("div.chips", {}, actions));
  node.setAttribute("role", "alert");
  return node;
}

function busy(on, quietly = false) {
  main.setAttribute("aria-busy", on);
  main.classList.toggle("stale", on && !quietly);
  byId("busy").hidden = !on || quietly;
  if (!on) byId("progress").textContent = "";
}

function drawFrame(overview) {
  const { values, view, filters, sources } = current();
  const own = overview?.run === values.run ? overview : null;
  const tabs = byId("tabs");
  if (!tabs.children.length) tabs.append(...Object.values(VIEWS).map(({ title }) => element("a", {}, title)));
  Object.keys(VIEWS).forEach((name, index) => {
    const changes = { view: name, alert: null };
    Object.assign(tabs.children[index], { href: href(changes), changes, ariaCurrent: VIEWS[name] === view ? "page" : null });
  });
  document.title = [view.title, values.run, "numscope"].filter(Boolean).join(" · ");
  byId("json").href = view.json?.(values) || viewUrl(...sources[0]);
  drawFilters(filters, own);
}

function warning({ first_nonfinite: origin, alerts }, values) {
  const view = viewName(values);
  const concerned = origin && (!values.attempt || Number(values.attempt) === origin.attempt);
  if (concerned && ["verdicts", "formats", "timeline", "compare", "health", "plan"].includes(view)) {
    const open = (origin.alert || origin.tensor_id) && link(origin.alert ? toAlert(origin.alert) : toTensor(origin.tensor_id), "Open the tensor");
    if (origin.superseded && !values.attempt) {
      return element("p.banner", { id: "origin" }, element("b", {}, `Attempt ${origin.attempt} met a NaN or inf, and was superseded. `), origin.message, open,
        link({ attempt: origin.attempt }, "Show that attempt"));
    }
    return element("p.banner.bad", { id: "origin" }, element("b", {}, "▲ First NaN or inf. "), origin.message, open,
      view === "verdicts" && origin.step > 0 && !values.steps && link({ steps: `0-${origin.step - 1}` }, "Judge the steps before"));
  }
  return alerts > 0 && view === "verdicts" &&
    element("p.banner.bad", {}, element("b", {}, `▲ This run raised ${count(alerts, "alert")}.`), link({ view: "timeline" }, "Open the timeline"));
}

function drawStatus(status) {
  traces.clear();
  status.traces.forEach((name) => traces.add(name));
  drawRuns(status.runs);
  drawLive(status);
  latest = status;
}

const hasSelectedText = () => !getSelection().isCollapsed && main.contains(getSelection().anchorNode) && !document.activeElement.matches("input, textarea");

// Why a live run's new steps are not shown, and the function that shows them again.
function pause() {
  if (!latest?.live) return null;
  const { values, view } = current();
  if (hasSelectedText()) return ["New steps are not drawn while text is selected.", () => (getSelection().removeAllRanges(), load())];
  if (hasOpenList()) return ["New steps are not drawn while a list is open.", () => load()];
  if (!view.follows || !shown.data) return null;
  const isPast = (span) => !span.trim().endsWith("-") && Number(span.split("-").at(-1)) <= Math.max(latest.step, shown.overview.last_step);
  if (values.steps?.split(",").every(isPast)) return ["The Step filter leaves out new steps.", () => go({ steps: null })];
  return view.paused?.() || null;
}

// A run that falls silent changes no table, but its heartbeats must no longer read as running.
const statusKey = (status) => JSON.stringify([status?.versions, status?.live, status?.stopped]);

async function poll() {
  const [url, under] = [location.search, loading];
  try {
    const status = document.hidden ? null : await askStatus(current());
    if (status && url === location.search) {
      drawStatus(status);
      const changed = statusKey(status) !== statusKey(shown.status) || shown.error?.status === 0;
      if (loading && loading === under) drawProgress(status);
      else if (!loading && changed && !isHandling() && !hasSelectedText()) await load(true);
    }
  } catch (error) {
    if (error.status === 0) drawDisconnected();
  }
  // A view that is slow to work out is asked for less often, as the server may share a trainer's cores.
  clearTimeout(nextPoll);
  nextPoll = setTimeout(poll, loading ? 1000 : POLL_MS + Math.min(2 * (shown.took ?? 0), 10_000));
}

function drawProgress({ done, total }) {
  if (byId("busy").hidden) return;
  byId("progress").textContent = total
    ? `Building the run's summary: ${number(done)} of ${number(total)} segments. It is kept for the next time.`
    : "Working. The first use after an install also compiles kernels, which can take a minute.";
}

// A link was drawn for an older URL, perhaps from before the text that this very click applies.
for (const name of ["click", "auxclick", "contextmenu"]) {
  addEventListener(name, (event) => {
    const anchor = event.target.closest?.("a[href^='?']");
    if (!anchor) return;
    applyTyped();
    if (anchor.changes) anchor.href = href(anchor.changes);
    if (name !== "click" || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    if (anchor.changes) go(anchor.changes);
    else visit(anchor.getAttribute("href"));
  });
}
addEventListener("visit", () => load());
addEventListener("remembered", () => drawFrame(shown.overview));
addEventListener("problems", () => handsOff().then(drawProblems));
addEventListener("popstate", () => (forgetEdits(), load()));
setInterval(() => loading || drawPause(pause()), 300);
document.querySelector(".skip").addEventListener("click", (event) => (event.preventDefault(), main.focus()));
new ResizeObserver(([{ target }]) => document.body.style.setProperty("--header", `${target.offsetHeight}px`)).observe(document.querySelector("header"));
startTheme(byId("theme"), () => shown.view && (loading ? load() : show(shown)));
startFilters();
load();
nextPoll = setTimeout(poll, POLL_MS);
// A tab that comes back into sight catches up at once.
document.addEventListener("visibilitychange", poll);
