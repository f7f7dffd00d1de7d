// An audio worklet that posts the microphone's audio as 20 ms frames of 16-bit PCM.

const FRAMES_PER_SECOND = 50;
const INT16_MAX = 32767;

class MicrophoneProcessor extends AudioWorkletProcessor {
  frame = new Int16Array(Math.round(sampleRate / FRAMES_PER_SECOND));
  sampleCount = 0;

  process([[samples]]) {
    for (const sample of samples ?? []) {
      this.frame[this.sampleCount] = Math.max(-1, Math.min(1, sample)) * INT16_MAX;
      this.sampleCount += 1;
      if (this.sampleCount === this.frame.length) {
        this.port.postMessage(this.frame.slice());
        this.sampleCount = 0;
      }
    }
    return true;
  }
}

registerProcessor("microphone", MicrophoneProcessor);
