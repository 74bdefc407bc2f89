// One person's walks, consent, sightings and searches, and an admin's actions on them.

import { useState } from "preact/hooks";
import { buildSubjectPath, hasRole, saveFile, sendRequest } from "../api.js";
import { ActionButton, Button, Dialog, DialogButton, ErrorNote, Field, html, ID_INPUT, Lines } from "../components.js";
import { formatCount, formatPerson, formatTime } from "../format.js";
import { List, useList } from "../list.js";
import { StoredPlayer } from "../player.js";
import { buildHref, navigate, useResource } from "../state.js";
import { AuditTable } from "./audit.js";
import { LastSeen, SightingTable } from "./sightings.js";

const loadPerson = async (/** @type {Props} */ { gallery, subject }) =>
  Object.assign(await sendRequest("GET", buildSubjectPath({ gallery, subject })), { gallery });
const describePerson = (/** @type {Props} */ person) => html`${formatPerson(person)} in the gallery ${person.gallery}`;
const openPerson = (/** @type {string} */ gallery, id = "") =>
  navigate(buildHref(id ? "person" : "people", { gallery, id }));

export function PersonPage(/** @type {Route} */ { gallery, filters: { id: subject = "" } }) {
  const { data: person, error } = useResource(subject, () => loadPerson({ gallery, subject }), 3);
  if (!person) return error ? html`<${ErrorNote} error=${error} title="This could not be loaded" />` : "Loading…";
  const query = { gallery, filters: { subject } };
  return html`<div class="card"><${Actions} ...${person} /></div>
    <div class="card"><h3>Walks</h3><${Walks} ...${person} /></div>
    <div class="card"><h3>Sightings</h3><${SightingTable} ...${query} empty="They have not been sighted." /></div>
    ${hasRole("admin") && html`<div class="card"><h3>Searches and changes</h3><${AuditTable} ...${query} /></div>`}`;
}

/** Throws unless the id still has the name and the walk count that the user was shown. @param {Props} person */
async function assertUnchanged({ gallery, subject, name, walks }) {
  const current = await loadPerson({ gallery, subject });
  if (current.name !== name || current.walks !== walks) throw new Error(`${subject} has changed. Check them again.`);
}

/** @type {(person: Props, method: string, segments: string[], body?: Props) => Promise<void>} */
async function changePerson(person, method, segments, body) {
  await assertUnchanged(person);
  await sendRequest(method, buildSubjectPath(person, ...segments), { body, isSlow: true });
}

function Actions(/** @type {Item} */ person) {
  const { gallery, subject, name, walks } = person;
  const exportData = async () =>
    saveFile(`${subject}.zip`, await sendRequest("GET", buildSubjectPath(person, "export"), { isSlow: true }));
  const adminActions = html`<${DialogButton} text="Change id" title=${html`Change the id of ${describePerson(person)}`}
      onSubmit=${(/** @type {Values} */ values) => changePerson(person, "POST", ["id"], values)}
      onDone=${(/** @type {Values} */ values) => openPerson(gallery, values.subject)}>
      <${Field} name="subject" label="New id" required ...${ID_INPUT} hint="Programs that use the old id will fail." />
    <//>
    <${MergeButton} ...${person} /><${ActionButton} onClick=${exportData}>Export all data<//>
    <${DialogButton} text="Erase" isDanger title=${html`Erase ${describePerson(person)}?`}
      onSubmit=${() => changePerson(person, "DELETE", [])} onDone=${() => openPerson(gallery)}>
      <p>Their name, ${formatCount(walks, "walk")} and sightings will go. This cannot be undone.</p>
    <//>`;
  // `key` closes an open dialog if the id passes to someone with another name.
  return html`<h3 class="untruncated">${formatPerson(person)}</h3>
    <p class="quiet">${formatCount(walks, "walk")} in the gallery ${gallery}</p>
    <${LastSeen} ...${person} />
    <div class="row">
      <a class="button" href=${buildHref("enrol", { gallery, id: subject })}>Add a walk</a>
      <${DialogButton} text="Rename" title=${html`Rename ${describePerson(person)}`}
        onSubmit=${(/** @type {Values} */ values) => changePerson(person, "PATCH", [], { name: values.name || null })}>
        <${Field} name="name" label="Name" maxlength="256" initial=${name} />
      <//>
      <span class="contents" key=${name}>${hasRole("admin") && adminActions}</span>
    </div>`;
}

/** Asks for the target's id, and then for confirmation with its name. @param {Item} person */
function MergeButton(person) {
  const [isOpen, setIsOpen] = useState(false);
  const [target, setTarget] = useState(/** @type {Item | null} */ (null));
  const findTarget = (/** @type {Values} */ { subject }) => loadPerson({ ...person, subject }).then(setTarget);
  const firstStep = html`<${Dialog} title=${html`Merge ${describePerson(person)}`} label="Next" onSubmit=${findTarget}
    onClose=${() => setIsOpen(false)}>
    <${Field} name="subject" label="The id that remains" required ...${ID_INPUT} /><//>`;
  const merge = (/** @type {Item} */ into) =>
    assertUnchanged(into).then(() => changePerson(person, "POST", ["merge"], { into: into.subject }));
  const renderConfirmation = (/** @type {Item} */ into) =>
    html`<${Dialog} title=${html`Merge ${formatPerson(person)} into ${describePerson(into)}?`} label="Merge" isDanger
      onSubmit=${() => merge(into)} onDone=${() => openPerson(into.gallery, into.subject)}
      onClose=${() => setTarget(null)}>
      <p>Their ${formatCount(person.walks, "walk")} and all their sightings will move. This cannot be undone.</p>
    <//>`;
  return html`<${Button} onClick=${() => setIsOpen(true)}>Merge…<//>
    ${isOpen && firstStep}${!isOpen && target && renderConfirmation(target)}`;
}

function Walks(/** @type {Item} */ person) {
  const list = useList(buildSubjectPath(person, "walks"), {}, "walk_id", { pageSize: 12, pollSeconds: 3 });
  const isLast = person.walks === 1;

  function renderWalk(/** @type {Item} */ { walk_id, created_at, frames, source, reviewer, consent, expires_at }) {
    const lines = [
      `${formatTime(created_at)}, ${formatCount(frames, "frame")}${source ? `, from ${source}` : ""}`,
      reviewer && `Added in a review by ${reviewer}`,
      consent ? html`Consent: <bdi>${consent}</bdi>` : "No consent reference",
      expires_at ? `Expires ${formatTime(expires_at)}` : "No expiry",
    ];
    const eraseButton = html`<${DialogButton} text="Erase this walk" isDanger
      title=${html`Erase this walk of ${describePerson(person)}?`} onDone=${() => isLast && openPerson(person.gallery)}
      onSubmit=${() => changePerson(person, "DELETE", ["walks", walk_id])}>
      <p>It was enrolled on ${formatTime(created_at)}. This cannot be undone.</p>
      ${isLast && html`<p>It is their last, so they will be erased with it.</p>`}
    <//>`;
    return html`<${StoredPlayer} ...${person} walk_id=${walk_id} />
      <figcaption><${Lines} lines=${lines} />${hasRole("admin") && eraseButton}</figcaption>`;
  }
  const erased = html`<div class="screen">Erased</div>`;
  const figures = list.rows.map(({ id, item }) => html`<figure key=${id}>${item ? renderWalk(item) : erased}</figure>`);
  return html`<${List} list=${list} empty="They have no walks."><div class="walks">${figures}</div><//>`;
}
