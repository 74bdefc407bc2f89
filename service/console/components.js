// Shared controls. Templates become DOM nodes and never markup, so users' text stays text.

import htm from "htm";
import { h } from "preact";
import { useId, useLayoutEffect, useRef, useState } from "preact/hooks";
import { refreshAll, useAction } from "./state.js";

export const html = htm.bind(h);
export const ID_PATTERN = "(?!\\.+$)[A-Za-z0-9_.:\\-]{1,128}";
const ID_RULE = "Letters, digits and _ . : - with no spaces";
export const ID_INPUT = { pattern: ID_PATTERN, title: ID_RULE, autocapitalize: "off", spellcheck: false };
export const TIME_INPUT = { type: "datetime-local", step: 1, max: "9000-01-01T00:00" };

/** A paragraph for each of `lines` that is not empty. @param {{lines: any[], style?: string}} props */
export const Lines = ({ lines, style = "quiet" }) => lines.map((line) => !!line && html`<p class=${style}>${line}</p>`);

export const Note = (/** @type {Props} */ { tone, title, lines = [], role }) =>
  html`<div class="note ${tone}" role=${role}><h3>${title}</h3><${Lines} lines=${lines} style="" /></div>`;

export const ErrorNote = (/** @type {Props} */ { error, title = "That did not work" }) =>
  error && html`<${Note} tone="bad" role="alert" title=${title} lines=${[error.message]} />`;

/** An uncontrolled input, or a select if there are `options` (labels by value). @param {Props} props */
export function Field({ label, hint, options, initial, ...attributes }) {
  const id = useId();
  const props = { id, "aria-describedby": hint && `${id}-hint`, ...attributes };
  const renderOption = (/** @type {[string, any]} */ [value, text]) =>
    html`<option value=${value} defaultSelected=${value === String(initial ?? "")}>${text}</option>`;
  const control = options
    ? html`<select ...${props}>${Object.entries(options).map(renderOption)}</select>`
    : html`<input autocomplete="off" defaultValue=${initial} ...${props} />`;
  return html`<div class="field">
    <label for=${id}>${label}</label>${control}${hint && html`<p class="quiet" id="${id}-hint">${hint}</p>`}
  </div>`;
}

/** Ignores the second click of a double click. `isDisabled` keeps the focus, unlike `disabled`. @param {Props} props */
export function Button({ onClick, isDisabled, ...attributes }) {
  const handleClick = (/** @type {MouseEvent} */ event) =>
    isDisabled || event.detail > 1 ? event.preventDefault() : onClick?.();
  return html`<button type="button" aria-disabled=${!!isDisabled} onClick=${handleClick} ...${attributes} />`;
}

/** A button for an async `onClick`, followed by its error. @param {Props} props */
export function ActionButton({ onClick, ...attributes }) {
  const { run, isPending, error } = useAction(onClick);
  return html`<${Button} onClick=${run} isDisabled=${isPending} ...${attributes} /><${ErrorNote} error=${error} />`;
}

/** Calls `onSubmit(values, form)`, one call at a time. `isLocking` disables the inputs meanwhile. */
export function Form(/** @type {Props} */ { label, onSubmit, isLocking, isDanger, renderButtons, children }) {
  const { run, isPending, error } = useAction(onSubmit);
  function handleSubmit(/** @type {SubmitEvent & {target: HTMLFormElement}} */ event) {
    event.preventDefault();
    const entries = [...new FormData(event.target, event.submitter)];
    run(Object.fromEntries(entries.map(([name, value]) => [name, String(value).trim()])), event.target);
  }
  const style = isDanger ? "danger" : "primary";
  return html`<form class="stack" onSubmit=${handleSubmit} aria-busy=${isPending}>
    <fieldset class="stack" disabled=${isLocking && isPending}>${children}</fieldset>
    <${ErrorNote} error=${error} />
    <div class="row">
      ${label && html`<${Button} type="submit" class=${style} isDisabled=${isPending}>${label}<//>`}
      ${renderButtons?.(isPending)}
    </div>
  </form>`;
}

/**
 * A modal form, open while it is mounted. It cannot be cancelled while `onSubmit` is pending, and it closes if that
 * succeeds. `onDone` is then called, unless the user has navigated away.
 */
export function Dialog(/** @type {Props} */ { title, onSubmit, onClose, onDone, children, ...formProps }) {
  const [ref, id] = [useRef(/** @type {HTMLDialogElement | null} */ (null)), useId()];
  const [isPending, setIsPending] = useState(false);
  useLayoutEffect(() => {
    const dialog = ref.current;
    dialog?.showModal();
    return () => dialog?.close(); // restores the focus
  }, []);

  async function submit(/** @type {Values} */ values) {
    if (!onSubmit) return;
    setIsPending(true);
    await Promise.try(onSubmit, values).finally(() => setIsPending(false));
    if (ref.current) onDone?.(values);
    onClose();
    refreshAll();
  }
  const renderCancel = () =>
    html`<${Button} onClick=${onClose} isDisabled=${isPending} autofocus=${formProps.isDanger}>
      ${onSubmit ? "Cancel" : "Close"}<//>
      <span class="quiet" role="status">${isPending && "Sent. It can no longer be cancelled."}</span>`;
  return html`<dialog ref=${ref} aria-labelledby=${id} closedby=${isPending ? "none" : "closerequest"}
      onCancel=${(/** @type {Event} */ event) => isPending && event.preventDefault()}
      onClose=${() => ref.current && onClose()}>
    <${Form} onSubmit=${submit} renderButtons=${renderCancel} ...${formProps}><h3 id=${id}>${title}</h3>${children}<//>
  </dialog>`;
}

/** A button that opens a `Dialog`. `about` completes its accessible name. @param {Props} props */
export function DialogButton({ text, about, ...dialogProps }) {
  const [isOpen, setIsOpen] = useState(false);
  return html`<${Button} class=${dialogProps.isDanger && "danger"} aria-label=${about && `${text} ${about}`}
      onClick=${() => setIsOpen(true)}>${text}…<//>
    ${isOpen && html`<${Dialog} label=${text} onClose=${() => setIsOpen(false)} ...${dialogProps} />`}`;
}
