// Joins the parts of the playground, and handles the form in which questions are typed.

import { AdapterList } from "./adapters.js";
import { BlendPanel } from "./blend.js";
import { arrange, byId } from "./dom.js";
import { Status } from "./status.js";
import { intact, keepSaving, loadWork } from "./storage.js";
import { Transcript } from "./transcript.js";
import { takeUploads } from "./upload.js";

const BASE_LANE = { key: "base", title: "Base model", hue: "base" };
const composer = byId("composer");
const text = byId("text");
const mode = composer.elements.mode;

// The model's id is saved too, so that a mode that was chosen for one model doesn't carry over to another.
const FIELDS = { mode, model: { value: "" } };
for (const field of document.querySelectorAll("[data-saved]")) FIELDS[field.id] = field;
const propertyOf = (field) => (field.type === "checkbox" ? "checked" : "value");

const saved = loadWork();
for (const [id, value] of intact(saved.fields, { 0: (id) => Object.hasOwn(FIELDS, id), 1: isFieldValue })) {
  FIELDS[id][propertyOf(FIELDS[id])] = value;
}
const adapters = new AdapterList(saved.adapters, lanesChanged);
const blend = new BlendPanel(saved.weights, lanesChanged);
const transcripts = { chat: transcriptFor("chat"), prompt: transcriptFor("prompt") };
const status = new Status(infoArrived, (listing, models) => adapters.update(listing, models));
const saveSoon = keepSaving(() => ({
  fields: Object.entries(FIELDS).map(([id, field]) => [id, field[propertyOf(field)]]),
  adapters,
  weights: blend,
  ...transcripts,
}));
let lanes = [];
let hasTemplate = true;
let isModeChosen = false; // by the user, since the server last described its model

const isChat = () => mode.value === "chat";
const transcript = () => transcripts[mode.value];

function isFieldValue(value) {
  return typeof value === "string" || typeof value === "boolean";
}

function transcriptFor(name) {
  function onEnd(error) {
    const { running, failures, refused } = transcripts[name];
    if (!running) {
      if (refused && !text.value) text.value = refused;
      if (error?.status === 401) status.askForKey();
      byId("announcer").textContent = failures ? `Finished; ${failures} failed` : "Finished";
      status.refresh();
    }
    render();
  }
  return new Transcript(name === "chat", saved[name], { onChange: () => saveSoon(), onEnd });
}

function infoArrived(info) {
  hasTemplate = info.has_chat_template !== false;
  if (info.model_id !== FIELDS.model.value && !isModeChosen) mode.value = hasTemplate ? "chat" : "prompt";
  FIELDS.model.value = info.model_id;
  isModeChosen = false;
  render();
}

function pickedLanes() {
  blend.setAdapters(adapters.picked);
  const picked = adapters.picked.map(({ id, hue }) => ({ key: `=${id}`, title: id, hue, adapter: id }));
  return [BASE_LANE, ...picked, blend.lane].filter(Boolean);
}

function lanesChanged() {
  const before = lanes;
  lanes = pickedLanes();
  transcript().changeLanes(before, lanes);
  render();
}

/** Calls `ask` with the lanes and options for a question, unless a setting is invalid. */
function send(ask) {
  if (![...composer.elements].every((field) => field === text || field.reportValidity())) return;
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  const temperature = number("temperature");
  // The page draws the seed itself, so that the curl command gives the same answer.
  const seed = number("seed") ?? (temperature > 0 ? Math.floor(Math.random() * 2 ** 31) : undefined);
  lanes = pickedLanes();
  ask(lanes, { system: byId("system").value, max_tokens: number("max-tokens"), temperature, seed });
  isModeChosen = true;
  byId("announcer").textContent = "Answering";
  render();
  transcript().scrollToLast();
}

function render() {
  const focused = document.activeElement;
  const { element, isEmpty, running } = transcript();
  arrange(byId("turns"), [element]);
  byId("welcome").hidden = !isEmpty;
  byId("clear").hidden = byId("again").hidden = isEmpty;
  // Send and Stop keep their places and the focus, so that a second press can't reach another control.
  byId("stop").ariaDisabled = !running;
  byId("send").ariaDisabled = running;
  for (const part of document.querySelectorAll("[data-mode]")) part.hidden = part.dataset.mode !== mode.value;
  byId("no-template").hidden = hasTemplate || !isChat();
  text.placeholder = isChat() ? "Ask something" : "Text for the model to continue";
  if (focused?.closest("[hidden]")) text.focus({ preventScroll: true });
  saveSoon();
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (transcript().running) return;
  send((...how) => {
    transcript().ask(text.value, ...how);
    if (isChat()) text.value = "";
  });
});

byId("again").addEventListener("click", () =>
  send((...how) => {
    if (isChat() && text.value === transcript().refused) text.value = "";
    transcript().askAgain(...how);
  }),
);

for (const example of document.querySelectorAll(".examples button")) {
  example.addEventListener("click", () => send((...how) => transcript().ask(example.textContent, ...how)));
}

function stop() {
  if (!transcript().running) return;
  transcript().stop();
  byId("announcer").textContent = "Stopped";
  render();
}

byId("stop").addEventListener("click", stop);

byId("clear").addEventListener("click", () => {
  transcript().clear();
  render();
});

composer.addEventListener("change", ({ target }) => {
  if (target.name !== "mode") return;
  isModeChosen = true;
  render();
  transcript().scrollToLast();
});

text.addEventListener("keydown", (event) => {
  const sends = event.ctrlKey || event.metaKey || (isChat() && !event.shiftKey);
  if (event.key === "Enter" && sends && !event.isComposing) {
    event.preventDefault();
    if (!event.repeat) composer.requestSubmit();
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) stop();
});

// A double click counts once, whatever the first click has put under the pointer. A pager may be clicked fast.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button, label") || event.target.closest(".pager")) return;
  event.preventDefault();
  event.stopPropagation();
}

document.addEventListener("click", ignoreSecondClick, true);
document.addEventListener("input", saveSoon);

// A browser can't point at a bad setting while its panel is closed.
document.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);

if (matchMedia("(max-width: 800px)").matches) {
  byId("blend-panel").open = byId("settings-panel").open = false;
} else {
  text.focus();
}
takeUploads((id) => {
  adapters.pickUploaded(id);
  status.refresh();
});
history.scrollRestoration = "manual"; // a reload shows the last question
lanes = pickedLanes();
render();
transcript().scrollToLast();
status.refresh();
