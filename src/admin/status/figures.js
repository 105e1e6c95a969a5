// Turns two scrapes of /metrics into the figures for the moment between them.

/** @typedef {{labels: Record<string, string>, value: number}} Series */
/** @typedef {(labels: Record<string, string>) => boolean} Filter */
/** @typedef {ReturnType<typeof figuresBetween>} Figures */

export class Scrape {
  /** @param {string} text @param {number} time In seconds. */
  constructor(text, time) {
    this.time = time;
    /** @type {Map<string, Series[]>} */
    this.byName = new Map();
    for (const [, name, pairs = "", value] of text.matchAll(/^pgsluice_(\w+)(?:\{(.*)\})? (\S+)$/gm)) {
      const labels = [...pairs.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)].map(([, key, label]) => [key, label]);
      if (!this.byName.has(name)) this.byName.set(name, []);
      this.byName.get(name)?.push({ labels: Object.fromEntries(labels), value: Number(value) });
    }
  }

  /** @param {string} name @returns {Series[]} */
  series(name) {
    return this.byName.get(name) ?? [];
  }

  /** @param {string} name @param {Filter} filter @returns {number} */
  sum(name, filter = () => true) {
    return this.series(name).reduce((sum, { labels, value }) => sum + (filter(labels) ? value : 0), 0);
  }
}

/** @type {Filter} */
const holdsLogins = ({ bucket }) => bucket === "admission.logins";
/** @type {Filter} */
const holdsTransactions = (labels) => !holdsLogins(labels) && labels.bucket !== "admission.connects";

/** Shorter waits for a backend are counted, but left out of their histogram. */
const LEAST_TIMED_WAIT = 0.025;

/** @param {Scrape} before @param {Scrape} now */
export function figuresBetween(before, now) {
  /** @type {(name: string, filter?: Filter) => number} A restart takes counters back to zero. */
  const rate = (name, filter) => Math.max(0, now.sum(name, filter) - before.sum(name, filter)) / (now.time - before.time);
  /** @type {(name: string, label: string) => string | undefined} The label's value that grew most. */
  const commonest = (name, label) =>
    [...new Set(now.series(name).map(({ labels }) => labels[label]))]
      .map((value) => ({ value, grew: rate(name, (labels) => labels[label] === value) }))
      .reduce((most, next) => (next.grew > most.grew ? next : most), { value: "", grew: 0 }).value || undefined;

  const untimed = Math.max(0, rate("queued_total") - rate("queue_wait_seconds_count"));
  const waits = [...new Set(now.series("queue_wait_seconds_bucket").map(({ labels }) => labels.le))].map((le) => ({
    bound: Number(le),
    count:
      rate("queue_wait_seconds_bucket", (labels) => labels.le === le) +
      rate("bucket_wait_seconds_bucket", (labels) => labels.le === le && holdsTransactions(labels)) +
      (Number(le) < LEAST_TIMED_WAIT ? 0 : untimed),
  }));
  const [forBackend, forToken] = [now.sum("queue_length"), now.sum("bucket_waiting", holdsTransactions)];
  const forLogin = now.sum("bucket_waiting", holdsLogins);
  const fullestBucket = now.series("bucket_waiting").reduce((a, b) => (b.value > a.value ? b : a), { labels: {}, value: 0 });

  return {
    time: now.time,
    clients: now.sum("clients"),
    arrived: rate("transactions_total"),
    admitted: rate("admitted_total"),
    refused: rate("refused_total"),
    refusal: commonest("refused_total", "reason"),
    waiting: forBackend + forToken + forLogin,
    forBackend,
    forToken,
    forLogin,
    heldBy: fullestBucket.value > forBackend ? fullestBucket.labels.bucket : commonest("queue_held_ticks_total", "rule"),
    medianWait: quantile(0.5, waits),
    longWait: quantile(0.99, waits),
    backends: now.sum("backends"),
    leased: now.sum("backends_leased"),
    limit: now.sum("concurrency_limit"),
    logins: rate("logins_total"),
    failedLogins: rate("login_failures_total"),
    connects: rate("connects_total"),
    hits: rate("cache_hits_total") + rate("cache_stale_hits_total"),
    misses: rate("cache_misses_total"),
    merged: rate("merged_reads_total"),
    servers: new Map(now.series("breaker_state").map(({ labels, value }) => [labels.server, stateOf(now, labels.server, value)])),
  };
}

/** @typedef {"closed" | "not answering" | "half-open" | "open"} ServerState */

/** @param {Scrape} scrape @param {string} server @param {number} breaker @returns {ServerState} */
function stateOf(scrape, server, breaker) {
  if (breaker > 0) return breaker === 1 ? "half-open" : "open";
  return scrape.sum("server_up", (labels) => labels.server === server) ? "closed" : "not answering";
}

/**
 * Interpolates as Prometheus does.
 * @param {number} share
 * @param {{bound: number, count: number}[]} buckets Cumulative and in order. The last has no bound.
 * @returns {number}
 */
function quantile(share, buckets) {
  const rank = share * (buckets.at(-1)?.count ?? 0);
  if (rank === 0) return 0;
  const index = buckets.findIndex(({ count }) => count >= rank);
  const [low, high] = [buckets[index - 1] ?? { bound: 0, count: 0 }, buckets[index]];
  if (index === buckets.length - 1) return low.bound;
  return low.bound + ((high.bound - low.bound) * (rank - low.count)) / (high.count - low.count);
}
