// DOM helpers. A string always becomes a text node, so user data cannot inject markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const MAX_LISTED_NAMES = 6;
let lastId = 0;

/**
 * Hyperscript: `h("a.button", {href}, "Text")`. The attributes are optional. An `on…` attribute
 * adds an event listener, and a `--…` attribute sets a CSS custom property.
 */
export const h = (selector, ...args) =>
  buildElement((tag) => document.createElement(tag), selector, args);

/** The equivalent of `h` in the SVG namespace. */
export const createSvg = (selector, ...args) =>
  buildElement((tag) => document.createElementNS(SVG_NAMESPACE, tag), selector, args);

function buildElement(createElement, selector, args) {
  const [tag, ...classNames] = selector.split(".");
  const element = createElement(tag);
  if (classNames.length) element.classList.add(...classNames);
  if (args[0]?.constructor === Object) setAttributes(element, args.shift());
  return setChildren(element, args);
}

export function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (isOmitted(value)) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}

/** Flatten nested arrays of children, and skip `false`, `null` and `undefined`. */
export function setChildren(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (!isOmitted(child)) element.append(child);
  return element;
}

const isOmitted = (value) => value === false || value === null || value === undefined;

export const generateId = () => `element-${++lastId}`;

export const createButton = (text, onclick, classSelector = "", attributes = {}) =>
  h(`button${classSelector}`, { type: "button", onclick, ...attributes }, text);

export function labelControl(text, control, hint) {
  const description = hint && h("small", { id: generateId() }, hint);
  setAttributes(control, { id: generateId(), "aria-describedby": description?.id });
  return h("div.form-control", h("label", { for: control.id }, text), control, description);
}

/** `options` is an array of `[value, text]` pairs. */
export const createSelect = (options, selectedValue, attributes = {}) =>
  setOptions(h("select", attributes), options, selectedValue);

/** Unchanged options are not replaced, so that an open dropdown stays open. */
export function setOptions(select, options, selectedValue) {
  const currentOptions = [...select.options].map(({ value, textContent }) => [value, textContent]);
  const createOption = ([value, text]) => h("option", { value }, text);
  if (JSON.stringify(currentOptions) !== JSON.stringify(options)) {
    setChildren(select, options.map(createOption));
  }
  const index = options.findIndex(([value]) => value === selectedValue);
  select.selectedIndex = Math.max(0, index);
  return select;
}

export const createCheckbox = () => h("input", { type: "checkbox" });
export const labelCheckbox = (text, checkbox) => h("label.checkbox", checkbox, text);

/** Initialize `control` from `state[name]`, and write its input back. */
export function bindControl(control, state, name) {
  const property = control.type === "checkbox" ? "checked" : "value";
  if (name in state) control[property] = state[name];
  control.addEventListener("input", () => (state[name] = control[property]));
  return control;
}

export const createDisclosure = (title, isOpen, ...children) =>
  h("details", { open: Boolean(isOpen) }, h("summary", title), h("div.stack", children));

export function createForm(selector, onSubmit, ...children) {
  const handleSubmit = (event) => {
    event.preventDefault();
    onSubmit();
  };
  return h(selector, { onsubmit: handleSubmit }, children);
}

export function createPanel(title, subtitle, ...children) {
  const id = generateId();
  const header = h("header", h("h2", { id }, title), subtitle && h("p.muted", subtitle));
  return h("section.panel", { "aria-labelledby": id }, header, children);
}

/** Isolate a user's name or label, so that right-to-left text does not reorder adjacent text. */
export const renderName = (name) => h("bdi.name", String(name));

export function renderNames(names) {
  const omittedCount = names.length - MAX_LISTED_NAMES;
  const items = names
    .slice(0, MAX_LISTED_NAMES)
    .map((name, index) => [index > 0 && ", ", h("b", renderName(name))]);
  return [items, omittedCount > 0 && ` and ${omittedCount} more`];
}

export function createTableHead(...headings) {
  const cells = headings.map((heading) => h("th", { scope: "col" }, heading));
  return h("thead", h("tr", cells));
}
