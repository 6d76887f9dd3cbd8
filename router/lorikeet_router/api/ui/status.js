// Keeps the page up to date with the server, and asks for the API key when the server wants one.

import { byId, say } from "./dom.js";
import { getJson, hasKey, setKey } from "./server.js";

const POLL_MS = 3000;

export class Status {
  #onListing;
  #timer;
  #current = null;
  #next = null;
  #hasInfo = false;
  #isLocked = false;

  constructor(onListing) {
    this.#onListing = onListing;
    byId("change-key").addEventListener("click", () => this.askForKey());
    byId("key-form").addEventListener("submit", async (event) => {
      event.preventDefault();
      setKey(byId("key").value.trim());
      await this.refresh();
      say(byId("key-error"), this.#isLocked ? "The server refused that key." : "");
      if (this.#isLocked) byId("key").select();
      else byId("key-dialog").close();
    });
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh());
  }

  askForKey() {
    if (byId("key-dialog").open) return;
    byId("key").value = "";
    say(byId("key-error"), "");
    byId("key-dialog").showModal();
  }

  /** Resolves after a look that began after this call. Looks take turns, so they need one connection. */
  refresh() {
    if (this.#current) {
      return (this.#next ??= this.#current.then(() => {
        this.#next = null;
        return this.refresh();
      }));
    }
    clearTimeout(this.#timer);
    return (this.#current = this.#look().finally(() => {
      this.#current = null;
      this.#timer = setTimeout(() => document.hidden || this.#isLocked || this.refresh(), POLL_MS);
    }));
  }

  async #look() {
    const wasLocked = this.#isLocked;
    try {
      if (!this.#hasInfo) showInfo(await getJson("info"));
      this.#hasInfo = true;
      this.#onListing(await getJson("adapters"), await getJson("v1/models"));
      this.#isLocked = false;
      say(byId("trouble"), "");
    } catch (error) {
      this.#isLocked = error.status === 401;
      this.#hasInfo = false; // it may come back with another model
      say(byId("trouble"), this.#isLocked ? "This server needs its API key." : error.message);
      if (this.#isLocked && !wasLocked) this.askForKey();
    }
    byId("change-key").hidden = !this.#isLocked && !hasKey();
  }
}

function showInfo(info) {
  byId("model").textContent = info.model_id;
  byId("hardware").textContent = `${info.model_dtype} on ${info.model_device_type}`;
}
