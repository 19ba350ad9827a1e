// Draws GPU hours over time as stacked bars, with Chart.js.

import { h } from "./dom.js";
import { number } from "./format.js";

const DAY = { timeZone: "UTC", month: "short", day: "numeric" };
const HOUR = { timeZone: "UTC", hour: "2-digit", minute: "2-digit", hourCycle: "h23" };

export const instant = (at) => new Date(at).toLocaleString("en", { ...DAY, year: "numeric", ...HOUR });

/** Returns the place for a chart, which `draw` fills once it is in the document. */
export function chart(name, description) {
  return h("div.chart", h(`canvas.${name}`, { role: "img", "aria-label": description }));
}

/** Each of `series` is a label, the name of a colour in the style sheet, and a function of a bar. */
export function draw(canvas, { bars, hourly }, series) {
  for (const each of Object.values(Chart.instances)) if (!each.canvas.isConnected) each.destroy();
  if (!canvas) return;
  const style = getComputedStyle(canvas);
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  const write = (start, format) => new Date(start).toLocaleString("en", format);
  const existing = Chart.getChart(canvas);
  const hidden = existing?.data.datasets.filter((_, index) => !existing.isDatasetVisible(index)) ?? [];
  const data = {
    labels: bars.map(({ start }) => write(start, hourly && start % 86400000 ? HOUR : DAY)),
    datasets: series.map(([label, tone, value]) => ({
      label,
      hidden: hidden.some((each) => each.label === label),
      data: bars.map(value),
      backgroundColor: colour(tone),
      maxBarThickness: 44,
      categoryPercentage: bars.length > 100 ? 1 : 0.85,
      barPercentage: bars.length > 100 ? 1 : 0.9,
    })),
  };
  const ticks = { color: colour("faint") };
  const options = {
    animation: false,
    maintainAspectRatio: false,
    locale: "en",
    interaction: { mode: "index", intersect: false },
    scales: {
      x: { stacked: true, grid: { display: false }, border: { color: colour("line") }, ticks: { ...ticks, maxRotation: 0, autoSkipPadding: 18 } },
      y: { stacked: true, grid: { color: colour("line") }, border: { display: false }, ticks: { ...ticks, maxTicksLimit: 6 } },
    },
    plugins: {
      legend: { position: "bottom", align: "start", labels: { color: colour("text"), boxWidth: 10, boxHeight: 10 } },
      tooltip: {
        callbacks: {
          title: ([{ dataIndex }]) => `${write(bars[dataIndex].start, hourly ? { ...DAY, ...HOUR } : DAY)}, UTC`,
          label: ({ dataset, raw }) => `${dataset.label}: ${number(raw)}`,
        },
      },
    },
  };
  Chart.defaults.font.family = style.fontFamily;
  if (existing) Object.assign(existing, { data, options }).update();
  else new Chart(canvas, { type: "bar", data, options });
}
