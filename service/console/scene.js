// A door line and a region: their fields, and a picture on which to draw them. The picture never leaves the page.

import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { Button, ErrorNote, Field, html } from "./components.js";
import { computeUprightSize } from "./footage.js";
import { useAction } from "./state.js";

/** @typedef {ImageBitmap | OffscreenCanvas} Picture In the service's upright pixels. */

const POINTS_INPUT = { pattern: "\\s*\\d+(\\s*,\\s*\\d+){3}\\s*", title: "Four whole numbers, separated by commas" };
const HINTS = {
  line: "X1, Y1, X2, Y2, in pixels. From its left to its right, as seen from the first point, is “in”.",
  region: "Left, top, right, bottom, in pixels. Nothing outside it is looked at.",
};
const HANDLE_NAMES = { line: ["start", "end"], region: ["top left corner", "bottom right corner"] };
/** @type {Record<string, number[]>} */
const ARROW_KEYS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const [KEY_STEP, MIN_REGION_PIXELS] = [0.01, 32]; // the step is a fraction of the picture's width

export const parsePoints = (/** @type {string} */ text) =>
  new RegExp(`^${POINTS_INPUT.pattern}$`).test(text) ? text.split(",").map(Number) : null;

export const PointsField = (/** @type {Props & {name: "line" | "region"}} */ { name, ...props }) =>
  html`<${Field} name=${name} label="${name === "line" ? "Door line" : "Region"} (optional)" hint=${HINTS[name]}
    ...${POINTS_INPUT} ...${props} />`;

/** Returns the first frame of a file on the user's disk. @type {(file: Blob, options: Props) => Promise<Picture>} */
export async function readFirstFrame(file, options) {
  const video = Object.assign(document.createElement("video"), { src: URL.createObjectURL(file), preload: "auto" });
  const stored = await new Promise((resolve) => {
    // Firefox presents a frame before `drawImage` can read it.
    const presented = new Promise((onFrame) => video.requestVideoFrameCallback((_, metadata) => onFrame(metadata)));
    video.onerror = () => resolve(null);
    video.onloadeddata = () => resolve(video.videoWidth ? presented : null);
  }).finally(() => URL.revokeObjectURL(video.src));
  if (!stored || Number(options.stream)) throw new Error("This browser cannot show that video. Type the numbers in.");
  const displayed = { width: video.videoWidth, height: video.videoHeight };
  const [width, height] = computeUprightSize({ stored, displayed }, options).map(Math.round);
  const canvas = new OffscreenCanvas(width, height);
  const context = /** @type {OffscreenCanvasRenderingContext2D} */ (canvas.getContext("2d"));
  const [drawnWidth, drawnHeight] = options.rotate % 180 ? [height, width] : [width, height];
  context.translate(width / 2, height / 2);
  context.rotate((Math.PI * (options.rotate || 0)) / 180);
  context.drawImage(video, -drawnWidth / 2, -drawnHeight / 2, drawnWidth, drawnHeight);
  return canvas;
}

/** The fields `line` and `region`. `loadPicture(form)` is called at once if `isEager`, and at each press of its button. */
export function SceneEditor(/** @type {Props} */ { initial = {}, loadPicture, isEager }) {
  const [texts, setTexts] = useState({ line: initial.line?.join(", "), region: initial.region?.join(", ") });
  const [picture, setPicture] = useState(/** @type {Picture | null} */ (null));
  const ref = useRef(/** @type {HTMLElement | null} */ (null));
  const load = useAction(async () => setPicture(await loadPicture(ref.current?.closest("form"))));
  useEffect(() => void (isEager && load.run()), []);

  const setText = (/** @type {string} */ name, text = "") => setTexts((previous) => ({ ...previous, [name]: text }));
  const setPoints = (/** @type {string} */ name, /** @type {number[] | null} */ points) =>
    setText(name, points?.map(Math.round).join(", "));
  const [line, region] = [parsePoints(texts.line), parsePoints(texts.region)];

  function renderButtons(/** @type {Picture} */ { width, height }) {
    const [left, top, right, bottom] = region ?? [0, 0, width, height];
    const newLine = [(left + right) / 2, bottom - (bottom - top) / 20, (left + right) / 2, top + (bottom - top) / 5];
    const newRegion = [0.1 * width, 0.05 * height, 0.9 * width, 0.95 * height];
    return html`<${Button} onClick=${() => setPoints("line", line ? null : newLine)}>
        ${line ? "Remove the" : "Add a"} line<//>
      <${Button} isDisabled=${!line} onClick=${() => line && setPoints("line", [...line.slice(2), ...line.slice(0, 2)])}>
        Swap in and out<//>
      <${Button} onClick=${() => setPoints("region", region ? null : newRegion)}>
        ${region ? "Remove the" : "Add a"} region<//>`;
  }
  const renderField = (/** @type {"line" | "region"} */ name) =>
    html`<${PointsField} name=${name} value=${texts[name] ?? ""}
      onInput=${(/** @type {Props} */ event) => setText(name, event.target.value)} />`;
  return html`<div class="stack" ref=${ref}>
    ${picture && html`<${Drawing} ...${{ picture, line, region }} onChange=${setPoints} />`}
    <div class="row">
      <${Button} onClick=${load.run} isDisabled=${load.isPending}>${picture ? "Reload" : "Show"} the picture<//>
      ${picture && renderButtons(picture)}
      <span class="quiet" role="status">${load.isPending && "Loading…"}</span>
    </div>
    <${ErrorNote} error=${load.error} title="There is no picture" />
    <div class="fields">${renderField("line")}${renderField("region")}</div>
  </div>`;
}

function Drawing(/** @type {Props} */ { picture, line, region, onChange }) {
  const { width, height } = picture;
  const canvas = useRef(/** @type {HTMLCanvasElement | null} */ (null));
  useLayoutEffect(() => canvas.current?.getContext("2d")?.drawImage(picture, 0, 0), [picture]);
  const clamp = (/** @type {number} */ value, min = 0, max = Infinity) => Math.min(Math.max(value, min), max);
  const placeAt = (/** @type {number[]} */ [x, y]) => ({
    left: `${100 * clamp(x / width, 0, 1)}%`,
    top: `${100 * clamp(y / height, 0, 1)}%`,
  });

  /** @param {"line" | "region"} name @param {number[]} points @param {number} index Of the handle, 0 or 1. */
  function renderHandle(name, points, index) {
    const [point, otherPoint] = [index, 1 - index].map((which) => points.slice(2 * which, 2 * which + 2));
    function moveTo(/** @type {number[]} */ target) {
      const limitCorner = (/** @type {number} */ value, /** @type {number} */ axis) =>
        (index ? Math.max : Math.min)(value, otherPoint[axis] + (index ? 1 : -1) * MIN_REGION_PIXELS);
      const moved = (name === "region" ? target.map(limitCorner) : target).map((value, axis) =>
        clamp(value, 0, axis ? height : width),
      );
      onChange(name, points.toSpliced(2 * index, 2, ...moved));
    }
    function handleKey(/** @type {KeyboardEvent} */ event) {
      if (!ARROW_KEYS[event.key]) return;
      event.preventDefault();
      const step = event.shiftKey ? 1 : Math.ceil(KEY_STEP * width);
      moveTo(point.map((value, axis) => value + step * ARROW_KEYS[event.key][axis]));
    }
    function handleDrag(/** @type {Props} */ { currentTarget: handle, pointerId, clientX, clientY }) {
      if (!handle.hasPointerCapture(pointerId)) return;
      const bounds = handle.parentElement.getBoundingClientRect();
      moveTo([(width * (clientX - bounds.left)) / bounds.width, (height * (clientY - bounds.top)) / bounds.height]);
    }
    return html`<button type="button" class="handle ${name}" key=${name + index} style=${placeAt(point)}
      aria-label="The ${name}'s ${HANDLE_NAMES[name][index]}, at ${point.join(", ")}" onKeyDown=${handleKey}
      onPointerDown=${(/** @type {Props} */ event) => event.currentTarget.setPointerCapture(event.pointerId)}
      onPointerMove=${handleDrag} />`;
  }
  function renderArrow(/** @type {number[]} */ [x1, y1, x2, y2]) {
    const style = { ...placeAt([(x1 + x2) / 2, (y1 + y2) / 2]), "--angle": `${Math.atan2(x2 - x1, y1 - y2)}rad` };
    return html`<span class="arrow" style=${style} aria-hidden="true"><i>→</i> in</span>`;
  }
  const outside =
    region && `M0 0H${width}V${height}H0Z M${region[0]} ${region[1]}H${region[2]}V${region[3]}H${region[0]}Z`;
  return html`<div class="scene" style="--aspect: ${width / height}">
      <canvas ref=${canvas} width=${width} height=${height} role="img" aria-label="The picture, ${width} by ${height}" />
      <svg viewBox="0 0 ${width} ${height}" aria-hidden="true">
        ${region && html`<path class="outside" d=${outside} />`}${line && html`<path class="door" d="M${line.join(" ")}" />`}
      </svg>
      ${line && renderArrow(line)}
      ${[0, 1].map((index) => region && renderHandle("region", region, index))}
      ${[0, 1].map((index) => line && renderHandle("line", line, index))}
    </div>
    <p class="quiet">Drag a handle, or move it with the arrow keys, by one pixel with Shift. Draw the line where feet
      cross it.</p>`;
}
