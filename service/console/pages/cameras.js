// Live cameras: their settings and their state.

import { buildPath, catchNotFound, sendRequest } from "../api.js";
import { DialogButton, Field, html, ID_INPUT, Lines } from "../components.js";
import { formatTraffic } from "../format.js";
import { Table, useList } from "../list.js";
import { PointsField, parsePoints, SceneEditor } from "../scene.js";
import { buildHref } from "../state.js";
import { VideoOptions } from "../upload.js";
import { BudgetField } from "./recordings.js";

const OPTION_NAMES = ["rotate", "pixel_aspect", "stream"];

/** Returns the settings in `values` that differ from those of `camera`. @param {Values} values @param {Props} camera */
function parseChanges(values, camera = {}) {
  const parsers = { budget: Number, region: parsePoints, line: parsePoints };
  const settings = [...Object.entries(parsers), ...OPTION_NAMES.map((name) => /** @type {const} */ ([name, Number]))]
    .filter(([name]) => name in values)
    .map(([name, parse]) => [name, values[name] ? parse(values[name]) : null]);
  const changes = settings.filter(([name, value]) => String(value) !== String(camera[String(name)] ?? null));
  return { ...Object.fromEntries(changes), url: values.url || undefined };
}

function CameraFields(/** @type {Props} */ { camera }) {
  const hint = camera ? `Leave empty to keep the address at ${camera.url}.` : "Its password is never shown again.";
  return html`<${Field} name="url" label="Address" required=${!camera} pattern="(rtsps?|https?)://[!-~]+"
      title="An rtsp:// or http:// address" hint="RTSP, MJPEG or HLS. ${hint}" />
    <${PointsField} name="line" initial=${camera?.line?.join(", ")} />
    <${PointsField} name="region" initial=${camera?.region?.join(", ")} />
    <${BudgetField} initial=${camera?.budget} /><${VideoOptions} names=${OPTION_NAMES} initial=${camera} />`;
}

function renderActions(/** @type {Item} */ camera) {
  const [name, path] = [camera.camera, buildPath("cameras", camera.camera)];
  const save = (/** @type {Values} */ values) => sendRequest("PATCH", path, { body: parseChanges(values, camera) });
  const loadPicture = async () => createImageBitmap(await sendRequest("GET", `${path}/picture`, { isSlow: true }));
  return html`<div class="row">
    <${DialogButton} text="Draw" about=${name} title="The door line and region of ${name}" label="Save" onSubmit=${save}>
      <${SceneEditor} initial=${camera} loadPicture=${loadPicture} isEager />
    <//>
    <${DialogButton} text="Edit" about=${name} title="Edit the camera ${name}" label="Save" onSubmit=${save}>
      <${CameraFields} camera=${camera} />
    <//>
    <${DialogButton} text="Remove" about=${name} title="Remove the camera ${name} of the gallery ${camera.gallery}?"
      isDanger onSubmit=${() => sendRequest("DELETE", path, { isSlow: true })}>
      <p>Its address will be erased. Its sightings will stay.</p>
    <//>
  </div>`;
}

const COLUMNS = /** @type {Columns} */ ({
  Camera: ({ camera, gallery, url }) =>
    html`<a href=${buildHref("sightings", { gallery, source: camera })}>${camera}</a>
      <${Lines} lines=${[url, `Gallery ${gallery}`]} />`,
  State: ({ state, detail, fps, lag, shed_fps }) => {
    const rate = `${fps} frames a second, ${lag.toFixed(1)} s behind${shed_fps ? `, skipping ${shed_fps}` : ""}`;
    return html`<span class="badge ${state}">${state}</span>
      <${Lines} lines=${[state === "watching" && rate, detail]} />`;
  },
  Settings: ({ region, line, budget, rotate, confirmed_sightings: confirmed, rejected_sightings: rejected }) =>
    html`${region ? `Region ${region.join(", ")}` : "Whole picture"}${line && html`<p>Door line ${line.join(", ")}</p>`}
      <${Lines} lines=${[rotate && `Rotated ${rotate}°`, `Budget: ${budget} false sightings a day`]} />
      <p class="quiet">Reviewed: ${confirmed} confirmed, ${rejected} rejected</p>`,
  Traffic: (camera) => html`${formatTraffic(camera)}<${Lines} lines=${[camera.last_refusal?.detail]} />`,
  Actions: renderActions,
});

export function CamerasPage(/** @type {Route} */ { gallery }) {
  const list = useList("cameras", {}, "camera");

  async function addCamera(/** @type {Values} */ values) {
    const path = buildPath("cameras", values.name);
    const existing = await sendRequest("GET", path).catch(catchNotFound);
    if (existing) throw new Error(`A camera is already named ${values.name}. Edit it, or choose another name.`);
    await sendRequest("PUT", path, { body: { ...parseChanges(values), gallery } });
  }
  return html`<div class="row"><${DialogButton} text="Add a camera" title="Add a camera for the gallery ${gallery}"
      label="Add" onSubmit=${addCamera} onDone=${list.showLatest}>
      <${Field} name="name" label="Name" required placeholder="front-door" ...${ID_INPUT} /><${CameraFields} />
      <p class="quiet">Watching a place needs a notice, and the consent of those who are enrolled.</p>
    <//></div>
    <div class="card"><${Table} list=${list} columns=${COLUMNS} empty="No camera is being watched." /></div>`;
}
