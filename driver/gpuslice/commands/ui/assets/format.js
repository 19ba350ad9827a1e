// Writes figures for people. One that is not known is a dash.

export const UNKNOWN = "–";
const GIB = 2 ** 30;
// Making a format takes far longer than using it, and the map writes thousands of figures.
const FORMATS = [0, 1, 2].map((digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }));

/** Keeps about three digits, and all that come before the point. */
export function number(value) {
  if (value == null) return UNKNOWN;
  if (value > 0 && value < 0.005) return "<0.01";
  return FORMATS[value >= 100 ? 0 : value >= 10 ? 1 : 2].format(value);
}

export function gibibytes(bytes) {
  if (bytes == null) return UNKNOWN;
  return FORMATS[bytes >= 10 * GIB ? 0 : 1].format(bytes / GIB);
}

export const size = (bytes) => (bytes == null ? UNKNOWN : `${gibibytes(bytes)} GiB`);
export const whole = (value) => (value == null ? UNKNOWN : FORMATS[0].format(value));
export const percent = (part, all) => (part == null || !all ? UNKNOWN : `${whole((100 * part) / all)}%`);
export const count = (amount, noun) => `${whole(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** Writes a duration as kubectl writes an age. */
export function age(seconds) {
  if (seconds == null) return UNKNOWN;
  const [unit, length] = [["d", 86400], ["h", 3600], ["m", 60]].find(([, each]) => seconds >= 2 * each) ?? ["s", 1];
  return `${Math.max(Math.floor(seconds / length), 0)}${unit}`;
}

export function expectedStart(instant) {
  if (!instant) return "not known";
  const wait = (Date.parse(instant) - Date.now()) / 1000;
  return wait > 0 ? `in ${age(wait)}` : "any moment";
}

/** Gives one of the commands' notes a capital and a full stop. */
export function sentence(text) {
  const start = /^(gpuslice|kube|[\w-]*[-/.\d]\w)/.test(text) ? text : text.charAt(0).toUpperCase() + text.slice(1);
  return /[.?]$/.test(text) ? start : `${start}.`;
}
