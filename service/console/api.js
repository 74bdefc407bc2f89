// The API client. The key is in sessionStorage, so it lasts as long as the tab.

const ROLES = ["identify", "enrol", "admin", "owner"]; // an owner is an admin of all galleries
const TIMEOUT_SECONDS = 20;
/** Replacements for details that name a route or a command, by error code. @type {Values} */
const MESSAGES = {
  key_invalid: "This key is unknown or revoked. Ask an admin for a new one.",
  gallery_not_found: "There is no gallery with this name. Choose another at the top of the page.",
  gallery_reembedding: "The gallery is being prepared for a new model. Try again in a few minutes.",
  subject_not_found: "No one in this gallery has that id. They may have been erased, merged or given another id.",
  job_not_found: "That recording's search no longer exists.",
  camera_not_found: "That camera no longer exists.",
  several_people: "More than one person is in view.",
  different_people: "The passes do not look like one person.",
  model_uncalibrated: "The model is not calibrated, so it cannot judge walks. Tell whoever runs the service.",
  video_models_missing: "The service cannot read ordinary video until its models are installed. Tell whoever runs it.",
};
/** The labels of the video options. @type {Values} */
export const LABELS = { fps: "Frames a second", rotate: "Rotation", pixel_aspect: "Pixel aspect", stream: "Stream" };

/** @type {{key: Item | null}} The reply to GET /session. */
export const session = { key: null };

export const hasRole = (/** @type {string} */ role) => ROLES.indexOf(getRole()) >= ROLES.indexOf(role);
const getRole = () => (session.key?.role === "admin" && !session.key.galleries ? "owner" : session.key?.role);

export class ApiError extends Error {
  /** @param {number} status 0 if there was no response. @param {Props} problem An RFC 9457 problem document. */
  constructor(status, { code, detail = `The service answered ${status}. Try again.`, pictures }) {
    const [prefix = "", clip] = detail.match(/^Clip ([AB]): /) ?? [];
    super(MESSAGES[code] ? prefix + MESSAGES[code] : detail);
    this.message = this.message.replace(/`(\w+)`/g, (match, name) => (LABELS[name] ? `“${LABELS[name]}”` : match));
    Object.assign(this, { status, code, clip, pictures, isTransient: !status || status === 429 || status >= 500 });
  }
}

/** A `catch` callback that returns null for a 404. */
export const catchNotFound = (/** @type {any} */ error) => (error.status === 404 ? null : Promise.reject(error));

/** Builds a relative path, so that a proxy may add a prefix. @param {string[]} segments */
export function buildPath(...segments) {
  // A browser resolves dot segments even when they are escaped, which would send the request to the parent path.
  if (segments.some((segment) => /^\.{0,2}$/.test(segment))) throw new Error("An id cannot be empty or only dots.");
  return segments.map(encodeURIComponent).join("/");
}

/** @type {(person: Props, ...segments: string[]) => string} */
export const buildSubjectPath = ({ gallery, subject }, ...segments) =>
  buildPath("galleries", gallery, "subjects", subject, ...segments);

/** Omits empty values, and repeats the name for each item of an array. @param {Props} values */
export function buildQuery(values) {
  const pairs = Object.entries(values).flatMap(([name, value]) => [value || []].flat().map((item) => [name, item]));
  return new URLSearchParams(pairs).toString();
}

/**
 * Uses XMLHttpRequest, since fetch cannot report upload progress. Uploads and `isSlow` requests have no timeout.
 * @param {string} method @param {string} path
 * @param {{query?: Props, body?: any, onProgress?: (fraction: number) => void, isSlow?: boolean}} options
 * @returns {Promise<any>} The parsed JSON, or a Blob for other content types.
 */
export async function sendRequest(method, path, { query = {}, body, onProgress, isSlow } = {}) {
  const [request, key] = [new XMLHttpRequest(), sessionStorage.getItem("key")];
  const isUpload = body instanceof FormData;
  request.open(method, `${path}?${buildQuery(query)}`);
  request.setRequestHeader("Authorization", `Bearer ${key}`);
  if (body && !isUpload) request.setRequestHeader("Content-Type", "application/json");
  request.responseType = "blob";
  request.upload.onprogress = (event) => onProgress?.(event.loaded / event.total);
  const timer = isUpload || isSlow ? undefined : setTimeout(() => request.abort(), 1000 * TIMEOUT_SECONDS);
  await new Promise((resolve) => {
    request.onloadend = resolve;
    request.send(isUpload ? body : JSON.stringify(body));
  });
  clearTimeout(timer);
  if (!request.status) {
    const advice = method === "GET" ? "Check that it is running." : "It may still have acted, so check, then retry.";
    throw new ApiError(0, { detail: `The service did not answer. ${advice}` });
  }
  const isJson = request.status !== 204 && request.getResponseHeader("Content-Type")?.endsWith("json");
  const reply = isJson ? JSON.parse(await request.response.text()) : request.response;
  if (request.status < 300) return reply;
  const error = new ApiError(request.status, isJson ? reply : {});
  const isKeyCurrent = session.key && key === sessionStorage.getItem("key");
  if (request.status === 401 && isKeyCurrent) dispatchEvent(new CustomEvent("unauthorized", { detail: error }));
  throw error;
}

/** @param {string} filename @param {Blob} content */
export function saveFile(filename, content) {
  const href = URL.createObjectURL(content);
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
