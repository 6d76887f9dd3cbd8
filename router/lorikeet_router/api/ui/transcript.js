// The questions so far, each with an answer for every lane.

import { Answer } from "./answer.js";
import { arrange, byId, fromTemplate } from "./dom.js";
import { buildRequest } from "./request.js";

export class Transcript {
  #turns = [];
  #onEnd;

  /** `onEnd` is called with each answer that ends. */
  constructor(onEnd) {
    this.#onEnd = onEnd;
  }

  get isEmpty() {
    return this.#turns.length === 0;
  }

  get running() {
    return this.#answers.some((answer) => answer.running);
  }

  get failed() {
    return this.#answers.filter((answer) => answer.error);
  }

  /** `options` is `{isChat, system, settings}`. */
  ask(question, lanes, options) {
    if (!options.isChat) this.clear();
    const turn = { question, options, answers: new Map(), element: fromTemplate("turn-template") };
    turn.element.querySelector(".question").textContent = question;
    turn.element.classList.toggle("raw", !options.isChat);
    this.#turns.push(turn);
    byId("turns").append(turn.element);
    this.setLanes(lanes);
    return turn.element;
  }

  askAgain(lanes, options) {
    this.stop();
    const { question, element } = this.#turns.pop();
    element.remove();
    return this.ask(question, lanes, options);
  }

  /** Gives the last question exactly these lanes. Only those that are new or have changed are asked. */
  setLanes(lanes) {
    const turn = this.#turns.at(-1);
    if (!turn) return;
    const before = turn.answers;
    turn.answers = new Map();
    for (const lane of lanes) {
      const old = before.get(lane.key);
      const isSame = old && JSON.stringify(old.lane.blend) === JSON.stringify(lane.blend);
      turn.answers.set(lane.key, isSame ? old : this.#start(lane, turn));
    }
    for (const [key, old] of before) if (turn.answers.get(key) !== old) old.stop();
    arrange(
      turn.element.querySelector(".answers"),
      this.#answers.map((answer) => answer.element),
    );
  }

  stop() {
    for (const answer of this.#answers) answer.stop();
  }

  clear() {
    this.stop();
    this.#turns = [];
    byId("turns").replaceChildren();
  }

  get #answers() {
    return [...(this.#turns.at(-1)?.answers.values() ?? [])];
  }

  #start(lane, { question, options }) {
    const input = options.isChat ? this.#messages(lane, question, options.system) : question;
    const answer = new Answer(lane, buildRequest(lane, input, options.settings));
    answer.run().then(() => this.#onEnd(answer));
    return answer;
  }

  /** Each lane has its own conversation: the questions that it has answered, and what it said. */
  #messages(lane, question, system) {
    const messages = system ? [{ role: "system", content: system }] : [];
    for (const turn of this.#turns.slice(0, -1)) {
      const answer = turn.answers.get(lane.key);
      if (answer?.text && !answer.error) {
        messages.push({ role: "user", content: turn.question }, { role: "assistant", content: answer.text });
      }
    }
    return [...messages, { role: "user", content: question }];
  }
}
