// Requests to the server. Paths are relative, for a proxy's prefix.

import { query } from "./state.js";

export const viewUrl = (view, parameters = {}) => `api/views/${view}?${query(parameters)}`;

export class RequestError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function request(url, signal) {
  let response;
  try {
    response = await fetch(url, { signal });
  } catch (error) {
    throw signal?.aborted ? error : new RequestError(0, "The server does not answer. Start `numscope serve` again.");
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new RequestError(response.status, body.detail ?? `The server answered ${response.status}. See its log.`);
}

export const get = async (view, parameters, signal) => (await request(viewUrl(view, parameters), signal)).json();
