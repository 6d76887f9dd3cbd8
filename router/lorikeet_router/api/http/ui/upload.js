// Uploads an adapter's folder that is dropped on the page, or chosen with the Upload button.

import { byId, say } from "./dom.js";
import { onBase, putFiles } from "./server.js";

const CONFIG = "adapter_config.json";
const TEMPLATES = "additional_chat_templates";
// The kinds of file that the server keeps. This leaves out a checkpoint's optimiser state.
const WANTED = /^(adapter(_model|s)\.safetensors|tokenizer\.model|[^.].*\.(json|jinja|txt|md))$/;

/** `onUploaded` gets the new adapter's id. */
export function takeUploads(onUploaded) {
  const dialog = byId("upload-dialog");
  let files = [];
  let running = null;

  function offer(folderName, found) {
    if (running) return;
    files = found.filter(({ name }) => WANTED.test(name));
    const isAdapter = files.some(({ name }) => name === CONFIG);
    byId("upload-id").value = folderName;
    byId("upload-send").disabled = !isAdapter;
    byId("upload-progress").hidden = true;
    say(byId("upload-files"), isAdapter ? files.map(({ name }) => name).sort().join(", ") : "");
    say(byId("upload-error"), isAdapter ? "" : `There is no ${CONFIG}. Take one adapter's or checkpoint's folder.`);
    if (!dialog.open) dialog.showModal();
  }

  async function send(id) {
    // The browser would resolve these before the server could refuse them.
    if (id.split("/").some((part) => part.startsWith("."))) throw new Error("No part of an id may start with a dot.");
    const path = onBase(`adapters/${id.split("/").map(encodeURIComponent).join("/")}`);
    const showProgress = (share) => Object.assign(byId("upload-progress"), { value: share, hidden: false });
    return putFiles(path, files, byId("upload-key").value.trim(), showProgress, running.signal);
  }

  byId("upload-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return;
    running = new AbortController();
    say(byId("upload-error"), "");
    try {
      const { id } = await send(byId("upload-id").value.trim());
      dialog.close();
      byId("announcer").textContent = `Uploaded ${id}`;
      onUploaded(id);
    } catch (error) {
      byId("upload-progress").hidden = true;
      say(byId("upload-error"), error.message);
    }
    running = null;
  });
  byId("upload-cancel").addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => running?.abort());

  const chooser = byId("upload-folder");
  byId("upload").addEventListener("click", () => chooser.click());
  chooser.addEventListener("change", () => {
    const partsOf = (file) => file.webkitRelativePath.split("/");
    const own = [...chooser.files].filter((file) => partsOf(file).length === 2 || partsOf(file)[1] === TEMPLATES);
    if (chooser.files.length) offer(partsOf(chooser.files[0])[0], own);
    chooser.value = ""; // so that the same folder can be chosen again
  });

  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  document.addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
  document.addEventListener("drop", async (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
    const isFolder = entries.length === 1 && entries[0].isDirectory;
    const found = await filesAmong(isFolder ? entriesIn(entries[0]) : entries).catch(() => []);
    offer(isFolder ? entries[0].name : "", found);
  });
}

/** Subfolders are left out, since a run's checkpoints are adapters of their own. */
async function filesAmong(entries) {
  const files = [];
  for (const entry of await entries) {
    if (entry.isFile) files.push(await new Promise((...settle) => entry.file(...settle)));
    else if (entry.name === TEMPLATES) files.push(...(await filesAmong(entriesIn(entry))));
  }
  return files;
}

async function entriesIn(folder) {
  const reader = folder.createReader();
  const entries = [];
  for (;;) {
    const batch = await new Promise((...settle) => reader.readEntries(...settle)); // at most 100 at a time
    if (!batch.length) return entries;
    entries.push(...batch);
  }
}
