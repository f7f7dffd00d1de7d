// The page header, the tooltip, and the details panel, which summarizes the session while nothing is selected.

const SLOWEST_REPLY_COUNT = 5;
const TOOLTIP_OFFSET_RIGHT = 14;
const TOOLTIP_OFFSET_BELOW = 18;
const TOOLTIP_OFFSET_ABOVE = 12;
const TOOLTIP_WINDOW_MARGIN = 20;
const HELP_TEXT =
  "Click anything for its details, or double-click to zoom to it. Drag to move, and pinch or Ctrl + scroll " +
  "to zoom. Keys: ← → move, + − zoom, 0 fits, N and P step through the list, / searches, Esc deselects.";

const createHeading = (text) => createElement("h3", "", text);

function createPropertyTable(rows) {
  const cells = rows.flatMap(([name, value]) => [createMutedText(name), createElement("span", "text", value)]);
  return createElement("div", "properties", ...cells);
}

function createChips(chipItems, getLabel) {
  const createChip = (item) =>
    createButton("chip", () => viewport.revealItem(item), createSwatch(item.color), getLabel(item));
  return createElement("div", "chips", ...chipItems.map(createChip));
}

function createDelayTable(delayParts) {
  const totalMs = Object.values(delayParts).reduce((sumMs, durationMs) => sumMs + durationMs, 0);
  const cells = Object.entries(delayParts).flatMap(([part, durationMs]) => {
    const bar = applyColor(`part-${part}`, createElement("span", "delay-bar"));
    bar.style.width = `${(100 * durationMs) / totalMs}%`;
    const name = createElement("span", "", getDelayPartName(part));
    return [name, bar, createElement("span", "", formatDuration(durationMs))];
  });
  cells.push(createElement("b", "", "total"), createMutedText(""), createElement("b", "", formatDuration(totalMs)));
  return createElement("div", "delay-parts", ...cells);
}

function createItemSummary(item) {
  const duration = `${formatDuration(getDurationMs(item))}${item.is_unfinished ? " when the trace ends" : ""}`;
  const metadata = [
    formatTime(item.start_ms, 3),
    item.is_marker ? "" : duration,
    item.reply_id,
    `trace line ${item.line_number}`,
  ];
  const label = item.label === item.title.toLowerCase() ? "" : item.label;
  return [
    createElement("h2", "", createSwatch(item.color), item.title),
    createElement("p", "muted", metadata.filter(Boolean).join(" · ")),
    item.delay_parts ? createDelayTable(item.delay_parts) : createElement("p", "text", label),
    createPropertyTable(Object.entries(item.properties ?? {})),
  ];
}

function createItemDetails(item) {
  const elements = createItemSummary(item);
  if (item.steps) {
    const rows = item.steps.map(([timeMs, description]) => [`+${formatDuration(timeMs - item.start_ms)}`, description]);
    elements.push(createHeading("Step by step"), createPropertyTable(rows));
  }
  const relatedItems = getItemsOfSameReply(item).filter((other) => other !== item);
  const delay = relatedItems.find((other) => other.delay_parts);
  if (delay) elements.push(createHeading("Its reply waited for"), createDelayTable(delay.delay_parts));
  if (relatedItems.length) {
    elements.push(createHeading("Of the same reply"), createChips(relatedItems, (other) => other.title));
  }
  return elements;
}

function getMeanPartMs(part) {
  const totalMs = delayItems.reduce((sumMs, delay) => sumMs + (delay.delay_parts?.[part] ?? 0), 0);
  return Math.round(totalMs / delayItems.length);
}

function createSessionSummary() {
  const helpElements = [createHeading("Finding your way"), createElement("p", "muted", HELP_TEXT)];
  if (!delayItems.length) return [createElement("h2", "", "No reply was played"), ...helpElements];
  const meanParts = Object.keys(DELAY_PART_NAMES)
    .map((part) => [part, getMeanPartMs(part)])
    .filter(([, meanMs]) => meanMs);
  const slowestDelays = delayItems
    .toSorted((first, second) => getDurationMs(second) - getDurationMs(first))
    .slice(0, SLOWEST_REPLY_COUNT);
  return [
    createElement("h2", "", "What the average reply waited for"),
    createDelayTable(Object.fromEntries(meanParts)),
    createHeading("Slowest replies"),
    createChips(slowestDelays, (delay) => `${delay.label} at ${formatTime(delay.start_ms, 0)}`),
    ...helpElements,
  ];
}

function renderDetails() {
  const { selectedItem } = viewport;
  const panel = getElement("details");
  panel.replaceChildren(...(selectedItem ? createItemDetails(selectedItem) : createSessionSummary()));
  panel.scrollTop = 0;
}

function hideTooltip() {
  getElement("tooltip").hidden = true;
}

function showTooltip(item, x, y) {
  const tooltip = getElement("tooltip");
  tooltip.hidden = false;
  tooltip.replaceChildren(...createItemSummary(item));
  const maxLeft = innerWidth - tooltip.offsetWidth - TOOLTIP_WINDOW_MARGIN;
  const fitsBelow = y + TOOLTIP_OFFSET_BELOW + tooltip.offsetHeight <= innerHeight;
  const top = fitsBelow ? y + TOOLTIP_OFFSET_BELOW : Math.max(0, y - TOOLTIP_OFFSET_ABOVE - tooltip.offsetHeight);
  tooltip.style.left = `${clamp(x + TOOLTIP_OFFSET_RIGHT, 0, maxLeft)}px`;
  tooltip.style.top = `${top}px`;
}

function getMedian(values) {
  const sorted = values.toSorted((first, second) => first - second);
  return (sorted[Math.floor((sorted.length - 1) / 2)] + sorted[Math.floor(sorted.length / 2)]) / 2;
}

function renderMetrics() {
  const createMetric = (name, value, className) =>
    createElement("div", className, createElement("b", "", value), createMutedText(name));
  const turnDelaysMs = delayItems.filter((delay) => delay.delay_origin === "turn").map(getDurationMs);
  const committedDrafts = getTrackItems("committed_drafts").filter((draft) => !draft.is_unfinished);
  getElement("metrics").append(
    createMetric("turns", getTrackItems("turns").length),
    createMetric("median answer", turnDelaysMs.length ? formatDuration(getMedian(turnDelaysMs)) : "–"),
    createMetric("drafts used / dropped", `${committedDrafts.length} / ${getTrackItems("dropped_drafts").length}`),
    createMetric("tool calls", getTrackItems("tool_calls").length),
    createMetric("interruptions", items.filter((item) => item.color === "interruption").length),
    createMetric("problems", errorItems.length, errorItems.length ? "error" : ""),
  );
}

function renderTitle() {
  document.title = `Call ${session.call_id}`;
  getElement("title").textContent = `Call ${session.call_id}`;
  const startTime = session.start_time.replace("T", " ").replace(/\.\d+\+00:00$/, " UTC");
  getElement("subtitle").textContent = `${startTime} · lasts ${formatTime(session.duration_ms, 0)}`;
  getElement("truncation-notice").hidden = !session.is_truncated;
}

function renderLegend() {
  const createEntry = (color, name) => createElement("span", color, createSwatch(color), name);
  const partEntries = Object.entries(DELAY_PART_NAMES).map(([part, name]) => createEntry(`part-${part}`, name));
  getElement("legend").append(...partEntries, createEntry("waiting", "in other lanes: paused or queued"));
}
