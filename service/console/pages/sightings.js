// When enrolled people were seen: a timeline, a table for review, and each sighting in the reviewer's own video.

import { useState } from "preact/hooks";
import { buildPath, buildSubjectPath, saveFile, sendRequest } from "../api.js";
import { DialogButton, ErrorNote, Field, html, ID_INPUT, Lines, TIME_INPUT } from "../components.js";
import { Footage } from "../footage.js";
import { formatOdds, formatOffset, formatPerson, formatPersonLink, formatTime, parseTimeRange } from "../format.js";
import { FilterForm, StableHeight, Table, useList } from "../list.js";
import { KeptProbe } from "../player.js";
import { Review } from "../review.js";
import { buildHref, useResource } from "../state.js";
import { FileButton } from "../upload.js";

const MAX_LANES = 12;
const MAX_SEARCH_IDS = 100; // in one query
const VERDICTS = { "": "Any", unreviewed: "Not reviewed", confirmed: "Confirmed", rejected: "Rejected" };
const FIELDS = {
  subject: { label: "Person's id", ...ID_INPUT },
  source: { label: "Camera", ...ID_INPUT },
  direction: { label: "Direction", options: { "": "Any", in: "In", out: "Out" } },
  verdict: { label: "Verdict", options: VERDICTS },
};

/** The files that the user has sent or opened, by job id. @type {Map<string, Part[]>} */
export const openedFiles = new Map();

export const formatJobLink = (/** @type {Props} */ { gallery, job_id, job = job_id, filename }) =>
  html`<a href=${buildHref("recordings", { gallery, job })}><bdi>${filename ?? `Job ${job.slice(0, 8)}`}</bdi></a>`;
const formatWhen = (/** @type {Item} */ { at, start }) => (at ? formatTime(at) : `${formatOffset(start)} in the file`);

/** @type {(gallery: string, filters: Values) => Props} */
function buildSightingsQuery(gallery, filters) {
  const { subject, source, camera, job, direction, verdict } = filters;
  return { gallery, subject, source, camera, job, direction, verdict, ...parseTimeRange(filters) };
}

export function SightingsPage(/** @type {Route} */ route) {
  async function exportCsv(/** @type {Values} */ filters) {
    const query = buildSightingsQuery(route.gallery, filters);
    saveFile("sightings.csv", await sendRequest("GET", "sightings.csv", { query, isSlow: true }));
  }
  return html`<${FilterForm} ...${route} fields=${FIELDS} onExport=${exportCsv} />
    <div class="card"><${SightingTable} ...${route} /></div>`;
}

/** One line about `person`. It is always present, so that nothing below it moves. @param {Props} person */
export function LastSeen(person) {
  const path = buildSubjectPath(person, "last-seen");
  const { data, error } = useResource(path, () => sendRequest("GET", path), 3);
  if (!data?.at) return html`<p class="quiet">${data ? "Not seen yet" : (error?.message ?? "Loading…")}</p>`;
  const { at, source, direction, verdict } = data;
  return html`<p>Last seen ${formatTime(at)}${source && ` at ${source}`}${direction && `, going ${direction}`}
    ${" "}<span class="badge ${verdict ? "good" : ""}">${verdict ?? "not reviewed"}</span></p>`;
}

const COLUMNS = /** @type {Columns} */ ({
  When: formatWhen,
  Who: (item) => html`${formatPersonLink(item)}<p class="quiet">
    Risk of a false match: ${formatOdds(item.false_match_probability)}${item.extrapolated && " (estimate)"}</p>`,
  Where: (item) => html`${item.job && html`<p>${formatJobLink(item)} at ${formatOffset(item.start)}</p>`}
    ${item.source && html`<p>Camera ${item.source}</p>`}
    ${item.direction && html`<p><span class="badge choice">Going ${item.direction}</span></p>`}
    <${DialogButton} text="Show" about="${item.subject}, ${formatWhen(item)}" label=""
      title=${html`${formatPerson(item)}, ${formatWhen(item)}`}><${SightingFootage} ...${item} /><//>`,
  Review: (item) => html`<${Review} ...${item} about=", ${formatWhen(item)}" />`,
});

export function SightingTable(/** @type {Props} */ { gallery, filters, empty }) {
  const { subject, job } = filters;

  /** A row stays after a review takes it out of the `verdict` filter, so that the review can be withdrawn. */
  async function reloadItems(/** @type {string[]} */ ids) {
    const [items, query] = [/** @type {Item[]} */ ([]), { gallery, subject, job }];
    while (ids.length) {
      const search_id = ids.splice(0, MAX_SEARCH_IDS);
      items.push(...(await sendRequest("GET", "sightings", { query: { ...query, search_id } })).items);
    }
    return items;
  }
  const list = useList("sightings", buildSightingsQuery(gallery, filters), "search_id", { reloadItems });
  const items = list.rows.flatMap(({ item }) => item ?? []);
  const timeline = renderTimeline(job ? items : items.filter(({ at }) => at));
  const header = html`<${StableHeight} isFrozen=${items.length < list.rows.length}>${timeline}<//>`;
  empty ??= Object.keys(filters).length ? "No sighting matches." : `No one in ${gallery} has been sighted yet.`;
  return html`<div class="stack sightings"><${Table} ...${{ list, header, empty }} columns=${COLUMNS} /></div>`;
}

/** A lane for each of the latest people, with a mark for each sighting. @param {Item[]} sightings Latest first. */
function renderTimeline(sightings) {
  if (!sightings.length) return null;
  const getTime = (/** @type {Item} */ { start, at }) => (at ? Date.parse(at) : start);
  const [first, last] = [sightings[sightings.length - 1], sightings[0]];
  const getFraction = (/** @type {Item} */ item) => (getTime(item) - getTime(first)) / (getTime(last) - getTime(first));
  const renderLane = (/** @type {Item[]} */ items) =>
    html`<bdi class="name">${items[0].name ?? items[0].subject}</bdi><div class="lane">
      ${items.map((item) => html`<i title=${formatWhen(item)} style="left: ${100 * getFraction(item) || 0}%" />`)}
    </div>`;
  const lanes = [...Map.groupBy(sightings, ({ subject }) => subject).values()];
  return html`<div class="timeline" role="img" aria-label="A timeline of the sightings below">
    ${lanes.slice(0, MAX_LANES).map(renderLane)}
    <span class="quiet">${lanes.length > MAX_LANES && `and ${lanes.length - MAX_LANES} more`}</span>
    <div class="row spread"><${Lines} lines=${[formatWhen(first), first !== last && formatWhen(last)]} /></div>
  </div>`;
}

/** Plays a file from the user's disk at the sighting. A camera's file needs its start time. @param {Item} sighting */
function SightingFootage({ search_id, job, camera, filename, subject, name, at, start, box }) {
  const [parts, setParts] = useState(openedFiles.get(job));
  const [fileStart, setFileStart] = useState("");
  const path = job ? buildPath("jobs", job) : buildPath("cameras", camera);
  const { data, error } = useResource(path, () => sendRequest("GET", path), 0);
  const options = data ?? (error && !job && {}); // only an admin may read a camera's video options
  const isWrongFile = parts && data?.size_bytes && data.size_bytes !== parts[0].blob.size;
  if (job && parts && data && !isWrongFile) openedFiles.set(job, parts);
  const seconds = job ? box.seconds : (Date.parse(at) - Date.parse(fileStart)) / 1000 + box.seconds - start;
  const marks = [{ label: name ?? subject, tone: "choice", boxes: [{ ...box, seconds }] }];
  const startField = html`<${Field} label="The file begins at" ...${TIME_INPUT}
    onChange=${(/** @type {Props} */ event) => setFileStart(event.target.value)} />`;
  const problem = isWrongFile ? { message: "Its size differs from that of the file that was searched." } : job && error;
  const isReady = parts && options && !problem && seconds >= 0;
  return html`<p>They were at left ${box.left}, top ${box.top}, right ${box.right}, bottom ${box.bottom}, in pixels.</p>
    <${KeptProbe} search_id=${search_id} />
    <p>To see the video, open your copy of <bdi>${filename ?? "the recording"}</bdi>, which is not uploaded.</p>
    <div class="row"><${FileButton} label="Open the file" onChoose=${setParts} /></div>
    ${!job && startField}<${ErrorNote} error=${problem} />
    ${isReady && html`<${Footage} key=${seconds} parts=${parts} options=${options} marks=${marks} />`}`;
}
