// The parts that the views share.

import { currentQuery } from "./address.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";

export const link = (href, ...children) => h("a", { href }, children);
export const badge = (text, tone = "") => h(`span.badge.${tone}`, text);
export const faint = (...children) => h("span.faint", children);

/** Shows what is between backticks as code. */
export const prose = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));

export function heading(title, subtitle, ...tools) {
  const form = h("form.tools", { role: "search", autocomplete: "off" }, tools);
  return h("div.heading", h("div", h("h1", title), h("p.faint", subtitle)), tools.length > 0 && form);
}

export function subheading(title, subtitle, ...tools) {
  return h("div.heading", h("div", h("h2", title), h("p.faint", subtitle)), h("form.tools", tools));
}

/** Returns a menu for one key of the address. A value that is not among the `choices` is added to them. */
export function menu(name, label, choices) {
  const chosen = currentQuery()[name] ?? "";
  const all = choices.some(([value]) => value === chosen) ? choices : [...choices, [chosen, chosen]];
  const options = all.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("select", { name, "aria-label": label }, options);
}

export function notes(texts) {
  return h("div", texts.length > 0 && h("div.banner", texts.map((each) => h("p", prose(sentence(each))))));
}

export const empty = (title, ...text) => h("div.card.empty", h("h2", title), h("p.faint", text));
export const tiles = (...each) => h("div.tiles", each);

export function tile(label, value, unit, ...details) {
  return h("div.card.tile", h("h2", label), h("p.figure", value, " ", h("small", unit)), details);
}

export function card(title, subtitle, ...children) {
  return h("section.card", h("header", h("h2", title), h("span.faint", subtitle)), children);
}

/** A column whose title begins with ">" holds figures. */
export function table(columns, rows) {
  const cell = (tag, index, ...children) => h(columns[index].startsWith(">") ? `${tag}.figures` : tag, ...children);
  const titles = columns.map((title, index) => cell("th", index, { scope: "col" }, title.replace(">", "")));
  const body = rows.map((row) => h("tr", row.map((each, index) => cell("td", index, each))));
  return h("div.scrolls", h("table", h("thead", h("tr", titles)), h("tbody", body)));
}

/** Returns a bar of `[tone, amount]` parts, which `scale` fills. The figures are always given beside it. */
export function bar(scale, parts) {
  const width = (amount) => `width: ${scale && amount > 0 ? ((100 * amount) / scale).toFixed(2) : 0}%`;
  return h("span.bar", { "aria-hidden": "true" }, parts.map(([tone, amount]) => h(`i.${tone}`, { style: width(amount) })));
}

/** Returns a bar of what is used, of the rest of the guarantee, and of what is used beyond it. */
export function meter({ used, guaranteed }, scale) {
  const [use, own] = [used ?? 0, guaranteed ?? used ?? 0];
  return bar(scale, [["used", Math.min(use, own)], ["held", own - use], ["borrowed", use - own]]);
}

export function legend(entries) {
  return h("span.legend", entries.map(([tone, text]) => h("span", h(`i.${tone}`), text)));
}

export const METER_LEGEND = [["used", "Used"], ["held", "Guaranteed"], ["borrowed", "Borrowed"], ["free", "Free"]];
