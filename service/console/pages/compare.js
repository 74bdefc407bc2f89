// Compares two clips, with no gallery.

import { sendRequest } from "../api.js";
import { Form, html, Lines, Note } from "../components.js";
import { formatFrameCounts, formatOdds, formatSpan } from "../format.js";
import { Player } from "../player.js";
import { Card, PassChooser, ReportButton } from "../results.js";
import { buildBody, useChooser } from "../upload.js";

export function ComparePage(/** @type {Route} */ { page }) {
  const [chooserA, chooserB] = [useChooser("clip A", { prefix: "a_" }), useChooser("clip B", { prefix: "b_" })];

  function submit(/** @type {Values} */ values) {
    const uploads = { A: chooserA.read(values), B: chooserB.read(values) };
    const title = html`<bdi>${uploads.A.title}</bdi> and <bdi>${uploads.B.title}</bdi>`;
    return compareClips(new Card(page, title), uploads, {});
  }
  return html`<div class="card"><${Form} label="Compare" onSubmit=${submit}>
    <p class="quiet">The clips should be from about the same angle. Neither is kept.</p>
    <h3>Clip A</h3>${chooserA.node}<h3>Clip B</h3>${chooserB.node}
  <//></div>`;
}

/** The last two arguments are by clip. @type {(card: Card, uploads: Props, points: Values) => Promise<void>} */
const compareClips = (card, uploads, points) =>
  card.run(async (onProgress) => {
    const body = buildBody(uploads.A, { point: points.A }, { field: "a" });
    buildBody(uploads.B, { point: points.B }, { field: "b", body });
    try {
      const reply = await sendRequest("POST", "compare", { query: { pictures: true, report: true }, body, onProgress });
      return html`<${Comparison} reply=${reply} uploads=${uploads} />`;
    } catch (/** @type {any} */ error) {
      if (error.code !== "several_people") throw error;
      const upload = uploads[error.clip];
      const { passes } = await sendRequest("POST", "inspect", { body: buildBody(upload), onProgress });
      const retry = (/** @type {Values} */ { point }) =>
        compareClips(card, uploads, { ...points, [error.clip]: point });
      return html`<${PassChooser} title="Which person in clip ${error.clip}?" message=${error.message}
        label="Compare the selected person" upload=${upload} pictures=${passes} onChoose=${retry} />`;
    }
  });

function Comparison(/** @type {Props} */ { reply, uploads }) {
  const { verbal, distance, bounded, log10_likelihood_ratio: logRatio, false_match_probability: probability } = reply;
  const ratio = Math.round(10 ** Math.abs(logRatio));
  const hypotheses = logRatio > 0 ? "one person than for two" : "two people than for one";
  const bound = bounded ? " That is the most that the calibration can support." : "";
  const risk = probability === null ? "" : ` The chance of a false match this close is ${formatOdds(probability)}.`;
  const weight = ratio > 1 && `This distance is about ${ratio} times likelier for ${hypotheses}.${bound}`;
  const lines = [weight, `Distance ${distance.toFixed(2)}.${risk}`, "Gait alone is not proof."];
  const renderClip = (/** @type {string} */ clip, /** @type {Item} */ { picture, used, walk }) =>
    html`<figure><${Player} picture=${picture} label="Clip ${clip}" /><figcaption>
      <strong>${clip}: <bdi>${uploads[clip].title}</bdi></strong>
      <${Lines} lines=${[formatSpan(used), formatFrameCounts(walk)]} />
    </figcaption></figure>`;
  return html`<${Note} tone=${logRatio >= 1 ? "good" : "warn"} title=${verbal} lines=${lines} />
    <div class="walks">${renderClip("A", reply.a)}${renderClip("B", reply.b)}</div>
    <${ReportButton} report=${reply.report} name="comparison-${reply.compare_id.slice(0, 8)}" />`;
}
