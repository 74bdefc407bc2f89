// The user's own video, played from their disk, with a labelled box on each person.

import { useEffect, useMemo, useState } from "preact/hooks";
import { html } from "./components.js";

/** @typedef {{label: string, tone: string, boxes: Item[]}} Mark */

const TOLERANCE_SECONDS = 0.25; // between a box's frame and the displayed one

/** @type {(boxes: Item[], seconds: number) => Item | undefined} */
function findBox(boxes, seconds) {
  const getGap = (/** @type {Item} */ box) => Math.abs(box.seconds - seconds);
  return boxes.filter((box) => getGap(box) <= TOLERANCE_SECONDS).sort((a, b) => getGap(a) - getGap(b))[0];
}

/** Returns the median of the times at which the most people are in view. @param {Mark[]} marks */
function findBusiestTime(marks) {
  const times = marks.flatMap(({ boxes }) => boxes.filter((_, index) => index % 5 === 0).map((box) => box.seconds));
  const byCount = Map.groupBy(times, (seconds) => marks.filter(({ boxes }) => findBox(boxes, seconds)).length);
  const busiest = byCount.get(Math.max(...byCount.keys()))?.sort((a, b) => a - b) ?? [0];
  return busiest[busiest.length >> 1];
}

/**
 * The width and height of the service's picture, which keeps the stored height and scales the width by the pixel aspect.
 * @type {(frame: Props, options: Props) => number[]}
 */
export function computeUprightSize({ stored, displayed }, options) {
  const isTransposed = stored.width !== displayed.width && stored.height !== displayed.height;
  const aspect = (displayed.width / displayed.height) ** (isTransposed ? -1 : 1);
  const size = [stored.width * options.pixel_aspect || stored.height * aspect, stored.height];
  return ((options.rotate || 0) / 90 + Number(isTransposed)) % 2 ? size.reverse() : size;
}

/**
 * Maps a box to a CSS inset in the browser's picture, which has the file's own rotation but not `options.rotate`.
 * @type {(box: Props, frame: Props, options: Props) => string}
 */
function computeInset({ left, top, right, bottom }, frame, options) {
  const [[width, height], turnCount] = [computeUprightSize(frame, options), (options.rotate || 0) / 90];
  const sides = [top / height, 1 - right / width, 1 - bottom / height, left / width];
  return sides.map((_, index) => `${100 * sides[(index + turnCount) % 4]}%`).join(" ");
}

/** The boxes take no pointer events, so they cannot intercept the controls. @param {Props & {marks: Mark[]}} props */
export function Footage({ parts: [{ blob: file }], options, marks }) {
  const [frame, setFrame] = useState(/** @type {Props} */ ({}));
  const url = useMemo(() => URL.createObjectURL(file), [file]);
  useEffect(() => () => URL.revokeObjectURL(url), [url]);

  function handleLoad(/** @type {{currentTarget: HTMLVideoElement}} */ { currentTarget: video }) {
    const displayed = { width: video.videoWidth, height: video.videoHeight };
    setFrame({ displayed, isUnplayable: !displayed.width });
    video.currentTime = findBusiestTime(marks);
    video.requestVideoFrameCallback(function trackFrame(_, stored) {
      // During a seek, Firefox presents the first frame while `currentTime` is already the target.
      setFrame({ seconds: stored.mediaTime, stored, displayed });
      video.requestVideoFrameCallback(trackFrame);
    });
  }
  function renderBox(/** @type {Mark} */ { label, tone, boxes }) {
    const box = findBox(boxes, frame.seconds);
    const style = box && { inset: computeInset(box, frame, options) };
    return box && html`<div class="box ${tone}" style=${style}><bdi>${label}</bdi></div>`;
  }
  if (marks.every(({ boxes }) => !boxes.length)) return null; // the upload is masks
  // A browser plays the first stream at the file's own rate, so the boxes would be wrong with either option.
  if (options.fps || Number(options.stream) || frame.isUnplayable) {
    return html`<p class="quiet">This browser cannot play the file as it was searched.</p>`;
  }
  return html`<div class="footage" style="--aspect: ${frame.displayed?.width / frame.displayed?.height || 2}">
    <video src=${url} controls muted playsinline aria-label="Your video"
      onLoadedMetadata=${handleLoad} onError=${() => setFrame({ isUnplayable: true })} />
    ${marks.map(renderBox)}
  </div>`;
}
