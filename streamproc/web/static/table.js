// A sortable, paginated table. Updates reuse its rows, so that they keep the focus and the scroll position.

import { createElement, setContent } from "./dom.js";
import { formatNumber } from "./format.js";

export class DataTable {
  page = 0;
  #listener;
  #scroller;
  #headings = createElement("tr");
  #body = createElement("tbody");
  #pager = createElement("span");
  #pausedNote = createElement("span", { hidden: true }, "Updates pause while text is selected.");
  #pageButtons;
  #rowsById = new Map();
  #deferredContent = null;
  #highlightedId = null;
  #selectedId = null;

  // `listener` has onChange(), for a new `sort` or `page`, onSelect(id), and optionally onHover(id).
  constructor(container, label, sort, listener) {
    this.sort = sort; // { name, descending }
    this.#listener = listener;
    const table = createElement("table", { ariaLabel: label }, createElement("thead", {}, this.#headings), this.#body);
    this.#scroller = createElement("div", { className: "scroll" }, table);
    this.#pageButtons = [["Previous", -1], ["Next", 1]].map(([text, step]) =>
      createElement("button", { type: "button", onclick: () => this.#changeOrder(this.sort, this.page + step) }, text),
    );
    const footer = createElement("div", { className: "pager muted" }, this.#pausedNote, this.#pager, ...this.#pageButtons);
    container.append(this.#scroller, footer);
    this.#body.addEventListener("keydown", (event) => this.#moveFocus(event));
    document.addEventListener("selectionchange", () => {
      if (this.#deferredContent && !this.#hasTextSelection()) this.show(this.#deferredContent);
    });
  }

  // A column has `name`, `heading`, `render(row)`, and optionally `isText` and `title`. `rows` are those of the
  // current page, and each has an `id`.
  show(content) {
    this.#deferredContent = this.#hasTextSelection() ? content : null;
    this.#pausedNote.hidden = !this.#deferredContent;
    if (this.#deferredContent) return;
    const { columns, rows, pageSize, rowCount } = content;
    const focusedElement = this.#scroller.contains(document.activeElement) ? document.activeElement : null;
    this.#showHeadings(columns);
    this.#rowsById = new Map(rows.map((row) => [row.id, this.#updateRow(row, columns)]));
    const nodes = [...this.#rowsById.values()];
    if (nodes.length !== this.#body.rows.length || nodes.some((node, index) => node !== this.#body.rows[index])) {
      this.#body.replaceChildren(...nodes);
    }
    focusedElement?.focus({ preventScroll: true });
    this.markRows(this.#highlightedId, this.#selectedId);
    const [start, end] = [this.page * pageSize, this.page * pageSize + rows.length];
    setContent(this.#pager, rowCount > pageSize ? `${formatNumber(start + 1)}–${formatNumber(end)} of ${formatNumber(rowCount)}` : "");
    this.#pageButtons.forEach((button, index) =>
      Object.assign(button, { hidden: rowCount <= pageSize, disabled: index ? end === rowCount : start === 0 }),
    );
  }

  // Call before showing another data set, which must not wait for the selection to end.
  clearTextSelection() {
    if (this.#hasTextSelection()) getSelection().removeAllRanges();
  }

  markRows(highlightedId, selectedId) {
    [this.#highlightedId, this.#selectedId] = [highlightedId, selectedId];
    // The rows are one tab stop, and the arrow keys move within it.
    const tabStop = this.#rowsById.get(selectedId) ?? this.#body.rows[0];
    for (const [id, node] of this.#rowsById) {
      node.classList.toggle("highlighted", id === highlightedId);
      Object.assign(node.querySelector("button"), { ariaPressed: String(id === selectedId), tabIndex: node === tabStop ? 0 : -1 });
    }
  }

  // Scrolls only the table. `scrollIntoView` would also move the page under the pointer.
  scrollToRow(id) {
    const node = this.#rowsById.get(id);
    if (!node) return;
    const minScroll = node.offsetTop + node.offsetHeight - this.#scroller.clientHeight;
    const maxScroll = node.offsetTop - this.#headings.offsetHeight;
    this.#scroller.scrollTop = Math.min(maxScroll, Math.max(minScroll, this.#scroller.scrollTop));
  }

  #hasTextSelection() {
    const selection = getSelection();
    return !selection.isCollapsed && selection.containsNode(this.#body, true);
  }

  #changeOrder(sort, page) {
    this.clearTextSelection();
    Object.assign(this, { sort, page });
    this.#scroller.scrollTop = 0;
    this.#listener.onChange();
  }

  #showHeadings(columns) {
    resizeChildren(this.#headings, columns.length, () =>
      createElement("th", { scope: "col" }, createElement("button", { type: "button" })),
    );
    columns.forEach(({ name, heading, isText = false, title = "" }, index) => {
      const [cell, isSorted] = [this.#headings.cells[index], name === this.sort.name];
      const descending = isSorted ? !this.sort.descending : !isText;
      cell.classList.toggle("text", isText);
      cell.ariaSort = isSorted ? (this.sort.descending ? "descending" : "ascending") : null;
      Object.assign(cell.firstChild, { title, onclick: () => this.#changeOrder({ name, descending }, 0) });
      setContent(cell.firstChild, heading);
    });
  }

  #updateRow(row, [idColumn, ...columns]) {
    const node = this.#rowsById.get(row.id) ?? this.#createRow(row.id);
    resizeChildren(node, 1 + columns.length, () => createElement("td"));
    setContent(node.querySelector("button"), ...idColumn.render(row));
    columns.forEach((column, index) => {
      node.cells[index + 1].classList.toggle("text", Boolean(column.isText));
      setContent(node.cells[index + 1], ...column.render(row));
      node.cells[index + 1].title = column.isText ? node.cells[index + 1].textContent : ""; // it may be truncated
    });
    return node;
  }

  #createRow(id) {
    const button = createElement("button", { type: "button" });
    const node = createElement("tr", {}, createElement("th", { scope: "row", className: "text" }, button));
    // A drag that selects text also ends in a click.
    node.onclick = (event) => (button.contains(event.target) || !this.#hasTextSelection()) && this.#listener.onSelect(id);
    node.onpointerenter = () => this.#listener.onHover?.(id);
    button.onfocus = () => button.matches(":focus-visible") && this.#listener.onHover?.(id);
    node.onpointerleave = button.onblur = () => this.#listener.onHover?.(null);
    return node;
  }

  #moveFocus(event) {
    const node = event.target.closest("tr");
    const { firstChild: Home, lastChild: End } = this.#body;
    const target = { ArrowUp: node.previousSibling, ArrowDown: node.nextSibling, Home, End }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    target?.querySelector("button").focus();
  }
}

function resizeChildren(parent, childCount, createChild) {
  while (parent.children.length > childCount) parent.lastChild.remove();
  while (parent.children.length < childCount) parent.append(createChild());
}
