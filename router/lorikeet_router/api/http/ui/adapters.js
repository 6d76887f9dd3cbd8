// The list of adapters: which the server lists, where their weights are, and which are picked.

import { arrange, byId, fromTemplate, say } from "./dom.js";
import { getJson, onBase } from "./server.js";
import { intact, optional } from "./storage.js";

const MOST_ROWS = 40; // a server can list thousands
const SETTLE_MS = 200; // between the last keystroke and a search on the server
const PICKED_AT_FIRST = 3;
const HUES = ["0", "1", "2", "3", "4", "5"]; // as in style.css
const TIERS = { device: "resident", host: "in host memory", disk: "on disk" };
const byName = new Intl.Collator("en", { numeric: true }).compare;

export class AdapterList {
  #picked = new Map(); // id to hue, in the order in which they were picked
  #listed = new Map(); // id to its entry in GET /adapters, or to null if the server hasn't loaded it
  #typed = new Set(); // ids that the server didn't list when they were picked
  #found = new Set(); // ids beyond the end of a truncated listing, which searches have found
  #isTruncated = false;
  #rows = new Map();
  #active = 0; // the row that Enter picks while searching
  #isUntouched;
  #onChange;

  /** `saved` is what `toJSON` returned. */
  constructor(saved, onChange) {
    this.#onChange = onChange;
    this.#isUntouched = saved === undefined;
    for (const { id, hue, isTyped } of intact(saved, { id: "string", hue: optional("string") })) {
      if (hue) this.#picked.set(id, hue);
      if (isTyped) this.#typed.add(id);
    }
    const search = byId("adapter-name");
    let timer;
    search.addEventListener("input", () => {
      this.#activate(0);
      clearTimeout(timer);
      timer = setTimeout(() => this.#searchServer(), SETTLE_MS);
    });
    search.addEventListener("keydown", (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!step || event.isComposing) return;
      event.preventDefault();
      this.#activate(Math.max(0, Math.min(this.#active + step, this.#rows.size - 1)));
    });
    byId("naming").addEventListener("submit", async (event) => {
      event.preventDefault();
      const query = search.value;
      if (this.#isTruncated && this.#active === 0) await this.#searchServer();
      if (!query.trim() || search.value !== query) return;
      const id = [...this.#rows.keys()][this.#active];
      search.value = "";
      this.#pick(id, true);
      this.#rows.get(id).scrollIntoView({ block: "nearest" });
    });
    this.#render();
  }

  toJSON() {
    if (this.#isUntouched) return undefined;
    const ids = new Set([...this.#picked.keys(), ...this.#typed]);
    return [...ids].map((id) => ({ id, hue: this.#picked.get(id), isTyped: this.#typed.has(id) }));
  }

  get picked() {
    return [...this.#picked].map(([id, hue]) => ({ id, hue, rank: this.#listed.get(id)?.rank }));
  }

  /** Takes the replies of GET /adapters and GET /v1/models. */
  update({ adapters, adapter_memory: budget }, { data: models, truncated }) {
    const before = JSON.stringify(this.picked);
    const loaded = adapters.filter((entry) => !entry.blend);
    loaded.sort((a, b) => b.last_used - a.last_used);
    this.#listed = new Map(loaded.map((entry) => [entry.id, entry]));
    this.#isTruncated = truncated;
    if (!truncated) this.#found.clear();
    this.#list([...adapterIds(models), ...this.#found]);
    showPool(adapters, budget);
    if (this.#isUntouched) {
      // Only loaded adapters are picked, so that the first question fetches nothing that nobody chose.
      this.#isUntouched = false;
      const writers = loaded.filter((entry) => !isClassifier(entry)).map(({ id }) => id);
      for (const id of writers.slice(0, PICKED_AT_FIRST).sort(byName)) this.#picked.set(id, this.#freeHue());
    }
    this.#render();
    if (JSON.stringify(this.picked) !== before) this.#onChange();
  }

  pickUploaded(id) {
    this.#list([id]);
    this.#pick(id, true);
  }

  #list(ids) {
    for (const id of ids) if (!this.#listed.has(id)) this.#listed.set(id, null);
  }

  async #searchServer() {
    const prefix = byId("adapter-name").value.trim();
    if (!this.#isTruncated || !prefix) return;
    // If this fails, the poll shows why in its banner.
    const reply = await getJson(onBase("v1/models", { prefix, limit: MOST_ROWS })).catch(() => null);
    for (const id of adapterIds(reply?.data ?? [])) this.#found.add(id);
    this.#list(this.#found);
    this.#render();
  }

  #pick(id, isPicked) {
    this.#isUntouched = false;
    if (!isPicked) this.#picked.delete(id);
    else if (!this.#picked.has(id)) this.#picked.set(id, this.#freeHue());
    if (isPicked && !this.#listed.has(id)) this.#typed.add(id);
    this.#render();
    this.#onChange();
  }

  #freeHue() {
    const taken = new Set(this.#picked.values());
    return HUES.find((hue) => !taken.has(hue)) ?? HUES[this.#picked.size % HUES.length];
  }

  #activate(index) {
    this.#active = index;
    this.#render();
    byId("adapters").children[index]?.scrollIntoView({ block: "nearest" });
  }

  #render() {
    const query = byId("adapter-name").value.trim();
    const all = [...new Set([...this.#picked.keys(), ...this.#typed, ...this.#listed.keys()])];
    const matches = query ? bestFirst(all, query) : all;
    const shown = matches.slice(0, Math.max(MOST_ROWS, this.#picked.size));
    const more = matches.length - shown.length;
    if (!query) shown.sort(byName);
    else if (shown[0] !== query) shown.push(query); // any id can be used, whether it is listed or not

    this.#active = Math.max(0, Math.min(this.#active, shown.length - 1));
    this.#rows = new Map(shown.map((id, at) => [id, this.#row(id, query !== "" && at === this.#active)]));
    arrange(byId("adapters"), [...this.#rows.values()]);
    say(byId("adapters-note"), noteOn(all.length, more, this.#isTruncated));
    byId("picked-count").textContent = `${this.#picked.size} picked`;
  }

  #row(id, isActive) {
    const row = this.#rows.get(id) ?? fromTemplate("adapter-template");
    const entry = this.#listed.get(id);
    const box = row.querySelector("input");
    box.checked = this.#picked.has(id);
    box.onchange = () => this.#pick(id, box.checked);
    const remover = row.querySelector("button");
    remover.hidden = this.#listed.has(id) || !this.#typed.has(id);
    remover.ariaLabel = remover.title = `Remove ${id}`;
    remover.onclick = () => {
      this.#typed.delete(id);
      this.#pick(id, false);
    };
    row.ariaCurrent = isActive;
    row.dataset.hue = this.#picked.get(id) ?? "base";
    row.dataset.tier = entry?.tier ?? "none";
    row.title = entry?.changes.join("; ") ?? "";
    say(row.querySelector(".name"), id);
    say(row.querySelector(".tier"), TIERS[entry?.tier] ?? (this.#listed.has(id) ? "not loaded" : "not listed"));
    say(row.querySelector(".facts"), entry ? factsOf(entry) : "");
    return row;
  }
}

const adapterIds = (models) => models.filter(({ parent }) => parent).map(({ id }) => id);

function noteOn(known, more, isTruncated) {
  if (isTruncated) return "The server may have more. Type the start of an id to find them.";
  if (known === 0) return "The server lists none. Type an adapter's id: it is fetched on its first request.";
  return more > 0 ? `${more} more. Type to find them.` : "";
}

/** The ids that contain the query in any letter case: the query itself, then those that start with it. */
function bestFirst(ids, query) {
  const wanted = query.toLowerCase();
  const distance = (id) => (id === query ? 0 : id.toLowerCase().startsWith(wanted) ? 1 : 2);
  const matches = ids.filter((id) => id.toLowerCase().includes(wanted));
  return matches.sort((a, b) => distance(a) - distance(b) || byName(a, b));
}

const isClassifier = (entry) => entry?.labels.length > 0;

function factsOf(entry) {
  const use = entry.running ? `${entry.running} running` : counted(entry.requests, "request");
  return `${isClassifier(entry) ? "classifier" : `rank ${entry.rank}`} · ${size(entry.size_bytes)} · ${use}`;
}

function showPool(adapters, budget) {
  // Two names of the same weights share one copy.
  const copies = new Map(adapters.filter(({ tier }) => tier === "device").map((one) => [one.version, one]));
  const resident = [...copies.values()];
  const used = resident.reduce((sum, entry) => sum + entry.size_bytes, 0);
  const blends = resident.filter((entry) => entry.blend).length;
  const what = counted(resident.length - blends, "adapter") + (blends ? `, ${counted(blends, "blend")}` : "");
  byId("pool").value = used / (budget || 1);
  byId("pool-text").textContent = `${size(used)} of ${size(budget)}: ${what}`;
}

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
