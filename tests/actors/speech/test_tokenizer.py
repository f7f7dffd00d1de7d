"""Sentence splitting and markup removal for streaming text."""

import time
from collections.abc import Iterable

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cueline.actors.speech.tokenizer import MAX_CHUNK_CHARS, SentenceTokenizer, TextChunk, split_sentences


def tokenize_stream(deltas: Iterable[str], language: str = "en") -> list[TextChunk]:
    tokenizer = SentenceTokenizer(language)
    chunks = [chunk for delta in deltas for chunk in tokenizer.feed(delta)] + tokenizer.finish()
    assert not tokenizer.has_buffered_text
    return chunks


def get_texts(chunks: list[TextChunk]) -> list[str]:
    return [chunk.text for chunk in chunks]


def test_chunk_is_returned_once_its_boundary_is_certain():
    tokenizer = SentenceTokenizer()
    assert tokenizer.feed("Sure,") == []
    assert tokenizer.feed(" we") == [TextChunk("Sure,", ends_sentence=False)]
    assert tokenizer.feed(" open at nine, or ten.") == []
    assert tokenizer.feed(" ") == [TextChunk("we open at nine, or ten.", ends_sentence=True)]
    assert not tokenizer.has_buffered_text
    assert tokenizer.feed("Bye") == []
    assert tokenizer.has_buffered_text
    assert tokenizer.finish() == [TextChunk("Bye", ends_sentence=True)]


@pytest.mark.parametrize(
    ("text", "expected_first_chunk"),
    [
        ("Well—we can.", "Well—"),
        ("Well - we can.", "Well -"),
        ("Note: we can.", "Note:"),
        ("好的，我们九点开门。", "好的，"),
        ("نعم، نفتح في التاسعة.", "نعم،"),
        ("Open 9 - 5 for 1,000 at 3:30, yes.", "Open 9 - 5 for 1,000 at 3:30,"),
        ("I can see that we have one free slot left today.", "I can see that we have one free"),
        ("I can see that you have booked Dr. Lee for today.", "I can see that you have booked Dr. Lee"),
        ("I can see that you are due 3 p.m. tomorrow with us.", "I can see that you are due 3 p.m. tomorrow"),
    ],
)
def test_first_chunk_is_a_short_clause(text, expected_first_chunk):
    assert tokenize_stream(text)[0] == TextChunk(expected_first_chunk, ends_sentence=False)


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["It is $3.50.", "That is 22,1 or 1,000 at 3:30.", "See Dr. Lee at 3 p.m. tomorrow."]),
        ("en", ["Try https://a.com/x?Y=1&z=2!B now.", "Write to j.lee@a.co.uk.", "Thanks!"]),
        ("en", ["It's ok.", "It's fine.", 'He said "Go."', "Come at 3 p.m.", "Then ask John F. Kennedy."]),
        ("en-US", ["No.", "It is room No. 5 today."]),
        ("de", ["Gut.", "Am 3. Mai ist z. B. frei.", "Passt das?"]),
        ("fr", ["Bonjour !", "Ça va ?"]),
        ("zh", ["你好。", "他说：“价格是3.5元！”", "好吗?", "好"]),
        ("ja", ["こんにちは。", "予約しますか？", "はい。"]),
        ("hi", ["नमस्ते।", "डॉ. शर्मा यहाँ हैं।", "ठीक है?"]),
        ("ar", ["مرحبا.", "كيف حالك؟", "قابل د. أحمد غدا."]),
    ],
)
def test_text_is_split_at_sentence_boundaries(language, sentences):
    text = ("" if language in ("zh", "ja") else " ").join(sentences)
    assert (
        split_sentences(text, language)
        == tokenize_stream(text, language)
        == [TextChunk(sentence, ends_sentence=True) for sentence in sentences]
    )


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["Go to Mill Ave. Apt. B on Mon. Jan. 5.", "It is approx. 5 mi. away.", "Dial ext. 12."]),
        ("en", ["It takes 5 mins.", "Bring Acct. #5 to Wrhs. 4.", "We sat.", "Then ask Sgt. Lee."]),
        ("es", ["Vea a la Dra. Ruiz en la Avda. Sol, dpto. 4.", "Son aprox. 5 min. a pie."]),
        ("fr", ["Voyez M. Roy au 3 bd. Foch, appt. 4.", "Appelez le tél. 01 en janv. ou après."]),
        ("de", ["Es ist Hauptstr. 5, Whg. 3.", "Das macht ca. 5 Euro zzgl. Versand.", "Danke."]),
    ],
)
def test_abbreviation_does_not_end_a_sentence(language, sentences):
    text = " ".join(sentences)
    assert get_texts(split_sentences(text, language)) == sentences
    assert get_texts(tokenize_stream(f"Okay! {text}", language)) == ["Okay!", *sentences]


def test_complete_text_is_split_into_whole_sentences():
    assert get_texts(split_sentences("Hello, this is the clinic. How can I help?")) == [
        "Hello, this is the clinic.",
        "How can I help?",
    ]


def test_menu_number_stays_with_its_item():
    assert get_texts(tokenize_stream("1. Billing\n2. Repairs\n5. Hours")) == [
        "1. Billing",
        "2. Repairs",
        "5. Hours",
    ]


@pytest.mark.parametrize("word_count", [1, 6, 7, 49, 57])
def test_bracketed_label_is_never_split(word_count):
    chunks = get_texts(tokenize_stream("word " * word_count + "[in a dry, odd way] and more."))
    assert any("[in a dry, odd way]" in chunk for chunk in chunks)


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("**Yes, we can. Really** _do_ ~~it~~ `now`.", "Yes, we can. Really do it now."),
        ("## Times ##\n- one\n  * two\n> - [x] three\n• four", "Times one two three four"),
        ("1. One thing.\n2) Two\n**3. Three**", "1. One thing. 2) Two 3. Three"),
        ("```python\nrun\n```\n---\n***\nDone", "run Done"),
        ('See [our site](https://a.com/x_(y)?z=1 "Hi"). ![A map](m.png)', "See our site. A map"),
        ("Mail <a@b.com><br>now", "Mail a@b.com now"),
        ("| Day | Time |\n|:--|--:|\n| Mon | 9 |", "Day, Time Mon, 9"),
        ("Hi 👨‍👩‍👧 🇩🇪 ❤️ 👍🏽 there😀now *done 🎉* ok 🎉!", "Hi there now done ok!"),
        ("🎉 ... **", ""),
        ("Press 1️⃣ or #️⃣ or *️⃣ now", "Press 1 or # or * now"),
        (
            "It is **15** or *10 am* or ***5***, or **20 dollars for every further month**.",
            "It is 15 or 10 am or 5, or 20 dollars for every further month.",
        ),
        (
            "Dial ***67** or `*82` or \\*69 or **#5** or **dial *72** now",
            "Dial *67 or *82 or *69 or #5 or dial *72 now",
        ),
        ("**Press *** or **\\*** now", "Press * or * now"),
        ("Mail _ann_lee@a.com_ or __Bo__, fees apply*", "Mail ann_lee@a.com or Bo, fees apply"),
        ("See note [1] or gate [A12] \ufffd\ud83d now", "See note 1 or gate A12 now"),
        ('Code <break time="1.5s" /> four<break/>two<break time=1s>.', "Code four two."),
        ("<speak><prosody rate=\"slow\"\n pitch='low'>It is <b>f</b>ree</prosody>.</speak>", "It is free."),
        ('<?xml version="1.0"?><amazon:effect name="a > b, c. D">Hi</amazon:effect>', "Hi"),
        ('It is <say-as interpret-as="digits">123</say-as> <laugh> <clears throat> ok', "It is 123 ok"),
        ('Wait <break time="1', "Wait"),
        (
            "[sympathetic] Sorry. [mischievously] Well [Laughs softly] yes [pause: 2.5s] ok",
            "Sorry. Well yes ok",
        ),
        ("Sorry. [sympath", "Sorry."),
        ("[calm room](https://a.com) is free", "calm room is free"),
    ],
)
def test_markup_and_emoji_are_not_spoken(text, expected_text):
    assert (
        " ".join(get_texts(tokenize_stream(text)))
        == " ".join(get_texts(split_sentences(text)))
        == expected_text
    )


@pytest.mark.parametrize(
    "text",
    [
        "2 * 3 and 2*3 < 7",
        "snake_case in C#",
        "#4 is ~5 away",
        "-5 or 72° or $ or € or 5%",
        "42. That is all.",
        "Press *.",
        "Dial *67 or *82, then *#06# or ##002# or *123*1# or **21*555# now",
        "*67 hides it",
        "Press '*' or (*) or \"#\" or ## or *, then 2**3 or a*b in a 4* hotel",
        "Card **** 1234 or ****1234 or ***-**-1234",
        "To go back to the main menu press *.",
        "Write to _ann@a.com, ann_@a.com, a._b@a.com or a__b_ now",
        "> 5 is high",
        "(2+3)*4 or 2*(3+4) or 3*-2",
        "Go to [Happy Street]",
        "> -5 is high",
        "# to repeat",
        "+44 20 or x<y and y>z or <5 or <Enter>",
        "Say [yes] or [no] for [Tuesday]",
        "می\u200cخواهم क्\u200dष",
    ],
)
def test_content_that_resembles_markup_is_preserved(text):
    assert " ".join(get_texts(tokenize_stream(text))) == text


@pytest.mark.parametrize(
    ("text_before_stall", "expected_flushed_chunks", "text_after_stall", "expected_last_chunk"),
    [
        ("Let me che", [TextChunk("Let me", ends_sentence=False)], "ck.", "check."),
        ("Let me ", [TextChunk("Let me", ends_sentence=False)], "check.", "check."),
        ("**One moment.**", [TextChunk("One moment.", ends_sentence=True)], " Done.", "Done."),
        ("It is $3.", [TextChunk("It is", ends_sentence=False)], "50.", "$3.50."),
        ("It is 1,", [TextChunk("It is", ends_sentence=False)], "000.", "1,000."),
        ("Is it 3?", [TextChunk("Is it 3?", ends_sentence=True)], " Good.", "Good."),
        ("Ask Dr.", [TextChunk("Ask", ends_sentence=False)], " Lee.", "Dr. Lee."),
        ("It is in Apt. ", [TextChunk("It is in", ends_sentence=False)], "4B.", "Apt. 4B."),
        ("Press ", [TextChunk("Press", ends_sentence=False)], "#.", "#."),
        ("Wait <break ", [TextChunk("Wait", ends_sentence=False)], 'time="1s"/> here.', "here."),
        ("Say [my own] o", [TextChunk("Say [my own]", ends_sentence=False)], "k.", "ok."),
        ("No.", [TextChunk("No.", ends_sentence=True)], " Sorry.", "Sorry."),
        ("Sure,", [TextChunk("Sure,", ends_sentence=False)], " yes.", "yes."),
        ("Oui !", [TextChunk("Oui!", ends_sentence=True)], " Bon.", "Bon."),
        ("你好。", [TextChunk("你好。", ends_sentence=True)], "再见。", "再见。"),
        ("Hel", [], "lo.", "Hello."),
    ],
)
def test_flush_returns_only_complete_words(
    text_before_stall, expected_flushed_chunks, text_after_stall, expected_last_chunk
):
    tokenizer = SentenceTokenizer()
    assert tokenizer.feed(text_before_stall) + tokenizer.flush_words() == expected_flushed_chunks
    assert tokenizer.flush_words() == []
    assert get_texts(tokenizer.feed(text_after_stall) + tokenizer.finish()) == [expected_last_chunk]


@pytest.mark.parametrize("repeated_text", ["and so on ", "one thing, ", "价格是3.50元", "น้ำ", "x"])
def test_overlong_sentence_is_split_at_token_boundaries(repeated_text):
    chunks = split_sentences(repeated_text * 300)
    assert all(len(chunk.text) <= MAX_CHUNK_CHARS for chunk in chunks)
    assert [chunk.ends_sentence for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert sum("".join(get_texts(chunks)).count(part) for part in repeated_text.split()[:1]) == 300
    assert all(chunk.text.count("3") == chunk.text.count("3.50") for chunk in chunks)
    assert "," not in repeated_text or all(chunk.text.endswith(",") for chunk in chunks)


@pytest.mark.parametrize(
    "repeated_text", ["word ", "Dr. ", ".", "*", " ", "](", "好", "[a ", "<a ", "*1", " _"]
)
def test_cpu_time_is_linear_in_text_length(repeated_text):
    def measure_cpu_seconds(repeat_count: int) -> float:
        start_s = time.process_time()
        split_sentences(repeated_text * repeat_count)
        return time.process_time() - start_s

    assert measure_cpu_seconds(20_000) < 30 * measure_cpu_seconds(2_000) + 0.05


WORDS = [
    "Sure,",
    "we",
    "open",
    "Dr.",
    "Lee",
    "$3.50",
    "p.m.",
    "Then",
    "it's",
    "nine.",
    "Why?",
    "a@b.co",
    "好。",
]
FRAGMENTS = [
    *WORDS,
    *' \n\r\t*_`~#-—>|[]()!<\\.,:"1，…😀\u200d\ufe0f\u20e3',
    *["  ", "```", "1. ", "2. ", "](", "[x] ", "<br>", "word " * 30, "字" * 120],
    *["<break", ' time="1s"', "/>", "</p>", "=", "[sighs]", "[odd way]", "*67", "**", "Apt.", "Ave.", "B "],
]
deterministic_examples = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def split_into_deltas(text: str, delta_lengths: list[int]) -> Iterable[str]:
    for delta_length in delta_lengths:
        yield text[:delta_length]
        text = text[delta_length:]
    yield text


@deterministic_examples
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=40).map("".join), st.lists(st.integers(0, 9)))
def test_chunks_do_not_depend_on_delta_boundaries(text, delta_lengths):
    chunks = tokenize_stream([text])
    assert tokenize_stream(text) == tokenize_stream(split_into_deltas(text, delta_lengths)) == chunks
    for chunk in chunks:
        assert chunk.text == " ".join(chunk.text.split())
        assert any(character.isalnum() or character in "*#$" for character in chunk.text)


TAGS = ['<break time="1.5s" />', '<prosody rate="x, y">', "</prosody>", "[sighs]", "[laughs, then coughs]"]


@deterministic_examples
@given(st.lists(st.sampled_from(WORDS + TAGS), max_size=40), st.lists(st.integers(0, 9)))
def test_no_part_of_a_tag_is_spoken_despite_stalls(words, delta_lengths):
    tokenizer = SentenceTokenizer()
    chunks = []
    for delta in split_into_deltas(" ".join(words), delta_lengths):
        chunks += tokenizer.feed(delta) + tokenizer.flush_words()
    spoken_text = "".join(get_texts(chunks + tokenizer.finish())).replace(" ", "")
    assert spoken_text == "".join(word for word in words if word not in TAGS)


@deterministic_examples
@given(st.lists(st.sampled_from(WORDS), max_size=80), st.lists(st.integers(0, 30)))
def test_no_word_is_lost_or_repeated(words, delta_lengths):
    text = " ".join(words)
    assert " ".join(get_texts(tokenize_stream(split_into_deltas(text, delta_lengths)))).split() == words

    tokenizer = SentenceTokenizer()
    chunks = []
    for delta in split_into_deltas(text, delta_lengths):
        chunks += tokenizer.feed(delta) + tokenizer.flush_words()
    assert "".join(get_texts(chunks + tokenizer.finish())).replace(" ", "") == "".join(words)
