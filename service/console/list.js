// Paginated lists that update without moving a row, and the form that filters them.

import { useLayoutEffect, useRef } from "preact/hooks";
import { sendRequest } from "./api.js";
import { ActionButton, Button, ErrorNote, Field, Form, html, TIME_INPUT } from "./components.js";
import { buildHref, navigate, useResource } from "./state.js";

const MAX_LIMIT = 1000; // of one page of the API, and of the new rows that a poll reads past

/**
 * Reloads a list's rows. They keep their order: a row that is no longer listed gets a null `item`, and rows that
 * belong before the last one are only counted, until `mode` is "reset". The mode "extend" appends a page.
 * @param {Props} options As for `useList`. @param {Props} previous The previous result.
 */
async function loadRows({ loadPage, idField, pageSize = 50, reloadItems }, { rows = [], lastId, mode } = {}) {
  const isExtending = mode === "extend" || rows.length < pageSize;
  const oldIds = new Set(rows.map((/** @type {Props} */ row) => row.id));
  const listed = /** @type {Map<string, Item>} */ (new Map());
  let page = /** @type {Props} */ ({});
  const needsPage = () =>
    lastId && !listed.has(lastId)
      ? listed.size < rows.length + MAX_LIMIT
      : isExtending && listed.keys().every((id) => oldIds.has(id));
  do {
    page = await loadPage({ cursor: page.next, limit: Math.min(rows.length + pageSize, MAX_LIMIT) });
    for (const item of page.items) listed.set(item[idField], item);
  } while (page.next && needsPage());

  const listedIds = [...listed.keys()];
  const oldEnd = listedIds.findLastIndex((id) => oldIds.has(id)) + 1;
  const end = oldEnd + (isExtending || !oldEnd ? pageSize : 0);
  const ids = mode === "reset" ? listedIds.slice(0, end) : [...oldIds, ...listedIds.slice(oldEnd, end)];
  const missingIds = rows.flatMap((/** @type {Props} */ row) => (row.item && !listed.has(row.id) ? row.id : []));
  for (const item of (await reloadItems?.(missingIds)) ?? []) listed.set(item[idField], item);
  return {
    rows: ids.map((id) => ({ id, item: listed.get(id) ?? null })),
    lastId: listedIds.slice(0, end).at(-1),
    newCount: listedIds.slice(0, oldEnd).filter((id) => !ids.includes(id)).length,
    hasMore: Boolean(page.next) || listedIds.length > end,
    total: page.total,
  };
}

/**
 * A list of the items at `path`, each identified by its `idField`. It restarts when `path` or `query` changes.
 * `options` may have `pageSize`, `pollSeconds`, `loadPage(query)` in place of a GET, and `reloadItems(ids)`, which
 * finds displayed items that no longer match `query`.
 * @param {string} path @param {Props} query @param {string} idField @param {Props} options
 */
export function useList(path, query, idField, options = {}) {
  const loadPage = (/** @type {Props} */ page) =>
    options.loadPage?.({ ...query, ...page }) ?? sendRequest("GET", path, { query: { ...query, ...page } });
  const load = (/** @type {Props} */ previous) => loadRows({ ...options, loadPage, idField }, previous);
  const list = useResource(JSON.stringify([path, query]), load, options.pollSeconds);
  const rows = /** @type {{id: string, item: Item | null}[]} */ (list.data?.rows ?? []);
  return { ...list, rows, showLatest: () => list.refresh({ mode: "reset" }) };
}

/** The status bar, the empty and error states and the pagination around `children`. @param {Props} props */
export function List({ list: { data, error, rows, refresh, showLatest }, summary, empty, children }) {
  if (!data?.rows && !error) return html`<p class="quiet" role="status">Loading…</p>`;
  const retryButton = html`<div class="row"><${ActionButton} onClick=${refresh}>Try again<//></div>`;
  if (!data?.rows) return html`<${ErrorNote} error=${error} title="This could not be loaded" />${retryButton}`;
  const { newCount, hasMore } = data;
  const status = error
    ? `Not up to date. ${error.message}`
    : newCount
      ? `${newCount} new`
      : (summary ?? `${rows.length} shown`);
  const showMore = () => refresh({ mode: "extend" });
  return html`<div class="toolbar">
      <p class=${error ? "warn" : newCount ? "choice" : "quiet"} role="status" title=${status}>${status}</p>
      <${Button} class=${newCount > 0 && "primary"} onClick=${showLatest}>${newCount ? "Show new" : "Refresh"}<//>
    </div>
    ${rows.length ? children : html`<p class="empty">${empty}</p>`}
    ${hasMore && html`<div class="row"><${ActionButton} onClick=${showMore}>Show more<//></div>`}`;
}

/** An element that keeps its previous height while `isFrozen`, so that nothing below it moves. @param {Props} props */
export function StableHeight({ tag = "div", isFrozen, ...props }) {
  const [element, height] = [useRef(/** @type {Element | null} */ (null)), useRef(0)];
  height.current = isFrozen ? height.current || (element.current?.getBoundingClientRect().height ?? 0) : 0;
  return html`<${tag} ref=${element} style=${{ height: height.current ? `${height.current}px` : "" }} ...${props} />`;
}

/** A `List` as a table. `columns` has a function by heading, which renders an item's cell. @param {Props} props */
export function Table({ columns, header, ...listProps }) {
  const headings = Object.keys(columns);
  const renderRow = (/** @type {Props} */ { id, item }) =>
    html`<${StableHeight} tag="tr" key=${id} isFrozen=${!item}>
      ${item && headings.map((heading) => html`<td data-heading=${heading}><div>${columns[heading](item)}</div></td>`)}
      ${!item && html`<td class="quiet" colspan=${headings.length}>Removed</td>`}
    <//>`;
  return html`<${List} ...${listProps}>${header}<table>
    <thead><tr>${headings.map((heading) => html`<th>${heading}</th>`)}</tr></thead>
    <tbody>${listProps.list.rows.map(renderRow)}</tbody>
  </table><//>`;
}

/**
 * Edits the route's filters: `fields` (the props of each `Field`, by name) and a time range. `onExport` gets the
 * values in the form, which are applied too.
 * @param {Route & {fields: Props, onExport?: (filters: Values) => any}} props
 */
export function FilterForm({ page, gallery, filters, fields, onExport }) {
  const ref = useRef(/** @type {HTMLElement | null} */ (null));
  useLayoutEffect(() => ref.current?.querySelector("form")?.reset(), [JSON.stringify(filters)]);
  const [since, until] = ["From", "Until"].map((label) => ({ label, ...TIME_INPUT }));
  const inputs = Object.entries({ ...fields, since, until });

  function applyFilters(/** @type {Values} */ { isExport, ...values }) {
    navigate(buildHref(page, { gallery, ...values }), { replace: true });
    return isExport && onExport?.(values);
  }
  const renderExport = (/** @type {boolean} */ isPending) =>
    onExport && html`<${Button} type="submit" name="isExport" value="yes" isDisabled=${isPending}>Export CSV<//>`;
  return html`<section class="card" ref=${ref}>
    <${Form} label="Filter" onSubmit=${applyFilters} renderButtons=${renderExport}><div class="fields">
      ${inputs.map(([name, props]) => html`<${Field} name=${name} initial=${filters[name]} ...${props} />`)}
    </div><//>
  </section>`;
}
