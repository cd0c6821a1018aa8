// The overview of a keyed stream's keys. The worker searches, sorts and paginates them.

import { fetchJson } from "./api.js";
import { createElement, getElement, setText } from "./dom.js";
import { formatCount, formatNumber, formatSigned, formatTime } from "./format.js";
import { DataTable } from "./table.js";

const REQUEST_TIMEOUT_MS = 30_000;

export const formatKey = (key) => key || "(empty text)";

function defineColumns(keyBy, maxPoints) {
  const createBar = (value) => createElement("meter", { max: maxPoints, value, ariaHidden: "true" });
  return [
    { name: "key", heading: keyBy, isText: true, render: (row) => [formatKey(row.key)] },
    { name: "points", heading: "Points", render: (row) => [formatNumber(row.points), createBar(row.points)] },
    {
      name: "change",
      heading: "Recent change",
      title: "The change in the number of points over the last five minutes",
      render: (row) => [row.change === null ? "–" : formatSigned(row.change)],
    },
    { name: "clusters", heading: "Clusters", render: (row) => [formatNumber(row.clusters)] },
    { name: "time", heading: "Updated", render: (row) => [formatTime(row.time)] },
  ];
}

export class KeyPanel {
  #table;
  #keyBy = "";
  #request = null;
  #onKeysListed;

  // `onKeysListed` receives the first key of each non-empty list.
  constructor(onSelect, onKeysListed) {
    this.#onKeysListed = onKeysListed;
    const listener = { onSelect, onChange: () => this.#loadKeys() };
    this.#table = new DataTable(getElement("key-table"), "Keys", { name: "points", descending: true }, listener);
    getElement("key-search").addEventListener("input", () => {
      this.#table.page = 0;
      this.#loadKeys();
    });
  }

  markKey(key) {
    this.#table.markRows(key, key);
  }

  refresh(keyBy) {
    this.#keyBy = keyBy;
    if (!this.#request) this.#loadKeys();
  }

  async #loadKeys() {
    this.#request?.abort();
    const request = (this.#request = new AbortController());
    const { sort, page } = this.#table;
    const parameters = { search: getElement("key-search").value, sort: sort.name, descending: sort.descending, page };
    const signal = AbortSignal.any([request.signal, AbortSignal.timeout(REQUEST_TIMEOUT_MS)]);
    // The status badge reports a failure, and the next poll tries again.
    const list = await fetchJson("page/keys", { parameters, signal }).catch(() => null);
    if (request !== this.#request) return;
    this.#request = null;
    if (!list) return;
    this.#table.page = list.page;
    this.#table.show({
      columns: defineColumns(this.#keyBy, list.max_points),
      rows: list.keys.map((row) => ({ ...row, id: row.key })),
      pageSize: list.page_size,
      rowCount: list.match_count,
    });
    setText("key-count", parameters.search ? `${formatNumber(list.match_count)} of ` : "", formatCount(list.key_count, "key"));
    getElement("keys").hidden = false;
    if (list.keys.length) this.#onKeysListed(list.keys[0].key);
  }
}
