// The snapshot that a viewer sees instead of the live clustering: an answer, or a past clustering.

import { describeError, fetchApi, fetchJson } from "./api.js";
import { formatNumber, formatTime } from "./format.js";

const RETRY_INTERVAL_MS = 500;

export class SnapshotLoader {
  snapshot = null; // { view, isAnswer }
  request = null; // { controller, message, blockingId }; a new request aborts the previous one
  error = "";
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  // Describes what is shown and what is pending. It is derived from the state, so it cannot disagree with it.
  get message() {
    const { k, sequence, time } = this.snapshot?.view.clustering ?? {};
    const shown = this.snapshot?.isAnswer
      ? `Showing k = ${formatNumber(k)} as of ${formatTime(time)}. The stream keeps its own k and ids.`
      : this.snapshot && `Showing past clustering ${formatNumber(sequence)} as of ${formatTime(time)}.`;
    return [this.request?.message, this.error, shown].filter(Boolean).join(" ");
  }

  // Aborting the request also stops the worker's solve.
  returnToLive() {
    this.request?.controller.abort();
    Object.assign(this, { snapshot: null, request: null, error: "" });
    this.#onChange();
  }

  loadPastClustering(key, at, step) {
    this.#runRequest("Loading a past clustering…", false, ({ controller: { signal } }) =>
      fetchJson("page/view", { parameters: { key, at, step }, signal }),
    );
  }

  loadAnswer(key, k) {
    const message = `Clustering with k = ${formatNumber(k)}…`;
    this.#runRequest(message, true, async (request) => {
      const { signal } = request.controller;
      for (;;) {
        try {
          return await fetchJson("page/view", { json: { k, key }, signal });
        } catch (error) {
          if (error.status !== 429) throw error;
        }
        await this.#waitForOtherQueries(request);
        this.#updateRequest(request, message, null);
      }
    });
  }

  async cancelBlockingQuery() {
    // After a failure the query is still listed, and the button is still there.
    await fetchApi(`queries/${encodeURIComponent(this.request.blockingId)}`, { method: "DELETE" }).catch(() => {});
  }

  async #waitForOtherQueries(request) {
    for (;;) {
      await new Promise((resolve) => setTimeout(resolve, RETRY_INTERVAL_MS));
      const queries = await fetchJson("queries", { signal: request.controller.signal });
      const other = queries.find((query) => query.from_page);
      if (!other) return;
      const details = `k = ${other.k ?? "default"}, running for ${Math.round(other.seconds)} s`;
      this.#updateRequest(request, `Waiting for another viewer's query (${details}).`, other.request_id);
    }
  }

  #updateRequest(request, message, blockingId) {
    Object.assign(request, { message, blockingId });
    this.#onChange();
  }

  async #runRequest(message, isAnswer, fetchView) {
    this.request?.controller.abort();
    const request = { controller: new AbortController(), message, blockingId: null };
    Object.assign(this, { request, error: "" });
    this.#onChange();
    const outcome = await fetchView(request).then(
      (view) => ({ snapshot: { view, isAnswer } }),
      (error) => ({ error: `${isAnswer ? "No answer" : "Not loaded"}: ${describeError(error)}.` }),
    );
    if (request !== this.request) return;
    Object.assign(this, outcome, { request: null });
    this.#onChange();
  }
}
