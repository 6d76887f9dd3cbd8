// The sliders that weigh the picked adapters into one blend.

import { arrange, byId, fromTemplate, say } from "./dom.js";
import { intact } from "./storage.js";

const SETTLE_MS = 300; // arrow keys change a slider step by step, and the server would load every step

export class BlendPanel {
  #sliders = new Map(); // by id; a slider keeps its weight while its adapter isn't picked
  #picked = [];

  /** `saved` is what `toJSON` returned. */
  constructor(saved, onChange) {
    for (const { id, weight } of intact(saved, { id: "string", weight: "number" })) {
      this.#slider(id).querySelector("input").value = weight;
    }
    let timer;
    byId("blend-panel").addEventListener("input", () => this.#render());
    byId("blend-panel").addEventListener("change", () => {
      clearTimeout(timer);
      timer = setTimeout(onChange, SETTLE_MS);
    });
  }

  toJSON() {
    return [...this.#sliders.keys()].map((id) => ({ id, weight: this.#weight(id) }));
  }

  /** `picked` lists `{id, hue, rank}`. The rank is unknown until the server has loaded the adapter. */
  setAdapters(picked) {
    this.#picked = picked;
    for (const { id, hue } of picked) this.#slider(id).dataset.hue = hue;
    arrange(byId("weights"), picked.map(({ id }) => this.#slider(id)));
    this.#render();
  }

  /** The blend's lane, or null if there is nothing to blend. */
  get lane() {
    const ids = this.#members.map(({ id }) => id);
    if (!byId("blending").checked || ids.length === 0 || !byId("density").validity.valid) return null;
    const strategy = byId("strategy").value;
    const blend = {
      ids,
      weights: ids.map((id) => this.#weight(id)),
      merge_strategy: strategy,
      ...(prunes(strategy) && { density: byId("density").valueAsNumber }),
    };
    const sum = ids.map((id) => `${this.#weight(id)} × ${id}`).join(" + ");
    const recipe = strategy === "cat" ? sum : `${sum}, by ${strategy}`;
    return { key: "blend", title: "Blend", hue: "blend", recipe, blend };
  }

  get #members() {
    return this.#picked.filter(({ id }) => this.#weight(id) > 0);
  }

  #slider(id) {
    if (!this.#sliders.has(id)) {
      const slider = fromTemplate("weight-template");
      slider.querySelector(".name").textContent = slider.title = id;
      this.#sliders.set(id, slider);
    }
    return this.#sliders.get(id);
  }

  #weight(id) {
    return this.#slider(id).querySelector("input").valueAsNumber;
  }

  #render() {
    for (const { id } of this.#picked) say(this.#slider(id).querySelector(".value"), this.#weight(id).toFixed(2));
    const strategy = byId("strategy");
    const obstacle = whyOnlyCat(this.#members);
    for (const option of strategy.options) option.disabled = obstacle !== "" && option.value !== "cat";
    if (obstacle || !strategy.value) strategy.value = "cat";
    say(byId("blend-note"), obstacle);
    const isOn = byId("blending").checked;
    byId("blend-controls").hidden = !isOn;
    byId("density-field").hidden = byId("density").disabled = !isOn || !prunes(strategy.value);
  }
}

/** Says why these adapters rule out the strategies other than cat, or returns "". */
function whyOnlyCat(members) {
  if (members.length === 0) return "Pick an adapter and give it a weight above 0.";
  if (members.length === 1) return "The other strategies need two adapters.";
  const ranks = [...new Set(members.map(({ rank }) => rank).filter(Boolean))].sort((a, b) => a - b);
  return ranks.length > 1 ? `The other strategies need equal ranks, and these have ${ranks.join(", ")}.` : "";
}

const prunes = (strategy) => strategy !== "cat" && strategy !== "linear";
