// Identifies each person in an upload, and shows their candidates for review.

import { buildPath, hasRole, sendRequest } from "../api.js";
import { ErrorNote, Field, Form, html, ID_INPUT, Lines, Note } from "../components.js";
import { Footage } from "../footage.js";
import { formatFrameCounts, formatOdds, formatPerson, formatPersonLink, formatSpan } from "../format.js";
import { PassFigure, PassFigures, StoredPlayer } from "../player.js";
import { Card, ReportButton } from "../results.js";
import { Review } from "../review.js";
import { useResource } from "../state.js";
import { buildBody, useChooser } from "../upload.js";

const REASONS = /** @type {Values} */ ({
  no_one_close: "No match",
  weak_match: "Not sure enough",
  ambiguous: "Cannot tell",
  resembles_many: "Cannot tell",
  degraded_walk: "Poor masks",
  empty_gallery: "No one is enrolled",
  uncalibrated: "The model is not calibrated",
});

export function IdentifyPage(/** @type {Route} */ { page, gallery }) {
  const chooser = useChooser();

  function search(/** @type {Values} */ values) {
    const [upload, query] = [chooser.read(values), { gallery, pictures: true, report: true }];
    return new Card(page, html`<bdi>${upload.title}</bdi> in the gallery ${gallery}`).run(async (onProgress) => {
      const body = buildBody(upload, { source: values.source });
      const reply = await sendRequest("POST", "tracks", { query, body, onProgress });
      return html`<${SearchResult} gallery=${gallery} upload=${upload} ...${reply} />`;
    });
  }
  return html`<div class="card"><${Form} label="Identify in ${gallery}" onSubmit=${search}>${chooser.node}
    <div class="fields"><${Field} name="source" label="Camera (optional)" ...${ID_INPUT} /></div>
  <//></div>`;
}

/** Polls each search for its reviews and its candidates' current names. @param {Item} props */
function SearchResult({ gallery, upload, tracks: original, refused, pictures, report }) {
  const loadSearch = (/** @type {Item} */ track) => sendRequest("GET", buildPath("searches", track.search_id));
  const { data, error } = useResource("searches", () => Promise.all(original.map(loadSearch)), 3);
  const tracks = original.map((track, index) => {
    const { reviews = [], candidates: current = [] } = data?.[index] ?? {};
    const candidates = track.candidates.map((candidate, rank) => ({ ...candidate, ...current[rank], gallery }));
    return /** @type {Item} */ ({ ...track, reviews, candidates, prefix: original.length > 1 ? `${index + 1}. ` : "" });
  });
  const marks = tracks.map(({ subject, prefix, candidates: [best], boxes }) => {
    const label = prefix + (subject ? (best.name ?? best.subject ?? "Erased") : "Unknown");
    return { label, tone: subject ? "good" : "warn", boxes };
  });
  for (const { boxes } of refused) marks.push({ label: "Not used", tone: "bad", boxes });
  const hasNoErasure = tracks.every(({ candidates }) => candidates.every(({ subject }) => subject));
  return html`${tracks.map(renderDecision)}<${Footage} ...${upload} marks=${marks} />
    ${tracks.map((track) => html`<${Candidates} key=${track.search_id} ...${{ ...track, pictures, upload }} />`)}
    <${PassFigures} passes=${refused} pictures=${pictures} />
    <p class="quiet">Arrows show where the outline moves next, and red frames were dropped. Press a walk to pause.</p>
    <${ErrorNote} error=${error} title="Names and verdicts are not up to date" />
    ${hasNoErasure && html`<${ReportButton} report=${report} name="search-${tracks[0].search_id.slice(0, 8)}" />`}`;
}

function renderDecision(/** @type {Item} */ { subject, reason, remedy, prefix, false_match_target, candidates }) {
  const [best] = candidates;
  if (!subject) {
    const advice = reason === "uncalibrated" ? "Tell whoever runs the service." : remedy;
    const lines = [advice, best && "Those below are only the nearest: a stranger has them too."];
    return html`<${Note} tone="warn" title="${prefix}Unknown. ${REASONS[reason]}" lines=${lines} />`;
  }
  if (!best.subject) return html`<${Note} tone="warn" title="${prefix}The person who matched has been erased" />`;
  const odds = formatOdds(best.false_match_probability) + (best.extrapolated ? ", by extrapolation" : "");
  const risk = `The chance that a stranger would match this well is ${odds}.`;
  const lines = [`${risk} The limit is ${formatOdds(false_match_target)}.`];
  return html`<${Note} tone="good" title=${html`${prefix}Match: ${formatPerson(best)}`} lines=${lines} />`;
}

function Candidates(/** @type {Item} */ { prefix, search_id, walk, passes, candidates, reviews, pictures, upload }) {
  const decisive = passes.find((pass) => pass.decisive);
  const otherPasses = passes.filter((pass) => pass !== decisive);
  const lines = [decisive && formatSpan(decisive), formatFrameCounts(walk), `Search ${search_id.slice(0, 8)}`];
  const probe = { style: "probe", title: "This walk", pass: decisive ?? { number: 1, walk }, pictures, lines };
  const buildUpload = hasRole("enrol") && (() => buildBody(upload, { point: decisive?.point }));

  function renderCandidate(/** @type {Item} */ candidate) {
    const { subject, walk_id, distance, false_match_probability: probability } = candidate;
    if (!subject) return html`<figure key=${walk_id}><div class="screen">Erased</div></figure>`;
    const risk = probability > 0.5 ? "No closer than a stranger" : `Risk of a false match: ${formatOdds(probability)}`;
    return html`<figure key=${walk_id}><${StoredPlayer} ...${candidate} /><figcaption>
      <strong>${formatPersonLink(candidate)}</strong>
      <${Review} ...${candidate} ...${{ search_id, reviews, buildUpload }} about=${prefix && ` for ${prefix}`} />
      <${Lines} lines=${[`Distance ${distance.toFixed(2)}`, probability !== null && risk]} />
    </figcaption></figure>`;
  }
  return html`${prefix && html`<h4>${prefix}Candidates</h4>`}
    <div class="walks"><${PassFigure} ...${probe} />${candidates.map(renderCandidate)}</div>
    ${otherPasses.length > 0 && html`<h4>Their other passes</h4>`}
    <${PassFigures} passes=${otherPasses} pictures=${pictures} />`;
}
