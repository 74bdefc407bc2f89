// The root component: the session, the route, the header and the current page.

import { render } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { hasRole, sendRequest, session } from "./api.js";
import { Button, DialogButton, ErrorNote, Field, Form, html, ID_INPUT, ID_PATTERN, Note } from "./components.js";
import { AuditPage } from "./pages/audit.js";
import { CamerasPage } from "./pages/cameras.js";
import { ComparePage } from "./pages/compare.js";
import { EnrolPage } from "./pages/enrol.js";
import { IdentifyPage } from "./pages/identify.js";
import { InboxPage } from "./pages/inbox.js";
import { KeysPage } from "./pages/keys.js";
import { FlaggedPage, PeoplePage } from "./pages/people.js";
import { PersonPage } from "./pages/person.js";
import { RecordingsPage } from "./pages/recordings.js";
import { openedFiles, SightingsPage } from "./pages/sightings.js";
import { TrialPage } from "./pages/trial.js";
import { Cards } from "./results.js";
import { buildHref, navigate, useAction, useResource, useWindowEvent } from "./state.js";

// A page is remounted when the gallery changes, unless it `keepsInput`.
const PAGES = [
  { title: "Identify", group: "Search", role: "identify", Page: IdentifyPage, keepsInput: true },
  { title: "Compare", group: "Search", role: "identify", Page: ComparePage, keepsInput: true },
  { title: "Recordings", group: "Search", role: "identify", Page: RecordingsPage, keepsInput: true },
  { title: "Sightings", group: "Watch", role: "enrol", Page: SightingsPage },
  { title: "Inbox", group: "Watch", role: "admin", Page: InboxPage },
  { title: "Cameras", group: "Watch", role: "admin", Page: CamerasPage },
  { title: "Enrol", group: "Gallery", role: "enrol", Page: EnrolPage, keepsInput: true },
  { title: "People", group: "Gallery", role: "enrol", Page: PeoplePage },
  { title: "Person", parent: "people", role: "enrol", Page: PersonPage },
  { title: "Flagged", group: "Gallery", role: "admin", Page: FlaggedPage },
  { title: "Trial", group: "Gallery", role: "admin", Page: TrialPage },
  { title: "Audit", group: "Admin", role: "admin", Page: AuditPage },
  { title: "Keys", group: "Admin", role: "owner", Page: KeysPage },
].map((page) => ({ ...page, name: page.title.toLowerCase() }));

/** Parses a fragment such as #people?gallery=warehouse&find=ada. @returns {Route} */
function parseRoute() {
  const [page, query] = location.hash.slice(1).split(/\?(.*)/);
  const { gallery, ...filters } = Object.fromEntries(new URLSearchParams(query));
  return { page, gallery: gallery || session.key?.galleries?.[0] || "default", filters };
}

const isPermitted = (/** @type {string} */ gallery) => session.key?.galleries?.includes(gallery) ?? true;

/** The gallery is selected from a list or confirmed in a dialog, so no typed text can differ from it. */
function Header(/** @type {Props & {galleries: Item[]}} */ { pages, section, gallery, galleries, onSignOut }) {
  const { name: keyName, role, galleries: permitted } = /** @type {Item} */ (session.key);
  const selectGallery = (/** @type {Props} */ { value }) => navigate(buildHref(section, { gallery: value }));
  const names = new Set([...(permitted ?? ["default", ...galleries.map((item) => item.gallery)]), gallery]);
  const otherButton = html`<${DialogButton} text="Other" about="gallery" title="Open another gallery" label="Open"
    onSubmit=${selectGallery}><${Field} name="value" label="Gallery name" required ...${ID_INPUT} /><//>`;
  const renderLink = (/** @type {Props} */ { name, title }) =>
    html`<a href=${buildHref(name, { gallery })} aria-current=${name === section ? "page" : undefined}>${title}</a>`;
  const groups = [...Map.groupBy(pages, (/** @type {Props} */ page) => page.group)].filter(([group]) => group);
  return html`<header>
    <h1>gaitdef</h1>
    <div class="gallery">
      <label for="gallery">Gallery</label>
      <select id="gallery" value=${gallery} onChange=${(/** @type {Props} */ event) => selectGallery(event.target)}>
        ${[...names].map((name) => html`<option key=${name} value=${name}>${name}</option>`)}
      </select>
      ${!permitted && otherButton}
    </div>
    <nav>${groups.map(([group, members]) => html`<span class="group">${group}</span>${members.map(renderLink)}`)}</nav>
    <div class="account"><p class="quiet">${keyName} · ${role}</p><${Button} onClick=${onSignOut}>Sign out<//></div>
  </header>`;
}

function Console(/** @type {Props} */ { onSignOut }) {
  const [{ page, gallery, filters }, setRoute] = useState(parseRoute);
  useWindowEvent("hashchange", () => setRoute(parseRoute()));
  const pages = PAGES.filter(({ role }) => hasRole(role));
  const { name, title, parent, Page, keepsInput } = pages.find(({ name }) => name === page) ?? pages[0];
  const loadGalleries = async () => hasRole("enrol") && sendRequest("GET", "galleries", { query: { limit: 1000 } });
  const { items, next } = useResource("galleries", loadGalleries, 5).data || { items: [], next: undefined };
  const galleryItem = items.find((item) => item.gallery === gallery);
  const isMissing = next === null && !galleryItem && gallery !== "default";
  const isUsable = new RegExp(`^${ID_PATTERN}$`).test(gallery) && isPermitted(gallery);

  const heading = useRef(/** @type {HTMLElement | null} */ (null));
  useLayoutEffect(() => heading.current?.focus(), [name, filters.id, filters.job]);
  document.title = `${title} · ${gallery} · gaitdef`;
  const problem = isUsable ? `There is no gallery named ${gallery}` : `This key cannot use a gallery named ${gallery}`;
  const advice = isUsable ? "Check its spelling. Enrolling someone here creates it." : "Choose another gallery.";
  const route = { page: name, gallery, filters, galleryItem, isMissing };
  return html`<${Header} ...${{ pages, gallery, onSignOut }} section=${parent ?? name} galleries=${items} />
    <main class="stack">
      <h2 ref=${heading} tabindex="-1">${title}</h2>
      ${(isMissing || !isUsable) && html`<${Note} tone="warn" role="status" title=${problem} lines=${[advice]} />`}
      ${isUsable && html`<${Page} key="${keepsInput || gallery} ${filters.id}" ...${route} />`}
      <${Cards} page=${filters.job ? "" : name} />
    </main>`;
}

function App() {
  const [{ revision, reason }, setState] = useState({ revision: 0, reason: /** @type {any} */ (null) });

  /** Replaces the session. The new `revision` remounts the console. @param {Item | null} key @param {any} [reason] */
  function setSession(key, reason) {
    if (!key) sessionStorage.clear();
    const isRouteStale = Boolean(session.key); // it holds the previous user's gallery and filters
    session.key = key;
    if (isRouteStale || !isPermitted(parseRoute().gallery)) history.replaceState(null, "", location.pathname);
    openedFiles.clear();
    setState((old) => ({ revision: old.revision + 1, reason }));
  }

  // Only a 401 or a 403 discards the key.
  const { run, isPending, error } = useAction(({ secret } = {}) => {
    if (secret) sessionStorage.setItem("key", secret);
    return sendRequest("GET", "session").then(setSession, (error) =>
      [401, 403].includes(error.status) ? setSession(null, error) : Promise.reject(error),
    );
  });

  /** The demo passes its key in the fragment, which browsers never send. */
  function takeFragmentKey() {
    const [, secret] = location.hash.match(/^#key=(.+)/) ?? [];
    if (secret) history.replaceState(null, "", location.pathname);
    return secret && run({ secret });
  }
  useLayoutEffect(() => void (takeFragmentKey() || (sessionStorage.getItem("key") && run())), []);
  useWindowEvent("hashchange", takeFragmentKey);
  useWindowEvent("unauthorized", (event) => setSession(null, event.detail));

  if (isPending) return html`<main class="narrow">Loading…</main>`;
  if (session.key && !error) return html`<${Console} key=${revision} onSignOut=${() => setSession(null)} />`;
  const hint = "The first key is in admin.key, in the service's data directory. It is kept until this tab closes.";
  return html`<main class="card narrow">
    <h1>gaitdef</h1><h2>Sign in</h2>
    <${ErrorNote} error=${error ?? reason} title=${error ? "The service is not available" : "Signed out"} />
    ${error && html`<div class="row"><${Button} onClick=${run}>Try again<//></div>`}
    <${Form} label="Sign in" onSubmit=${run}>
      <${Field} name="secret" label="API key" type="password" required autofocus pattern=" *[!-~]+ *" hint=${hint} />
    <//>
  </main>`;
}

// A file that is dropped outside a drop zone would otherwise replace the page.
for (const type of ["dragover", "drop"]) addEventListener(type, (event) => event.preventDefault());
document.body.replaceChildren();
render(html`<${App} />`, document.body);
