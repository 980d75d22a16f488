// Round marks on logarithmic scales. Plotly's own run into each other on a low figure.

// Up to `most` of them, from 10 to the power of `low` to that of `high`.
export function roundMarks(low, high, most = 6) {
  const inside = (marks) => marks.filter((mark) => mark >= 10 ** low && mark <= 10 ** high);
  const decades = Array.from({ length: Math.ceil(high) - Math.floor(low) + 1 }, (_, n) => Math.floor(low) + n);
  const within = (digits) => inside(decades.flatMap((decade) => digits.map((digit) => Number(`${digit}e${decade}`))));
  const marks = [[1], [1, 2, 5], [1, 1.5, 2, 3, 5, 7]].map(within).find((found) => found.length > 2) ?? inside(evenMarks(10 ** low, 10 ** high));
  return marks.filter((_, n) => n % Math.ceil(marks.length / most) === 0);
}

function evenMarks(least, greatest) {
  const unit = 10 ** Math.floor(Math.log10((greatest - least) / 3));
  const step = unit * [5, 2, 1].find((digit) => digit === 1 || digit * unit <= (greatest - least) / 3);
  return Array.from({ length: 9 }, (_, n) => Number(((Math.ceil(least / step) + n) * step).toPrecision(12)));
}

export const markText = (mark) => (mark < 1e-3 || mark >= 1e4 ? mark.toExponential() : String(mark));

// For a y axis, from its zoom or else from the traces on it.
export function logTicks(name, data, zoom, most) {
  const own = data.filter((trace) => (trace.yaxis ?? "y") === name.replace("axis", ""));
  const heights = own.flatMap((trace) => trace.y).filter((value) => value > 0 && value < Infinity).map(Math.log10);
  const [low, high] = zoom ?? ["min", "max"].map((end) => heights.reduce((a, b) => Math[end](a, b), heights[0]));
  // Plotly leaves a twentieth free at each end.
  const pad = zoom ? 0 : (high - low) / 20;
  const marks = low < high ? roundMarks(low - pad, high + pad, most) : [];
  return marks.length > 1 ? { tickvals: marks, ticktext: marks.map(markText) } : {};
}
