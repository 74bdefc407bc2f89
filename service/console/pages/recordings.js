// Searches long recordings, and shows their jobs.

import { buildPath, sendRequest } from "../api.js";
import { DialogButton, Field, Form, html, ID_INPUT, Lines, TIME_INPUT } from "../components.js";
import { formatCode, formatCount, formatOffset, formatTime, formatTraffic, parseLocalTime } from "../format.js";
import { Table, useList } from "../list.js";
import { Card } from "../results.js";
import { readFirstFrame, SceneEditor } from "../scene.js";
import { buildHref } from "../state.js";
import { buildBody, useChooser } from "../upload.js";
import { formatJobLink, openedFiles, SightingTable } from "./sightings.js";

/** @type {Values} */
const GAP_CAUSES = { unreadable_file: "damaged or cut short", invalid_rate: "too few frames a second" };

export const BudgetField = (/** @type {Props} */ { initial = 0.1 }) =>
  html`<${Field} name="budget" label="False sightings a day" type="number" min="0.000001" max="1000000" step="any"
    required initial=${initial} hint="A higher budget misses fewer people." />`;

/** @param {Item} job @param {number} maxGapCount */
function renderCoverage({ seconds, searched_seconds, gaps }, maxGapCount) {
  if (searched_seconds === null) return `Reached ${formatOffset(seconds)}`;
  const formatGap = (/** @type {Item} */ { start, end, code }) =>
    `Not searched: ${formatOffset(start)} to ${formatOffset(end)}, ${GAP_CAUSES[code] ?? formatCode(code)}`;
  const overflow = gaps.length > maxGapCount && `and ${formatCount(gaps.length - maxGapCount, "more gap")}`;
  return html`${formatOffset(searched_seconds)} of ${formatOffset(Math.max(seconds, gaps.at(-1)?.end ?? 0))}
    <${Lines} style="warn" lines=${[...gaps.slice(0, maxGapCount).map(formatGap), overflow]} />`;
}

function renderState(/** @type {Item} */ { job_id, filename, state, progress, error, finished_at, gaps, remedy }) {
  const [name, hasGaps] = [filename ?? job_id.slice(0, 8), state === "done" && gaps.length > 0];
  const controls = html`<progress value=${progress} aria-label="Progress of ${name}" />
    <${DialogButton} text="Stop" about=${name} isDanger title="Stop searching ${name}?"
      onSubmit=${() => sendRequest("DELETE", buildPath("jobs", job_id))}>
      <p>The recording will be deleted. The sightings in the part that has been searched will be kept.</p>
    <//>`;
  return html`<span class="badge ${hasGaps ? "warn" : state}">${state}${hasGaps && ", with gaps"}</span>
    <${Lines} lines=${[error?.detail, remedy]} />${!finished_at && controls}`;
}

/** @type {(maxGapCount: number) => Columns} */
const buildColumns = (maxGapCount) => ({
  Recording: (job) => html`${formatJobLink(job)}<${Lines} lines=${[job.source, formatTime(job.created_at)]} />`,
  State: renderState,
  Searched: (job) => renderCoverage(job, maxGapCount),
  Found: (job) => {
    const repeats = job.repeated_sightings > 0 && `${job.repeated_sightings} more found before`;
    return html`${job.finished_at ? formatCount(job.sightings, "sighting") : "Listed when it ends"}
      <${Lines} lines=${[repeats, formatTraffic(job)]} />`;
  },
});

function JobPage(/** @type {Route} */ { gallery, filters: { job } }) {
  const loadPage = async () => ({ items: [await sendRequest("GET", buildPath("jobs", job))] });
  const list = useList("jobs", { job }, "job_id", { loadPage });
  const item = list.rows[0]?.item;
  const isComplete = item?.state === "done" && !item.gaps.length;
  const scope = isComplete ? "" : " in the part that has been searched";
  const empty = item?.repeated_sightings
    ? "Its sightings are listed under another recording."
    : `No one was sighted${scope}.`;
  const sightings = html`<div class="card"><h3>Sightings in the gallery ${item?.gallery}</h3>
    <${SightingTable} gallery=${item?.gallery} filters=${{ job }} empty=${empty} /></div>`;
  return html`<p><a href=${buildHref("recordings", { gallery })}>All recordings</a></p>
    <div class="card"><${Table} list=${list} columns=${buildColumns(Infinity)} /></div>
    ${item?.finished_at && (item.searched_seconds !== 0 || item.sightings > 0) && sightings}`;
}

function JobsPage(/** @type {Route} */ { page, gallery }) {
  const chooser = useChooser("a recording", { isRecording: true });
  const list = useList("jobs", { gallery }, "job_id", { pageSize: 10 });

  function createJob(
    /** @type {Values} */ { began, source, budget, line, region, ...options },
    /** @type {any} */ form,
  ) {
    const upload = chooser.read(options);
    const body = buildBody(upload, { recorded_at: parseLocalTime(began), source, budget, line, region });
    return new Card(page, html`<bdi>${upload.title}</bdi> in the gallery ${gallery}`).run(async (onProgress) => {
      const job = await sendRequest("POST", "jobs", { query: { gallery }, body, onProgress });
      openedFiles.set(job.job_id, upload.parts);
      if (chooser.clear()) form.elements.began.value = "";
      list.showLatest();
      return html`<p>Queued: ${formatJobLink(job)}</p>`;
    });
  }
  function loadPicture(/** @type {HTMLFormElement} */ form) {
    const { parts, options } = chooser.read(/** @type {Values} */ (Object.fromEntries(new FormData(form))));
    return readFirstFrame(parts[0].blob, options);
  }
  const empty = `No recording has been searched in ${gallery}.`;
  return html`<div class="card"><${Form} label="Search in ${gallery}" onSubmit=${createJob} isLocking>
      ${chooser.node}
      <div class="fields">
        <${Field} name="began" label="It began at (optional)" hint="By default, the file's time." ...${TIME_INPUT} />
        <${Field} name="source" label="Camera (optional)" hint="Its overlapping recordings give each pass once."
          ...${ID_INPUT} /><${BudgetField} />
      </div>
      <details onInvalidCapture=${(/** @type {Props} */ event) => event.currentTarget.setAttribute("open", "")}>
        <summary>Door line and region</summary><${SceneEditor} loadPicture=${loadPicture} />
      </details>
    <//></div>
    <div class="card last"><${Table} list=${list} columns=${buildColumns(3)} empty=${empty} /></div>`;
}

export const RecordingsPage = (/** @type {Route} */ route) =>
  html`<${route.filters.job ? JobPage : JobsPage} ...${route} />`;
