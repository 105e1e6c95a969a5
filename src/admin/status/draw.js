// Builds elements and plots. Text only ever becomes a text node, so nothing that a client sent is read as markup.

/** @typedef {import("./figures.js").Figures} Figures */
/** @typedef {{label: string, tone: string, of: (figures: Figures) => number, fills?: boolean}} Line */
/** @typedef {(tag: string, attributes?: Record<string, string | number>, ...children: (Node | string)[]) => Element} Maker */

/** The seconds that a plot shows. */
export const WINDOW = 120;
const MARGIN = { left: 42, top: 6, bottom: 16 };

/** @param {string} namespace @returns {Maker} */
function maker(namespace) {
  return (tag, attributes = {}, ...children) => {
    const element = document.createElementNS(namespace, tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
    element.append(...children);
    return element;
  };
}

export const html = maker("http://www.w3.org/1999/xhtml");
export const svg = maker("http://www.w3.org/2000/svg");

/** @param {number} value @returns {string} */
export function count(value) {
  return value.toLocaleString("en", value < 1e4 ? { maximumFractionDigits: value < 10 ? 1 : 0 } : { notation: "compact" });
}

/** @param {number} seconds @returns {string} */
export function duration(seconds) {
  return seconds < 1 ? `${count(seconds * 1000)} ms` : `${count(seconds)} s`;
}

/** A round number at or above this one, whose half is round too. @param {number} value @returns {number} */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 3, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}

export class Plot {
  /**
   * @param {Element} section
   * @param {Line[]} lines
   * @param {(value: number) => string} format
   * @param {number} leastTop So that noise does not fill the plot.
   */
  constructor(section, lines, format = count, leastTop = 10) {
    this.lines = lines;
    this.format = format;
    this.leastTop = leastTop;
    this.legend = html("p", { class: "legend" });
    this.canvas = svg("svg", { "aria-hidden": "true" });
    /** @type {Figures[]} */
    this.history = [];
    /** @type {number | undefined} */
    this.pointer = undefined;
    section.append(this.legend, html("div", { class: "plot" }, this.canvas));
    this.canvas.addEventListener("pointermove", (event) => this.point(/** @type {PointerEvent} */ (event).clientX));
    this.canvas.addEventListener("pointerleave", () => this.point(undefined));
  }

  /** @param {number | undefined} x */
  point(x) {
    this.pointer = x;
    this.draw(this.history);
  }

  /** @param {Figures[]} history */
  draw(history) {
    this.history = history;
    const latest = history.at(-1);
    if (!latest) return;
    const { left, width, height } = this.canvas.getBoundingClientRect();
    const top = roundUp(Math.max(this.leastTop, ...this.lines.flatMap((line) => history.map(line.of))));
    /** @type {(time: number) => number} */
    const x = (time) => width - ((latest.time - time) / WINDOW) * (width - MARGIN.left);
    /** @type {(value: number) => number} */
    const y = (value) => MARGIN.top + (1 - value / top) * (height - MARGIN.top - MARGIN.bottom);

    const levels = [0, top / 2, top].flatMap((value) => [
      svg("line", { x1: MARGIN.left, x2: width, y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 5, y: y(value) + 3, "text-anchor": "end" }, this.format(value)),
    ]);
    const times = Object.entries({ start: WINDOW, middle: WINDOW / 2, end: 0 }).map(([anchor, ago]) =>
      svg("text", { x: x(latest.time - ago), y: height - 2, "text-anchor": anchor }, ago ? `${ago} s ago` : "now"),
    );
    const curves = this.lines.filter((line) => history.some(line.of)).map((line) => {
      const points = history.map((figures) => `${x(figures.time)},${y(line.of(figures))}`).join(" ");
      const area = svg("polygon", { points: `${x(history[0].time)},${y(0)} ${points} ${width},${y(0)}` });
      return svg("g", { class: line.tone }, ...(line.fills ? [area] : []), svg("polyline", { points }));
    });
    this.canvas.replaceChildren(...levels, ...times, ...curves);

    const shown = history.find((figures) => left + x(figures.time) >= (this.pointer ?? Infinity)) ?? latest;
    if (shown !== latest) this.canvas.append(svg("line", { class: "cursor", x1: x(shown.time), x2: x(shown.time), y2: y(0) }));
    this.legend.replaceChildren(
      ...this.lines.map((line) => html("span", { class: line.tone }, line.label, html("b", {}, this.format(line.of(shown))))),
    );
  }
}
