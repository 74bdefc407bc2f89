// Animated walks. The service draws a walk's frames side by side in one image, and a CSS animation steps through them.

import { buildPath, buildSubjectPath, hasRole, sendRequest } from "./api.js";
import { html, Lines } from "./components.js";
import { formatFrameCounts, formatSpan } from "./format.js";
import { useResource } from "./state.js";

const togglePause = () => document.documentElement.classList.toggle("paused");
if (matchMedia("(prefers-reduced-motion: reduce)").matches) togglePause();

/** @param {Props} props */
export function Player({ picture, label = "The walk that you sent", fallback = "Only the first passes are drawn" }) {
  if (!picture) return html`<div class="screen">${fallback}</div>`;
  const style = `--frame-count: ${picture.frames}; --duration: ${picture.frames / picture.fps}s`;
  return html`<button type="button" class="screen" title="Pause or play" onClick=${togglePause}>
    <img src="data:image/png;base64,${picture.png}" alt=${label} style=${style} />
  </button>`;
}

/** Loads an enrolled walk's picture once, since each load is audited. @param {Props} walk */
export function StoredPlayer(walk) {
  const loadPicture = async () =>
    hasRole("admin") && sendRequest("GET", buildSubjectPath(walk, "walks", walk.walk_id, "picture"));
  const { data, error } = useResource(walk.walk_id, loadPicture, 0);
  const fallback = hasRole("admin") ? (error?.message ?? "Drawing…") : "Enrolled walks are shown to admin keys only";
  return html`<${Player} picture=${data} label="An enrolled walk of ${walk.subject}" fallback=${fallback} />`;
}

/** Loads what is kept of a search once, since each load is audited. @param {string | undefined} searchId */
export function useProbe(searchId = "") {
  const load = async () =>
    searchId && hasRole("admin") && sendRequest("GET", buildPath("searches", searchId, "picture"));
  return useResource(searchId, load, 0);
}

/** The still and the moving silhouette of a search. `probe` is from `useProbe`. @param {Props} props */
export function ProbeFigures({ probe: { data, error }, lines = [] }) {
  return html`${data?.still && html`<figure class="probe"><img src=${data.still} alt="The person who walked" /></figure>`}
    <figure class="probe"><${Player} picture=${data?.picture} label="This walk" fallback=${error?.message ?? "Drawing…"} />
      <figcaption><strong>This walk</strong><${Lines} lines=${lines} /></figcaption>
    </figure>`;
}

/** Shows nothing unless the search's probe is kept, and the key may see it. @param {Props} props */
export function KeptProbe({ search_id }) {
  const probe = useProbe(search_id);
  return !!probe.data && html`<div class="walks"><${ProbeFigures} probe=${probe} /></div>`;
}

/** A pass with its still. `pictures` are the whole upload's. @param {Props} props */
export function PassFigure({ pass, pictures, title, lines, style, children }) {
  const drawn = pictures[pass.number - 1];
  const description = pass.refusal ? pass.refusal.detail : formatFrameCounts(pass.walk);
  return html`<figure class=${style}>
    <${Player} picture=${drawn?.picture} />
    <figcaption>
      ${drawn?.still && html`<img class="still" src=${drawn.still} alt="The person of pass ${pass.number}" />`}
      <strong>${title ?? `Pass ${pass.number}${pass.refusal ? ": not used" : ""}`}</strong>
      <${Lines} lines=${lines ?? [formatSpan(pass), description]} />${children}
    </figcaption>
  </figure>`;
}

export const PassFigures = (/** @type {Item} */ { passes, pictures }) =>
  html`<div class="walks">${passes.map((pass) => html`<${PassFigure} pass=${pass} pictures=${pictures} />`)}</div>`;
