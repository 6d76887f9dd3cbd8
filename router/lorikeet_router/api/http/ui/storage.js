// Keeps the user's work in the browser.
//
// Each tab has its own copy in sessionStorage, so tabs can't overwrite each other. localStorage has a copy of the
// work that was changed last, which a new tab starts from. A tab that holds an API key leaves nothing there.

import { byId, say } from "./dom.js";
import { ROOT, hasKey } from "./server.js";

// The format's version is in the name, so that a page neither misreads nor overwrites another version's work.
const ITEM = `lorikeet-work-v1 ${ROOT.pathname}`;
const SAVE_MS = 500;
const DAMAGED = "Some of the work saved in this browser was damaged, and has been left out.";
const UNSAVED = "The browser's storage is full or blocked, so reloading or closing this tab may lose your work.";

// A shape is the name of a type, a function that tests a value, `[shape]` for a list, or an object of shapes.
function fits(value, shape) {
  if (typeof shape === "string") return typeof value === shape;
  if (typeof shape === "function") return shape(value);
  if (Array.isArray(shape)) return Array.isArray(value) && value.every((item) => fits(item, shape[0]));
  return value instanceof Object && Object.entries(shape).every(([name, part]) => fits(value[name], part));
}

export const optional = (shape) => (value) => value === undefined || fits(value, shape);

/** Returns the items of a saved list that have the shape, so that one damaged item doesn't cost the others. */
export function intact(list, shape) {
  const items = Array.isArray(list) ? list.filter((item) => fits(item, shape)) : [];
  if (list !== undefined && items.length !== list?.length) say(byId("notice"), DAMAGED);
  return items;
}

/** Returns the saved work. Its parts are unchecked: read each with `intact`. */
export function loadWork() {
  try {
    return JSON.parse(sessionStorage.getItem(ITEM) ?? localStorage.getItem(ITEM)) ?? {};
  } catch (error) {
    say(byId("notice"), error instanceof SyntaxError ? DAMAGED : UNSAVED);
    return {};
  }
}

/** Saves what `snapshot` returns when the page is left. Returns a function to call after each change. */
export function keepSaving(snapshot) {
  let last = JSON.stringify(snapshot());
  let timer = null;
  let hasFailed = false;

  function save() {
    clearTimeout(timer);
    timer = null;
    const work = JSON.stringify(snapshot());
    const isNew = work !== last || hasFailed; // an idle tab must not replace a busy tab's copy
    last = work;
    const results = [
      succeeds(() => sessionStorage.setItem(ITEM, work)),
      succeeds(() => (hasKey() ? localStorage.removeItem(ITEM) : isNew && localStorage.setItem(ITEM, work))),
    ];
    const fails = results.includes(false);
    if (fails !== hasFailed) say(byId("notice"), fails ? UNSAVED : "");
    hasFailed = fails;
  }

  document.addEventListener("visibilitychange", save); // a phone ends hidden pages without any other event
  addEventListener("beforeunload", (event) => {
    save();
    if (hasFailed) event.preventDefault(); // the browser then asks whether to leave
  });
  return () => (timer ??= setTimeout(save, SAVE_MS));
}

function succeeds(write) {
  try {
    write();
    return true;
  } catch {
    return false;
  }
}
