// Builds and updates elements. A string always becomes text, and is never parsed as HTML.

/** Returns an element. `name` may have classes, as in "div.card". Children that are false or null are left out. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes)) {
    if (value !== false && value != null) setAttribute(element, key, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

/** Gives `parent` these children by changing what differs, so that focus, selection and typing are kept. */
export function patch(parent, ...children) {
  const wanted = present(children).map((each) => (each instanceof Node ? each : new Text(each)));
  const existing = [...parent.childNodes];
  wanted.forEach((next, index) => {
    const old = existing[index];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName) old.replaceWith(next);
    else update(old, next);
  });
  for (const old of existing.slice(wanted.length)) old.remove();
}

function update(old, next) {
  if (old instanceof Text) {
    if (old.data !== next.data) old.data = next.data;
  } else if (old instanceof HTMLCanvasElement) {
    old.ariaLabel = next.ariaLabel; // The rest is its chart's.
  } else {
    const value = next.value;
    for (const { name } of [...old.attributes]) if (!next.hasAttribute(name)) old.removeAttribute(name);
    for (const each of next.attributes) {
      if (old.getAttribute(each.name) !== each.value) setAttribute(old, each.name, each.value);
    }
    patch(old, ...next.childNodes);
    if (old.matches("input, select") && old !== document.activeElement) old.value = value;
  }
}

function setAttribute(element, name, value) {
  // The content security policy allows a style only by this way.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

function present(children) {
  return children.flat(Infinity).filter((each) => each !== false && each != null && each !== "");
}
