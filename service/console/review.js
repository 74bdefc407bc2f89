// Confirming or rejecting one candidate of one search, enrolling its walk, and withdrawing that verdict.

import { useState } from "preact/hooks";
import { buildPath, sendRequest, session } from "./api.js";
import { Button, Dialog, ErrorNote, html, Lines, Note } from "./components.js";
import { formatCode, formatPerson, formatPersonLink, formatTime } from "./format.js";
import { refreshAll, useAction } from "./state.js";

const VERDICTS = { Confirm: "confirmed", Reject: "rejected", Withdraw: null };

/**
 * A null `verdict` withdraws `replaced`. Otherwise its id is sent as a precondition, so the service refuses to replace a
 * review that the user has not seen. @param {Props} review
 */
export function sendVerdict({ search_id, subject, verdict, replaced, enrol }) {
  const path = buildPath("searches", search_id, "reviews");
  const body = { verdict, subject, enrol, replaces: replaced?.id ?? null };
  return verdict ? sendRequest("POST", path, { body, isSlow: enrol }) : sendRequest("DELETE", `${path}/${replaced.id}`);
}

/** Confirms and enrols. If the walk was not kept, sends the upload that `buildUpload` returns. @param {Props} review */
async function confirmAndEnrol({ buildUpload, ...review }) {
  try {
    return (await sendVerdict({ ...review, enrol: true })).enrolment;
  } catch (/** @type {any} */ error) {
    if (error.code !== "walk_not_kept") throw error;
    await sendVerdict(review);
    return sendRequest("POST", buildPath("searches", review.search_id, "walk"), { body: buildUpload() });
  }
}

/** A reason to check a walk that has been enrolled. @param {Props} flag */
export function FlagNote({ gallery, code, detail, other_subject }) {
  const other = other_subject && html`, ${formatPersonLink({ gallery, subject: other_subject })}`;
  return html`<${Note} tone="warn" title=${html`Check this walk: ${formatCode(code)}${other}`} lines=${[detail]} />`;
}

export function AddedWalk(/** @type {Item} */ { gallery, duplicate, consent, expires_at, flags }) {
  const terms = html`${consent ? html`Consent: <bdi>${consent}</bdi>.` : "No consent reference."}
    ${expires_at ? ` Expires ${formatTime(expires_at)}.` : " No expiry."}`;
  return html`<${Lines} lines=${[duplicate ? "They had this walk already." : html`The walk is enrolled. ${terms}`]} />
    ${flags?.map((flag) => html`<${FlagNote} gallery=${gallery} ...${flag} />`)}`;
}

/**
 * `about` distinguishes this control from others for the same person. With `buildUpload`, which returns the searched
 * upload's body, it also offers to enrol the walk.
 */
export function Review(/** @type {Item} */ { gallery, search_id, subject, name, reviews, about, buildUpload }) {
  const review = reviews.find((candidate) => candidate.subject === subject);
  const [override, setOverride] = useState(/** @type {Props | null} */ (null));
  const [addedWalk, setAddedWalk] = useState(/** @type {Item | null} */ (null));
  const { run, isPending, error } = useAction(async ({ verdict, replaced, isEnrolment }) => {
    const fields = { search_id, subject, verdict, replaced };
    const request = isEnrolment ? confirmAndEnrol({ ...fields, buildUpload }) : sendVerdict(fields).then(() => null);
    await request.then(setAddedWalk).then(refreshAll, (reason) => {
      refreshAll();
      throw reason;
    });
  });
  const submit = (/** @type {Props} */ change) => {
    const isOverride = review && review.key !== session.key?.name && review.verdict !== change.verdict;
    return (isOverride ? setOverride : run)({ ...change, replaced: review });
  };

  function renderButton(/** @type {[string, string | null]} */ [label, verdict]) {
    const isCurrent = verdict === (review?.verdict ?? null);
    return html`<${Button} aria-label="${label} ${subject}${about}" isDisabled=${isPending || (isCurrent && !verdict)}
      aria-pressed=${verdict && isCurrent} onClick=${() => isCurrent || submit({ label, verdict })}>
      ${label}<//>`;
  }
  const renderOverride = (/** @type {Props} */ { label, replaced: { key, verdict, at } }) =>
    html`<${Dialog} title="Change another reviewer's verdict?" label=${label} isDanger onSubmit=${() => run(override)}
      onClose=${() => setOverride(null)}>
      <p>${key} ${verdict} ${formatPerson({ subject, name })} on ${formatTime(at)}.</p><//>`;
  const enrolButton = html`<div class="row"><${Button} aria-label="Confirm and enrol ${subject}${about}"
    isDisabled=${isPending || review?.walk_id}
    onClick=${() => submit({ label: "Confirm and enrol", verdict: "confirmed", isEnrolment: true })}>
    Confirm and enrol<//></div>`;
  const outcome = review && `${review.verdict}${review.walk_id ? " and enrolled" : ""} by ${review.key}`;
  const status = isPending ? "Saving…" : (outcome ?? "Not reviewed");
  const isAddedWalkCurrent = addedWalk && (addedWalk.duplicate || addedWalk.walk_id === review?.walk_id);
  return html`<div class="review">
    <div class="row">${Object.entries(VERDICTS).map(renderButton)}</div>${buildUpload && enrolButton}
    <p class="quiet" role="status" title=${review && `${status}, ${formatTime(review.at)}`}>${status}</p>
    ${isAddedWalkCurrent && html`<${AddedWalk} gallery=${gallery} ...${addedWalk} />`}
    <${ErrorNote} error=${error} title=${error?.status ? "Not saved" : "No answer"} />
    ${override && renderOverride(override)}
  </div>`;
}
