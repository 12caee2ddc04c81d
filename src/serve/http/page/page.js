// Skills write much of what is shown here, so text reaches the page only as text nodes.

const REFRESH_MS = 2000;
const MAX_LISTED = 200;
const MAX_ROWS = 30;
const PLOT = { left: 52, right: 474, top: 8, bottom: 128 };
const BARS = 30;

const $ = (id) => document.getElementById(id);
const chosen = () => decodeURIComponent(location.hash.slice(1));
let skills = [];

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function request(path, options) {
  const token = sessionStorage.getItem("token");
  return fetch(path, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
}

async function get(path) {
  const response = await request(path);
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error.message), { status: response.status });
  return body;
}

const versions = (skill) =>
  skill.stable + (skill.canary ? `, canary ${skill.canary.version} at ${skill.canary.percent}%` : "");
const health = (skill) => html("span", { class: skill.health === "healthy" ? "" : "bad" }, skill.health);
const millis = (time) => (time == null ? "–" : time < 10 ? time.toFixed(1) : time.toFixed(0));
const clock = (time) => new Date(time).toLocaleTimeString([], { hour12: false });
const failed = (call) => call.status !== "success";

function showSkills() {
  const words = $("filter").value.toLowerCase();
  const matching = skills.filter((skill) => `${skill.skill_id} ${skill.description ?? ""}`.toLowerCase().includes(words));
  const items = matching.slice(0, MAX_LISTED).map((skill) => {
    const current = skill.skill_id === chosen() ? { "aria-current": "page" } : {};
    const line = html("small", {}, health(skill), ` · ${versions(skill)}`);
    return html("li", {}, html("a", { href: `#${skill.skill_id}`, ...current }, skill.skill_id, line));
  });
  if (matching.length > MAX_LISTED) items.push(html("li", {}, html("small", {}, `and ${matching.length - MAX_LISTED} more`)));
  if (skills.length === 0) items.push(html("li", {}, html("small", {}, "No skill yet. Publish one, or name a folder to serve.")));
  // An item that is replaced would lose the focus.
  const list = html("ul", { id: "skills" }, ...items);
  if (!list.isEqualNode($("skills"))) $("skills").replaceWith(list);
}

function showFacts(skill, figures) {
  $("title").textContent = skill ? (skill.name ?? skill.skill_id) : "All skills";
  $("description").textContent = [skill?.description, skill?.boundary].filter(Boolean).join("\n");
  const facts = skill
    ? [
        ["Health", health(skill)],
        ["Stable", versions(skill)],
        ["Versions", skill.versions.join(", ")],
        ["p50", `${millis(figures.p50_ms)} ms`],
        ["p95", `${millis(figures.p95_ms)} ms`],
        ["Availability", figures.calls ? `${(figures.availability * 100).toFixed(1)}% of ${figures.calls}` : "–"],
        figures.in_breach && ["SLA", html("span", { class: "bad" }, "in breach")],
        skill.permissions.length > 0 && ["Permissions", skill.permissions.join(", ")],
      ]
    : [
        ["Skills", String(skills.length)],
        ["Unhealthy", String(skills.filter((one) => one.health !== "healthy").length)],
      ];
  $("facts").replaceChildren(...facts.filter(Boolean).map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));
}

/** Draws the axes, and the marks that `marks` makes from the two scales. */
function plot(id, span, highest, label, marks) {
  if (!(highest > 0)) return $(id).replaceChildren(svg("text", { x: PLOT.left, y: 70 }, "No calls yet"));
  const decade = 10 ** Math.floor(Math.log10(highest));
  const top = [2, 4, 6, 10].map((step) => step * decade).find((round) => round >= highest);
  const x = (time) => PLOT.left + ((time - span.start) / span.length) * (PLOT.right - PLOT.left);
  const y = (value) => PLOT.bottom - (value / top) * (PLOT.bottom - PLOT.top);
  const grid = [0, top / 2, top].flatMap((value) => [
    svg("line", { x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) }),
    svg("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, label(+value.toPrecision(3))),
  ]);
  const times = [
    svg("text", { x: PLOT.left, y: PLOT.bottom + 16 }, clock(span.start)),
    svg("text", { x: PLOT.right, y: PLOT.bottom + 16, "text-anchor": "end" }, clock(span.start + span.length)),
  ];
  $(id).replaceChildren(...grid, ...times, ...marks(x, y));
}

function showPlots(calls) {
  const times = calls.map((call) => Date.parse(call.time));
  const start = Math.min(...times);
  const span = { start, length: Math.max(Math.max(...times) - start, 1000) + 1 };
  const ran = calls.filter((call) => call.attempts > 0);
  const unit = (time) => (time >= 1000 ? `${time / 1000} s` : `${time} ms`);
  plot("latency", span, Math.max(...ran.map((call) => call.duration_ms)), unit, (x, y) =>
    ran.map((call) => svg("circle", { cx: x(Date.parse(call.time)), cy: y(call.duration_ms), r: 2.5, class: failed(call) ? "bad" : "good" })),
  );

  const bars = Array.from({ length: BARS }, () => ({ all: 0, failed: 0 }));
  calls.forEach((call, index) => {
    const bar = bars[Math.floor(((times[index] - start) / span.length) * BARS)];
    bar.all += 1;
    bar.failed += failed(call);
  });
  const width = (PLOT.right - PLOT.left) / BARS;
  plot("errors", span, Math.max(...bars.map((bar) => bar.all)), String, (_, y) =>
    bars.flatMap((bar, index) =>
      [["good", bar.all], ["bad", bar.failed]].map(([kind, count]) =>
        svg("rect", { x: PLOT.left + index * width, width: width - 2, y: y(count), height: y(0) - y(count), class: kind }),
      ),
    ),
  );
}

function showCalls(calls) {
  const row = (call) =>
    html(
      "tr",
      { title: call.execution_id },
      html("td", {}, clock(call.time)),
      html("td", {}, [call.skill_id ?? "–", call.version].filter(Boolean).join(" ")),
      html("td", {}, call.user_id ?? call.caller),
      html("td", { class: failed(call) ? "bad" : "" }, (call.code ?? call.status) + (call.fallback ? `, ${call.fallback} fallback` : "")),
      html("td", { class: "number" }, millis(call.duration_ms)),
      html("td", {}, (call.denied ?? []).join(", ")),
    );
  $("calls").replaceChildren(...calls.slice(-MAX_ROWS).reverse().map(row));
}

/** An input to start from: each required field with its example, its default, or a blank. */
function sample(schema) {
  const blanks = { string: "", integer: 0, number: 0, boolean: false, array: [], object: {} };
  const value = (field) => field?.examples?.[0] ?? field?.default ?? field?.enum?.[0] ?? blanks[field?.type] ?? null;
  const required = Array.isArray(schema?.required) ? schema.required : [];
  return schema?.examples?.[0] ?? Object.fromEntries(required.map((name) => [name, value(schema.properties?.[name])]));
}

function showForm(skill) {
  $("try").hidden = !skill;
  if (!skill || $("try").dataset.skill === skill.skill_id) return;
  $("try").dataset.skill = skill.skill_id;
  $("input").value = JSON.stringify(sample(skill.input_schema), null, 2);
  $("confirming").hidden = !skill.confirm;
  $("confirm").checked = false;
  $("result").hidden = true;
}

async function refresh() {
  const id = chosen();
  const part = encodeURIComponent(id);
  try {
    skills = await get("skills");
    $("sign-in").hidden = true;
    document.querySelector("main").hidden = false;
    showSkills();
    const [calls, skill, figures] = await Promise.all(
      id ? [get(`calls?limit=300&skill_id=${part}`), get(`skills/${part}`), get(`metrics/${part}`)] : [get("calls?limit=300")],
    );
    if (id !== chosen()) return;
    showFacts(skill, figures);
    showForm(skill);
    showPlots(calls);
    showCalls(calls);
    $("notice").textContent = "";
  } catch (error) {
    const isStranger = error.status === 401;
    $("notice").textContent = isStranger && !sessionStorage.getItem("token") ? "" : error.message;
    $("sign-in").hidden = !isStranger;
    document.querySelector("main").hidden ||= isStranger;
  }
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim());
  refresh();
});

$("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  const input = $("input").value.trim() || "{}";
  $("result").hidden = false;
  $("result").textContent = "…";
  try {
    JSON.parse(input);
    // As it was typed, and shown as it came, so that each number keeps its digits.
    const head = JSON.stringify({ skill_id: $("try").dataset.skill, context: { confirm: $("confirm").checked } });
    const response = await request("dispatch", { method: "POST", body: `${head.slice(0, -1)},"input_data":${input}}` });
    const exact = (_, value, written) => (typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(written.source) : value);
    $("result").textContent = JSON.stringify(JSON.parse(await response.text(), exact), null, 2);
  } catch (error) {
    $("result").textContent = error.message;
  }
  $("confirm").checked = false;
  refresh();
});

$("filter").addEventListener("input", showSkills);
addEventListener("hashchange", refresh);
setInterval(() => document.hidden || !$("sign-in").hidden || refresh(), REFRESH_MS);
refresh();
