// The map, the table and the detail card of one clustering, with their shared highlight and selection.

import * as descriptions from "./descriptions.js";
import { createElement, createSwatch, getElement, setText } from "./dom.js";
import { createMargin, formatLatitude, formatLongitude, formatNumber } from "./format.js";
import { ClusterMap } from "./map.js";
import { DataTable } from "./table.js";

const ROWS_PER_PAGE = 100;
const MAX_GROUP_COLUMNS = 4;
const collator = new Intl.Collator("en", { numeric: true });

function defineColumns({ clustering, clusters, countries, scene, dim }) {
  const defineColumn = (name, heading, getValue, options = {}) => ({
    name,
    heading,
    getValue,
    render: (row) => [getValue(row)],
    ...options,
  });
  const defineNumberColumn = (name, heading, getValue, digits) =>
    defineColumn(name, heading, getValue, { render: (row) => [formatNumber(getValue(row), digits)] });
  const shareColumns = clustering.group_names.slice(0, MAX_GROUP_COLUMNS).map((name, index) =>
    defineColumn(`share-${index}`, `Share of “${name}”`, (row) => row.shares[index], {
      render: ({ shares, share_errors: errors }) => [
        `${(100 * shares[index]).toFixed(1)}%`,
        errors[index] ? createElement("small", {}, ` ±${(100 * errors[index]).toFixed(1)}`) : "",
      ],
    }),
  );
  const coordinateColumns = clusters[0].center.map((_, index) => {
    const defaultName = dim <= 2 && clustering.metric !== "cosine" ? scene.axis_names[index] : `x${index + 1}`;
    const getValue = (row) => row.center[index];
    return defineColumn(`center-${index}`, clustering.columns[index] ?? defaultName, getValue, {
      render: (row) => [scene.geographic ? getValue(row).toFixed(3) : formatNumber(getValue(row))],
    });
  });
  const hasExamples = clusters.some((cluster) => cluster.example_id !== null);
  return [
    defineColumn("id", "Id", (row) => row.id, { isText: true, render: (row) => [createSwatch(row.colour), row.id] }),
    countries && defineColumn("country", "Centre in", (row) => row.country, { isText: true }),
    defineColumn("size", clustering.weight ? "Weight" : "Size", (row) => row.size, {
      render: (row) => [formatNumber(row.size), createMargin(row.size, row.size_interval ?? [])],
    }),
    defineNumberColumn("distance", clustering.metric === "haversine" ? "Mean km" : "Mean distance", (row) => row.mean_distance, 3),
    hasExamples &&
      defineColumn("example", "Example id", (row) => row.example_id ?? "", {
        isText: true,
        title: "The id of a live point near the centre",
      }),
    ...shareColumns,
    ...coordinateColumns,
  ].filter(Boolean);
}

export class ClusterPanel {
  #map;
  #table;
  #view = null;
  #subject = null;
  #rows = []; // in the table's order
  #columns = [];
  #hoveredId = null;
  #selectedId = null;

  constructor() {
    this.#map = new ClusterMap(getElement("map"), {
      onHover: (id) => this.#hoverCluster(id, true),
      onSelect: (id) => this.#selectCluster(id),
      onLayout: (counts) => {
        setText("hidden-markers", descriptions.describeHiddenMarkers(counts));
        getElement("show-all").hidden = !(counts.centersOutside + counts.dotsOutside);
      },
    });
    this.#table = new DataTable(getElement("cluster-table"), "Clusters", { name: "size", descending: true }, {
      onChange: () => this.#sortRows(),
      onHover: (id) => this.#hoverCluster(id, false),
      onSelect: (id) => this.#selectCluster(id === this.#selectedId ? null : id),
    });
    const { viewport } = this.#map;
    getElement("zoom-in").onclick = () => viewport.zoom(1);
    getElement("zoom-out").onclick = () => viewport.zoom(-1);
    getElement("zoom-reset").onclick = () => viewport.reset();
    getElement("show-all").onclick = () => this.#map.showAllPoints();
    getElement("zoom-to-cluster").onclick = () => this.#map.zoomToCluster(this.#selectedId);
    document.addEventListener("keydown", ({ key }) => key === "Escape" && this.#selectCluster(null));
  }

  // Views with the same `subject` share their cluster ids. `isLive` is false for an answer or a past clustering.
  showView(view, subject, isLive) {
    if (view === this.#view) return;
    const { clustering, clusters, countries, scene, dim } = view;
    const isSameKey = clustering.key === this.#view?.clustering.key;
    if (subject !== this.#subject) [this.#hoveredId, this.#selectedId, this.#table.page] = [null, null, 0];
    if (subject !== this.#subject || !isLive) this.#table.clearTextSelection();
    [this.#view, this.#subject, this.#columns] = [view, subject, defineColumns(view)];
    this.#rows = clusters.map((cluster, index) => ({
      ...cluster,
      colour: scene.colours[index],
      country: countries?.[index],
      position: scene.centers[index],
    }));
    this.#map.showView(view, isSameKey && !isLive);
    if (!isSameKey) this.#map.viewport.reset();
    this.#sortRows();
    this.#showHighlight();

    const sentences = [descriptions.describeDots(view), descriptions.describeAxes(view), descriptions.describeConstraints(clustering)];
    setText("caption", sentences.filter(Boolean).join(" "));
    getElement("credit").hidden = !scene.geographic;
    const shownDim = clusters[0].center.length;
    setText(
      "table-note",
      `Distances are ${descriptions.describeDistanceUnit(clustering)}.`,
      clustering.exact ? "" : " ± is a 95% interval.",
      dim > shownDim ? ` The first ${shownDim} of ${formatNumber(dim)} coordinates are shown.` : "",
    );
  }

  #sortRows() {
    const { name, descending } = this.#table.sort;
    const { getValue } = this.#columns.find((column) => column.name === name) ?? this.#columns[0];
    const compare = (first, second) => (typeof first === "string" ? collator.compare(first, second) : first - second);
    this.#rows.sort((first, second) => (descending ? -1 : 1) * compare(getValue(first), getValue(second)) || first.id - second.id);
    this.#showPage(Math.min(this.#table.page, Math.floor((this.#rows.length - 1) / ROWS_PER_PAGE)));
  }

  #showPage(page) {
    this.#table.page = page;
    const rows = this.#rows.slice(page * ROWS_PER_PAGE, (page + 1) * ROWS_PER_PAGE);
    this.#table.show({ columns: this.#columns, rows, pageSize: ROWS_PER_PAGE, rowCount: this.#rows.length });
  }

  #revealRow(id) {
    const page = Math.floor(this.#rows.findIndex((row) => row.id === id) / ROWS_PER_PAGE);
    if (page >= 0 && page !== this.#table.page) this.#showPage(page);
    this.#table.scrollToRow(id);
  }

  #hoverCluster(id, isOnMap) {
    if (id === this.#hoveredId) return;
    this.#hoveredId = id;
    if (isOnMap) this.#revealRow(id ?? this.#selectedId);
    this.#showHighlight();
  }

  #selectCluster(id) {
    this.#selectedId = id;
    this.#revealRow(id);
    this.#map.revealCluster(id);
    this.#showHighlight();
  }

  #showHighlight() {
    const id = this.#hoveredId ?? this.#selectedId;
    this.#map.highlightCluster(id);
    this.#table.markRows(id, this.#selectedId);
    const row = this.#rows.find((each) => each.id === id);
    getElement("cluster-card").hidden = !row;
    if (!row) return;
    getElement("zoom-to-cluster").hidden = id !== this.#selectedId;
    const { clustering, scene } = this.#view;
    const [x, y] = row.position;
    const details = [
      `${clustering.weight ? "Weight" : "Size"} ${formatNumber(row.size)}`,
      scene.geographic && `${formatLatitude(y, 2)} ${formatLongitude(x, 2)}`,
      row.example_id !== null && `example id ${row.example_id}`,
    ];
    setText("card-title", createSwatch(row.colour), `Cluster ${row.id}${row.country ? ` · ${row.country}` : ""}`);
    setText("card-details", details.filter(Boolean).join(" · "));
  }
}
