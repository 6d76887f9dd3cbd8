// The questions of one mode, Chat or Prompt, each with a card for every lane that was asked.

import { ANSWER, Card } from "./card.js";
import { arrange, fromTemplate } from "./dom.js";
import { OPTIONS, buildRequest } from "./request.js";
import { intact } from "./storage.js";

const TURN = { question: "string", options: OPTIONS, cards: [{ 0: ANSWER }] };

export class Transcript {
  element = document.createElement("div");
  #turns = [];
  #isChat;
  #listeners;

  /** `saved` is what `toJSON` returned. `listeners` are given to each card. */
  constructor(isChat, saved, listeners) {
    this.#isChat = isChat;
    this.#listeners = listeners;
    for (const { question, options, cards } of intact(saved, TURN)) {
      const turn = this.#addTurn(question, options);
      for (const answers of cards) this.#addCard(turn, answers[0].lane, intact(answers, ANSWER));
      layOut(turn);
    }
  }

  toJSON() {
    return this.#turns.map(({ question, options, cards }) => ({
      question,
      options,
      cards: [...cards.values()].map((card) => card.answers),
    }));
  }

  get isEmpty() {
    return this.#turns.length === 0;
  }

  get running() {
    return this.#cards.some((card) => card.running);
  }

  get failures() {
    return this.#cards.filter((card) => card.newest.state === "failed").length;
  }

  /** The last question, if every lane refused it. */
  get refused() {
    const isRefused = this.#cards.every((card) => card.newest.state === "failed" && !card.hasAnswered);
    return isRefused ? this.#turns.at(-1)?.question : undefined;
  }

  ask(question, lanes, options) {
    if (question === this.refused) this.#turns.pop().element.remove();
    this.#addTurn(question, options);
    this.askAgain(lanes, options);
  }

  askAgain(lanes, options) {
    const turn = this.#turns.at(-1);
    turn.options = options;
    for (const lane of lanes) this.#askLane(turn, lane);
    layOut(turn);
  }

  /** Asks the last question of the lanes that are new or have changed, and stops the lanes that are gone. */
  changeLanes(before, lanes) {
    const turn = this.#turns.at(-1);
    if (!turn) return;
    for (const { key } of before) {
      const card = turn.cards.get(key);
      if (!card || lanes.some((lane) => lane.key === key)) continue;
      card.stop();
      if (!card.hasAnswered) turn.cards.delete(key);
    }
    for (const lane of lanes) {
      if (before.some((old) => isSameLane(old, lane))) continue;
      const card = turn.cards.get(lane.key);
      if (card?.newest.state === "done" && isSameLane(card.newest.lane, lane)) card.hue = lane.hue;
      else this.#askLane(turn, lane);
    }
    layOut(turn);
  }

  scrollToLast() {
    this.#turns.at(-1)?.element.scrollIntoView({ block: "start" });
  }

  stop() {
    for (const card of this.#cards) card.stop();
  }

  clear() {
    this.stop();
    this.#turns = [];
    this.element.replaceChildren();
  }

  get #cards() {
    return [...(this.#turns.at(-1)?.cards.values() ?? [])];
  }

  #addTurn(question, options) {
    const turn = { question, options, cards: new Map(), element: fromTemplate("turn-template") };
    turn.element.querySelector(".question").textContent = question;
    turn.element.classList.toggle("raw", !this.#isChat);
    this.#turns.push(turn);
    this.element.append(turn.element);
    return turn;
  }

  #addCard(turn, { key }, answers) {
    // Only the last turn ever changes, so an answer's request can be built again and needn't be saved.
    const requestOf = ({ lane, options }) =>
      buildRequest(lane, this.#isChat ? this.#messages(turn, key, options.system) : turn.question, options);
    turn.cards.set(key, new Card(answers, requestOf, this.#listeners));
  }

  #askLane(turn, lane) {
    if (!turn.cards.has(lane.key)) this.#addCard(turn, lane, []);
    turn.cards.get(lane.key).ask(lane, turn.options);
  }

  /** Each lane has its own conversation: the questions that it has answered, and what it said. */
  #messages(turn, key, system) {
    const messages = system ? [{ role: "system", content: system }] : [];
    for (const { question, cards } of this.#turns.slice(0, this.#turns.indexOf(turn))) {
      const reply = cards.get(key)?.reply;
      if (reply) messages.push({ role: "user", content: question }, { role: "assistant", content: reply });
    }
    return [...messages, { role: "user", content: turn.question }];
  }
}

const isSameLane = (a, b) => a.key === b.key && JSON.stringify(a.blend) === JSON.stringify(b.blend);

function layOut({ cards, element }) {
  const blendLast = [...cards].sort(([a], [b]) => (a === "blend") - (b === "blend"));
  const grid = element.querySelector(".answers");
  arrange(grid, blendLast.map(([, card]) => card.element));
  grid.style.setProperty("--cards", cards.size);
}
