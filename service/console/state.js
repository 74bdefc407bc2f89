// Hooks for actions and polled data, and navigation. The URL holds the page, the gallery and the filters.

import { createContext } from "preact";
import { useContext, useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { buildQuery } from "./api.js";

/** @type {(page: string, query: Props) => string} */
export const buildHref = (page, query) => `#${page}?${buildQuery(query)}`;

/** Changes the URL and notifies listeners synchronously. @param {string} href */
export function navigate(href, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", href);
  dispatchEvent(new Event("hashchange"));
}

/** @param {string} type @param {(event: any) => void} listener Called for each such event on the window. */
export function useWindowEvent(type, listener) {
  useLayoutEffect(() => {
    addEventListener(type, listener);
    return () => removeEventListener(type, listener);
  });
}

/** Wraps `callback`, so that `run` ignores calls while one is pending. @param {(...args: any[]) => any} callback */
export function useAction(callback) {
  const [state, setState] = useState({ isPending: false, error: /** @type {any} */ (null) });
  const isRunning = useRef(false);

  async function run(/** @type {any[]} */ ...args) {
    if (isRunning.current) return;
    isRunning.current = true;
    setState({ isPending: true, error: null });
    const [result] = await Promise.allSettled([Promise.try(callback, ...args)]);
    isRunning.current = false;
    setState({ isPending: false, error: result.status === "rejected" ? result.reason : null });
  }
  return { ...state, run };
}

/** False for the result cards of other pages, which stay mounted but do not poll. */
export const IsVisible = createContext(true);
const refreshCallbacks = /** @type {Set<() => any>} */ (new Set());

/** Reloads all polled data now. */
export const refreshAll = () => Promise.all([...refreshCallbacks].map((refresh) => refresh()));
document.addEventListener("visibilitychange", () => document.hidden || refreshAll());

/**
 * Loads data whenever `key` changes, and then every `pollSeconds` (0 for never) while it is visible. Polling shows
 * erasures and other users' changes. Unlike an event stream, it holds none of the browser's six connections open.
 * Only the latest load is applied. A transient error keeps the previous data, and any other error discards it.
 * @param {string} key @param {(previous: any) => Promise<any>} load
 */
export function useResource(key, load, pollSeconds = 2) {
  const state = useMemo(() => /** @type {Props} */ ({ loadCount: 0 }), [key]);
  const [, setRevision] = useState(0);
  const isVisible = useContext(IsVisible);
  state.load = load;

  /** @param {Props} [changes] Fields to set on the data before it is passed to `load`. */
  async function refresh(changes) {
    const loadNumber = ++state.loadCount;
    if (changes) state.data = { ...state.data, ...changes };
    state.isLoading = true;
    const result = await Promise.try(state.load, state.data).then(
      (data) => ({ data, error: null }),
      (error) => ({ data: error.isTransient ? state.data : undefined, error }),
    );
    if (loadNumber !== state.loadCount) return;
    const isChanged = result.error || state.error || JSON.stringify(result.data) !== JSON.stringify(state.data);
    Object.assign(state, result, { isLoading: false });
    if (isChanged) setRevision((revision) => revision + 1);
  }

  useEffect(() => {
    if (isVisible && (pollSeconds || !state.loadCount)) refresh();
    if (!isVisible || !pollSeconds) return;
    const timer = setInterval(() => document.hidden || state.isLoading || refresh(), 1000 * pollSeconds);
    refreshCallbacks.add(refresh);
    return () => {
      clearInterval(timer);
      refreshCallbacks.delete(refresh);
    };
  }, [state, isVisible]);
  return { data: /** @type {Item | undefined} */ (state.data), error: state.error, refresh };
}
