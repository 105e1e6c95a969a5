// Polls the pooler once a second, and shows what it is doing. The history lives here, so the pooler keeps none.

import { Plot, WINDOW, count, duration, html, svg } from "./draw.js";
import { Scrape, figuresBetween } from "./figures.js";

/** @typedef {import("./figures.js").Figures} Figures */
/** @typedef {{database: string, shape: string, runs: number, seconds: number}} ShapeUse */
/** @typedef {{time: number, shapes: Map<string, ShapeUse>}} Listing */

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const SHAPES_WINDOW = 10;
const SHAPES_SHOWN = 8;
const STATE_TONES = { closed: "admitted", "not answering": "waiting", "half-open": "waiting", open: "refused" };

/** @param {string} selector @returns {Element} */
const find = (selector) => /** @type {Element} */ (document.querySelector(selector));

const plots = [
  new Plot(find("#transactions"), [
    { label: "arrived", tone: "arrived", of: (at) => at.arrived, fills: true },
    { label: "refused", tone: "refused", of: (at) => at.refused, fills: true },
    { label: "admitted", tone: "admitted", of: (at) => at.admitted, fills: true },
  ]),
  new Plot(find("#queues"), [
    { label: "to log in", tone: "arrived", of: (at) => at.forLogin },
    { label: "for a token", tone: "aside", of: (at) => at.forToken, fills: true },
    { label: "for a backend", tone: "waiting", of: (at) => at.forBackend, fills: true },
  ]),
  new Plot(
    find("#waits"),
    [
      { label: "p99", tone: "aside", of: (at) => at.longWait },
      { label: "median", tone: "waiting", of: (at) => at.medianWait, fills: true },
    ],
    duration,
    0.1,
  ),
  new Plot(find("#pools"), [
    { label: "adaptive limit", tone: "aside", of: (at) => at.limit },
    { label: "open", tone: "neutral", of: (at) => at.backends },
    { label: "in use", tone: "admitted", of: (at) => at.leased, fills: true },
  ]),
  new Plot(find("#logins"), [
    { label: "clients", tone: "arrived", of: (at) => at.logins, fills: true },
    { label: "failed", tone: "refused", of: (at) => at.failedLogins },
    { label: "to the server", tone: "admitted", of: (at) => at.connects },
  ]),
  new Plot(find("#cache"), [
    { label: "misses", tone: "neutral", of: (at) => at.misses },
    { label: "merged", tone: "aside", of: (at) => at.merged, fills: true },
    { label: "hits", tone: "admitted", of: (at) => at.hits, fills: true },
  ]),
];

/** @param {Figures} now @returns {[tone: string, title: string, detail: string]} */
function verdictOn(now) {
  /** @type {(state: string) => string | undefined} */
  const serverThatIs = (state) => [...now.servers].find((server) => server[1] === state)?.[0];
  const [open, silent, recovering] = ["open", "not answering", "half-open"].map(serverThatIs);
  const waiting = `${count(now.waiting)} waiting${now.heldBy ? `, held by ${now.heldBy}` : ""}`;
  const load = `${count(now.clients)} clients on ${count(now.backends)} backends`;
  // After a failover the old primary stays down, and that holds nobody up.
  const isFelt = !serverThatIs("closed") || (now.admitted === 0 && now.waiting > 0) || now.refusal === "breaker_open";
  if (open && isFelt) return ["refused", "Breaker open", `${open} is down or slowed, and gets no transactions.`];
  if (silent && isFelt) return ["waiting", "Server not answering", `${silent}: ${waiting}.`];
  if (recovering) return ["waiting", "Recovering", `${recovering} is getting its load back by degrees: ${waiting}.`];
  if (now.refusal) return ["refused", "Shedding load", `${load}; ${waiting}; refusing for ${now.refusal}.`];
  if (now.waiting > now.backends) return ["waiting", "Holding a herd", `${load}; ${waiting}.`];
  return ["admitted", now.arrived + now.hits > 0 ? "Flowing" : "Idle", `${load}.`];
}

/** @param {string} tone @param {string} title @param {string} detail */
function announce(tone, title, detail) {
  find("#verdict").className = tone;
  // A screen reader speaks each change.
  if (find("#verdict strong").textContent !== title) find("#verdict strong").textContent = title;
  find("#verdict span").textContent = detail;
}

/** @param {Figures[]} history @param {Figures} now */
function showBreakers(history, now) {
  const rows = [...now.servers].sort().map(([server, state]) => {
    const spans = history.flatMap(({ time, servers }, index) => {
      const [then, from] = [servers.get(server), history[index - 1]?.time ?? time - 1];
      return then ? [svg("rect", { class: STATE_TONES[then], x: from - now.time, width: time - from, height: 1 })] : [];
    });
    const strip = svg("svg", { viewBox: `${-WINDOW} 0 ${WINDOW} 1`, preserveAspectRatio: "none" }, ...spans);
    return html("li", {}, html("span", {}, server), html("b", { class: STATE_TONES[state] }, state), strip);
  });
  find("#breakers ul").replaceChildren(...rows);
}

/** @param {Listing} before @param {Listing} now */
function showShapes(before, now) {
  const used = [...now.shapes].map(([key, use]) => {
    // Once the list is full, a newcomer to it may have a long past.
    const earlier = before.shapes.get(key) ?? (now.shapes.size > before.shapes.size ? { runs: 0, seconds: 0 } : use);
    return { ...use, runs: use.runs - earlier.runs, seconds: use.seconds - earlier.seconds };
  });
  const active = used.filter(({ runs }) => runs > 0).sort((a, b) => b.seconds - a.seconds);
  const total = active.reduce((sum, { seconds }) => sum + seconds, 0) || 1;
  const rows = active.slice(0, SHAPES_SHOWN).map(({ shape, database, runs, seconds }) => {
    const [share, rate] = [seconds / total, runs / (now.time - before.time)];
    const cells = [database, count(rate), duration(seconds / runs), `${Math.round(100 * share)}%`, html("progress", { value: share })];
    const text = shape.replace(/ ?\. ?| [,;)]|\( /g, (mark) => mark.trim());
    return html("tr", {}, html("td", { title: text }, text), ...cells.map((cell) => html("td", {}, cell)));
  });
  find("#shapes tbody").replaceChildren(...rows);
}

/** @param {Figures[]} history @param {Figures} now */
function showFigures(history, now) {
  announce(...verdictOn(now));
  for (const name of /** @type {const} */ (["clients", "arrived", "waiting", "refused", "admitted", "backends"])) {
    find(`#${name}`).textContent = count(now[name]);
  }
  for (const plot of plots) plot.draw(history);
  showBreakers(history, now);
}

/** @param {string} path @returns {Promise<Response>} */
async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(`${path} answered ${response.status}`);
  return response;
}

/** @returns {Promise<[Scrape, Listing]>} */
async function poll() {
  const scrape = new Scrape(await (await get("metrics")).text(), performance.now() / 1000);
  /** @type {ShapeUse[]} */
  const shapes = await (await get("status/shapes")).json();
  /** @type {Map<string, ShapeUse>} */
  const byName = new Map();
  // Long shapes are cut short, so several can have one name.
  for (const use of shapes) {
    const key = `${use.database} ${use.shape}`;
    const { runs = 0, seconds = 0 } = byName.get(key) ?? {};
    byName.set(key, { ...use, runs: runs + use.runs, seconds: seconds + use.seconds });
  }
  return [scrape, { time: scrape.time, shapes: byName }];
}

/** @type {Figures[]} */
let history = [];
/** @type {Listing[]} */
let listings = [];
/** @type {Scrape | undefined} */
let before;

for (;;) {
  const polled = await poll().catch((error) => announce("neutral", "No answer", `The pooler cannot be reached: ${error.message}`));
  find("main").classList.toggle("stale", !polled);
  if (polled) {
    const [scrape, listing] = polled;
    if (before) {
      const now = figuresBetween(before, scrape);
      history = [...history.filter(({ time }) => time >= now.time - WINDOW), now];
      showFigures(history, now);
      showShapes(listings[0], listing);
    }
    before = scrape;
    listings = [...listings.filter(({ time }) => time > listing.time - SHAPES_WINDOW), listing];
  }
  await new Promise((wake) => setTimeout(wake, POLL_MS));
}
