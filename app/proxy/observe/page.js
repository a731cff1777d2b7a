// Everything from the server is added as a text node, never as markup.
const ROLES = ["encoder", "prefill", "decode"];
const OUTCOMES = ["running", "answered", "resumed", "abandoned", "refused", "failed"];
const LANES = { fetch: 0, prepare: 0, encode: 0, prefill: 1, read: 0, load: 0, transfer: 1, decode: 2 };
const TIERS = { device: "device", pool: "pool", remote: "another node", disk: "disk", computed: "computed" };
const ROWS = 30, REFUSED_ROWS = 10, PERIOD_MS = 2000, STATUS_WAIT_S = 5, REQUESTS_WAIT_S = 8;
const LISTED = 200, TURNED_AWAY_LISTED = 50; // the most requests, and the most refused ones, that the server lists
const MOSTLY_WITHIN = 0.9; // the lowest SLO attainment that is shown as healthy, as in `epd status`
const BASE = location.origin + location.pathname.replace(/\/?$/, "/"); // the page is also served at /epd, with no slash
const $ = (id) => document.getElementById(id);
const main = document.querySelector("main");
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const percent = (share) => `${Math.round(100 * (share || 0))}%`;
const time = (ms) => (ms == null ? "–" : ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);
const duration = (s) => (s < 60 ? `${Math.floor(s)} s` : `${Math.floor(s / 60)} min ${Math.floor(s % 60)} s`);
const today = (date) => date.toDateString() === new Date().toDateString();
const clock = (date) => (today(date) ? date.toLocaleTimeString() : date.toLocaleString());
const keyOf = (request) => String(request.arrived_at); // an id may be used twice, or change as the request starts

let key = "", limited = false; // whether another key would show more requests
let service = null, heardAt = null; // the last answer of /epd/status, and when it came
let recent = null; // the last answer of /epd/requests, or null if it gave none
let found = null; // the search's last answer, with its `query`; without a search, the requests of `recent`
let rows = []; // the requests on the screen

// Drawing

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

const keyed = (node, name) => (node.setAttribute("data-key", name), node);

// Makes the children of `parent` look like `wanted`, and touches only what differs. So focus, a selection, a scroll
// position and a click that is under way all survive a refresh.
function patch(parent, wanted) {
  const name = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const spare = [...parent.childNodes];
  const kept = wanted.map((node) => {
    const place = spare.findIndex((old) => name(old) === name(node));
    return place < 0 ? node : update(spare.splice(place, 1)[0], node);
  });
  for (const node of spare) node.remove();
  kept.forEach((node, n) => parent.childNodes[n] === node || parent.insertBefore(node, parent.childNodes[n] ?? null));
}

function update(old, node) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === node.getAttribute(name)) continue; // the user opens and closes
    if (node.hasAttribute(name)) old.setAttribute(name, node.getAttribute(name));
    else old.removeAttribute(name);
  }
  patch(old, [...node.childNodes]);
  return old;
}

const show = (id, ...children) => patch($(id), [...el("div", ...children.filter(Boolean)).childNodes]);

function showOrHide(id, ...children) {
  show(id, ...children);
  $(id).hidden = !$(id).hasChildNodes();
}

// The service

const isLost = (worker) => worker.state === "failed" || worker.state === "unreachable";
const isWell = ({ state, serving, workers }) => state === "ready" && serving && !workers.some(isLost);

function showState() {
  const { state, serving, error, update, vllm, workers } = service;
  const lost = workers.filter(isLost).map((worker) => `${worker.id} (${worker.state})`);
  const step = update?.step ? `: ${update.step}` : "";
  const down = state === "failed" || (!serving && state !== "starting");
  $("state").className = down ? "down" : isWell(service) && !error ? "well" : "";
  show(
    "state",
    el("div", el("b", state[0].toUpperCase() + state.slice(1)), serving ? " and serving requests." : " and not serving requests."),
    error && keyed(el("div.message.error", error), "error"),
    lost.length && keyed(el("div.error", `Out of service: ${lost.join(", ")}.`), "lost"),
    !vllm.tested && keyed(el("div.warning", `vLLM ${vllm.version} is untested. Check its answers with epd verify.`), "vllm"),
    update?.state === "running" && keyed(el("div", `An update is running${step}`), "update"),
    update?.state === "failed" && !error?.includes(update.error) &&
      keyed(el("div.message.error", `The last update failed: ${update.error ?? "see the events"}`), "update"),
  );
  document.title = `ray-epd: ${state}`;
}

function showBottleneck() {
  const { bottleneck } = service, url = new URL("..", BASE).href.replace(/\/$/, "");
  const command = bottleneck?.command && bottleneck.command + (url === "http://127.0.0.1:8000" ? "" : ` --url ${url}`);
  const { share_within, why_missed } = service.targets;
  const otherwise = (share_within ?? 1) >= MOSTLY_WITHIN
    ? "No stage is holding requests up."
    : `Many recent requests missed their targets, though no stage is saturated now${why_missed ? `: ${why_missed}` : ""}.`;
  const parts = bottleneck
    ? [el("b", `Bottleneck: ${bottleneck.role}`), `, ${bottleneck.reason}. `, command && el("code", command)]
    : [isWell(service) && otherwise];
  $("bottleneck").className = bottleneck?.role ?? "";
  showOrHide("bottleneck", ...parts);
}

// Whether routing chose to skip the prefill workers. A retry on a single worker does not count, and neither does a
// request that a prefill worker answered by itself.
function skippedPrefill({ route, attempts, first_token_ms }) {
  const role = service.workers.find((worker) => worker.id === route.decode)?.role;
  return first_token_ms && !route.prefill && attempts === 1 && role !== "prefill";
}

function showFlow() {
  const requests = recent?.requests.filter((request) => request.attempts) ?? [];
  const total = (field, among = requests) => sum(among, (request) => request[field]);
  // Cache hits are known only after the first token.
  const begun = requests.filter((request) => request.first_token_ms != null);
  const shareOf = (part, whole, what) => (whole ? `${percent(part / whole)} of ${what}` : "");
  const stages = (name) => requests.flatMap((request) => request.stages.filter((stage) => stage.name === name && stage.end_ms));
  const moved = (name, what) => [`${sum(stages(name), (s) => s.count)} ${what}`, size(sum(stages(name), (s) => s.bytes))];
  const edge = (name, what) => el("div.edge", ...(recent ? moved(name, what) : [what]).map((text) => el("div", text)));
  const notes = {
    encoder: shareOf(total("media_reused"), total("media_reused") + total("media_encoded"), "media reused"),
    prefill: shareOf(total("cached_tokens", begun), total("prompt_tokens", begun), "prompt tokens cached"),
    decode: begun.length ? `${begun.filter(skippedPrefill).length} skipped prefill` : "",
  };
  const [encoder, prefill, decode] = ROLES.map((role) => {
    const ready = service.workers.filter((worker) => worker.role === role && worker.state === "ready");
    const busy = sum(ready, (worker) => worker.busy) / ready.length, wanted = service.wanted_workers[role];
    return el(
      `div.stage.${role}${service.bottleneck?.role === role ? ".slowest" : ""}`,
      el("div", el("b", role), el(ready.length < wanted ? "small.error" : "small", ` ${ready.length} of ${wanted ?? "–"} ready`)),
      meter(busy, ready.length ? `${percent(busy)} busy, ${sum(ready, (worker) => worker.queued).toFixed(1)} queued` : "–"),
      el("div.faint", recent ? notes[role] : ""),
    );
  });
  show("basis", recent && `of the last ${requests.length} requests${recent.own_only ? " of this key" : ""}, with ${total("recomputes")} recomputes`);
  show("flow", encoder, edge("encode", "embeddings"), prefill, edge("transfer", "KV hand-offs"), decode);
}

function showTargets() {
  const { targets } = service;
  const { configured, in_effect, requests, share_within, partial } = targets;
  const figure = (head, note) => el("div", el("div", ...head), el("div.faint", note));
  const target = (name, field, derived) => `${name} ${time(in_effect[field])}${configured[field] == null ? derived : ""}`;
  const share = share_within === 1 ? 1 : Math.min(share_within, 0.99); // never round up to 100%
  const figures = [
    requests
      ? figure([el("b", percent(share)), " within targets"], `of the last ${requests} requests${partial ? " of one proxy replica" : ""}`)
      : figure(["No request has been judged yet."], ""),
    figure([el("b", time(targets.first_token_ms)), " median TTFT"], `predicted ${time(targets.predicted_first_token_ms)}`),
    el(
      "div",
      el("div", target("TTFT target:", "first_token_ms", " (derived; more for large requests)")),
      el("div", target("ITL target:", "token_gap_ms", " (derived)")),
    ),
  ];
  showOrHide("targets", el("h2", "Targets"), el("div.figures", ...figures));
}

function showHistory() {
  const points = service.history;
  if (!points.length) return showOrHide("history");
  const most = Math.max(1, ...points.map(({ workers }) => sum(ROLES, (role) => workers[role])));
  const bar = (name, share) => styled(el(`i.${name}`), { height: `${100 * share}%` });
  const chart = (label, bars) => {
    const columns = points.map((point) => {
      const { time: at, workers, judged, within } = point;
      const counts = ROLES.map((role) => `${workers[role]} ${role}`).join(", ");
      const title = `${clock(new Date(1000 * at))}: ${counts}; ${within} of ${judged} within targets`;
      return keyed(Object.assign(el("span", ...bars(point)), { title }), at);
    });
    return el("div", el("div.faint", ...label), el("div.chart", ...columns));
  };
  const judged = sum(points, (point) => point.judged), kept = sum(points, (point) => point.within);
  const legend = ROLES.flatMap((role) => [" \u2003", el(`span.tag.${role}`, role)]);
  const workers = chart([`Ready workers, up to ${most}`, ...legend], (p) => ROLES.map((r) => bar(r, p.workers[r] / most)));
  const verdicts = chart([`${kept} of ${judged} requests within targets`], ({ judged, within }) =>
    judged ? [bar("kept", within / judged), bar("lost", 1 - within / judged)] : []);
  showOrHide("history", el("h2", "The last hour"), el("div.figures", workers, verdicts));
}

function showWorkers() {
  const { workers, connectors } = service;
  const lines = [row("tr", "th", "worker", "role", "state", "devices", "busy", "running", "waiting", "KV cache")];
  const wide = (name, ...children) => el(name, Object.assign(el("td", ...children), { colSpan: 8 }));
  for (const node of new Set([...workers, ...connectors].map((member) => member.node))) {
    const pool = connectors.find((connector) => connector.node === node);
    const name = el("b", node ? `${pool?.host ?? ""} (${node.slice(0, 8)})` : "not placed");
    const use = pool?.state === "unreachable" ? el("span.error", "pool: unreachable") : pool &&
      meter(pool.bytes_used / pool.bytes_total, `pool: ${size(pool.bytes_used)} of ${size(pool.bytes_total)}, ${pool.leases} leases`);
    const disk = pool?.disk, kept = disk && `disk: ${size(disk.bytes_used)} of ${size(disk.bytes_total)}, ${disk.state}`;
    lines.push(keyed(wide("tr.node", name, " \u2003", use ?? "", ...(disk ? [" \u2003", meter(disk.bytes_used / disk.bytes_total, kept)] : [])), node));
    if (disk?.error) lines.push(keyed(wide("tr", el("div.message.error", disk.error)), `${node} disk`));
    for (const w of ROLES.flatMap((role) => workers.filter((w) => w.node === node && w.role === role))) {
      const cache = w.kv_blocks_total > 0 ? meter(w.kv_blocks_held / w.kv_blocks_total) : "–";
      const state = el(`span.${w.state}`, w.state, w.outdated ? el("span.warning", ", outdated") : "");
      const load = w.state === "unreachable" ? ["–", "–", "–"] : [meter(w.busy), w.running, w.waiting];
      const cells = [w.id, el("span.tag", w.role), state, w.devices.join(" "), ...load];
      lines.push(keyed(row(`tr.${w.role}`, "td", ...cells, cache), w.id));
      const step = w.step && `${w.step}, for ${duration(w.step_seconds)}`;
      if (step) lines.push(keyed(wide("tr", el("div.message.faint", step)), `${w.id} step`));
      if (w.error) lines.push(keyed(wide("tr", el("div.message.error", w.error)), `${w.id} error`));
    }
  }
  show("workers", ...lines);
}

function showTiers() {
  const tiers = Object.entries(service.prompt_from), all = sum(tiers, ([, { tokens }]) => tokens);
  const rows = tiers.map(([tier, { tokens, bytes }]) => row("tr", "td", TIERS[tier], meter(tokens / all), size(bytes)));
  show("tiers", row("tr", "th", "", "tokens", "KV"), ...rows);
}

function showTenants() {
  const { tenants = [] } = service, number = (count) => count.toLocaleString();
  if (!tenants.length) return showOrHide("tenants");
  const counts = ["requests", "throttled", "prompt_tokens", "cached_tokens", "output_tokens", "media_items"];
  const rows = tenants.map((tenant) => {
    const { name, weight, tokens_per_minute: quota, tokens_left: left, share_within: share } = tenant;
    const used = counts.map((count) => number(tenant[count]));
    const ofQuota = quota ? meter(left / quota, `${number(left)} of ${number(quota)}`) : "–";
    return row("tr", "td", name, String(weight), ofQuota, ...used, share == null ? "–" : meter(share));
  });
  const head = row("tr", "th", "", "weight", "quota left", ...counts.map((count) => count.replace("_", " ")), "within targets");
  const title = el("h2", "Tenants ", el("small", `over the last ${tenants[0].seconds / 60} minutes`));
  showOrHide("tenants", title, el("div.scrolls", el("table", head, ...rows)));
}

function showEvents() {
  const lines = service.events.map(({ id, time, kind, message, worker, failure }) => {
    const text = worker && !message.includes(worker) ? `${worker}: ${message}` : message;
    const parts = [el("span.faint", clock(new Date(1000 * time))), el("span", kind), el("span.message", text)];
    return keyed(el(failure ? "div.event.error" : "div.event", ...parts), id);
  });
  show("events", ...lines.reverse(), !lines.length && el("span.faint", "None yet."));
}

function showLatency(latency) {
  const names = { first_token_ms: "TTFT", token_gap_ms: "TPOT", total_ms: "in all" };
  const points = ["p50", "p90", "p99"];
  const rows = Object.entries(names).map(([field, name]) =>
    row("tr", "td", name, ...points.map((point) => time(latency?.[field]?.[point]))));
  show("latency", row("tr", "th", "", ...points), ...rows);
}

// Requests

function stagesOf(request) {
  const proxy = (name, start_ms, end_ms) => ({ name, worker: "proxy", start_ms, end_ms });
  const fetched = request.fetch_ms ? [proxy("fetch", ...request.fetch_ms)] : [];
  const prepared = request.prepared_ms == null ? [] : [proxy("prepare", fetched[0]?.end_ms ?? 0, request.prepared_ms)];
  return [...fetched, ...prepared, ...request.stages];
}

// Describes a request's measured TTFT and longest ITL against its SLO, and gives the predicted TTFT.
function timing({ first_token_ms, predicted_first_token_ms, longest_gap_ms, targets, within_targets, priority }) {
  if (priority > 0) return `With priority ${priority} it only fills idle time, so no targets apply.`;
  if (!targets) return "";
  const against = (ms, target) => `${ms > target ? "over its target of" : "target"} ${time(target)}`;
  const first = first_token_ms == null ? "No first token" : `First token after ${time(first_token_ms)}`;
  return [
    within_targets != null && (within_targets ? "It kept its targets." : "It missed its targets."),
    `${first} (${against(first_token_ms, targets.first_token_ms)}), predicted ${time(predicted_first_token_ms)}.`,
    longest_gap_ms != null && `Longest ITL ${time(longest_gap_ms)} (${against(longest_gap_ms, targets.token_gap_ms)}).`,
  ].filter(Boolean).join(" ");
}

// How long a stage has waited by `now`. An entry that sums up several stages gives their mean.
const waitOf = (stage, now) => (stage.waiting ? Math.max(0, now - stage.start_ms) : (stage.queued_ms ?? 0) / (stage.count ?? 1));

// Draws a stage's bar. All waiting comes first, in one piece, though the job may have waited twice: for admission to
// the engine, and inside it.
function bar(stage, now, at) {
  const length = (stage.end_ms ?? now) - stage.start_ms, wait = Math.min(length, waitOf(stage, now));
  const node = el(`i.${stage.name}`);
  if (wait > 0) node.append(styled(el("span.waiting"), { width: `${(100 * wait) / length}%` }));
  if (!stage.waiting) node.append(el("span.work"));
  node.title = `${stage.name} on ${stage.worker}: ${time(length)}${wait > 0 ? `, of which ${time(wait)} waiting` : ""}`;
  return styled(node, { left: at(stage.start_ms), width: at(length), top: `${6 * LANES[stage.name]}px` });
}

function stageRow(stage, now) {
  const { name, worker, start_ms, end_ms, bytes, waiting, count } = stage, wait = waitOf(stage, now);
  const waited = wait > 0 ? `${count > 1 && !waiting ? "~" : ""}${time(wait)}` : "";
  const cells = [worker, time(start_ms), waiting ? "waiting" : time(end_ms), waited, bytes ? size(bytes) : ""];
  return row(`tr.${name}`, "td", el("span.tag", name), ...cells);
}

function facts(request) {
  const { prompt_tokens, cached_tokens, output_tokens, failed_on, status, outcome, error, reason } = request;
  const cached = request.first_token_ms == null ? "" : `${cached_tokens} of them cached, `;
  const sources = Object.entries(request.prompt_from ?? {}).filter(([, { tokens }]) => tokens);
  return [
    `Arrived at ${clock(new Date(1000 * request.arrived_at))}${status ? `, and got HTTP ${status}` : ""}.`,
    request.sequences && `${prompt_tokens} prompt tokens, ${cached}and ${output_tokens} generated.`,
    cached_tokens && `Its prompt came from: ${sources.map(([tier, { tokens }]) => `${TIERS[tier]} ${tokens}`).join(", ")}.`,
    request.held_ms && `Its session was held back for ${time(request.held_ms)}, for lack of memory.`,
    reason && `Route: ${reason}.`,
    failed_on.length && `It was cut off on ${failed_on.join(" and ")}${outcome === "resumed" ? ", and resumed" : ""}.`,
    outcome === "abandoned" && "Its client left before the end of the answer.",
    outcome === "unknown" && "It was running when it was last listed.",
    error,
  ].filter(Boolean).join(" ");
}

function waterfall(request) {
  const stages = stagesOf(request), { outcome } = request;
  const end = request.end_ms ?? Math.max(request.prepared_ms, 1000 * (request.seen_at - request.arrived_at));
  const predicted = request.predicted_first_token_ms; // the predicted TTFT may be later than the request's end
  const at = (ms) => `${(100 * ms) / Math.max(end, predicted ?? 0)}%`;
  const mark = (name, ms, what) => Object.assign(styled(el(name), { left: at(ms) }), { title: `${what}: ${time(ms)}` });
  const bars = stages.map((stage) => bar(stage, end, at));
  if (request.first_token_ms) bars.push(mark("b", request.first_token_ms, "first token"));
  if (predicted) bars.push(mark("span.predicted", predicted, "predicted first token"));
  const open = request.stages.filter((stage) => stage.end_ms == null), waits = open.length && open.every((stage) => stage.waiting);
  const word = outcome !== "running" ? outcome : request.failed_on.length ? "resuming" : waits ? "queued" : outcome;
  const figure = outcome === "refused" && request.status >= 400 ? `HTTP ${request.status}` : time(end);
  const label = el(`span.${word === "resuming" ? "resumed" : word}`, word === "answered" ? figure : `${word}, ${figure}`);
  if (request.within_targets === false) label.append(" ", el("span.missed", "✕ missed"));
  const lines = stages.map((stage) => stageRow(stage, end));
  const table = lines.length ? el("table", row("tr", "th", "stage", "worker", "from", "to", "waited", "moved"), ...lines) : "";
  const summary = el("summary", el("span.faint", request.id), el("div.waterfall", ...bars), label);
  const body = el("div", el("p", `${request.id}: ${facts(request)}`), el("p", timing(request)), table);
  return keyed(el("details", summary, body), keyOf(request));
}

const openKeys = () => [...$("requests").querySelectorAll("[open]")].map((details) => details.dataset.key);

function isListInUse() {
  const list = $("requests"), selection = getSelection();
  const pointed = list.matches(matchMedia("(hover: hover)").matches ? ":hover" : ":active");
  const selected = !selection.isCollapsed && selection.containsNode(list, true);
  return rows.length > 0 && Boolean(pointed || selected || list.querySelector("[open], :focus-visible"));
}

// Without a search, refusals get only some of the rows, so that a flood of them does not hide everything else.
function newest() {
  if (found.query) return found.requests;
  let refused = 0;
  return found.requests.filter((request) => request.outcome !== "refused" || ++refused <= REFUSED_ROWS).slice(0, ROWS);
}

function describeList() {
  const { query, requests } = found, count = (outcome) => requests.filter((r) => r.outcome === outcome).length;
  if (query) return requests.length < LISTED ? `${requests.length || "None"} found` : `The newest ${LISTED} that match`;
  const capped = requests.filter((r) => r.outcome === "refused" || !r.sequences).length >= TURNED_AWAY_LISTED;
  const figure = (name) => `${count(name)}${capped && name === "refused" ? "+" : ""} ${name}`;
  return [`${requests.length} recent`, ...OUTCOMES.filter((name) => name !== "answered" && count(name)).map(figure)].join(", ");
}

// Draws the list of requests. While the user interacts with it, rows are updated in place, and none is added or
// removed.
function showRequests(afresh = false) {
  const known = new Map([...found.followed, ...found.requests].map((request) => [keyOf(request), request]));
  const current = (old) => known.get(keyOf(old)) ?? (old.outcome === "running" ? { ...old, outcome: "unknown" } : old);
  rows = afresh || !isListInUse() ? newest() : rows.map(current);
  const shown = new Set(rows.map(keyOf)), waiting = newest().filter((request) => !shown.has(keyOf(request)));
  show("listed", describeList());
  showOrHide("resume", waiting.length && "Paused: show newer");
  show("requests", ...rows.map(waterfall));
}

// Asking the server

async function get(path, seconds) {
  const utf8 = String.fromCharCode(...new TextEncoder().encode(key)); // a header takes only bytes
  const headers = key ? { Authorization: `Bearer ${utf8}` } : {};
  const options = { headers, cache: "no-store", signal: AbortSignal.timeout(1000 * seconds) };
  const response = await fetch(new URL(path, BASE), options).catch((error) => {
    throw error instanceof TypeError ? new Error("it cannot be reached") : error;
  });
  if (!response.ok) throw Object.assign(new Error(`HTTP ${response.status}`), { status: response.status });
  return response.json();
}

const why = (error) => (error.name === "TimeoutError" ? "it took too long" : error.message);

async function getRequests(query = "") {
  const answer = await get(query ? `requests?${query}` : "requests", REQUESTS_WAIT_S);
  return { ...answer, requests: answer.requests.map((request) => ({ ...request, seen_at: answer.now })) };
}

async function loadRequests() {
  const fields = [["q", $("text").value.trim()], ["outcome", $("outcome").value]];
  const query = String(new URLSearchParams(fields.filter(([, value]) => value)));
  const [latest, matches] = await Promise.all([getRequests(), query && getRequests(query)]);
  const { requests, partial } = matches || latest, listed = new Set(requests.map(keyOf)), open = openKeys();
  // An opened request is followed to its end, also once newer ones have pushed it off the server's list.
  const unfinished = rows.filter(({ outcome }) => outcome === "running" || outcome === "unknown");
  const missing = unfinished.filter((request) => open.includes(keyOf(request)) && !listed.has(keyOf(request)));
  const answers = await Promise.all(missing.map(({ id }) => getRequests(new URLSearchParams({ q: id }))));
  return [latest, { query, requests, partial, followed: answers.flatMap((answer) => answer.requests) }];
}

function gotRequests([latest, matches]) {
  const searched = matches.query !== found?.query;
  [recent, found, limited] = [latest, matches, Boolean(latest.own_only)];
  if (limited) askForKey("This key shows only its own requests. Enter the admin key (EPD_ADMIN_KEY) to see everyone's.");
  showOrHide("unlisted", found.partial && "The fleet does not answer, so these are one proxy replica's requests only.");
  Object.assign($("listing"), { hidden: false, className: "" });
  showLatency(recent.latency);
  showRequests(searched);
  if (service) showFlow();
}

function gotNoRequests(error) {
  const forbidden = error.status === 403;
  recent = null;
  limited ||= forbidden;
  Object.assign($("listing"), { hidden: forbidden || !found, className: "stale" });
  showOrHide("unlisted", forbidden ? "Requests and their latency need the admin key or an API key." : `Requests are not updated: ${why(error)}.`);
  if (forbidden) askForKey(`${key ? "This key does not open the requests. " : ""}Enter the admin key or an API key to see requests too.`);
  showLatency(null);
  if (service) showFlow();
}

function askForKey(text, alarming = false) {
  $("login").hidden = false;
  show("refusal", el(alarming ? "span.error" : "span", text));
}

function gotStatus(status) {
  [service, heardAt] = [status, new Date()];
  for (const draw of [showState, showBottleneck, showTargets, showHistory, showFlow, showWorkers, showTiers, showTenants, showEvents]) draw();
  $("login").hidden = !limited;
  Object.assign(main, { hidden: false, className: "" });
  $("silence").hidden = true;
  show("connection", `updated ${clock(heardAt)}`);
}

function gotNoStatus(error) {
  const locked = error.status === 401;
  if (locked) {
    main.hidden = $("silence").hidden = true;
    askForKey(key ? "That key was not accepted." : "This server needs a key.", Boolean(key));
  } else {
    showStale(`No answer from the server: ${why(error)}.`);
  }
  show("connection", "not updated");
  document.title = locked ? "ray-epd" : "ray-epd: no answer";
}

// Marks the page as stale. The last status stays visible for reference, but the verdicts are removed.
function showStale(text) {
  showOrHide("silence", text, !main.hidden && ` What is shown below is from ${clock(heardAt)}.`);
  main.className = "stale";
  $("state").className = "";
  show("state", el("div", el("b", "Unknown"), service ? `; it was last ${service.state}.` : ""));
  showOrHide("bottleneck");
}

// Calls `load` again and again, and returns a function that does so at once. Only the latest call's answer counts.
function poll(load, onAnswer, onError) {
  let timer, calls = 0;
  async function again() {
    const call = ++calls;
    clearTimeout(timer);
    try {
      if (document.hidden) return;
      const answer = await load();
      if (call === calls) onAnswer(answer);
    } catch (error) {
      if (call === calls) onError(error);
    } finally {
      if (call === calls) timer = setTimeout(again, PERIOD_MS);
    }
  }
  return again;
}

// Two polls, so that the state of the service never waits for the list of requests.
const refreshStatus = poll(() => get("status", STATUS_WAIT_S), gotStatus, gotNoStatus);
const refreshRequests = poll(loadRequests, gotRequests, gotNoRequests);
const refresh = () => Promise.all([refreshStatus(), refreshRequests()]);
let typing;

$("legend").append(
  ...Object.keys(LANES).map((name) => el(`span.tag.${name}`, name)),
  el("span", el("span.waiting"), "waiting"),
  el("span", "| first token"),
  el("span", el("span.predicted"), "predicted"),
);
$("outcome").append(...OUTCOMES.map((name) => el("option", name)));
$("login").onsubmit = (event) => {
  event.preventDefault();
  [key, limited, found] = [$("key").value.trim(), false, null]; // hides rows that only the previous key could see
  askForKey("Checking the key…");
  refresh();
};
$("search").oninput = $("search").onsubmit = (event) => {
  event.preventDefault();
  clearTimeout(typing);
  typing = setTimeout(refreshRequests, 250);
};
$("resume").onclick = () => {
  for (const details of $("requests").children) details.open = false;
  showRequests(true);
};
document.onvisibilitychange = () => {
  if (document.hidden) return;
  if (!main.hidden && new Date() - heardAt > 1000 * STATUS_WAIT_S) showStale("This tab was in the background.");
  refresh();
};
refresh();
