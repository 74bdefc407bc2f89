// Enrols a person from a walk.

import { buildSubjectPath, catchNotFound, sendRequest } from "../api.js";
import { Button, Field, Form, html, ID_INPUT, Note } from "../components.js";
import { formatCount, formatPerson, formatPersonLink, formatTime, parseLocalTime } from "../format.js";
import { PassFigures } from "../player.js";
import { Card, PassChooser } from "../results.js";
import { FlagNote } from "../review.js";
import { useResource } from "../state.js";
import { buildBody, useChooser } from "../upload.js";

/** The form keeps its values until they are enrolled. @param {Route & {isMissing: boolean}} props */
export function EnrolPage({ page, gallery, filters, isMissing }) {
  const chooser = useChooser();

  function submit(
    /** @type {Values} */ { subject, name, source, consent, expiry, ...options },
    /** @type {any} */ form,
  ) {
    const upload = chooser.read(options);
    const terms = { source, consent, expires_at: parseLocalTime(expiry && `${expiry}T00:00`) };
    const card = new Card(page, html`<bdi>${upload.title}</bdi> as ${subject} in the gallery ${gallery}`);
    const clearForm = () => form.elements.subject.value === subject && chooser.clear() && form.reset();
    return enrolWalk({ card, gallery, subject, name, upload, terms, clearForm });
  }
  const tomorrow = new Date(Date.now() + 86_400_000).toLocaleDateString("sv");
  const label = isMissing ? `Create the gallery ${gallery} and enrol` : `Enrol in ${gallery}`;
  return html`<div class="card"><${Form} label=${label} onSubmit=${submit} isLocking>
    ${chooser.node}
    <div class="fields">
      <${Field} name="subject" label="Id" required placeholder="emp-0042" initial=${filters.id} ...${ID_INPUT} />
      <${Field} name="name" label="Name (optional)" maxlength="256" />
      <${Field} name="source" label="Camera (optional)" ...${ID_INPUT} />
      <${Field} name="consent" label="Consent reference (optional)" maxlength="256" hint="Kept with this upload." />
      <${Field} name="expiry" label="Erase this upload on (optional)" type="date" min=${tomorrow} max="9000-01-01"
        hint="Their other walks keep their own dates." />
    </div>
  <//></div>`;
}

/**
 * Sends the walk, or shows a question whose answer calls this again. `enrolment` has the submitted values, and the
 * answers so far: `point` in the video, and `approved`, the existing subject to whom the user agreed to add the walk.
 * @type {(enrolment: Props & {card: Card}) => Promise<void>}
 */
const enrolWalk = (enrolment) =>
  enrolment.card.run(async (onProgress) => {
    const { subject, upload, terms, point, approved } = enrolment;
    const loadSubject = () => sendRequest("GET", buildSubjectPath(enrolment)).catch(catchNotFound);
    const existing = await loadSubject();
    if (existing && JSON.stringify(existing) !== JSON.stringify(approved)) return renderTakenId(enrolment, existing);
    const name = existing?.name ?? enrolment.name;
    const body = buildBody(upload, { ...terms, name, point, new_subject: !existing });
    try {
      const options = { query: { pictures: true }, body, onProgress };
      const reply = await sendRequest("POST", buildSubjectPath(enrolment, "walks"), options);
      enrolment.clearForm();
      return html`<${WhileEnrolled} ...${enrolment}>${renderOutcome({ ...enrolment, ...terms, name }, reply)}<//>`;
    } catch (/** @type {any} */ error) {
      const concurrent = ["subject_exists", "name_conflict"].includes(error.code) && (await loadSubject());
      if (concurrent) return renderTakenId(enrolment, concurrent);
      if (!["several_people", "different_people"].includes(error.code) || !error.pictures) throw error;
      const retry = (/** @type {Values} */ { point }) => enrolWalk({ ...enrolment, point });
      return html`<${PassChooser} title=${html`Which is ${formatPerson({ subject, name })}?`} upload=${upload}
        message="${error.message} No one is enrolled yet." label="Enrol the selected person as ${subject}"
        pictures=${error.pictures} onChoose=${retry} />`;
    }
  });

/** @param {Props & {card: Card}} enrolment @param {Item} existing */
function renderTakenId(enrolment, existing) {
  const isNameIgnored = enrolment.name && existing.name && enrolment.name !== existing.name;
  const lines = [
    `They have ${formatCount(existing.walks, "walk")}. If this is someone else, enrol them under another id.`,
    isNameIgnored && html`The name that you typed, <bdi>${enrolment.name}</bdi>, will not be used.`,
  ];
  const approve = () => enrolWalk({ ...enrolment, approved: existing });
  return html`<${WhileEnrolled} ...${enrolment}>
    <${Note} tone="warn" title=${html`This id is taken by ${formatPerson(existing)}`} lines=${lines} />
    <div class="row"><${Button} class="danger" onClick=${approve}>Add the walk to ${existing.subject}<//></div>
  <//>`;
}

/** Permanently replaces the card's content once its subject no longer exists. @param {Props} props */
function WhileEnrolled({ card, gallery, subject, children }) {
  const discardContent = (/** @type {any} */ error) => error.status === 404 && card.update({ content: error.message });
  useResource(subject, () => sendRequest("GET", buildSubjectPath({ gallery, subject })).catch(discardContent), 3);
  return children;
}

/** @param {Props} enrolment @param {Item} reply */
function renderOutcome({ gallery, subject, name, consent, expires_at }, reply) {
  const passes = reply.passes.length ? reply.passes : [{ ...reply.pictures[0], ...reply }];
  const addedCount = passes.filter(({ walk_id, duplicate }) => walk_id && !duplicate).length;
  const link = formatPersonLink({ gallery, subject, name });
  const title = addedCount ? html`Enrolled ${link}` : html`${link} has this walk already`;
  const lines = [
    addedCount && `${formatCount(addedCount, "walk")} added. More angles and outfits make matches surer.`,
    consent ? html`Consent: <bdi>${consent}</bdi>.` : addedCount && "No consent reference was given.",
    expires_at ? `It will be erased on ${formatTime(expires_at)}.` : addedCount && "It is kept until it is erased.",
  ];
  return html`<${Note} tone=${addedCount ? "good" : "warn"} title=${title} lines=${lines} />
    ${reply.flags?.map((flag) => html`<${FlagNote} gallery=${gallery} ...${flag} />`)}
    <${PassFigures} passes=${passes} pictures=${reply.pictures} />`;
}
