// A strip for the whole session: a column for each reply delay, a marker for each error, and the viewport.

const BASELINE_INSET = 7;
const COLUMN_TOP_INSET = 4;
const MAX_COLUMN_WIDTH = 7;
const SPEECH_STRIP_GAP = 2;
const SPEECH_STRIP_HEIGHT = 3;
const SPEECH_STRIP_OPACITY = 0.6;
const ERROR_MARKER_Y = 6;
const ERROR_MARKER_RADIUS = 4;
const MIN_VIEWPORT_WIDTH = 3;
const VIEWPORT_OPACITY = 0.1;

class Overview {
  #painter = new Painter(getElement("overview"));
  #maxDelayMs = delayItems.reduce((maxMs, delay) => Math.max(maxMs, getDurationMs(delay)), 1);
  #speechItems = [...getTrackItems("user_speech"), ...getTrackItems("utterances")];
  #cachedImage = null;
  #cacheKey = "";

  drawFrame() {
    const painter = this.#painter;
    const { context, canvas } = painter;
    painter.beginFrame();
    if (!canvas.width) return;
    const cacheKey = `${canvas.width} ${painter.resolveColor("text")}`;
    if (cacheKey === this.#cacheKey) {
      context.drawImage(this.#cachedImage, 0, 0, painter.width, painter.height);
    } else {
      this.#drawSession();
      this.#cacheKey = cacheKey;
      this.#cachedImage = new OffscreenCanvas(canvas.width, canvas.height);
      this.#cachedImage.getContext("2d").drawImage(canvas, 0, 0);
    }
    if (viewport.spanMs < FULL_SPAN_MS) this.#drawViewport();
  }

  #convertToPixels(timeMs) {
    return (timeMs / FULL_SPAN_MS) * this.#painter.width;
  }

  #drawViewport() {
    const painter = this.#painter;
    const left = this.#convertToPixels(viewport.startMs);
    const width = Math.max(MIN_VIEWPORT_WIDTH, this.#convertToPixels(viewport.spanMs));
    painter.fillRect("caller", left, 0, width, painter.height, VIEWPORT_OPACITY);
    painter.strokeRect("caller", left, 0, width, painter.height);
  }

  #drawSession() {
    const painter = this.#painter;
    const baseline = painter.height - BASELINE_INSET;
    for (const item of this.#speechItems) {
      const left = this.#convertToPixels(item.start_ms);
      const width = this.#convertToPixels(getDurationMs(item));
      painter.fillRect(item.color, left, baseline + SPEECH_STRIP_GAP, width, SPEECH_STRIP_HEIGHT, SPEECH_STRIP_OPACITY);
    }
    const columnWidth = clamp(painter.width / delayItems.length / 2, 1, MAX_COLUMN_WIDTH);
    for (const delay of delayItems) {
      const left = this.#convertToPixels(delay.end_ms) - columnWidth;
      let top = baseline;
      for (const [part, durationMs] of Object.entries(delay.delay_parts ?? {})) {
        const height = (durationMs / this.#maxDelayMs) * (baseline - COLUMN_TOP_INSET);
        top -= height;
        painter.fillRect(`part-${part}`, left, top, columnWidth, height);
      }
    }
    for (const item of errorItems) {
      painter.fillDiamond("error", this.#convertToPixels(item.start_ms), ERROR_MARKER_Y, ERROR_MARKER_RADIUS);
    }
  }
}
