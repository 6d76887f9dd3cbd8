// Joins the parts of the playground, and handles the form in which questions are typed.

import { AdapterList } from "./adapters.js";
import { BlendPanel } from "./blend.js";
import { byId } from "./dom.js";
import { Status } from "./status.js";
import { Transcript } from "./transcript.js";

const BASE_LANE = { key: "base", title: "Base model", hue: "base" };
const composer = byId("composer");
const text = byId("text");

const blend = new BlendPanel(lanesChanged);
const adapters = new AdapterList(lanesChanged);
const status = new Status((listing, models) => adapters.update(listing, models));
const transcript = new Transcript((answer) => {
  if (answer.error?.status === 401) status.askForKey();
  if (!transcript.running) {
    const failures = transcript.failed.length;
    byId("announcer").textContent = failures ? `Finished; ${failures} failed` : "Finished";
    status.refresh();
  }
  render();
});

const isChat = () => composer.elements.mode.value === "chat";

function lanes() {
  const picked = [...adapters.picked].map(([id, hue]) => ({ key: `=${id}`, title: id, hue, adapter: id }));
  return [BASE_LANE, ...picked, blend.lane].filter(Boolean);
}

function options() {
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  return {
    isChat: isChat(),
    system: byId("system").value,
    settings: { max_tokens: number("max-tokens"), temperature: number("temperature"), seed: number("seed") },
  };
}

function lanesChanged() {
  blend.setAdapters(adapters.picked);
  transcript.setLanes(lanes());
  render();
}

function show(turn) {
  byId("announcer").textContent = "Answering";
  render();
  turn.scrollIntoView({ block: "start" });
}

function render() {
  const focused = document.activeElement;
  byId("welcome").hidden = !transcript.isEmpty;
  byId("clear").hidden = transcript.isEmpty;
  byId("again").hidden = transcript.isEmpty || !isChat();
  byId("stop").hidden = !transcript.running;
  byId("send").hidden = transcript.running;
  byId("system").hidden = !isChat();
  byId("hint").textContent = isChat()
    ? "Enter sends, Shift+Enter adds a line"
    : "Sent as it is, with no chat template. Ctrl+Enter sends";
  text.placeholder = isChat() ? "Ask something" : "Text for the model to continue";
  if (focused?.closest("[hidden]")) text.focus({ preventScroll: true });
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (transcript.running) return;
  show(transcript.ask(text.value, lanes(), options()));
  if (isChat()) text.value = "";
});

composer.addEventListener("change", ({ target }) => {
  if (target.name === "mode") transcript.clear();
  render();
});

text.addEventListener("keydown", (event) => {
  const sends = event.ctrlKey || event.metaKey || (isChat() && !event.shiftKey);
  if (event.key === "Enter" && sends && !event.isComposing) {
    event.preventDefault();
    composer.requestSubmit();
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog[open]")) transcript.stop();
});

// A browser can't point at a bad setting while its panel is closed.
document.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);

byId("stop").addEventListener("click", () => transcript.stop());

byId("again").addEventListener("click", () => {
  const fields = [...composer.elements].filter((field) => field !== text);
  if (fields.every((field) => field.reportValidity())) show(transcript.askAgain(lanes(), options()));
});

byId("clear").addEventListener("click", () => {
  transcript.clear();
  render();
});

for (const example of document.querySelectorAll(".examples button")) {
  example.addEventListener("click", () => {
    text.value = example.textContent;
    composer.requestSubmit();
  });
}

if (matchMedia("(max-width: 800px)").matches) {
  byId("blend-panel").open = byId("settings-panel").open = false;
} else {
  text.focus();
}
lanesChanged();
status.refresh();
