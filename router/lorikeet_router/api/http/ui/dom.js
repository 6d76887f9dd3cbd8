// Small helpers for the page. Text only ever goes in through `textContent` or `append`.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

/** Shows a message in an element, or hides the element if there is none. */
export function say(element, message) {
  if (element.textContent !== message) element.textContent = message; // or an alert is read out again
  element.hidden = !message;
}

/** Like `replaceChildren`, but what stays in place keeps its focus and its selection. */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}
