// The client for one call. It owns the microphone, the speaker and the socket, and does not use the DOM.

import { INT16_SCALE, Speaker } from "./speaker.js";

const MAX_UNSENT_BYTES = 1024 * 1024;
const NORMAL_CLOSE_CODE = 1000;

export class Call {
  #audioContext = new AudioContext();
  #speaker = new Speaker(this.#audioContext);
  #socket;
  #microphoneStream;
  #isReady = false;
  #hasEnded = false;

  /**
   * `onEvent` receives the server's messages, and the local events `NoMicrophone` and `Ended`.
   * `onLevel` receives the peak of each microphone frame, from 0 to 1.
   */
  constructor({ onEvent, onLevel }) {
    this.onEvent = onEvent;
    this.onLevel = onLevel;
  }

  /** Open the microphone if possible, connect to `url`, and send the options in the `start` message. */
  async start(url, { token, parameters, resume }) {
    try {
      await this.#openMicrophone();
    } catch (error) {
      const reason = navigator.mediaDevices ? error.message : "it needs HTTPS or localhost";
      if (!this.#hasEnded) this.onEvent({ type: "NoMicrophone", reason });
    }
    if (this.#hasEnded) return this.#releaseMicrophone();
    this.#socket = new WebSocket(url);
    this.#socket.binaryType = "arraybuffer";
    this.#socket.onopen = () =>
      this.#sendMessage({
        type: "start",
        sample_rate: this.#audioContext.sampleRate,
        continuous: true,
        token,
        parameters,
        resume,
      });
    this.#socket.onmessage = ({ data }) => this.#handleMessage(data);
    this.#socket.onclose = ({ code, reason }) => {
      if (code === NORMAL_CLOSE_CODE) this.#endCall("");
      else this.#endCall(reason || "the connection was lost");
    };
  }

  /** Send `text` as a typed turn. */
  type(text) {
    this.#sendMessage({ type: "text", text });
  }

  /** Close the socket normally, and release the audio devices. */
  hangUp() {
    this.#endCall("");
  }

  async #openMicrophone() {
    const audio = { echoCancellation: true, noiseSuppression: true, autoGainControl: true, channelCount: 1 };
    this.#microphoneStream = await navigator.mediaDevices.getUserMedia({ audio });
    await this.#audioContext.audioWorklet.addModule(new URL("microphone.js", import.meta.url));
    const options = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    const captureNode = new AudioWorkletNode(this.#audioContext, "microphone", options);
    captureNode.port.onmessage = ({ data: frame }) => {
      this.onLevel(Math.max(...frame) / INT16_SCALE);
      if (this.#isReady && this.#socket.bufferedAmount < MAX_UNSENT_BYTES) this.#socket.send(frame);
    };
    this.#audioContext.createMediaStreamSource(this.#microphoneStream).connect(captureNode);
  }

  #handleMessage(data) {
    if (this.#hasEnded) return;
    if (typeof data !== "string") return this.#speaker.play(new Int16Array(data));
    const message = JSON.parse(data);
    if (message.type === "mark") return this.#speaker.runAfterPlayout(() => this.#sendMessage(message));
    if (message.type === "clear") return this.#speaker.clear();
    if (message.type === "ready") this.#isReady = true;
    this.onEvent(message);
  }

  #sendMessage(message) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(message));
  }

  // `reason` is empty for a normal end.
  #endCall(reason) {
    if (this.#hasEnded) return;
    this.#hasEnded = true;
    this.#isReady = false;
    this.#socket?.close(NORMAL_CLOSE_CODE);
    this.#releaseMicrophone();
    this.#audioContext.close();
    this.onEvent({ type: "Ended", reason });
  }

  #releaseMicrophone() {
    for (const track of this.#microphoneStream?.getTracks() ?? []) track.stop();
  }
}
