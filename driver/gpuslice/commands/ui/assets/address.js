// Makes and reads the page's addresses. All that a view shows follows from its address.

/** The path of the map, which holds the secret. */
export const ROOT = new URL("..", import.meta.url).pathname;

export function addressOf(path, query = {}) {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return ROOT + path + (text && `?${text}`);
}

/** `workload` is written as in job/train. */
export function workloadAddress(namespace, workload) {
  const [kind, ...name] = workload.split("/");
  return addressOf(["workloads", namespace, kind, name.join("/")].map(encodeURIComponent).join("/"));
}

export const currentPath = () => location.pathname.slice(ROOT.length);
export const currentQuery = () => Object.fromEntries(new URLSearchParams(location.search));

/** Returns the present address with these parts of its query changed. */
export const changed = (changes) => addressOf(currentPath(), { ...currentQuery(), ...changes });
