// The list of adapters: which the server has met, where their weights are, and which are picked.

import { arrange, byId, fromTemplate, say } from "./dom.js";

const MOST_ROWS = 40; // a server can list thousands
const PICKED_AT_FIRST = 3;
const HUES = 6; // as in style.css
const TIERS = { device: "resident", host: "in host memory", disk: "on disk" };

export class AdapterList {
  /** Id to hue, in the order in which they were picked. */
  picked = new Map();
  #known = new Map(); // id to its entry in GET /adapters, or to null if that has none
  #typed = new Set();
  #rows = new Map();
  #isUntouched = true;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    const name = byId("adapter-name");
    name.addEventListener("input", () => this.#render());
    byId("naming").addEventListener("submit", (event) => {
      event.preventDefault();
      const id = name.value.trim();
      name.value = "";
      if (!id) return;
      this.#typed.add(id);
      this.#pick(id, true);
    });
    this.#render();
  }

  /** Takes the replies of GET /adapters and GET /v1/models. */
  update({ adapters, adapter_memory: budget }, { data: models }) {
    const singles = adapters.filter((entry) => !entry.blend);
    singles.sort((a, b) => b.last_used - a.last_used);
    this.#known = new Map(singles.map((entry) => [entry.id, entry]));
    for (const { id, parent } of models) if (parent && !this.#known.has(id)) this.#known.set(id, null);
    showPool(adapters, budget);
    if (this.#isUntouched) {
      this.#isUntouched = false;
      const writers = [...this.#known.keys()].filter((id) => !isClassifier(this.#known.get(id)));
      for (const id of writers.slice(0, PICKED_AT_FIRST).sort()) this.#pick(id, true);
    }
    this.#render();
  }

  #pick(id, isPicked) {
    this.#isUntouched = false;
    if (!isPicked) this.picked.delete(id);
    else if (!this.picked.has(id)) this.picked.set(id, this.#freeHue());
    this.#render();
    this.#onChange();
  }

  #freeHue() {
    const taken = new Set(this.picked.values());
    return [...Array(HUES).keys()].find((hue) => !taken.has(hue)) ?? this.picked.size % HUES;
  }

  #render() {
    const filter = byId("adapter-name").value.trim().toLowerCase();
    const all = new Set([...this.picked.keys(), ...this.#typed, ...this.#known.keys()]);
    const matches = [...all].filter((id) => id.toLowerCase().includes(filter));
    const shown = matches.slice(0, Math.max(MOST_ROWS, this.picked.size)).sort();
    this.#rows = new Map(shown.map((id) => [id, this.#row(id)]));
    arrange(byId("adapters"), [...this.#rows.values()]);

    const more = matches.length - shown.length;
    const empty = "None has been used yet. Name one: it is fetched on its first request.";
    say(byId("adapters-note"), all.size === 0 ? empty : more > 0 ? `${more} more. Type to find them.` : "");
    byId("picked-count").textContent = `${this.picked.size} picked`;
  }

  #row(id) {
    const row = this.#rows.get(id) ?? fromTemplate("adapter-template");
    const entry = this.#known.get(id);
    const box = row.querySelector("input");
    box.checked = this.picked.has(id);
    box.onchange = () => this.#pick(id, box.checked);
    row.dataset.hue = this.picked.get(id) ?? "base";
    row.dataset.tier = entry?.tier ?? "none";
    row.title = entry?.changes.join("; ") ?? "";
    say(row.querySelector(".name"), id);
    say(row.querySelector(".tier"), TIERS[entry?.tier] ?? "not loaded");
    say(row.querySelector(".facts"), entry ? factsOf(entry) : "");
    return row;
  }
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
