// An editor for SQL, with the schema beside it.

import { RequestError, request, viewUrl } from "../api.js";
import { downloadBlob, element } from "../dom.js";
import { card, columns, row, select, table } from "../parts.js";
import { go, query, state } from "../state.js";
import { count } from "../text.js";

// The server takes URLs of 8 KiB.
const LONGEST = 6000;

const editor = element("textarea", { id: "editor", rows: 8, spellcheck: "false", "aria-label": "Query", "data-focus": "editor" });
// The query that the editor was last given. What has been typed since outlives a redraw.
let given;

editor.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  run();
});

function run() {
  editor.setCustomValidity(query({ query: editor.value }).length > LONGEST ? "The query is too long for a link. Run it with `numscope sql`." : "");
  if (editor.reportValidity()) go({ query: editor.value });
}

// JavaScript would round whole numbers past 2⁵³.
const exactly = (key, value, context) => (Number.isInteger(value) && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source) ? BigInt(context.source) : value);

export default {
  title: "SQL",
  figures: false,
  filters: () => [],
  sources: (values, where) => [["schema", where]],
  json: (values) => values.query && viewUrl("sql", { query: values.query }),
  async more(data, values, signal) {
    if (values.query === undefined) return null;
    const started = performance.now();
    try {
      const text = await (await request(viewUrl("sql", { query: values.query }), signal)).text();
      return { ...JSON.parse(text, exactly), seconds: (performance.now() - started) / 1000 };
    } catch (error) {
      if (error instanceof RequestError) return { error: error.message };
      throw error;
    }
  },
  render({ tables, examples }, { values, more }) {
    const wanted = values.query ?? Object.values(examples)[0];
    if (wanted !== given) editor.value = given = wanted;
    const controls = row(
      element("button.primary", { type: "button", "data-focus": "run", onclick: run }, "Run"),
      element("span.note", {}, "Ctrl+Enter. One SELECT in DuckDB's SQL, over all runs."),
      element("div.row.end", {}, select("Examples", (title) => ({ query: examples[title] ?? editor.value }), [["", "choose one"], ...Object.keys(examples)], "")),
    );
    return columns("side", schema(tables), element("div.stack", {}, card(editor, controls), result(more)));
  },
};

const opened = new Set(["tensors"]);

function schema(tables) {
  const insert = (name) => () => {
    editor.setRangeText(name, editor.selectionStart, editor.selectionEnd, "end");
    editor.focus();
  };
  const entry = ({ name, meaning, key, columns: own }) =>
    element("details", { open: opened.has(name), ontoggle: ({ target }) => opened[target.open ? "add" : "delete"](name) },
      element("summary.mono", {}, name),
      element("p.note", {}, `${meaning.replaceAll("`", "")}. Key: ${key}.`),
      own.map((column) => element("button.quiet.mono", { type: "button", title: column.meaning, onclick: insert(column.name) }, column.name, element("span.muted", {}, column.type.toLowerCase()))));
  return element("nav.card", { id: "schema", "aria-label": "Tables" }, element("h3", {}, "Tables"), element("p.note", { style: "margin: 0 0 4px" }, "Point at a column for its meaning; click to insert it."), tables.map(entry));
}

function result(found) {
  if (!found) return card(element("p.muted", {}, "Run the query above, or choose an example."));
  if (found.error) return element("pre.banner.bad.mono", { role: "alert", style: "margin: 0; white-space: pre-wrap" }, found.error);
  const { columns: names, rows, truncated, seconds } = found;
  const numeric = (name) => rows.some((own) => ["number", "bigint"].includes(typeof own[name]));
  const cell = (value, name) => {
    if (value === null) return element("span.muted", {}, "NULL");
    // Without a run, the page finds the tensor's own.
    if (name === "tensor_id" && typeof value === "number") return element("a", { href: `?${query({ view: "tensor", tensor: value })}` }, String(value));
    if (typeof value === "number" && !Number.isInteger(value)) return element("span", { title: value }, String(Number(value.toPrecision(6))));
    return typeof value === "object" ? JSON.stringify(value, (key, item) => (typeof item === "bigint" ? String(item) : item)) : String(value);
  };
  const problem = element("span.note", { role: "alert" });
  const save = async () => {
    try {
      downloadBlob("numscope.csv", await (await request(viewUrl("sql.csv", { query: state().query }))).blob());
    } catch (error) {
      problem.textContent = `✕ ${error.message}`;
    }
  };
  return card(
    row(
      element("h3", { id: "rows" }, `${truncated ? "The first " : ""}${count(rows.length, "row")}`),
      element("span.note", {}, `in ${seconds.toFixed(1)} s`), problem,
      element("button.end", { type: "button", "data-focus": "csv", onclick: save }, "Download CSV"),
    ),
    table(names.map((name) => `${numeric(name) ? "#" : " "}${name}`), rows.map((own) => names.map((name) => cell(own[name], name))), { id: "result" }),
  );
}
