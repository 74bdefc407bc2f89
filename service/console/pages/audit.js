// The audit log, newest first.

import { saveFile, sendRequest } from "../api.js";
import { html, ID_INPUT, Lines } from "../components.js";
import { formatCode, formatPerson, formatPersonLink, formatTime, parseTimeRange } from "../format.js";
import { FilterForm, Table, useList } from "../list.js";

const ACTIONS = `identify verify compare review enrol inspect embed scan read_masks export_subject rename_subject
  change_id merge_subjects erase_walk erase_subject erase_gallery expire set_gallery create_job cancel_job set_camera
  remove_camera create_webhook remove_webhook create_key revoke_key backup restore trial`;
const ACTION_LABELS = Object.fromEntries(ACTIONS.split(/\s+/).map((code) => [code, formatCode(code)]));

/** A subject's id applies to one gallery, so it overrides `scope`. @param {string} gallery @param {Values} filters */
function buildAuditQuery(gallery, { subject, action, key, source, scope, candidates, ...times }) {
  const relation = subject && !candidates && "subject";
  return { subject, action, key, source, relation, gallery: (subject || !scope) && gallery, ...parseTimeRange(times) };
}

export function AuditPage(/** @type {Route} */ route) {
  const fields = {
    subject: { label: `Person's id in ${route.gallery}`, ...ID_INPUT },
    candidates: { label: "Searches as a runner-up", options: { "": "Leave out", yes: "Include" } },
    action: { label: "Action", options: { "": "Any", ...ACTION_LABELS } },
    scope: { label: "Galleries", options: { "": `Only ${route.gallery}`, all: "All, with keys and comparisons" } },
    key: { label: "Key name", maxlength: 256 },
    source: { label: "Source", ...ID_INPUT },
  };
  async function exportCsv(/** @type {Values} */ filters) {
    const query = buildAuditQuery(route.gallery, filters);
    saveFile("audit.csv", await sendRequest("GET", "audit.csv", { query, isSlow: true }));
  }
  return html`<${FilterForm} ...${route} fields=${fields} onExport=${exportCsv} />
    <div class="card"><${AuditTable} ...${route} /></div>`;
}

const renderReview = (/** @type {Item} */ review) =>
  html`<p><span class="badge ${review.verdict === "confirmed" ? "good" : "bad"}">${review.verdict}</span>
    ${" "}${review.subject ? formatPerson(review) : "(erased)"} by ${review.key}</p>`;

const COLUMNS = /** @type {Columns} */ ({
  When: (row) => formatTime(row.at),
  Action: (row) => html`${formatCode(row.action)}<${Lines} lines=${[row.search_id?.slice(0, 8)]} />`,
  Outcome: ({ outcome, details }) => formatCode([outcome, details.reason ?? details.code].filter(Boolean).join(": ")),
  About: (row) => {
    if (row.relation === "candidate") return html`<span class="badge warn">only a runner-up</span>`;
    if (row.action.endsWith("_key")) return `The key ${row.details.name}`;
    return row.subject ? formatPersonLink(row) : row.subject_ref && "(erased)";
  },
  Review: (row) => row.reviews.map(renderReview),
  Where: (row) => [row.gallery, row.source].filter(Boolean).join(" · "),
  Key: (row) => row.key,
});

export function AuditTable(/** @type {Route} */ { gallery, filters }) {
  const list = useList("audit", buildAuditQuery(gallery, filters), "id", { pollSeconds: 5 });
  return html`<${Table} list=${list} columns=${COLUMNS} empty="Nothing in the log matches." />`;
}
