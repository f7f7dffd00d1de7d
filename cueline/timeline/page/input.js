// Handlers for the pointer, the wheel, the keyboard and the toolbar.

const DRAG_THRESHOLD_PX = 4;
const ZOOM_FACTOR = 1.6;
const MIN_ITEM_ZOOM_SPAN_MS = 1000;
const WHEEL_LINE_PX = 16;
const MAX_WHEEL_ZOOM_PX = 40;
const WHEEL_ZOOM_SCALE_PX = 100;
const PAN_STEPS_PER_SPAN = 5;

function addPointerListeners(laneChart) {
  const canvas = getElement("lanes");
  const findTargetItem = (event) => laneChart.findItemAt(event.offsetX, event.offsetY);
  let gesture = null;
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    gesture = { startX: event.clientX, viewportStartMs: viewport.startMs, isDrag: false };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (gesture) {
      const deltaX = event.clientX - gesture.startX;
      if (Math.abs(deltaX) >= DRAG_THRESHOLD_PX) gesture.isDrag = true;
      if (gesture.isDrag) viewport.setRange(gesture.viewportStartMs - (deltaX / canvas.clientWidth) * viewport.spanMs);
    }
    const item = gesture ? null : findTargetItem(event);
    canvas.classList.toggle("over-item", Boolean(item));
    if (item) showTooltip(item, event.clientX, event.clientY);
    else hideTooltip();
  });
  canvas.addEventListener("pointerup", (event) => {
    if (gesture && !gesture.isDrag) viewport.selectItem(findTargetItem(event));
  });
  canvas.addEventListener("lostpointercapture", () => {
    gesture = null;
  });
  canvas.addEventListener("pointerleave", hideTooltip);
  canvas.addEventListener("dblclick", (event) => {
    const item = findTargetItem(event);
    if (item) {
      viewport.centerOnTime(getMidpointMs(item), Math.max(MIN_ITEM_ZOOM_SPAN_MS, getDurationMs(item) * ZOOM_FACTOR));
    } else {
      viewport.scaleSpan(1 / ZOOM_FACTOR ** 2, event.offsetX / canvas.clientWidth);
    }
  });
}

/** A pinch arrives as a wheel event with Ctrl. A vertical wheel with no modifier still scrolls the page. */
function addWheelListener() {
  const canvas = getElement("lanes");
  const handleWheel = (event) => {
    const pixelsPerUnit = event.deltaMode ? WHEEL_LINE_PX : 1;
    const deltaX = event.deltaX * pixelsPerUnit;
    const deltaY = event.deltaY * pixelsPerUnit;
    if (event.ctrlKey || event.metaKey) {
      const factor = Math.exp(clamp(deltaY, -MAX_WHEEL_ZOOM_PX, MAX_WHEEL_ZOOM_PX) / WHEEL_ZOOM_SCALE_PX);
      viewport.scaleSpan(factor, event.offsetX / canvas.clientWidth);
      event.preventDefault();
    } else if (event.shiftKey || Math.abs(deltaX) > Math.abs(deltaY)) {
      viewport.setRange(viewport.startMs + ((deltaX || deltaY) / canvas.clientWidth) * viewport.spanMs);
      event.preventDefault();
    }
  };
  canvas.addEventListener("wheel", handleWheel, { passive: false });
}

function addOverviewListeners() {
  const canvas = getElement("overview");
  const centerOnPointer = (event) => viewport.centerOnTime((event.offsetX / canvas.clientWidth) * FULL_SPAN_MS);
  canvas.addEventListener("pointerdown", (event) => {
    canvas.setPointerCapture(event.pointerId);
    centerOnPointer(event);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (canvas.hasPointerCapture(event.pointerId)) centerOnPointer(event);
  });
}

function addKeyAndButtonListeners(eventList) {
  const zoomIn = () => viewport.scaleSpan(1 / ZOOM_FACTOR);
  const zoomOut = () => viewport.scaleSpan(ZOOM_FACTOR);
  const zoomToFit = () => viewport.setRange(0, FULL_SPAN_MS);
  const actionsByKey = {
    "+": zoomIn,
    "=": zoomIn,
    "-": zoomOut,
    0: zoomToFit,
    arrowleft: () => viewport.setRange(viewport.startMs - viewport.spanMs / PAN_STEPS_PER_SPAN),
    arrowright: () => viewport.setRange(viewport.startMs + viewport.spanMs / PAN_STEPS_PER_SPAN),
    n: () => eventList.moveSelection(1),
    p: () => eventList.moveSelection(-1),
    "/": () => getElement("search").focus(),
    escape: () => viewport.selectItem(null),
  };
  addEventListener("keydown", (event) => {
    const action = actionsByKey[event.key.toLowerCase()];
    const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
    if (!action || hasModifier || event.target === getElement("search")) return;
    event.preventDefault();
    action();
  });
  getElement("zoom-in").addEventListener("click", zoomIn);
  getElement("zoom-out").addEventListener("click", zoomOut);
  getElement("zoom-to-fit").addEventListener("click", zoomToFit);
}
