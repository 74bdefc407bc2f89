// Choosing files and their options.

import { useRef, useState } from "preact/hooks";
import { buildPath, LABELS, sendRequest, session } from "./api.js";
import { ActionButton, Field, html } from "./components.js";
import { formatCount } from "./format.js";

const MAX_BYTES = 128 * 2 ** 20;
/** @type {Record<string, Props>} */
const OPTION_INPUTS = {
  fps: { type: "number", min: 5, max: 1000, step: "any" },
  rotate: { options: { "": "None", 90: "90° clockwise", 180: "180°", 270: "270° clockwise" } },
  pixel_aspect: { type: "number", min: 0.125, max: 8, step: "any", title: "A pixel's width over its height" },
  stream: { type: "number", min: 0, title: "Its index among the file's video streams, from 0" },
};

/** @param {{names?: string[], prefix?: string, initial?: Props}} props */
export function VideoOptions({ names = Object.keys(OPTION_INPUTS), prefix = "", initial = {} }) {
  const renderField = (/** @type {string} */ name) =>
    html`<${Field} name=${prefix + name} label=${LABELS[name]} initial=${initial[name]} placeholder="auto"
      ...${OPTION_INPUTS[name]} />`;
  return html`<div class="fields compact">${names.map(renderField)}</div>`;
}

/** Builds a multipart body, without empty values. @param {Upload} upload @param {Props} fields */
export function buildBody({ parts, options }, fields = {}, { body = new FormData(), field = "walk" } = {}) {
  for (const { name, blob } of parts) body.append(field, blob, name);
  for (const [name, value] of Object.entries({ ...options, ...fields })) {
    if (value) body.append(field === "walk" ? name : `${field}_${name}`, value);
  }
  return body;
}

/** @param {any} entry A FileSystemEntry. @returns {Promise<Part[]>} */
async function readEntry(entry) {
  if (entry.isFile) return [{ name: entry.fullPath.slice(1), blob: await new Promise(entry.file.bind(entry)) }];
  const [reader, parts] = [entry.createReader(), /** @type {Part[]} */ ([])];
  for (;;) {
    const batch = await new Promise(reader.readEntries.bind(reader)); // each call returns about 100 entries
    if (!batch.length) return parts;
    parts.push(...(await Promise.all(batch.map(readEntry))).flat());
  }
}

const toParts = (/** @type {FileList} */ files) =>
  [...files].map((blob) => ({ name: blob.webkitRelativePath || blob.name, blob }));

export function FileButton(/** @type {Props} */ { label, onChoose, ...attributes }) {
  function handleChange(/** @type {Props} */ { currentTarget: input }) {
    if (input.files.length) onChoose(toParts(input.files));
    input.value = "";
  }
  return html`<label class="button">${label}<input type="file" onChange=${handleChange} ...${attributes} /></label>`;
}

/**
 * A drop zone, with the state of its selection. The options' inputs belong to one selection, so a new file starts
 * without them. `label` is a noun phrase. A recording is one file of any size.
 */
export function useChooser(label = "a walk", { prefix = "", isRecording = false } = {}) {
  const [{ parts, id }, setSelection] = useState({ parts: /** @type {Part[]} */ ([]), id: 0 });
  const latestId = useRef(0);
  const filename = parts[0]?.name + (parts.length > 1 ? ` and ${formatCount(parts.length - 1, "more file")}` : "");

  /** Clears the selection until `pending` resolves. @param {Part[] | Promise<Part[]>} pending */
  async function select(pending) {
    const id = ++latestId.current;
    setSelection({ parts: [], id });
    const parts = await pending;
    if (id === latestId.current) setSelection({ parts, id });
  }

  /** @param {Values} values The enclosing form's. @returns {Upload} */
  function read(values) {
    if (!parts.length) throw new Error(`Choose ${label} first.`);
    if (!isRecording && parts.reduce((sum, part) => sum + part.blob.size, 0) > MAX_BYTES) {
      throw new Error("That is over 128 MiB. Trim it, or search it on the Recordings page.");
    }
    const options = Object.keys(OPTION_INPUTS).map((name) => [name, values[prefix + name]]);
    const notes = options.map(([name, value]) => (value ? ` (${LABELS[name].toLowerCase()}: ${value})` : ""));
    return { parts, options: Object.fromEntries(options), title: filename + notes.join("") };
  }

  function handleDrop(/** @type {Props} */ { dataTransfer: { items, files }, currentTarget }) {
    if (currentTarget.closest("fieldset").disabled) return;
    const entries = [...items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
    select(entries.length ? Promise.all(entries.map(readEntry)).then((lists) => lists.flat()) : toParts(files));
  }
  const loadSample = async (/** @type {string} */ name) => [
    { name, blob: await sendRequest("GET", buildPath("samples", name)) },
  ];
  const renderSample = (/** @type {string} */ name) =>
    html`<${ActionButton} onClick=${() => select(loadSample(name))}>${name}<//>`;
  const samples = isRecording ? [] : session.key?.samples.map(renderSample);
  const hint = isRecording ? "or drop a video here" : "or drop a video, an archive or a folder of masks here";
  const node = html`<div class="drop" role="group" aria-label=${label} onDrop=${handleDrop}>
    <div class="row">
      <${FileButton} label="Choose ${isRecording ? "a file" : "files"}" multiple=${!isRecording} onChoose=${select} />
      ${!isRecording && html`<${FileButton} label="Choose a folder" webkitdirectory onChoose=${select} />`}
      <span class="quiet" role="status">${parts.length ? html`<strong><bdi>${filename}</bdi></strong>` : hint}</span>
    </div>
    ${samples?.length > 0 && html`<div class="row"><span class="quiet">Synthetic samples:</span>${samples}</div>`}
    ${parts.length > 0 && html`<${VideoOptions} key=${id} prefix=${prefix} />`}
  </div>`;
  return { node, read, clear: () => id === latestId.current && select([]) };
}
