// A trial on the gallery's own enrolments, and each person's coverage by camera.

import { useState } from "preact/hooks";
import { buildPath, sendRequest } from "../api.js";
import { Field, Form, html, Lines, Note } from "../components.js";
import { formatCount, formatPersonLink } from "../format.js";

const INTRODUCTION = `Each enrolled walk is searched for among the others: once as its own person, and once as a
  stranger. A walk's camera is the one given when it was enrolled. Nothing in the gallery changes.`;

const formatShare = (/** @type {number} */ share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;

/** A share with its confidence interval, and with `isPlotted` a bar for both. @param {Props} props */
function Rate({ rate, isPlotted }) {
  if (!rate) return html`<span class="quiet">Not measured</span>`;
  const [low, high] = [rate.low, rate.high].map((bound) => Math.round(100 * bound));
  const style = { "--low": `${low}%`, "--high": `${high}%`, "--share": `${100 * rate.share}%` };
  return html`${formatShare(rate.share)} <span class="quiet">(${low}–${high})</span>
    ${isPlotted && html`<div class="interval" style=${style} />`}`;
}

/** @param {{title: string, lines?: any[], rows: Props[], columns: Columns}} props */
function Section({ title, lines = [], rows, columns }) {
  const headings = Object.keys(columns);
  const renderCell = (/** @type {any} */ row, /** @type {string} */ heading) =>
    html`<td data-heading=${heading}><div>${columns[heading](row)}</div></td>`;
  return html`<section class="card figures" aria-label=${title}><h3>${title}</h3><${Lines} lines=${lines} />
    <table>
      <thead><tr>${headings.map((heading) => html`<th>${heading}</th>`)}</tr></thead>
      <tbody>${rows.map((row) => html`<tr>${headings.map((heading) => renderCell(row, heading))}</tr>`)}</tbody>
    </table>
  </section>`;
}

const FIGURE_COLUMNS = /** @type {Columns} */ ({
  Named: (row) => html`<${Rate} rate=${row.named} isPlotted />`,
  "Wrong name": (row) => String(row.misnamed),
  "Strangers named": (row) => html`<${Rate} rate=${row.strangers_named} />`,
});
const CAMERA_COLUMNS = /** @type {Columns} */ ({
  Camera: (/** @type {Props} */ row) =>
    html`${row.camera}<${Lines}
      lines=${[`${formatCount(row.passes, "walk")} of ${formatCount(row.people, "person", "people")}`]} />`,
  ...FIGURE_COLUMNS,
  "From other cameras": (row) => html`<${Rate} rate=${row.from_other_cameras?.named} isPlotted />`,
});
const PAIR_COLUMNS = /** @type {Columns} */ ({
  "Enrolled from": (row) => row.enrolling,
  "Searched from": (row) => row.searching,
  ...FIGURE_COLUMNS,
});
const BUDGET_COLUMNS = /** @type {Columns} */ ({
  Camera: (row) => row.camera,
  Budget: (row) => `${row.budget} a day`,
  Named: FIGURE_COLUMNS.Named,
  "False sightings": ({ false_sightings_per_day: count, false_sightings_high: high }) =>
    count === null
      ? html`<span class="quiet">Not measured</span>`
      : html`${count.toFixed(1)} a day <span class="quiet">(at most ${Math.ceil(high).toLocaleString()})</span>`,
});

/** One person's walks at one camera. @param {[string, any]} entry */
function renderCoverage([camera, { enrolled, searched, named }]) {
  if (!enrolled && camera === "(untagged)") return null;
  const tone = !enrolled ? "bad" : searched && named >= searched / 2 ? "good" : "warn";
  const text = !enrolled ? "no walk" : searched ? `${named} of ${searched} named` : "1 walk, untested";
  return html`<span class="badge ${tone}">${camera}: ${text}</span>`;
}

function Results(/** @type {Props} */ { gallery, results }) {
  const { overall, advice, traffic } = results;
  const cameras = Object.entries(results.cameras).map(([camera, figures]) => ({ ...figures, camera }));
  const budgets = cameras.flatMap(({ camera, budgets }) =>
    budgets.map((/** @type {Props} */ row) => ({ ...row, camera })),
  );
  const pairs = results.pairs.filter((/** @type {Props} */ pair) => pair.named || pair.strangers_named);
  const people = Object.entries(results.people).map(([subject, figures]) => ({ ...figures, subject }));
  const personColumns = /** @type {Columns} */ ({
    Person: ({ subject, confused_with: others }) =>
      html`${formatPersonLink({ gallery, subject })}
        <${Lines} lines=${[others.length && `Confused with ${others.join(", ")}`]} />`,
    Coverage: (row) => html`<div class="row">${Object.entries(row.cameras).map(renderCoverage)}</div>`,
  });
  const summary = [
    html`Enrolled people named: <${Rate} rate=${overall.named} />`,
    html`Strangers named: <${Rate} rate=${overall.strangers_named} />`,
    "Brackets are 95% confidence intervals over people.",
  ];
  const title = results.has_enough_people ? `A trial of ${people.length} people` : "Too few people to know";
  return html`<section class="card">
      <${Note} tone=${results.has_enough_people ? "choice" : "warn"} role="status" title=${title} lines=${summary} />
      <h3>What to do next</h3>
      <ol class="advice">${advice.map((/** @type {Props} */ item) => html`<li>${item.detail}</li>`)}
        ${!advice.length && html`<li>Nothing: the trial found no fault.</li>`}</ol>
    </section>
    <${Section} title="Cameras" lines=${["With people enrolled from every camera."]} rows=${cameras}
      columns=${CAMERA_COLUMNS} />
    <div class="coverage"><${Section} title="Coverage by camera" rows=${people} columns=${personColumns} /></div>
    ${cameras.length > 1 && html`<${Section} title="Pairs of cameras" rows=${pairs} columns=${PAIR_COLUMNS} />`}
    <${Section} title="Budgets" rows=${budgets} columns=${BUDGET_COLUMNS}
      lines=${[`If ${traffic.toLocaleString()} strangers pass each camera in a day.`]} />`;
}

export function TrialPage(/** @type {Route} */ { gallery }) {
  const [results, setResults] = useState(null);
  async function runTrial(/** @type {Values} */ query) {
    setResults(null);
    setResults(await sendRequest("POST", buildPath("galleries", gallery, "trial"), { query, isSlow: true }));
  }
  const renderStatus = (/** @type {boolean} */ isPending) =>
    html`<span class="quiet" role="status">${isPending && "Running…"}</span>`;
  return html`<section class="card"><p>${INTRODUCTION}</p>
      <${Form} label="Run a trial" onSubmit=${runTrial} renderButtons=${renderStatus}><div class="fields">
        <${Field} name="traffic" label="People who pass a camera in a day" type="number" min="1" max="10000000"
          initial="1000" required />
      </div><//>
    </section>
    ${results && html`<${Results} gallery=${gallery} results=${results} />`}`;
}
