// DOM helpers. Data from the worker is always inserted as text, never as markup.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Unchanged content is left in place, which keeps a text selection and stops a screen reader from repeating it.
export function setContent(node, ...children) {
  const replacement = node.cloneNode();
  replacement.append(...children.filter((child) => child !== ""));
  if (!node.isEqualNode(replacement)) node.replaceChildren(...replacement.childNodes);
}

export const setText = (id, ...children) => setContent(getElement(id), ...children);

export function createSwatch(colour) {
  const node = createElement("span", { className: "swatch" });
  node.style.background = colour;
  return node;
}

export const getThemeColour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

// Calls `applyTheme` now, and whenever the system switches between light and dark.
export function observeTheme(applyTheme) {
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", applyTheme);
  applyTheme();
}
