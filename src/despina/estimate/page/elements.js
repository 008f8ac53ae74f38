// Building the document. Strings become text nodes, so that no name can become markup.
const { counted, duration, figure, percent, rounded, size } = formulas;
const byId = (id) => document.getElementById(id);
const tone = (name) => `--tone: var(--${name});`;
const VERDICT_TONES = {
  "decode-bound": "decode",
  "prefill-bound": "prefill",
  "communication-bound": "communication",
  "out of VRAM": "short",
  "too long": "short",
};

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity));
  return element;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const show = (id, ...children) => byId(id).replaceChildren(...children.flat(Infinity));
const swatch = (tag, name, colour) => html(tag, { class: "swatch", style: tone(colour) }, name);
