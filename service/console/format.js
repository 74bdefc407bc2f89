// Formatting of people, numbers and times, and parsing of times.

import { hasRole } from "./api.js";
import { html } from "./components.js";
import { buildHref } from "./state.js";

const TIME_FORMAT = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium" });

/** A name with its id, since names are not unique. `bdi` isolates right-to-left text. @param {Props} person */
export const formatPerson = ({ name, subject }) =>
  html`<bdi class="name" title=${name}>${name || subject}</bdi>${name && ` (${subject})`}`;

export function formatPersonLink(/** @type {Props} */ person) {
  const href = buildHref("person", { gallery: person.gallery, id: person.subject });
  return hasRole("enrol") ? html`<a href=${href}>${formatPerson(person)}</a>` : formatPerson(person);
}

/** @type {(count: number, singular: string, plural?: string) => string} */
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${count.toLocaleString()} ${count === 1 ? singular : plural}`;
export const formatTime = (/** @type {string} */ time) => TIME_FORMAT.format(new Date(time));
export const formatCode = (/** @type {string} */ code) => code.replaceAll("_", " ");
export const formatSpan = (/** @type {Props} */ { start, end }) => `${start.toFixed(1)} to ${end.toFixed(1)} s`;
/** Formats `seconds` as h:mm:ss. */
export const formatOffset = (/** @type {number} */ seconds) =>
  `${Math.floor(seconds / 3600)}:${new Date(1000 * seconds).toISOString().slice(14, 19)}`;

export function formatOdds(/** @type {number} */ probability) {
  if (probability > 0.5) return "over 1 in 2";
  if (probability < 1e-4) return "under 1 in 10,000"; // below the resolution of any calibration
  return `1 in ${Number((1 / probability).toPrecision(2)).toLocaleString()}`;
}

/** Describes a job's tracks, or a camera's. @param {Props} counts */
export function formatTraffic({ tracks, expected_false_sightings: total, expected_false_sightings_per_day: daily }) {
  const estimate = `${Number((daily ?? total).toPrecision(1))} false sightings${daily === undefined ? "" : " a day"}`;
  return formatCount(tracks, "track") + (tracks ? `; an estimated ${estimate}` : "");
}

export function formatFrameCounts(/** @type {Props} */ { frames_used, dropped, quality }) {
  const counts = Object.entries(dropped).map(([reason, count]) => `${count} ${formatCode(reason)}`);
  const facts = [`${formatCount(frames_used, "frame")} used`, counts.length && `dropped: ${counts.join(", ")}`];
  return [...facts, quality !== null && `quality ${quality}`].filter(Boolean).join("; ");
}

/** Converts the value of a `datetime-local` input to UTC. An invalid value is left for the service to refuse. */
export const parseLocalTime = (/** @type {string} */ value) => value && (new Date(value).toJSON() ?? value);

/** `until` includes its whole second, or its whole minute if it has no seconds. @param {Values} filters */
export function parseTimeRange({ since, until }) {
  const end = until && `${until}${until.split(":").length === 2 ? ":59" : ""}.999`;
  return { since: parseLocalTime(since), until: parseLocalTime(end) };
}
