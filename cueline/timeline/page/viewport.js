// The visible time range and the selected item. The viewport dispatches "move" and "select" events.

const MIN_SPAN_MS = 100;
const RIGHT_MARGIN_FACTOR = 1.03;
const FULL_SPAN_MS = Math.max(session.duration_ms * RIGHT_MARGIN_FACTOR, 1000);
const READABLE_SPAN_MS = 30_000;
const REVEAL_MARGIN_FACTOR = 1.2;

const clamp = (value, min, max) => Math.max(min, Math.min(max, value));

class Viewport extends EventTarget {
  startMs = 0;
  spanMs = FULL_SPAN_MS;
  selectedItem = null;

  get endMs() {
    return this.startMs + this.spanMs;
  }

  setRange(startMs, spanMs = this.spanMs) {
    this.spanMs = clamp(spanMs, MIN_SPAN_MS, FULL_SPAN_MS);
    this.startMs = clamp(startMs, 0, FULL_SPAN_MS - this.spanMs);
    this.dispatchEvent(new Event("move"));
  }

  /** Multiply the span by `factor`. The time at `anchor`, a fraction of the width, does not move. */
  scaleSpan(factor, anchor = 0.5) {
    const spanMs = clamp(this.spanMs * factor, MIN_SPAN_MS, FULL_SPAN_MS);
    this.setRange(this.startMs + (this.spanMs - spanMs) * anchor, spanMs);
  }

  centerOnTime(timeMs, spanMs = this.spanMs) {
    this.setRange(timeMs - spanMs / 2, spanMs);
  }

  selectItem(item) {
    this.selectedItem = item;
    this.dispatchEvent(new Event("select"));
  }

  /** Select `item`, and change the range only if the item is outside it or too small to read. */
  revealItem(item) {
    const durationMs = getDurationMs(item);
    const readableSpanMs = Math.max(READABLE_SPAN_MS, durationMs * 2);
    const isTooSmall = this.spanMs > 2 * readableSpanMs;
    if (isTooSmall || item.start_ms < this.startMs || item.end_ms > this.endMs) {
      this.centerOnTime(getMidpointMs(item), clamp(this.spanMs, durationMs * REVEAL_MARGIN_FACTOR, readableSpanMs));
    }
    this.selectItem(item);
  }
}

const viewport = new Viewport();
