// Connects the page's controls to a call.

import { Call } from "./call.js";
import { Transcript } from "./transcript.js";

const STATUS_TEXT_BY_STATE = {
  off: "Ready when you are",
  connecting: "Connecting …",
  idle: "Go ahead",
  listening: "Listening",
  thinking: "Thinking",
  working: "Working on it",
  speaking: "Speaking",
};
const LEVEL_GAIN = 2;

const stateIndicator = document.getElementById("state-indicator");
const statusLabel = document.getElementById("status");
const callButton = document.getElementById("call");
const logElement = document.getElementById("log");
const messageForm = document.getElementById("message-form");
const messageInput = document.getElementById("message-input");
const sendButton = document.getElementById("send");

let activeCall = null;
let resumeKey = ""; // kept after an abnormal close, so that the next connection resumes the session

function setState(state) {
  const isConnected = state !== "off" && state !== "connecting";
  document.body.dataset.state = state;
  statusLabel.textContent = STATUS_TEXT_BY_STATE[state];
  callButton.textContent = state === "off" ? "Start call" : "Hang up";
  messageInput.disabled = !isConnected;
  sendButton.disabled = !isConnected;
}

function showMicrophoneLevel(level) {
  stateIndicator.style.setProperty("--level", Math.min(1, level * LEVEL_GAIN));
}

function handleEvent(event) {
  if (event.type === "ready" && document.body.dataset.state === "connecting") setState("idle");
  if (event.type === "StateChanged" && event.state in STATUS_TEXT_BY_STATE) setState(event.state);
  if (event.type === "resumable") resumeKey = event.key;
  if (event.type === "Ended") {
    if (!event.reason) resumeKey = "";
    activeCall = null;
    showMicrophoneLevel(0);
    setState("off");
  }
}

// The token is in the URL's fragment, which is never sent to a server or a proxy.
function readToken() {
  const escapedFragment = location.hash.slice(1).replaceAll("+", "%2B").replaceAll("&", "%26");
  return new URLSearchParams(escapedFragment).get("token") ?? "";
}

function startCall() {
  const transcript = new Transcript(logElement);
  const onEvent = (event) => {
    transcript.showEvent(event);
    handleEvent(event);
  };
  setState("connecting");
  activeCall = new Call({ onEvent, onLevel: showMicrophoneLevel });
  const socketUrl = new URL("call", location.href);
  socketUrl.protocol = socketUrl.protocol.replace("http", "ws");
  const parameters = Object.fromEntries(new URLSearchParams(location.search));
  activeCall.start(socketUrl, { token: readToken(), resume: resumeKey, parameters });
}

callButton.onclick = () => (activeCall ? activeCall.hangUp() : startCall());
messageForm.onsubmit = (event) => {
  event.preventDefault();
  if (messageInput.value.trim()) activeCall?.type(messageInput.value);
  messageInput.value = "";
};
