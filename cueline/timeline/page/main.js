// Initializes the page.

const MAX_INITIAL_FULL_SPAN_MS = 60_000; // a longer session opens at its first `INITIAL_SPAN_MS`
const INITIAL_SPAN_MS = 30_000;
const URL_DEBOUNCE_MS = 300; // browsers rate-limit `history.replaceState`

const laneChart = new LaneChart();
const overview = new Overview();
const darkSchemeQuery = matchMedia("(prefers-color-scheme: dark)");
let frameRequestId = 0;
let urlTimeoutId = 0;

function requestRedraw() {
  frameRequestId ||= requestAnimationFrame(() => {
    frameRequestId = 0;
    laneChart.drawFrame();
    overview.drawFrame();
  });
}

/** The URL fragment holds the visible range in seconds, so that a reload or a link restores it. */
function writeUrlFragment() {
  const range = [viewport.startMs, viewport.endMs].map((timeMs) => (timeMs / 1000).toFixed(2)).join("-");
  clearTimeout(urlTimeoutId);
  urlTimeoutId = setTimeout(() => history.replaceState(null, "", `#${range}`), URL_DEBOUNCE_MS);
}

function readUrlFragment() {
  const [startMs, endMs] = location.hash.slice(1).split("-").map((seconds) => seconds * 1000);
  if (endMs > startMs && Number.isFinite(endMs)) viewport.setRange(startMs, endMs - startMs);
  else viewport.setRange(0, session.duration_ms <= MAX_INITIAL_FULL_SPAN_MS ? FULL_SPAN_MS : INITIAL_SPAN_MS);
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : darkSchemeQuery.matches;
  dataset.theme = isDark ? "light" : "dark";
  requestRedraw();
}

renderTitle();
renderMetrics();
renderLegend();
renderDetails();
readUrlFragment();
addPointerListeners(laneChart);
addWheelListener();
addOverviewListeners();
addKeyAndButtonListeners(new EventList());
for (const listener of [requestRedraw, writeUrlFragment, hideTooltip]) viewport.addEventListener("move", listener);
for (const listener of [requestRedraw, renderDetails]) viewport.addEventListener("select", listener);
addEventListener("hashchange", readUrlFragment);
darkSchemeQuery.addEventListener("change", requestRedraw);
getElement("theme").addEventListener("click", toggleTheme);
new ResizeObserver(requestRedraw).observe(getElement("lanes"));
