// Plays PCM chunks without gaps, and reports when playout reaches the end of the queue.

export const INT16_SCALE = 32768;
const JITTER_BUFFER_SECONDS = 0.06;

export class Speaker {
  #audioContext;
  #scheduledSources = [];
  #queueEndSeconds = 0;

  constructor(audioContext) {
    this.#audioContext = audioContext;
  }

  /** Queue `pcm`, an Int16Array at the audio context's sample rate. */
  play(pcm) {
    const { sampleRate, destination } = this.#audioContext;
    const buffer = new AudioBuffer({ length: pcm.length, sampleRate });
    buffer.copyToChannel(Float32Array.from(pcm, (sample) => sample / INT16_SCALE), 0);
    const source = new AudioBufferSourceNode(this.#audioContext, { buffer });
    source.connect(destination);
    source.addEventListener("ended", () => {
      this.#scheduledSources = this.#scheduledSources.filter((scheduledSource) => scheduledSource !== source);
    });
    const startSeconds = this.#getNextStartSeconds();
    source.start(startSeconds);
    this.#queueEndSeconds = startSeconds + buffer.duration;
    this.#scheduledSources.push(source);
  }

  /** Run `callback` when the audio that is queued now has been played or cleared. */
  runAfterPlayout(callback) {
    const lastSource = this.#scheduledSources.at(-1);
    if (lastSource) lastSource.addEventListener("ended", callback);
    else callback();
  }

  /** Stop playout and discard the queue. */
  clear() {
    for (const source of this.#scheduledSources.splice(0)) source.stop();
    this.#queueEndSeconds = 0;
  }

  #getNextStartSeconds() {
    const { sampleRate, currentTime } = this.#audioContext;
    if (this.#queueEndSeconds > currentTime) return this.#queueEndSeconds;
    // Align to a sample, or the browser would interpolate and the chunk boundaries would click.
    return Math.ceil((currentTime + JITTER_BUFFER_SECONDS) * sampleRate) / sampleRate;
  }
}
