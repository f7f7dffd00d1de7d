"""Alignment of isolated word phonemes with the phonemes of the whole text."""

from cueline.providers._local.phoneme_alignment import align_words


def test_merged_and_silent_words_are_aligned():
    spans = align_words(["ˈɪn", "ðə", "", "hˈɔːl."], "ɪnðə hˈɔːl.")
    assert spans == [range(2), range(2, 4), range(4, 4), range(5, 10)]


def test_dissimilar_phonemes_return_no_spans():
    assert align_words(["wʌn", "tuː"], "θɹiː fɔː") == []
