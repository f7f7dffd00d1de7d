from livekit.agents.types import TimedString

from cueline import Speech, Word
from cueline.messages.audio import get_byte_offset
from cueline.providers._livekit.word_times import WordAligner

SAMPLE_RATE = 24_000


def align_words(aligner, duration_ms, *, is_last):
    chunk = Speech(bytes(get_byte_offset(duration_ms, SAMPLE_RATE)), SAMPLE_RATE)
    return aligner.align_chunk(chunk, is_last=is_last).words


def test_letter_times_are_mapped_to_input_words():
    aligner = WordAligner("Hi - Jo!")
    aligner.add_timed_text(
        TimedString(letter, index / 10, (index + 1) / 10) for index, letter in enumerate("hi jo")
    )
    assert align_words(aligner, 250, is_last=False) == (Word("Hi", 0, 200), Word("-", 200, 200))
    assert align_words(aligner, 250, is_last=True) == (Word("Jo!", 50, 250),)


def test_first_word_is_estimated_and_later_words_wait_for_reported_times():
    aligner = WordAligner("Yes we can")
    assert align_words(aligner, 100, is_last=False) == (Word("Yes", 0, 300),)
    assert align_words(aligner, 400, is_last=False) == ()
    aligner.add_timed_text(
        [TimedString("yes", 0, 0.3), TimedString("we", 0.3, 0.5), TimedString("can", 0.5, 0.8)]
    )
    assert align_words(aligner, 300, is_last=True) == (Word("we", -200, 0), Word("can", 0, 300))


def test_untimed_words_share_the_audio_after_the_last_timed_word():
    aligner = WordAligner("Yes you can")
    aligner.add_timed_text([TimedString("yes", 0, 0.2)])
    assert align_words(aligner, 500, is_last=False) == (Word("Yes", 0, 200),)
    assert align_words(aligner, 500, is_last=True) == (Word("you", -300, 100), Word("can", 100, 500))


def test_untimed_words_are_kept_when_no_audio_remains():
    aligner = WordAligner("Yes you can")
    aligner.add_timed_text([TimedString("yes", 0, 0.5)])
    words = align_words(aligner, 500, is_last=True)
    assert [(word.text, word.end_ms) for word in words] == [("Yes", 500), ("you", 500), ("can", 500)]


def test_empty_first_chunk_has_a_word():
    assert align_words(WordAligner("Yes you can"), 0, is_last=False)[0].text == "Yes"
