// The items in time order as text, which can be searched and navigated by keyboard.

const ROWS_PER_PAGE = 100; // the browser lays out only the pages that are visible
const ROW_TITLES_BY_TRACK = { turns: "Caller", utterances: "Agent", tool_calls: "Tool", dropped_drafts: "Draft" };

function getSearchText(item) {
  const texts = [item.title, item.label, item.list_text, item.reply_id, ...Object.values(item.properties ?? {})];
  return texts.join("\n").toLowerCase();
}

class EventList {
  #rowsByItem = new Map();
  #listedItems = [];
  #currentRow = null;

  constructor() {
    getElement("filters").addEventListener("input", () => this.#renderRows());
    viewport.addEventListener("select", () => this.#highlightSelection());
    this.#renderRows();
  }

  /** Select the next item if `offset` is 1, or the previous if -1. With no selection, start at the viewport. */
  moveSelection(offset) {
    const item = this.#findAdjacentItem(offset);
    if (item) viewport.revealItem(item);
  }

  #findAdjacentItem(offset) {
    const index = this.#listedItems.indexOf(viewport.selectedItem);
    if (index >= 0) return this.#listedItems[index + offset];
    const timeMs = viewport.selectedItem?.start_ms ?? viewport.startMs;
    if (offset > 0) return this.#listedItems.find((item) => item.start_ms >= timeMs);
    return this.#listedItems.findLast((item) => item.start_ms < timeMs);
  }

  #renderRows() {
    const query = getElement("search").value.trim().toLowerCase();
    const showsDrafts = getElement("show-drafts").checked;
    const candidates = getElement("only-errors").checked ? errorItems : items;
    this.#listedItems = candidates.filter((item) => {
      if (query) return getSearchText(item).includes(query);
      return item.list_text && (showsDrafts || item.track !== "dropped_drafts");
    });
    const pages = [];
    for (let startIndex = 0; startIndex < this.#listedItems.length; startIndex += ROWS_PER_PAGE) {
      const rows = this.#listedItems.slice(startIndex, startIndex + ROWS_PER_PAGE).map((item) => this.#getRow(item));
      pages.push(createElement("div", "page", ...rows));
    }
    getElement("list").replaceChildren(...(pages.length ? pages : [createElement("p", "muted", "Nothing to show.")]));
  }

  #getRow(item) {
    if (!this.#rowsByItem.has(item)) {
      const delay = item.track === "utterances" && getItemsOfSameReply(item).find((other) => other.delay_parts);
      const row = createButton(
        "row",
        () => viewport.revealItem(item),
        createMutedText(formatTime(item.start_ms, 1)),
        createElement("b", "", ROW_TITLES_BY_TRACK[item.track] ?? item.title),
        createElement("span", "", item.list_text || item.label),
        createMutedText(delay ? `after ${delay.label}` : ""),
      );
      this.#rowsByItem.set(item, applyColor(item.color, row));
    }
    return this.#rowsByItem.get(item);
  }

  #highlightSelection() {
    this.#currentRow?.removeAttribute("aria-current");
    const { selectedItem } = viewport;
    this.#currentRow = [selectedItem, ...getItemsOfSameReply(selectedItem)]
      .map((item) => this.#rowsByItem.get(item))
      .find((row) => row?.isConnected);
    if (!this.#currentRow) return;
    this.#currentRow.setAttribute("aria-current", "true");
    // `scrollIntoView` would also scroll the lanes out of a small window.
    const list = getElement("list");
    const listRect = list.getBoundingClientRect();
    const rowRect = this.#currentRow.getBoundingClientRect();
    if (rowRect.top < listRect.top || rowRect.bottom > listRect.bottom) {
      list.scrollTop += rowRect.top - listRect.top - listRect.height / 3;
    }
  }
}
