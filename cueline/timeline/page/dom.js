// Creates DOM elements. Text is always inserted as a text node, and never parsed as markup.

const getElement = (id) => document.getElementById(id);

function createElement(tagName, className, ...children) {
  const element = document.createElement(tagName);
  if (className) element.className = className;
  for (const child of children) element.append(child);
  return element;
}

/** Return the CSS value of the style sheet's color `color`. */
const getColorValue = (color) => `var(--${color}, var(--neutral))`;

/** Set the `--item-color` of `element`, and return `element`. */
function applyColor(color, element) {
  element.style.setProperty("--item-color", getColorValue(color));
  return element;
}

function createButton(className, onClick, ...children) {
  const button = createElement("button", className, ...children);
  button.addEventListener("click", onClick);
  return button;
}

const createSwatch = (color) => applyColor(color, createElement("span", "swatch"));
const createMutedText = (text) => createElement("span", "muted", text);
