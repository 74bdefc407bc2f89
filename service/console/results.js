// A card for each upload's result. Cards stay mounted on every page until they are dismissed or the user signs out.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { saveFile } from "./api.js";
import { Button, ErrorNote, Form, html, Note } from "./components.js";
import { Footage } from "./footage.js";
import { PassFigure, PassFigures } from "./player.js";
import { IsVisible, refreshAll, useWindowEvent } from "./state.js";

const MAX_CARDS = 10; // on each page, apart from pending ones

export class Card {
  id = Math.random();
  content = /** @type {any} */ (null);
  /** The uploaded fraction while a task is pending, and otherwise null. @type {number | null} */
  progress = 0;

  /** @param {string} page @param {any} title */
  constructor(page, title) {
    Object.assign(this, { page, title });
    dispatchEvent(new CustomEvent("cardadd", { detail: this }));
  }

  update(/** @type {Partial<Card>} */ changes) {
    Object.assign(this, changes);
    dispatchEvent(new Event("cardchange"));
  }

  /** Shows the progress of `task`, and then the content that it resolves to, or its error. */
  async run(/** @type {(onProgress: (fraction: number) => void) => Promise<any>} */ task) {
    this.update({ progress: 0, content: null });
    const content = await task((progress) => this.update({ progress })).catch(
      (error) => html`<${ErrorNote} error=${error} title=${error.status === 422 ? "This cannot be used" : undefined} />
        <${PassFigures} passes=${error.pictures ?? []} pictures=${error.pictures} />
        ${error.isTransient && html`<div class="row"><${Button} onClick=${() => this.run(task)}>Try again<//></div>`}`,
    );
    this.update({ progress: null, content });
    refreshAll();
  }
}

/** A pending card cannot be dismissed, since that would not stop its request. @param {Props} props */
function CardView({ card: { title, progress, content }, onDismiss }) {
  const ref = useRef(/** @type {HTMLElement | null} */ (null));
  const [isPending, stage] = [progress !== null, progress < 1 ? "Sending…" : "Working…"];
  useLayoutEffect(() => {
    // The focus is on the body if the focused control was disabled or removed.
    if (document.activeElement === document.body) ref.current?.focus({ preventScroll: true });
    if (isPending || document.activeElement?.tagName !== "INPUT") ref.current?.scrollIntoView({ block: "nearest" });
  }, [isPending]);
  return html`<article class="card" ref=${ref} tabindex="-1">
    <div class="toolbar">
      <p class="about">${title}</p>${!isPending && html`<${Button} onClick=${onDismiss}>Dismiss<//>`}
    </div>
    <p class=${isPending ? "quiet" : "unseen"} role="status">${isPending ? stage : "Finished"}</p>
    ${isPending ? html`<progress aria-label="Progress" value=${progress < 1 ? progress : undefined} />` : content}
  </article>`;
}

export function Cards(/** @type {{page: string}} */ { page }) {
  const [cards, setCards] = useState(/** @type {Props[]} */ ([]));
  useWindowEvent("cardchange", () => setCards((old) => [...old]));
  useWindowEvent("cardadd", ({ detail: card }) => {
    const evicted = cards.filter((old) => old.page === card.page && old.progress === null).slice(MAX_CARDS - 1);
    setCards([card, ...cards.filter((old) => !evicted.includes(old))]);
  });
  return cards.map(
    (card) => html`<div key=${card.id} hidden=${card.page !== page}><${IsVisible.Provider} value=${card.page === page}>
      <${CardView} card=${card} onDismiss=${() => setCards(cards.filter((other) => other !== card))} />
    <//></div>`,
  );
}

export function ReportButton(/** @type {Values} */ { report, name }) {
  const saveReport = () => saveFile(`${name}.html`, new Blob([report], { type: "text/html" }));
  return html`<div class="row"><${Button} onClick=${saveReport}>Download the report<//></div>`;
}

/** Asks for one of a video's passes, and calls `onChoose` with `{point}`. @param {Item} props */
export function PassChooser({ title, message, label, upload, pictures, onChoose }) {
  const passes = pictures.filter((pass) => pass.walk);
  const marks = passes.map(({ number, boxes }) => ({ label: `Pass ${number}`, tone: "choice", boxes }));
  const renderRadio = (/** @type {Item} */ { point, number }) =>
    html`<label class="button"><input type="radio" name="point" value=${point} required />Pass ${number}</label>`;
  return html`<${Note} tone="warn" title=${title} lines=${[message]} /><${Footage} ...${upload} marks=${marks} />
    <${Form} label=${label} onSubmit=${onChoose}><div class="walks">
      ${passes.map((pass) => html`<${PassFigure} pass=${pass} pictures=${pictures} title=${renderRadio(pass)} />`)}
    </div><//>`;
}
