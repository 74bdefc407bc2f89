// The matches and near misses that await a verdict, one at a time, each beside the candidate's enrolled walks.

import { useLayoutEffect, useState } from "preact/hooks";
import { buildPath, buildSubjectPath, sendRequest } from "../api.js";
import { Button, DialogButton, ErrorNote, Field, html, Lines, Note } from "../components.js";
import { formatCount, formatPerson, formatPersonLink, formatTime } from "../format.js";
import { List, useList } from "../list.js";
import { ProbeFigures, StoredPlayer, useProbe } from "../player.js";
import { AddedWalk, sendVerdict } from "../review.js";
import { buildHref, navigate, refreshAll, useAction, useResource, useWindowEvent } from "../state.js";

const DECISIONS = { "": "Matches and near misses", match: "Matches", unknown: "Near misses" };
const ENROLLED_WALK_COUNT = 3;
const MAX_CANDIDATES = 5;

export function InboxPage(/** @type {Route & Props} */ { page, gallery, filters: { decision }, galleryItem }) {
  const days = galleryItem?.review_days ?? 0;
  const saveRetention = (/** @type {Values} */ values) =>
    sendRequest("PUT", buildPath("galleries", gallery), { body: { review_days: Number(values.days) }, isSlow: true });
  const selectDecision = (/** @type {Props} */ { target }) =>
    navigate(buildHref(page, { gallery, decision: target.value }), { replace: true });
  const retention = days ? `Pictures are kept for ${formatCount(days, "day")}.` : "Nothing is kept for review.";
  return html`<div class="card"><${Queue} key=${decision} gallery=${gallery} decision=${decision} /></div>
    <div class="card"><div class="row spread">
      <${Field} label="Show" options=${DECISIONS} initial=${decision} onChange=${selectDecision} />
      <div class="row"><p>${retention}</p>
        <${DialogButton} text="Change" about="retention" title="Keep walks for review in ${gallery}" label="Save"
          onSubmit=${saveRetention}>
          <${Field} name="days" label="Days" type="number" min="0" max="365" step="any" required initial=${days}
            hint="0 keeps nothing. Lowering it erases older pictures at once." />
          <p>Each match and near miss keeps its silhouettes and one still. A near miss may be a stranger who has not
            consented, so say this on your notice.</p>
        <//>
      </div>
    </div></div>`;
}

/** A button that `shortcut` also activates, unless a field or a dialog has the focus. @param {Props} props */
function ShortcutButton({ shortcut, children, ...props }) {
  useWindowEvent("keydown", (event) => {
    const isModified = event.ctrlKey || event.metaKey || event.altKey || event.repeat;
    if (event.key.toUpperCase() !== shortcut || isModified || event.target.closest("input, select, dialog")) return;
    event.preventDefault();
    if (!props.isDisabled) props.onClick();
  });
  return html`<${Button} aria-keyshortcuts=${shortcut} ...${props}>
    ${children}<kbd aria-hidden="true">${shortcut}</kbd><//>`;
}

/** The displayed item changes only on the user's action, so a key never decides an item that they have not seen. */
function Queue(/** @type {Values} */ { gallery, decision }) {
  const list = useList("reviews/pending", { gallery, decision }, "search_id");
  const [currentId, setCurrentId] = useState(/** @type {string | undefined} */ (undefined));
  const [lastReview, setLastReview] = useState(/** @type {Item | null} */ (null));
  const rows = list.rows.filter(({ id, item }) => id === currentId || (item && id !== lastReview?.search_id));
  const index = rows.findIndex(({ id }) => id === currentId);
  const [previous, current, next] = [-1, 0, 1].map((offset) => rows[index + offset]);
  useLayoutEffect(() => void (current || setCurrentId(next?.id)));

  const { run, isPending, error } = useAction(async (/** @type {() => Promise<any>} */ action) => {
    await action().finally(refreshAll);
  });
  const decide = (/** @type {Props} */ verdict) =>
    run(async () => {
      setLastReview(await sendVerdict({ search_id: currentId, ...verdict }));
      setCurrentId((next ?? previous)?.id);
    });
  const undo = (/** @type {Item} */ review) =>
    run(async () => {
      await sendVerdict({ search_id: review.search_id, verdict: null, replaced: review });
      await list.refresh();
      setLastReview(null);
      if (review.outcome === "confirmed") setCurrentId(review.search_id);
    });
  const renderMove = (/** @type {string} */ label, /** @type {string} */ shortcut, /** @type {Props} */ row) =>
    html`<${ShortcutButton} shortcut=${shortcut} isDisabled=${isPending || !row}
      onClick=${() => run(async () => setCurrentId(row.id))}>${label}<//>`;
  const navigation = html`${renderMove("Previous", "K", previous)}${renderMove("Next", "J", next)}`;
  const summary = `${formatCount(list.data?.total ?? 0, "walk")} to review`;
  return html`<${List} list=${{ ...list, rows }} summary=${summary} empty="Nothing awaits a verdict.">
      ${current && html`<${PendingItem} ...${{ gallery, decide, isPending, navigation }} item=${current.item} />`}
    <//>
    <${ErrorNote} error=${error} title=${error?.status ? "Not saved" : "No answer"} />
    <div class="stack" role="status">
      ${lastReview && html`<${LastReview} ...${{ gallery, isPending }} review=${lastReview} onUndo=${undo} />`}
    </div>`;
}

/** Polls a search for its reviews and its candidates' current names. */
function useSearch(searchId = "") {
  return useResource(searchId, async () => searchId && sendRequest("GET", buildPath("searches", searchId)), 3);
}

/** Shows nothing once `review` has been replaced, or its person erased. @param {Props} props */
function LastReview({ gallery, review, isPending, onUndo }) {
  const { data } = useSearch(review.search_id);
  const current = data ? data.reviews.find(({ id }) => id === review.id) : review;
  if (!current?.subject) return null;
  const person = formatPersonLink({ ...current, gallery });
  const text =
    review.outcome === "confirmed" ? html`Confirmed ${person}.` : html`Rejected ${person}. Its picture is erased.`;
  return html`<div class="toolbar"><p>${text}</p>
      <${ShortcutButton} shortcut="U" isDisabled=${isPending} onClick=${() => onUndo(review)}>Undo<//>
    </div>
    ${review.enrolment && html`<${AddedWalk} gallery=${gallery} ...${review.enrolment} />`}`;
}

/** `item` is null once it no longer awaits a verdict. @param {Props} props */
function PendingItem({ gallery, item, decide, isPending, navigation }) {
  const probe = useProbe(item?.search_id);
  const search = useSearch(item?.search_id);
  const [choice, setChoice] = useState(/** @type {Props} */ ({}));
  if (!item) {
    return html`<${Note} tone="warn" role="status" title="This one no longer awaits a verdict"
      lines=${["Someone else reviewed it, or it has expired or been erased."]} /><div class="row">${navigation}</div>`;
  }
  const enrolled = (search.data?.candidates ?? []).filter(({ subject }) => subject);
  const candidates = [...new Map(enrolled.map((person) => [person.subject, person])).values()].slice(0, MAX_CANDIDATES);
  const person = candidates.find(({ subject }) => choice[item.search_id] === subject) ?? item;
  const isDisabled = isPending || !(probe.data || probe.error);
  const renderVerdict = (/** @type {string} */ label, /** @type {string} */ shortcut, /** @type {Props} */ verdict) =>
    html`<${ShortcutButton} shortcut=${shortcut} isDisabled=${isDisabled}
      onClick=${() => decide({ subject: person.subject, verdict: "confirmed", ...verdict })}>${label}<//>`;
  const renderCandidate = (/** @type {Item} */ candidate, /** @type {number} */ rank) =>
    html`<${ShortcutButton} shortcut=${String(rank + 1)} aria-pressed=${candidate.subject === person.subject}
      onClick=${() => setChoice({ [item.search_id]: candidate.subject })}>${formatPerson(candidate)}<//>`;
  const origin = `${formatTime(item.at)}${item.source ? `, camera ${item.source}` : ""}`;
  return html`${renderDecision(item)}
    <div class="walks comparison">
      <${ProbeFigures} probe=${probe} lines=${[origin]} />
      <${EnrolledWalks} gallery=${gallery} subject=${person.subject} name=${person.name} />
    </div>
    ${candidates.length > 1 && html`<div class="row" role="group" aria-label="Who it is">${candidates.map(renderCandidate)}</div>`}
    <div class="row spread">
      <div class="row">
        ${renderVerdict("Confirm", "C", {})}${renderVerdict("Confirm and enrol", "E", { enrol: true })}
        ${renderVerdict("Reject", "R", { subject: item.subject, verdict: "rejected" })}
      </div>
      <div class="row">${navigation}</div>
    </div>
    <p class="quiet">Enrolling adds this walk under the person's consent and expiry. Rejecting erases it now, and
      otherwise it is erased on ${formatTime(item.expires_at)}.</p>`;
}

function renderDecision(/** @type {Item} */ item) {
  if (item.decision === "match") return html`<${Note} tone="good" title=${html`Named as ${formatPerson(item)}`} />`;
  const line = html`No one was named, and ${formatPerson(item)} is only the nearest. Confirm only someone you recognise.`;
  return html`<${Note} tone="warn" title="Near miss: this may be a stranger" lines=${[line]} />`;
}

/** The person's first walks, which are the least likely to come from a mistaken review. @param {Values} person */
function EnrolledWalks(person) {
  const path = buildSubjectPath(person, "walks");
  const { data } = useResource(path, () => sendRequest("GET", path, { query: { limit: ENROLLED_WALK_COUNT } }), 5);
  return data?.items.map(
    ({ walk_id, source }) => html`<figure key=${walk_id}><${StoredPlayer} ...${person} walk_id=${walk_id} /><figcaption>
      <strong>${formatPersonLink(person)}</strong><${Lines} lines=${[`Enrolled${source ? ` from ${source}` : ""}`]} />
    </figcaption></figure>`,
  );
}
