// Renders a call's events. All event content is inserted as text, never as markup.

const AUTO_SCROLL_THRESHOLD_PX = 80;

export class Transcript {
  #container;
  #rowsByKey = new Map();
  #delayTextByUtterance = new Map();

  /** Clear `container`, and render into it. */
  constructor(container) {
    this.#container = container;
    container.replaceChildren();
  }

  /** Add or update the row for `event`. A view that is scrolled to the bottom stays there. */
  showEvent(event) {
    const container = this.#container;
    const distanceToBottomPx = container.scrollHeight - container.scrollTop - container.clientHeight;
    this.#renderEvent(event);
    if (distanceToBottomPx < AUTO_SCROLL_THRESHOLD_PX) container.scrollTop = container.scrollHeight;
  }

  #renderEvent(event) {
    const { turn, text, utterance } = event;
    switch (event.type) {
      case "CallerWords":
        return this.#setRow(`turn ${turn}`, "caller", { text, state: "interim" });
      case "TurnCommitted":
      case "TurnAmended":
        return this.#setRow(`turn ${turn}`, "caller", { text });
      case "Acknowledged":
        return this.#setRow(Symbol(), "caller", { text, state: "backchannel", note: "noted, needs no reply" });
      case "SpeechStarted":
        return this.#delayTextByUtterance.set(utterance, formatDelay(event.delay_ms));
      case "SpeechProgressed":
        return this.#setRow(utterance, "agent", { text, note: this.#delayTextByUtterance.get(utterance) });
      case "SpeechEnded":
        return this.#finalizeAgentRow(event);
      case "CallChanged":
        return this.#setRow(event.id, "tool", { text: formatToolCall(event), state: event.state, note: event.output });
      case "ErrorOccurred":
        return this.#addNotice(`Something failed on the server (${event.source}).`, "error");
      case "NoMicrophone":
        return this.#addNotice(`No microphone (${event.reason}). You can still type.`, "error");
      case "Ended":
        if (event.reason) return this.#addNotice(`The call ended: ${event.reason}.`, "error");
        return this.#addNotice("The call ended.");
    }
  }

  #finalizeAgentRow({ utterance, heard: playedText, ending: endReason }) {
    if (!playedText) return this.#rowsByKey.get(utterance)?.remove();
    const wasInterrupted = endReason === "cut";
    const text = wasInterrupted ? `${playedText} …` : playedText;
    const noteParts = [this.#delayTextByUtterance.get(utterance), wasInterrupted ? "cut off" : ""];
    this.#setRow(utterance, "agent", { text, state: endReason, note: noteParts.filter(Boolean).join(" · ") });
  }

  #addNotice(text, state) {
    this.#setRow(Symbol(), "notice", { text, state });
  }

  #setRow(key, className, { text, state = "", note = "" }) {
    if (!this.#rowsByKey.has(key)) {
      const newRow = createDiv(`row ${className}`);
      newRow.append(createDiv("body"), createDiv("note"));
      this.#container.append(newRow);
      this.#rowsByKey.set(key, newRow);
    }
    const row = this.#rowsByKey.get(key);
    const [bodyElement, noteElement] = row.children;
    row.dataset.state = state;
    bodyElement.textContent = text;
    noteElement.dataset.label = state;
    noteElement.textContent = note;
  }
}

function createDiv(className) {
  return Object.assign(document.createElement("div"), { className, dir: "auto" });
}

function formatDelay(delayMs) {
  return delayMs === null ? "" : `${(delayMs / 1000).toFixed(2)} s after you`;
}

function formatToolCall(toolCall) {
  try {
    const entries = Object.entries(JSON.parse(toolCall.arguments));
    const argumentTexts = entries.map(([name, value]) => `${name}: ${JSON.stringify(value)}`);
    return `${toolCall.name}(${argumentTexts.join(", ")})`;
  } catch {
    return `${toolCall.name}(${toolCall.arguments})`; // the LLM may produce invalid JSON
  }
}
