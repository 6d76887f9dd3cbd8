// One lane's answer to one question: its card, its stream and its timings.

import { withConnection } from "./connections.js";
import { byId, fromTemplate, say } from "./dom.js";
import { asCurl } from "./request.js";
import { streamChoices } from "./server.js";

export class Answer {
  element = fromTemplate("answer-template");
  text = "";
  error = null;
  running = true;
  #stopper = new AbortController();

  constructor(lane, request) {
    this.lane = lane;
    this.request = request;
    this.element.dataset.hue = lane.hue;
    this.element.setAttribute("aria-label", lane.title);
    this.#part("name").textContent = lane.title;
    say(this.#part("recipe"), lane.recipe ?? "");
    this.#part("copy").addEventListener("click", () => this.#copy());
  }

  /** Resolves when the answer has ended, however it did. */
  async run() {
    this.#enter("queued", "Waiting for one of the browser's connections");
    try {
      const finish = await withConnection(() => this.#stream());
      const note = this.text.trim() ? "" : "The answer is empty";
      this.#enter("done", finish === "length" ? "Cut at the limit of new tokens" : note);
    } catch (error) {
      if (!this.#stopper.signal.aborted) {
        this.error = error;
        say(this.#part("error"), error.message);
        this.#enter("failed", "");
      }
    }
  }

  stop() {
    if (!this.running) return;
    this.#stopper.abort(); // hanging up frees the request on the server
    this.#enter("stopped", "Stopped");
  }

  async #stream() {
    const { signal } = this.#stopper;
    signal.throwIfAborted();
    this.#enter("waiting", "Waiting for the first token");
    const sentAt = performance.now();
    let firstAt;
    let finish;
    let tokens = 0;
    for await (const choice of streamChoices(this.request, signal)) {
      signal.throwIfAborted();
      const now = performance.now();
      if (tokens === 0) {
        firstAt = now;
        this.#part("first-token").textContent = duration(now - sentAt);
        this.#enter("streaming", "");
      }
      tokens += 1;
      finish = choice.finish_reason;
      const piece = choice.delta?.content ?? choice.text ?? "";
      this.text += piece;
      this.#part("text").append(piece);
      this.#part("tokens").textContent = tokens;
      if (now > firstAt) this.#part("speed").textContent = rounded((1000 * (tokens - 1)) / (now - firstAt));
    }
    return finish;
  }

  #enter(state, note) {
    this.running = ["queued", "waiting", "streaming"].includes(state);
    this.element.dataset.state = state;
    this.element.setAttribute("aria-busy", this.running);
    say(this.#part("state"), note);
  }

  async #copy() {
    const command = asCurl(this.request);
    try {
      await navigator.clipboard.writeText(command);
    } catch {
      // There is no clipboard for a page that came over plain HTTP from another machine.
      byId("curl-text").value = command;
      byId("curl-dialog").showModal();
      byId("curl-text").select();
      return;
    }
    this.#part("copy").textContent = byId("announcer").textContent = "Copied";
    setTimeout(() => (this.#part("copy").textContent = "Copy as curl"), 1500);
  }

  #part(name) {
    return this.element.querySelector(`.${name}`);
  }
}

const rounded = (number) => number.toFixed(number < 100 ? 1 : 0);

const duration = (ms) => (ms < 999.5 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
