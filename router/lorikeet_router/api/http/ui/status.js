// Keeps the page up to date with the server, shows a banner while it is in trouble, and asks for the API key.

import { byId, say } from "./dom.js";
import { base, getJson, hasKey, isReady, onBase, setBase, setKey } from "./server.js";

const POLL_MS = 3000;
const PATIENCE_MS = 5000;
const LONG_LIST = 200; // models
const LONG_LIST_POLLS = 10; // a long list is fetched again only after this many polls
const SILENT = "The server isn't responding. It may be frozen or overloaded.";
const UNREADY = "The server isn't ready: its model is stalled or restarting, or it is shutting down.";

/** Fills the menu of base models. Only a server that may have several gives their cards a `model_type`. */
function offerBases(cards) {
  const names = cards.filter((card) => card.model_type).map((card) => card.id);
  if (!base && names.length) setBase(names[0]);
  const menu = byId("bases");
  menu.hidden = !names.some((name) => name !== base);
  if (String([...menu.options].map((option) => option.value)) === String(names)) return;
  menu.replaceChildren(...names.map((name) => new Option(name, name)));
  menu.value = base;
}

export class Status {
  #onInfo;
  #onListing;
  #timer;
  #current = null;
  #next = null;
  #polls = 0; // since the server was last unreachable, or the key changed
  #models;
  #isLocked = false;
  #keyAttempt = null;

  constructor(onInfo, onListing) {
    this.#onInfo = onInfo;
    this.#onListing = onListing;
    byId("change-key").addEventListener("click", () => this.askForKey());
    byId("bases").addEventListener("change", ({ target }) => {
      location.search = new URLSearchParams({ model: target.value });
    });
    byId("key-cancel").addEventListener("click", () => byId("key-dialog").close());
    byId("key-form").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#tryKey(byId("key").value.trim());
    });
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh());
  }

  askForKey() {
    if (byId("key-dialog").open) return;
    this.#keyAttempt = null;
    byId("key").value = "";
    say(byId("key-error"), "");
    byId("key-dialog").showModal();
  }

  /** Polls the server now, or right after the poll that is running. Polls take turns, to need one connection. */
  refresh() {
    if (this.#current) {
      this.#next ??= this.#current.then(() => {
        this.#next = null;
        this.refresh();
      });
      return;
    }
    clearTimeout(this.#timer);
    this.#current = this.#poll().finally(() => {
      this.#current = null;
      this.#timer = setTimeout(() => document.hidden || this.#isLocked || this.refresh(), POLL_MS);
    });
  }

  /** The key in use is replaced only by one that the server has accepted, and not after Cancel. */
  async #tryKey(key) {
    const attempt = (this.#keyAttempt = getJson("info", key));
    const error = await attempt.then(() => null, (error) => error);
    if (attempt !== this.#keyAttempt || !byId("key-dialog").open) return;
    if (error) {
      say(byId("key-error"), error.status === 401 ? "The server refused that key." : error.message);
      byId("key").select();
      return;
    }
    setKey(key);
    this.#polls = 0;
    byId("key-dialog").close();
    this.refresh();
  }

  async #poll() {
    const wasLocked = this.#isLocked;
    // A frozen server accepts connections and says nothing. The poll goes on waiting, as it may only be slow.
    const alarm = setTimeout(() => say(byId("trouble"), SILENT), PATIENCE_MS);
    try {
      if (!(await isReady())) throw new Error(UNREADY);
      const count = this.#polls++;
      if (count % LONG_LIST_POLLS === 0 || this.#models.data.length < LONG_LIST) {
        const all = await getJson("v1/models");
        offerBases(all.data);
        this.#models = base ? await getJson(onBase("v1/models")) : all;
      }
      if (count === 0) this.#showInfo(await getJson(onBase("info")));
      // The limit spares only the roots' ids.
      this.#onListing(await getJson(onBase("adapters", { limit: 1 })), this.#models);
      this.#isLocked = false;
      say(byId("trouble"), "");
    } catch (error) {
      this.#isLocked = error.status === 401;
      this.#polls = 0; // it may come back with another model
      say(byId("trouble"), this.#isLocked ? "This server needs its API key." : error.message);
      if (this.#isLocked && !wasLocked) this.askForKey();
    }
    clearTimeout(alarm);
    byId("change-key").hidden = !this.#isLocked && !hasKey();
  }

  #showInfo(info) {
    byId("model").textContent = info.model_id;
    byId("hardware").textContent = `${info.model_dtype} on ${info.model_device_type}`;
    this.#onInfo(info);
  }
}
