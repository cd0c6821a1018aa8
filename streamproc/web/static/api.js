// Requests to the worker. The token is kept for this tab only, and is sent in a header, never in a URL.

const TOKEN_KEY = "streamproc-token";

export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN_KEY));

export const storeToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

export function buildUrl(path, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null));
  return query.size ? `${path}?${query}` : path;
}

// A failure throws an Error with the server's message and the property `status`.
export async function fetchApi(path, { parameters, json, ...options } = {}) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}` } : {};
  if (json) {
    headers["Content-Type"] = "application/json";
    Object.assign(options, { method: "POST", body: JSON.stringify(json) });
  }
  const response = await fetch(buildUrl(`api/${path}`, parameters), { ...options, headers });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: `HTTP status ${response.status}` }));
  throw Object.assign(new Error(error), { status: response.status });
}

export const fetchJson = async (path, options) => (await fetchApi(path, options)).json();

export const describeError = (error) => (error.status ? error.message : "the worker cannot be reached");
