"""Sample rate conversion and µ-law coding of mono 16-bit PCM, with FFmpeg."""

from cueline.extras import require_extra
from cueline.messages.audio import BYTES_PER_SAMPLE

with require_extra("audio"):
    import av
    import av.filter

PHONE_SAMPLE_RATE = 8000


class Resampler:
    """Resamples a stream to `output_rate`, with no discontinuity between chunks.

    The filter buffers about one millisecond of audio.
    """

    def __init__(self, output_rate: int) -> None:
        self._output_rate = output_rate
        self._input_rate = 0
        self._graph: av.filter.Graph | None = None

    def resample_chunk(self, pcm: bytes, input_rate: int) -> bytes:
        """Resample the next chunk. A change of `input_rate` resets the filter."""
        if input_rate == self._output_rate or not pcm:
            return pcm
        if self._graph is None or input_rate != self._input_rate:
            self._input_rate = input_rate
            self._graph = _create_resampling_graph(input_rate, self._output_rate)
        self._graph.push(_create_frame(pcm, input_rate))
        return _pull_pcm(self._graph)

    def flush(self) -> bytes:
        """End the stream, and return the audio that the filter still buffers."""
        graph = self._graph
        if graph is None:
            return b""
        self._graph = None
        graph.push(None)
        return _pull_pcm(graph)


class MuLawCodec:
    """A G.711 µ-law codec for audio at `PHONE_SAMPLE_RATE`."""

    def __init__(self) -> None:
        self._encoder = av.CodecContext.create("pcm_mulaw", "w")
        self._decoder = av.CodecContext.create("pcm_mulaw", "r")
        for codec in (self._encoder, self._decoder):
            codec.format = "s16"
            codec.layout = "mono"
            codec.sample_rate = PHONE_SAMPLE_RATE

    def encode(self, pcm: bytes) -> bytes:
        """Encode PCM as µ-law, one byte per sample."""
        packets = self._encoder.encode(_create_frame(pcm, PHONE_SAMPLE_RATE))
        return b"".join(map(bytes, packets))

    def decode(self, payload: bytes) -> bytes:
        """Decode µ-law to PCM."""
        if not payload:
            return b""
        return extract_pcm(self._decoder.decode(av.Packet(payload)))


def extract_pcm(frames: list[av.AudioFrame]) -> bytes:
    """Concatenate the samples of `frames`, without the padding in FFmpeg's buffers."""
    return b"".join(bytes(frame.planes[0])[: frame.samples * BYTES_PER_SAMPLE] for frame in frames)


def _create_resampling_graph(input_rate: int, output_rate: int) -> av.filter.Graph:
    """Build the same graph as `av.AudioResampler`, but without its pool of idle threads per stream."""
    graph = av.filter.Graph()
    graph.threads = 1
    graph.link_nodes(
        graph.add("abuffer", f"sample_rate={input_rate}:sample_fmt=s16:channel_layout=mono"),
        graph.add("aformat", f"sample_rates={output_rate}:sample_fmts=s16:channel_layouts=mono"),
        graph.add("abuffersink"),
    ).configure()
    return graph


def _pull_pcm(graph: av.filter.Graph) -> bytes:
    """Return the output of the latest push. One push produces at most one frame."""
    try:
        frame = graph.pull()
    except BlockingIOError, EOFError:
        return b""
    assert isinstance(frame, av.AudioFrame)
    return extract_pcm([frame])


def _create_frame(pcm: bytes, sample_rate: int) -> av.AudioFrame:
    frame = av.AudioFrame("s16", "mono", len(pcm) // BYTES_PER_SAMPLE)
    frame.sample_rate = sample_rate
    frame.planes[0].update(pcm)
    return frame
