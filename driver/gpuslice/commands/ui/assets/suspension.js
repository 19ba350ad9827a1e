// Shows that a slice is suspended, or runs in the room of one that is.

import { h } from "./dom.js";
import { age, size } from "./format.js";
import { badge, faint } from "./parts.js";

const CAUSES = {
  Idle: "it was idle",
  Requested: "on request",
  Held: "held until resumed",
  TakingTurns: "taking turns",
  Displaced: "its room's owner woke",
  Reclaimed: "its quota was reclaimed",
};

export const isSuspended = (slice) => slice.suspension?.phase === "suspended";

/** Takes the place of a slice's bars, since it has nothing on the GPU. */
export function suspension({ cause, since, waitingSince }, memory) {
  const ago = (instant) => age((Date.now() - Date.parse(instant)) / 1000);
  return h(
    "span",
    badge(`suspended ${ago(since)}`, "calm"),
    " ",
    faint(`${size(memory)}, ${CAUSES[cause] ?? cause}`),
    " ",
    waitingSince && badge(`a call has waited ${ago(waitingSince)}`, "warn"),
  );
}

/** Returns a badge for a slice that is on its way to or from the GPU, or that may have to give its room back. */
export function sliceState(slice) {
  if (slice.suspension) return !isSuspended(slice) && badge(slice.suspension.phase, "calm");
  return Boolean(slice.inLentRoom) && badge("in lent room", "warn");
}
