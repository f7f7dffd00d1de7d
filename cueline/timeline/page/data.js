// The session's chart items, the display names of lanes and delay parts, and time formatting.

const SECONDS_PER_HOUR = 3600;

const session = JSON.parse(document.getElementById("session-data").textContent);
const items = session.items.toSorted((first, second) => first.start_ms - second.start_ms);
const getTrackItems = (track) => items.filter((item) => item.track === track);
const getDurationMs = (item) => item.end_ms - item.start_ms;
const getMidpointMs = (item) => (item.start_ms + item.end_ms) / 2;
const delayItems = getTrackItems("delays");
const errorItems = items.filter((item) => item.is_error);

const LANES = [
  { name: "Call", subtitle: "agent, incidents", tracks: ["agents", "session_events"] },
  { name: "Caller", subtitle: "voice, keys", tracks: ["user_speech", "user_input"] },
  { name: "TurnDetector", subtitle: "turns, interruptions", tracks: ["turns", "turn_events"] },
  { name: "Speculator", subtitle: "drafts", tracks: ["committed_drafts", "dropped_drafts"] },
  { name: "ToolExecutor", subtitle: "tool calls", tracks: ["tool_calls"] },
  { name: "SpeechQueue", subtitle: "synthesis, utterances", tracks: ["synthesis", "utterances"] },
  { name: "AudioOutput", subtitle: "what was heard", tracks: ["playout"] },
  { name: "Reply delay", subtitle: "what it waited for", tracks: ["delays"] },
];

// The keys are those of `ReplyTimed.parts`.
const DELAY_PART_NAMES = {
  transcript: "transcript",
  dropped: "dropped drafts",
  prepare: "prepare",
  llm: "LLM",
  tools: "tools",
  tts: "TTS",
  turn_end: "end of turn",
  floor: "other speech",
};
const getDelayPartName = (part) => DELAY_PART_NAMES[part] ?? part;

const itemsByReplyId = Map.groupBy(
  items.filter((item) => item.reply_id),
  (item) => item.reply_id,
);
const getItemsOfSameReply = (item) => itemsByReplyId.get(item?.reply_id) ?? [];

/** Return the intervals of a bar that each have one color. */
function getPhases(item) {
  const phaseStarts = [[item.start_ms, ""], ...(item.phases ?? [])];
  const phases = phaseStarts.map(([startMs, color], index) => ({
    startMs,
    endMs: Math.min(item.end_ms, phaseStarts[index + 1]?.[0] ?? item.end_ms),
    color: color || item.color,
  }));
  const nonEmptyPhases = phases.filter((phase) => phase.endMs > phase.startMs);
  if (nonEmptyPhases.length) return nonEmptyPhases;
  return [{ startMs: item.start_ms, endMs: item.end_ms, color: item.color }];
}

/** Format `timeMs` like 1:02.35, or like 1:00:02 from one hour on. */
function formatTime(timeMs, decimalCount = 2) {
  const [seconds, fraction] = (Math.max(0, timeMs) / 1000).toFixed(decimalCount).split(".");
  const padNumber = (number) => String(Math.floor(number)).padStart(2, "0");
  const hours = Math.floor(seconds / SECONDS_PER_HOUR);
  const minutes = Math.floor(seconds / 60) % 60;
  const prefix = hours ? `${hours}:${padNumber(minutes)}` : minutes;
  return `${prefix}:${padNumber(seconds % 60)}${fraction ? `.${fraction}` : ""}`;
}

const integerFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const formatDuration = (durationMs) => `${integerFormat.format(durationMs)} ms`;
