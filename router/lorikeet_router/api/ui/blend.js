// The sliders that weigh the picked adapters into one blend.

import { arrange, byId, fromTemplate } from "./dom.js";

const SETTLE_MS = 300; // arrow keys change a slider step by step, and the server would load every step

export class BlendPanel {
  #sliders = new Map();

  constructor(onChange) {
    let timer;
    byId("blend-panel").addEventListener("input", () => this.#render());
    byId("blend-panel").addEventListener("change", () => {
      clearTimeout(timer);
      timer = setTimeout(onChange, SETTLE_MS);
    });
  }

  /** `picked` maps ids to hues. */
  setAdapters(picked) {
    const sliders = new Map();
    for (const [id, hue] of picked) {
      const slider = this.#sliders.get(id) ?? fromTemplate("weight-template");
      slider.dataset.hue = hue;
      slider.querySelector(".name").textContent = slider.title = id;
      sliders.set(id, slider);
    }
    this.#sliders = sliders;
    arrange(byId("weights"), [...sliders.values()]);
    this.#render();
  }

  /** The blend's lane, or null if there is nothing to blend. */
  get lane() {
    const parts = [...this.#sliders].map(([id, slider]) => [id, weightOf(slider)]).filter(([, w]) => w > 0);
    if (!byId("blending").checked || parts.length === 0) return null;
    // The other strategies ignore the weight of a single adapter.
    const strategy = parts.length === 1 ? "cat" : byId("strategy").value;
    const blend = {
      ids: parts.map(([id]) => id),
      weights: parts.map(([, weight]) => weight),
      merge_strategy: strategy,
      ...(prunes(strategy) && { density: byId("density").valueAsNumber }),
    };
    const sum = parts.map(([id, weight]) => `${weight} × ${id}`).join(" + ");
    const recipe = strategy === "cat" ? sum : `${sum}, by ${strategy}`;
    return { key: "blend", title: "Blend", hue: "blend", recipe, blend };
  }

  #render() {
    for (const slider of this.#sliders.values()) {
      slider.querySelector(".value").textContent = weightOf(slider).toFixed(2);
    }
    const isOn = byId("blending").checked;
    byId("blend-controls").hidden = !isOn;
    byId("blend-note").hidden = this.lane !== null;
    byId("density-field").hidden = byId("density").disabled = !isOn || !prunes(byId("strategy").value);
  }
}

const weightOf = (slider) => slider.querySelector("input").valueAsNumber;

const prunes = (strategy) => strategy !== "cat" && strategy !== "linear";
