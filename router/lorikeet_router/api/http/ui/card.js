// The card that shows one lane's answers to one question. Asking again adds an answer and keeps the earlier ones.

import { withConnection } from "./connections.js";
import { byId, fromTemplate, say } from "./dom.js";
import { explain } from "./errors.js";
import { LANE, OPTIONS, asCurl } from "./request.js";
import { hasKey, streamChoices } from "./server.js";
import { optional } from "./storage.js";

const RUNNING = ["queued", "waiting", "streaming"];

/** An answer is plain data, and is saved as it is. `note` is the error's message if the state is "failed". */
export const ANSWER = {
  lane: LANE,
  options: OPTIONS,
  state: (state) => [...RUNNING, "done", "stopped", "failed"].includes(state),
  note: "string",
  text: "string",
  tokens: "number",
  firstTokenMs: optional("number"),
  tokensPerSecond: optional("number"),
};

export class Card {
  element = fromTemplate("answer-template");
  #shown; // an index into `answers`
  #stopper;
  #requestOf;
  #onChange;
  #onEnd;

  /** `requestOf` builds an answer's request. `onChange` is called for each token, and `onEnd` with any error. */
  constructor(answers, requestOf, { onChange, onEnd }) {
    this.answers = answers;
    this.#requestOf = requestOf;
    this.#onChange = onChange;
    this.#onEnd = onEnd;
    this.#part("copy").addEventListener("click", () => this.#copy());
    this.#part("earlier").addEventListener("click", () => this.#show(this.#shown - 1));
    this.#part("later").addEventListener("click", () => this.#show(this.#shown + 1));
    const resizes = new ResizeObserver(() => {
      const { scrollHeight, clientHeight } = this.#part("body");
      this.element.classList.toggle("clipped", scrollHeight > clientHeight);
    });
    for (const part of ["body", "text"]) resizes.observe(this.#part(part));
    if (this.running) Object.assign(this.newest, { state: "stopped", note: "Stopped when the page was left" });
    if (this.newest) this.#show(answers.length - 1);
  }

  get newest() {
    return this.answers.at(-1);
  }

  get running() {
    return RUNNING.includes(this.newest?.state);
  }

  get hasAnswered() {
    return this.answers.some(isAnswer);
  }

  /** The text with which this lane's chat goes on, if there is any. */
  get reply() {
    return this.answers.findLast(({ text, state }) => text && state !== "failed")?.text;
  }

  set hue(hue) {
    for (const answer of this.answers) answer.lane = { ...answer.lane, hue };
    this.#render();
  }

  async ask(lane, options) {
    this.stop();
    const note = "Waiting for one of the browser's connections";
    const answer = { lane, options, state: "queued", note, text: "", tokens: 0 };
    this.answers = [...this.answers.filter(isAnswer), answer];
    this.#show(this.answers.length - 1);
    const { signal } = (this.#stopper = new AbortController());
    const request = this.#requestOf(answer);
    try {
      const finish = await withConnection(() => this.#stream(answer, request, signal));
      signal.throwIfAborted();
      const ifEmpty = answer.text.trim() ? "" : "The answer is empty";
      this.#enter("done", finish === "length" ? "Cut at the limit of new tokens" : ifEmpty);
      this.#onEnd();
    } catch (error) {
      // Leaving the page breaks its connections too. The page is then gone before this wait ends.
      await new Promise((resolve) => setTimeout(resolve, 100));
      if (signal.aborted) return;
      this.#enter("failed", explain(error, request));
      this.#onEnd(error);
    }
  }

  stop() {
    if (!this.running) return;
    this.#stopper.abort(); // hanging up frees the request on the server
    this.#enter("stopped", "Stopped");
  }

  async #stream(answer, request, signal) {
    signal.throwIfAborted();
    this.#enter("waiting", "Waiting for the first token");
    const sentAt = performance.now();
    let firstAt;
    let finish;
    for await (const choice of streamChoices(request, signal)) {
      signal.throwIfAborted();
      const now = performance.now();
      firstAt ??= now;
      finish = choice.finish_reason;
      answer.text += choice.delta?.content ?? choice.text ?? "";
      answer.tokens += 1;
      answer.firstTokenMs = firstAt - sentAt;
      if (now > firstAt) answer.tokensPerSecond = (1000 * (answer.tokens - 1)) / (now - firstAt);
      this.#enter("streaming", "");
      this.#onChange();
    }
    return finish;
  }

  #enter(state, note) {
    Object.assign(this.newest, { state, note });
    this.#render();
  }

  #show(index) {
    this.#shown = Math.max(0, Math.min(index, this.answers.length - 1));
    this.#render();
  }

  #render() {
    const { lane, options, state, note, text, tokens, firstTokenMs, tokensPerSecond } = this.answers[this.#shown];
    Object.assign(this.element.dataset, { hue: lane.hue, state });
    this.element.setAttribute("aria-label", lane.title);
    this.element.setAttribute("aria-busy", RUNNING.includes(state));
    say(this.#part("name"), lane.title);
    const sampling = options.temperature > 0 && `seed ${options.seed}`;
    say(this.#part("recipe"), [lane.recipe, sampling].filter(Boolean).join(" · "));
    this.#part("name").title = lane.title;
    this.#part("recipe").title = this.#part("recipe").textContent;

    // Appending keeps the user's selection while the answer streams.
    const body = this.#part("text");
    const before = body.textContent;
    if (!text.startsWith(before)) body.textContent = text;
    else if (text !== before) body.append(text.slice(before.length));

    say(this.#part("error"), state === "failed" ? note : "");
    say(this.#part("state"), state === "failed" ? "" : note);
    say(this.#part("first-token"), firstTokenMs === undefined ? "–" : duration(firstTokenMs));
    say(this.#part("speed"), tokensPerSecond?.toFixed(tokensPerSecond < 100 ? 1 : 0) ?? "–");
    say(this.#part("tokens"), `${tokens || "–"}`);
    say(this.#part("position"), `${this.#shown + 1} of ${this.answers.length}`);
    this.#part("pager").hidden = this.answers.length === 1;
    this.#part("earlier").ariaDisabled = this.#shown === 0;
    this.#part("later").ariaDisabled = this.#shown === this.answers.length - 1;
  }

  async #copy() {
    const command = asCurl(this.#requestOf(this.answers[this.#shown]));
    try {
      await navigator.clipboard.writeText(command);
    } catch {
      // There is no clipboard for a page that came over plain HTTP from another machine.
      byId("curl-text").value = command;
      byId("curl-key").hidden = !hasKey();
      byId("curl-dialog").showModal();
      byId("curl-text").select();
      return;
    }
    const message = hasKey() ? "Copied. Set API_KEY to your key in the shell first." : "Copied";
    this.#part("copied").textContent = byId("announcer").textContent = message;
    this.#part("copied").getAnimations()[0]?.cancel();
    this.#part("copied").animate({ visibility: ["visible", "visible"] }, hasKey() ? 6000 : 1500);
  }

  #part(name) {
    return this.element.querySelector(`.${name}`);
  }
}

const isAnswer = ({ text, state }) => text !== "" || state === "done";

const duration = (ms) => (ms < 999.5 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
