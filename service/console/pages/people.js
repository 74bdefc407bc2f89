// Lists of a gallery's people, and of its walks that may be under the wrong id or too poor to match.

import { useEffect, useRef, useState } from "preact/hooks";
import { buildPath, catchNotFound, sendRequest } from "../api.js";
import { Field, html } from "../components.js";
import { formatCode, formatCount, formatPersonLink } from "../format.js";
import { Table, useList } from "../list.js";
import { buildHref, navigate } from "../state.js";

/** A missing gallery has an empty page. @type {(...args: Parameters<typeof sendRequest>) => Promise<any>} */
const loadGalleryPage = async (...args) => (await sendRequest(...args).catch(catchNotFound)) ?? { items: [], total: 0 };

export function PeoplePage(/** @type {Route} */ { page, gallery, filters: { find = "" } }) {
  const [text, setText] = useState(find);
  useEffect(() => {
    const timer = setTimeout(setText, 200, find);
    return () => clearTimeout(timer);
  }, [find]);
  const path = buildPath("galleries", gallery, "find");
  const loadPage = (/** @type {Props} */ body) => loadGalleryPage("POST", path, { body });
  const list = useList(path, { text }, "subject", { loadPage, pollSeconds: 5 });
  const handleInput = (/** @type {Props} */ event) =>
    navigate(buildHref(page, { gallery, find: event.target.value }), { replace: true });
  /** @type {Columns} */
  const columns = { Person: (item) => formatPersonLink({ gallery, ...item }), Walks: (item) => item.walks };
  const summary = `${formatCount(list.data?.total ?? 0, "person", "people")} ${text ? "found " : ""}in ${gallery}`;
  const empty = html`No one is enrolled in ${gallery}. <a href=${buildHref("enrol", { gallery })}>Enrol someone</a>`;
  return html`<div class="card">
    <${Field} label="Search by name or id" type="search" maxlength="256" value=${find} onInput=${handleInput} />
    <${Table} list=${list} columns=${columns} summary=${summary} empty=${text ? "No one matches that." : empty} />
  </div>`;
}

/** A scan is slow and audited, so it is repeated only when the gallery loses a walk or a subject. */
export function FlaggedPage(/** @type {Props} */ { gallery, galleryItem }) {
  const path = buildPath("galleries", gallery, "scan");
  const loadPage = (/** @type {Props} */ query) => loadGalleryPage("GET", path, { query, isSlow: true });
  const list = useList(path, {}, "walk_id", { loadPage, pageSize: 200, pollSeconds: 0 });
  const size = galleryItem ? galleryItem.walks + galleryItem.subjects : 0;
  const previousSize = useRef(size);
  useEffect(() => {
    if (size < previousSize.current) list.refresh();
    previousSize.current = size;
  }, [size]);
  const renderFlag = (/** @type {Item} */ { code, detail, other_subject: subject }) =>
    html`<p><span class="badge warn">${formatCode(code)}</span> ${subject && formatPersonLink({ gallery, subject })}</p>
      <p class="quiet">${detail}</p>`;
  const columns = /** @type {Columns} */ ({
    "Walk of": (walk) => formatPersonLink({ gallery, ...walk }),
    Source: (walk) => walk.source,
    Why: (walk) => walk.flags.map(renderFlag),
  });
  return html`<p class="quiet">Open a person to look at their walks, erase one, or merge them with someone else.</p>
    <div class="card"><${Table} list=${list} columns=${columns} empty="No walk in ${gallery} is flagged." /></div>`;
}
