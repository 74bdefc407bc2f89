// API keys.

import { useState } from "preact/hooks";
import { buildPath, sendRequest, session } from "../api.js";
import { ActionButton, Dialog, DialogButton, Field, Form, html, ID_INPUT } from "../components.js";
import { formatTime } from "../format.js";
import { Table, useList } from "../list.js";

const ROLES = {
  identify: "Identify: search and review",
  enrol: "Enrol: also enrol, list people and see sightings",
  admin: "Admin: also erase and manage",
  monitor: "Monitor: only read metrics",
};

const renderRevokeButton = (/** @type {Item} */ { name }) =>
  html`<${DialogButton} text="Revoke" about=${name} isDanger title="Revoke the key ${name}?"
    onSubmit=${() => sendRequest("DELETE", buildPath("keys", name))}>
    <p>It will stop working at once. This cannot be undone.</p>
    ${name === session.key?.name && html`<p>It is the key that you are using.</p>`}
  <//>`;

/** @type {Columns} */
const COLUMNS = {
  Name: (key) => key.name,
  Role: (key) => key.role,
  Galleries: (key) => key.galleries?.join(", ") ?? "All",
  Made: (key) => formatTime(key.created_at),
  State: (key) => (key.revoked_at ? html`<span class="badge bad">revoked</span>` : renderRevokeButton(key)),
};

export function KeysPage() {
  const list = useList("keys", {}, "name");
  const [created, setCreated] = useState(/** @type {Item | null} */ (null));

  async function createKey(/** @type {Values} */ { name, role, galleries }, /** @type {HTMLFormElement} */ form) {
    const body = { name, role, galleries: galleries.match(/[^\s,]+/g) };
    setCreated(await sendRequest("POST", "keys", { body }));
    form.reset();
    list.showLatest();
  }
  return html`<div class="card"><${Form} label="Make the key" onSubmit=${createKey}><div class="fields">
      <${Field} name="name" label="Name" required placeholder="lobby-desk" ...${ID_INPUT} />
      <${Field} name="role" label="Role" options=${ROLES} />
      <${Field} name="galleries" label="Limited to galleries (optional)" placeholder="All" autocapitalize="off"
        hint="Separate names with commas." />
    </div><//></div>
    ${created && html`<${SecretDialog} created=${created} onClose=${() => setCreated(null)} />`}
    <div class="card"><${Table} list=${list} columns=${COLUMNS} empty="No key has been made here." /></div>`;
}

function SecretDialog(/** @type {Props} */ { created, onClose }) {
  const [isCopied, setIsCopied] = useState(false);

  function copySecret() {
    // navigator.clipboard is undefined over plain HTTP, except on localhost.
    getSelection()?.selectAllChildren(/** @type {Element} */ (document.querySelector(".secret")));
    if (!document.execCommand("copy")) throw new Error("The browser refused to copy. The key is selected: copy it.");
    setIsCopied(true);
  }
  return html`<${Dialog} title="Made the key ${created.name}" onClose=${onClose}>
    <p>Copy it now. It cannot be shown again.</p>
    <code class="secret">${created.key}</code>
    <div class="row">
      <${ActionButton} class="primary" onClick=${copySecret}>Copy<//><span role="status">${isCopied && "Copied"}</span>
    </div>
  <//>`;
}
