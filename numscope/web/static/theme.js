// Light or dark: the system's choice, until the user makes one.

const KEY = "numscope-theme";
const system = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;

// A browser may forbid storage.
function stored(value) {
  try {
    return value ? localStorage.setItem(KEY, value) : localStorage.getItem(KEY);
  } catch {
    return null;
  }
}

export const colour = (name) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();

// Okabe and Ito's. A series also has its own dash or symbol.
const HUES = ["#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c8c8c"];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash", "longdashdot"];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "triangle-down", "star", "x"];

export const series = (index) => ({
  color: [colour("accent"), ...HUES][index % (HUES.length + 1)],
  dash: DASHES[index % DASHES.length],
  symbol: SYMBOLS[index % SYMBOLS.length],
});

// Of NaN and inf.
export const NON_FINITE_COLOUR = "#ff7a45";

// The same kind of error looks the same in every figure.
export const kindMarker = (kind) => {
  const [color, shape] = { underflow: ["#e69f00", "/"], subnormal: ["#8fc7ea", "."], overflow: ["#d55e00", "x"] }[kind] ?? ["#2f7fc1", ""];
  return { color, pattern: { shape, bgcolor: color, fgcolor: "#ffffff", fgopacity: 0.55, size: 6, solidity: 0.2 } };
};

export function startTheme(button, changed) {
  const apply = (theme) => {
    root.dataset.theme = theme ?? (system.matches ? "dark" : "light");
    button.textContent = root.dataset.theme === "dark" ? "Light" : "Dark";
  };
  apply(stored());
  system.addEventListener("change", () => (apply(stored()), changed()));
  button.addEventListener("click", () => {
    const theme = root.dataset.theme === "dark" ? "light" : "dark";
    stored(theme);
    apply(theme);
    changed();
  });
}
