// Draws on a canvas in the style sheet's colors.

const MAX_LABEL_LENGTH = 300;
const MIN_TRUNCATED_LENGTH = 3;
const DASH_PATTERN = [3, 2];
const CORNER_RADIUS = 2;

class Painter {
  #colorCache = new Map();

  constructor(canvas) {
    this.canvas = canvas;
    this.context = canvas.getContext("2d");
  }

  /** Clear the canvas, and adopt its current size and the current theme. */
  beginFrame() {
    const { canvas, context } = this;
    this.width = canvas.clientWidth;
    this.height = canvas.clientHeight;
    canvas.width = Math.round(this.width * devicePixelRatio);
    canvas.height = Math.round(this.height * devicePixelRatio);
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "12px system-ui, sans-serif";
    context.textBaseline = "middle";
    this.#colorCache.clear();
  }

  /** Return the computed value of `color`. Only an element can resolve `light-dark()`. */
  resolveColor(color) {
    if (!this.#colorCache.has(color)) {
      this.canvas.style.color = getColorValue(color);
      this.#colorCache.set(color, getComputedStyle(this.canvas).color);
    }
    return this.#colorCache.get(color);
  }

  fillRect(color, x, y, width, height, opacity = 1) {
    const { context } = this;
    context.fillStyle = this.resolveColor(color);
    context.globalAlpha = opacity;
    context.fillRect(x, y, width, height);
    context.globalAlpha = 1;
  }

  strokeRect(color, x, y, width, height, { isDashed = false, lineWidth = 1 } = {}) {
    const { context } = this;
    context.strokeStyle = this.resolveColor(color);
    context.lineWidth = lineWidth;
    context.setLineDash(isDashed ? DASH_PATTERN : []);
    context.beginPath();
    context.roundRect(x + 0.5, y + 0.5, width - 1, height - 1, CORNER_RADIUS);
    context.stroke();
  }

  fillDiamond(color, x, y, radius) {
    const { context } = this;
    context.fillStyle = this.resolveColor(color);
    context.beginPath();
    context.lineTo(x, y - radius);
    context.lineTo(x + radius, y);
    context.lineTo(x, y + radius);
    context.lineTo(x - radius, y);
    context.fill();
  }

  measureText(text) {
    return this.context.measureText(text.slice(0, MAX_LABEL_LENGTH)).width;
  }

  /** Draw `text`, truncated to `maxWidth`, unless too little of it fits. Return the width that it used. */
  drawText(color, text, x, y, maxWidth = Infinity) {
    let visibleText = text.slice(0, MAX_LABEL_LENGTH);
    const width = this.measureText(visibleText);
    if (width > maxWidth) {
      const characters = [...visibleText];
      let length = Math.floor((characters.length * maxWidth) / width);
      do {
        length -= 1;
        if (length < MIN_TRUNCATED_LENGTH) return 0;
        visibleText = `${characters.slice(0, length).join("").trimEnd()}…`;
      } while (this.measureText(visibleText) > maxWidth);
    }
    this.context.fillStyle = this.resolveColor(color);
    this.context.fillText(visibleText, x, y + 0.5);
    return Math.min(width, maxWidth);
  }
}
