// The lanes. Only visible items are drawn, so a long session pans as fast as a short one.

// Lengths are in CSS pixels.
const AXIS_HEIGHT = 24;
const BAR_HEIGHT = 20;
const ROW_HEIGHT = 23;
const LANE_PADDING = 7;
const TEXT_INSET = 5;
const MIN_LABEL_WIDTH = 7;
const MIN_BAR_WIDTH = 2;
const MIN_DETAILED_BAR_WIDTH = 5;
const MARKER_RADIUS = 6;
const HIT_TOLERANCE = 4;
const MIN_TICK_SPACING = 80;
const TICK_TOP = 6;
const TICK_LABEL_INSET = 4;
const PART_LABEL_PADDING = 6;

const MAX_ROWS_PER_TRACK = 6;
const DEFAULT_BAR_OPACITY = 0.2;
const BAR_OPACITIES = { dropped: 0.1, neutral: 0.14, waiting: 0.35, playout: 0.32 };
const LINE_OPACITY = 0.7;
const SELECTION_OPACITY = 0.08;
const TRUNCATION_OPACITY = 0.12;
const LABEL_COLORS = { error: "error", interruption: "interruption", dropped: "muted" };
const MAX_SPAN_WITH_INTERRUPTION_LINES_MS = 300_000;
const HOUR_MS = SECONDS_PER_HOUR * 1000;
const TICK_INTERVALS_MS = [10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 3e4, 6e4, 12e4, 3e5, 6e5, 18e5, HOUR_MS];

/** Put overlapping items on separate rows. Beyond `MAX_ROWS_PER_TRACK`, use the row that ends first. */
function packRows(track) {
  const rows = [];
  for (const item of getTrackItems(track)) {
    let row = rows.find((candidate) => candidate.endMs <= item.start_ms);
    if (!row && rows.length < MAX_ROWS_PER_TRACK) {
      row = { items: [], endMs: -Infinity };
      rows.push(row);
    }
    row ??= rows.reduce((earliest, candidate) => (candidate.endMs < earliest.endMs ? candidate : earliest));
    row.items.push(item);
    row.endMs = Math.max(row.endMs, item.end_ms, item.start_ms + 1);
  }
  return rows;
}

function getTickDecimalCount(intervalMs) {
  if (intervalMs < 100) return 2;
  return intervalMs < 1000 ? 1 : 0;
}

class LaneChart {
  #painter = new Painter(getElement("lanes"));
  #spanningItems = items.filter((item) => item.spans_all_lanes);
  #lanes = [];
  #hitBoxes = [];

  constructor() {
    let top = AXIS_HEIGHT;
    this.#addLaneHeader(top, "");
    for (const { name, subtitle, tracks } of LANES) {
      const rows = tracks.flatMap(packRows);
      const height = Math.max(1, rows.length) * ROW_HEIGHT + 2 * LANE_PADDING - (ROW_HEIGHT - BAR_HEIGHT);
      this.#lanes.push({ top, height, rows });
      this.#addLaneHeader(height, createElement("b", "", name), createElement("small", "", subtitle));
      top += height;
    }
    this.#painter.canvas.style.height = `${top}px`;
  }

  /** Return the item nearest to a point, or null. An item's label counts as part of it. */
  findItemAt(x, y) {
    const getDistance = (box) => Math.max(box.left - x, x - box.right, 0);
    const [nearestBox] = this.#hitBoxes
      .filter((box) => y >= box.top - 1 && y <= box.top + BAR_HEIGHT + 1)
      .filter((box) => getDistance(box) <= HIT_TOLERANCE)
      .sort((first, second) => getDistance(first) - getDistance(second));
    return nearestBox?.item ?? null;
  }

  drawFrame() {
    const painter = this.#painter;
    painter.beginFrame();
    this.#hitBoxes = [];
    this.#lanes.forEach(({ top, height }, index) => {
      if (index % 2 === 0) painter.fillRect("stripe", 0, top, painter.width, height);
      painter.fillRect("border", 0, top, painter.width, 1);
    });
    this.#drawAxis();
    this.#drawVerticalBands();
    for (const { top, rows } of this.#lanes) {
      rows.forEach((row, index) => this.#drawRow(row.items, top + LANE_PADDING + index * ROW_HEIGHT));
    }
  }

  #addLaneHeader(height, ...children) {
    const header = createElement("div", "", ...children);
    header.style.height = `${height}px`;
    getElement("lane-headers").append(header);
  }

  /** The result is clamped, because a canvas is slow to dash a line that is a million pixels long. */
  #convertToX(timeMs) {
    const { width } = this.#painter;
    return Math.round(clamp(((timeMs - viewport.startMs) / viewport.spanMs) * width, -2 * width, 2 * width));
  }

  #drawAxis() {
    const painter = this.#painter;
    const minIntervalMs = (viewport.spanMs / Math.max(1, painter.width)) * MIN_TICK_SPACING;
    const intervalMs =
      TICK_INTERVALS_MS.find((candidateMs) => candidateMs >= minIntervalMs) ??
      Math.ceil(minIntervalMs / HOUR_MS) * HOUR_MS;
    painter.fillRect("border", 0, 0, painter.width, 1);
    const firstTickMs = Math.floor(viewport.startMs / intervalMs) * intervalMs;
    for (let tickMs = firstTickMs; tickMs <= viewport.endMs; tickMs += intervalMs) {
      const x = this.#convertToX(tickMs);
      const label = formatTime(tickMs, getTickDecimalCount(intervalMs));
      painter.fillRect("border", x, TICK_TOP, 1, painter.height, LINE_OPACITY);
      if (x + TICK_LABEL_INSET + painter.measureText(label) > painter.width) break;
      painter.drawText("muted", label, x + TICK_LABEL_INSET, AXIS_HEIGHT / 2);
    }
  }

  #drawVerticalBands() {
    const { selectedItem } = viewport;
    if (selectedItem) {
      const opacity = getDurationMs(selectedItem) ? SELECTION_OPACITY : 1;
      this.#drawVerticalBand("caller", selectedItem.start_ms, selectedItem.end_ms, opacity);
    }
    for (const item of this.#spanningItems) {
      if (item.color !== "interruption" || viewport.spanMs <= MAX_SPAN_WITH_INTERRUPTION_LINES_MS) {
        this.#drawVerticalBand(item.color, item.start_ms, item.start_ms, LINE_OPACITY);
      }
    }
    if (session.is_truncated) this.#drawVerticalBand("error", session.duration_ms, FULL_SPAN_MS, TRUNCATION_OPACITY);
  }

  #drawVerticalBand(color, startMs, endMs, opacity) {
    const left = this.#convertToX(startMs);
    const width = Math.max(1, this.#convertToX(endMs) - left);
    this.#painter.fillRect(color, left, AXIS_HEIGHT, width, this.#painter.height, opacity);
  }

  #drawRow(rowItems, top) {
    let previousRight = 0;
    rowItems.forEach((item, index) => {
      const nextStartMs = rowItems[index + 1]?.start_ms ?? Infinity;
      if (item.start_ms > viewport.endMs || Math.max(item.end_ms, nextStartMs) < viewport.startMs) return;
      const left = this.#convertToX(item.start_ms);
      const right = this.#convertToX(item.end_ms);
      const nextLeft = Math.min(this.#painter.width, this.#convertToX(nextStartMs));
      const isCovered = right >= 0 && Math.max(right, nextLeft) < previousRight;
      if (isCovered && !item.is_error && item !== viewport.selectedItem) return;
      const box = item.is_marker
        ? { item, top, left: left - MARKER_RADIUS, right: left + MARKER_RADIUS }
        : { item, top, left, right: Math.max(right, left + MIN_BAR_WIDTH) };
      if (item.is_marker) this.#painter.fillDiamond(item.color, left + 0.5, top + BAR_HEIGHT / 2, MARKER_RADIUS);
      else this.#drawBar(box);
      this.#drawSelection(box);
      if (box.right >= 0) box.right += this.#drawLabel(box, previousRight, nextLeft);
      previousRight = box.right;
      this.#hitBoxes.push(box);
    });
  }

  #drawBar({ item, left, right, top }) {
    const painter = this.#painter;
    const isDelay = item.track === "delays";
    const width = right - left;
    if (width < MIN_DETAILED_BAR_WIDTH) {
      painter.fillRect(item.color, left, top, width, BAR_HEIGHT, LINE_OPACITY);
      return;
    }
    painter.fillRect("card", left, top, width, BAR_HEIGHT);
    for (const phase of getPhases(item)) {
      const phaseLeft = this.#convertToX(phase.startMs);
      const phaseWidth = this.#convertToX(phase.endMs) - phaseLeft;
      const opacity = isDelay ? 1 : (BAR_OPACITIES[phase.color] ?? DEFAULT_BAR_OPACITY);
      painter.fillRect(phase.color, phaseLeft, top, phaseWidth, BAR_HEIGHT, opacity);
      if (isDelay) this.#drawDelayPartLabel(phase, phaseLeft, top, phaseWidth);
    }
    if (!isDelay) painter.strokeRect(item.color, left, top, width, BAR_HEIGHT, { isDashed: item.color === "dropped" });
    if (item.is_unfinished) painter.drawText("error", "›", right + 2, top + BAR_HEIGHT / 2);
  }

  #drawDelayPartLabel(phase, left, top, width) {
    const painter = this.#painter;
    const name = getDelayPartName(phase.color.replace("part-", ""));
    const candidates = [`${name} ${formatDuration(phase.endMs - phase.startMs)}`, name];
    const label = candidates.find((candidate) => painter.measureText(candidate) + PART_LABEL_PADDING <= width);
    if (!label) return;
    painter.drawText("on-part", label, left + (width - painter.measureText(label)) / 2, top + BAR_HEIGHT / 2);
  }

  #drawSelection({ item, left, right, top }) {
    const { selectedItem } = viewport;
    const isSelected = item === selectedItem;
    const isInSelectedReply = Boolean(item.reply_id) && item.reply_id === selectedItem?.reply_id;
    if (!isSelected && !isInSelectedReply) return;
    const lineWidth = isSelected ? 2 : 1;
    this.#painter.strokeRect("text", left - 1, top - 1, right - left + 2, BAR_HEIGHT + 2, { lineWidth });
  }

  /** Draw the label inside the bar, or beside it if it fits better. Return its extent past the bar's end. */
  #drawLabel({ item, left, right, top }, previousRight, nextLeft) {
    const painter = this.#painter;
    // The parts of a delay fill its bar, and its label is a number, which must not be truncated.
    const isDelay = item.track === "delays";
    const insideX = Math.max(left, 0) + TEXT_INSET;
    const y = top + BAR_HEIGHT / 2;
    const gap = item.is_unfinished ? 2 * TEXT_INSET : TEXT_INSET;
    const allowsLabelBefore = isDelay || (item.is_marker && nextLeft === painter.width);
    const widthInside = isDelay ? 0 : Math.min(right, painter.width) - insideX - 2;
    const widthAfter = nextLeft - right - gap - TEXT_INSET;
    const widthBefore = allowsLabelBefore ? left - previousRight - 3 * TEXT_INSET : 0;
    if (Math.max(widthInside, widthAfter, widthBefore) < MIN_LABEL_WIDTH) return 0;
    const color = LABEL_COLORS[item.color] ?? "text";
    const labelWidth = painter.measureText(item.label);
    const selectLabel = (maxWidth) => (labelWidth <= maxWidth ? item.label : (item.short_label ?? item.label));
    if (labelWidth > widthAfter && labelWidth <= widthBefore) {
      painter.drawText(color, item.label, left - TEXT_INSET - labelWidth, y);
    } else if (widthInside >= widthAfter || widthInside >= labelWidth) {
      painter.drawText(color, selectLabel(widthInside), insideX, y, widthInside);
    } else if (!isDelay || labelWidth <= widthAfter) {
      return gap + painter.drawText(color, selectLabel(widthAfter), right + gap, y, widthAfter);
    }
    return 0;
  }
}
