// Everything from the server is added as a text node, never as markup.
const ROLES = ["encoder", "prefill", "decode"];
const LANES = { fetch: 0, prepare: 0, encode: 0, prefill: 1, load: 0, transfer: 1, decode: 2 };
const ROWS = 30, PERIOD_MS = 2000;
const $ = (id) => document.getElementById(id);
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const percent = (share) => `${Math.round(100 * (share || 0))}%`;
const time = (ms) => (ms == null ? "–" : ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);
let key = "", timer;

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function el(name, ...children) {
  const [tag, ...classes] = name.split("."), node = document.createElement(tag);
  node.className = classes.join(" ");
  node.append(...children);
  return node;
}

function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

const row = (name, tag, ...cells) => el(name, ...cells.map((cell) => el(tag, cell)));
const meter = (share, text) =>
  el("span", el("span.meter", styled(el("i"), { width: percent(share) })), text ?? percent(share));

function showBottleneck({ bottleneck }) {
  const url = new URL("..", location).href.replace(/\/$/, "");
  const command = bottleneck?.command && bottleneck.command + (url === "http://127.0.0.1:8000" ? "" : ` --url ${url}`);
  const parts = bottleneck
    ? [el("b", `Bottleneck: ${bottleneck.role}`), `, ${bottleneck.reason}.`, command && el("code", command)]
    : ["No stage is holding requests up."];
  $("bottleneck").className = bottleneck?.role ?? "";
  if (!getSelection().containsNode($("bottleneck"), true)) $("bottleneck").replaceChildren(...parts);
}

function showFlow(status, requests) {
  const total = (field) => sum(requests, (request) => request[field]);
  const stages = (name) => requests.flatMap((request) => request.stages.filter((stage) => stage.name === name && stage.end_ms));
  const edge = (name, what) =>
    el("div.edge", el("div", `${sum(stages(name), (s) => s.count)} ${what}`), el("div", size(sum(stages(name), (s) => s.bytes))));
  const notes = {
    encoder: `${percent(total("media_reused") / (total("media_reused") + total("media_encoded")))} of media reused`,
    prefill: `${percent(total("cached_tokens") / total("prompt_tokens"))} of prompt tokens cached`,
    decode: `${requests.filter((r) => r.route.decode && !r.route.prefill && r.first_token_ms).length} skipped prefill`,
  };
  const [encoder, prefill, decode] = ROLES.map((role) => {
    const ready = status.workers.filter((worker) => worker.role === role && worker.state === "ready");
    const busy = sum(ready, (worker) => worker.busy) / ready.length;
    return el(
      `div.stage.${role}${status.bottleneck?.role === role ? ".slowest" : ""}`,
      el("div", el("b", role), el("small", ` ${ready.length} of ${status.replicas[role] ?? "–"} ready`)),
      meter(busy, `${percent(busy)} busy, ${sum(ready, (worker) => worker.queued).toFixed(1)} queued`),
      el("div.faint", notes[role]),
    );
  });
  $("basis").textContent = `of the last ${requests.length} requests, with ${total("recomputes")} recomputes`;
  $("flow").replaceChildren(encoder, edge("encode", "embeddings"), prefill, edge("transfer", "KV hand-offs"), decode);
}

function showWorkers({ workers, connectors }) {
  const rows = [row("tr", "th", "worker", "role", "state", "devices", "busy", "running", "waiting", "KV cache")];
  const wide = (name, ...children) => Object.assign(el(name, ...children), { colSpan: 8 });
  for (const node of new Set([...workers, ...connectors].map((member) => member.node))) {
    const pool = connectors.find((connector) => connector.node === node);
    const name = el("b", node ? `${pool?.host ?? ""} (${node.slice(0, 8)})` : "not placed");
    const use = pool && `pool: ${size(pool.bytes_used)} of ${size(pool.bytes_total)}, ${pool.leases} leases`;
    rows.push(el("tr.node", wide("td", name, " \u2003", pool ? meter(pool.bytes_used / pool.bytes_total, use) : "")));
    for (const w of ROLES.flatMap((role) => workers.filter((w) => w.node === node && w.role === role))) {
      const cache = w.kv_blocks_total > 0 ? meter(w.kv_blocks_held / w.kv_blocks_total) : "–";
      const cells = [w.id, el("span.tag", w.role), w.state, w.devices.join(" "), meter(w.busy), w.running, w.waiting];
      rows.push(row(`tr.${w.role}`, "td", ...cells, cache));
      if (w.error) rows.push(el("tr", wide("td.error", w.error)));
    }
  }
  $("workers").replaceChildren(...rows);
}

function showLatency(latency) {
  const names = { first_token_ms: "first token", token_gap_ms: "per token", total_ms: "in all" };
  const points = ["p50", "p90", "p99"];
  const rows = Object.entries(names).map(([field, name]) =>
    row("tr", "td", name, ...points.map((point) => time(latency[field]?.[point]))));
  $("latency").replaceChildren(row("tr", "th", "", ...points), ...rows);
}

function waterfall(request, now, open) {
  const proxy = (name, start_ms, end_ms) => ({ name, worker: "proxy", start_ms, end_ms });
  const fetched = request.fetch_ms ? [proxy("fetch", ...request.fetch_ms)] : [];
  const stages = [...fetched, proxy("prepare", fetched[0]?.end_ms ?? 0, request.prepared_ms), ...request.stages];
  const end = request.end_ms ?? Math.max(request.prepared_ms, 1000 * (now - request.arrived_at)), at = (ms) => `${(100 * ms) / end}%`;
  const bars = stages.map((stage) => {
    const length = (stage.end_ms ?? end) - stage.start_ms;
    const bar = styled(el(`i.${stage.name}`), { left: at(stage.start_ms), width: at(length), top: `${6 * LANES[stage.name]}px` });
    return Object.assign(bar, { title: `${stage.name} on ${stage.worker}: ${time(length)}` });
  });
  if (request.first_token_ms) bars.push(styled(el("b"), { left: at(request.first_token_ms) }));
  const outcome = request.error ? el("span.error", "failed") : el("span", time(end) + (request.end_ms ? "" : "…"));
  const lines = stages.map((s) =>
    row(`tr.${s.name}`, "td", el("span.tag", s.name), s.worker, time(s.start_ms), time(s.end_ms), s.bytes ? size(s.bytes) : ""));
  const facts = `${request.id}: ${request.prompt_tokens} prompt tokens, ${request.cached_tokens} of them cached, and ` +
    `${request.output_tokens} generated. Route: ${request.reason}. ${request.error ?? ""}`;
  const details = el(
    "details",
    el("summary", el("span.faint", request.id), el("div.waterfall", ...bars), outcome),
    el("div", facts, el("table", row("tr", "th", "stage", "worker", "from", "to", "moved"), ...lines)),
  );
  details.dataset.request = request.arrived_at;
  details.open = open.has(details.dataset.request);
  return details;
}

function showRequests(requests, now) {
  const open = new Set([...document.querySelectorAll("details[open]")].map((details) => details.dataset.request));
  const shown = requests.filter((request, n) => n < ROWS || open.has(String(request.arrived_at)));
  $("requests").replaceChildren(...(shown.length ? shown.map((r) => waterfall(r, now, open)) : [el("span.faint", "None yet.")]));
}

async function get(path) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(10_000) });
  $("login").hidden = response.status !== 401;
  if (!response.ok) throw new Error(response.status === 401 ? "the key is missing or wrong" : `HTTP ${response.status}`);
  return response.json();
}

async function refresh() {
  try {
    if (document.hidden) return;
    const [status, { requests, latency, now }] = await Promise.all([get("status"), get("requests")]);
    showBottleneck(status);
    showFlow(status, requests);
    showWorkers(status);
    showLatency(latency);
    showRequests(requests, now);
    document.querySelector("main").hidden = false;
    Object.assign($("connection"), { className: "", textContent: `updated ${new Date().toLocaleTimeString()}` });
  } catch (error) {
    Object.assign($("connection"), { className: "lost", textContent: `not updated: ${error.message}` });
  } finally {
    clearTimeout(timer);
    timer = setTimeout(refresh, PERIOD_MS);
  }
}

$("legend").append(...Object.keys(LANES).map((name) => el(`span.tag.${name}`, name)), " \u2003| first token");
$("login").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  refresh();
};
refresh();
