"""The word lists with which Cueline interprets the caller, and its built-in phrases."""

from msgspec import Struct


class Language(Struct, frozen=True, kw_only=True):
    """The word lists and built-in phrases of one language. Pass it as `Settings(language=...)`.

    To change one field of a built-in language, use `msgspec.structs.replace(ENGLISH, filler="...")`.
    Write the entries of the word lists in lower case.
    """

    code: str
    """The ISO 639-1 code, such as "en". It selects the rules for splitting sentences."""
    backchannels: tuple[str, ...]
    """Phrases such as "uh-huh" that do not interrupt the agent. A sequence of them is a backchannel too."""
    hesitations: tuple[str, ...] = ()
    """Words such as "and" that make a turn incomplete, whatever punctuation the STT puts after them."""
    connectives: tuple[str, ...] = ()
    """Words that make a turn incomplete unless closing punctuation follows, as in "What is it for?"."""
    objections: tuple[str, ...] = ()
    """Words such as "no" that reject a confirmation prompt, and are not mistaken for the agent's echo."""
    digits: tuple[str, ...] = ()
    """The spoken digits, which are used to recognize a number that the caller is still dictating."""
    number_cues: tuple[str, ...] = ()
    """Words such as "phone" that indicate that the digits in a turn are part of a long number."""
    agreements: tuple[str, ...] = ()
    """Phrases such as "yes" that accept a confirmation prompt, even if more words follow."""
    assents: tuple[str, ...] = ()
    """Phrases that accept a confirmation prompt only if no other content follows.

    For example, "okay" accepts it, but "okay, so the amount" does not.
    """
    reservations: tuple[str, ...] = ()
    """Phrases such as "but" that keep an answer from counting as a confirmation, as `objections` do."""
    farewells: tuple[str, ...] = ()
    """Phrases such as "bye" that count as backchannels while the agent is ending the call."""
    filler: str
    """Spoken when a turn has had no response for `Settings.filler_ms`."""
    still_working: str
    """Spoken when the agent is still busy after `Settings.still_working_ms` of silence."""
    trouble: str
    """Spoken, at most once per turn, when every attempt at the LLM, TTS or STT has failed."""
    please_repeat: str
    """Spoken when speech produced no transcript, or a tool call was refused for lack of a final one."""
    is_that_right: str = "Is that right?"
    """Appended to a confirmation prompt that is not a question."""
    still_there: str = "Are you still there?"
    """Spoken when the caller has been idle for `Settings.idle_prompt_ms`."""
    goodbye: str = "I can't hear you, so I'll end the call. Goodbye."
    """Spoken before the agent hangs up on a caller who has been idle for `Settings.idle_hang_up_ms`."""


def _split_phrases(phrases: str) -> tuple[str, ...]:
    return tuple(phrase.strip() for phrase in phrases.split(","))


_COMMON_BACKCHANNELS = "mm, mmm, hm, hmm, mhm, mhmm, mm-hm, mm-hmm, mmhm, mmhmm, aha, ah, oh, ok, okay"

ENGLISH = Language(
    code="en",
    backchannels=_split_phrases(
        f"{_COMMON_BACKCHANNELS},"
        "uh-huh, uh, um, yeah, yes, yep, yup, right, alright, all right, sure, fine, good,"
        "great, cool, nice, perfect, wow, i see, got it, sounds good, thank, thanks, thank you,"
        "thanks a lot, thanks so much, thank you so much, thank you very much, cheers, no problem,"
        "no worries, take your time, appreciate it, i appreciate it, that's great, that's fine, that's good,"
        "very good, wonderful, lovely, excellent, awesome, gotcha, understood, of course, i'll wait,"
        "i'll hold"
    ),
    hesitations=_split_phrases(
        "and, but, or, because, um, umm, uh, uhh, er, erm, the, an, my, your, our, if"
    ),
    connectives=_split_phrases(
        "a, to, for, with, of, at, on, in, from, about, is, are, was, so, like, i, i'm, it's, then,"
        "by, into, than, as, whether, when, where, while, since, until, although, unless, just, also, maybe,"
        "we, they, i'd, i'll, i've, we're, want, wanted, need, wondering, wonder, thinking, hoping, trying,"
        "going, i think, i mean, i guess, can you, could you, would you, can i, could i, let me see, their"
    ),
    objections=_split_phrases("no, not, don't, stop, wait, cancel"),
    digits=_split_phrases("zero, oh, one, two, three, four, five, six, seven, eight, nine"),
    number_cues=_split_phrases("number, phone, mobile, cell"),
    agreements=_split_phrases(
        "yes, yeah, yep, yup, correct, exactly, absolutely, definitely, certainly, of course, yes please,"
        "please do, do it, do that, go ahead, go for it, confirm, confirmed, i confirm, i agree,"
        "that's right, that's correct, that is right, that is correct, that's fine, that works, sounds good"
    ),
    assents=_split_phrases("ok, okay, right, alright, all right, sure, fine, perfect, that's it"),
    reservations=_split_phrases(
        "but, instead, actually, rather, except, unless, if, although, though, however, change, make it,"
        "make that, hold on, hang on, one moment, let me, maybe, never, nope, nah, wrong, isn't, can't,"
        "won't, didn't, doesn't, sorry, i mean, i meant, forget, later,"
        "hold, take your time, wow, what, how, why, which, think about"
    ),
    farewells=_split_phrases(
        "bye, goodbye, good bye, bye now, you too, and you, same to you, to you too, take care, see you,"
        "see you then, good night, have a good one, have a good day, have a nice day, have a great day"
    ),
    filler="One moment.",
    still_working="Thanks for waiting.",
    trouble="Sorry, I'm having trouble right now.",
    please_repeat="Sorry, I didn't catch that. Could you say it again?",
)

SPANISH = Language(
    code="es",
    backchannels=_split_phrases(
        f"{_COMMON_BACKCHANNELS}, ajá, sí, ya, vale, claro, bien, bueno, de acuerdo, gracias, muchas gracias"
    ),
    hesitations=_split_phrases("y, pero, o, porque, eh, em, el, la, los, las, mi"),
    connectives=_split_phrases("a, de, en, con, para, por, que, un, una, es, pues, este"),
    objections=_split_phrases("no, espere, espera, pare, cancele, cancelar"),
    digits=_split_phrases("cero, uno, dos, tres, cuatro, cinco, seis, siete, ocho, nueve"),
    number_cues=_split_phrases("número, teléfono, móvil, celular"),
    agreements=_split_phrases("sí, correcto, exacto, de acuerdo, adelante, confirmo, sí por favor"),
    assents=_split_phrases("vale, claro, perfecto"),
    reservations=_split_phrases(
        "pero, mejor, aunque, salvo, cambie, cambiar, quizás, nunca, perdón, un momento"
    ),
    farewells=_split_phrases("adiós, chao, hasta luego, hasta pronto, igualmente, buen día"),
    is_that_right="¿Es correcto?",
    still_there="¿Sigue ahí?",
    goodbye="No le oigo, así que voy a colgar. Adiós.",
    filler="Un momento.",
    still_working="Gracias por esperar.",
    trouble="Lo siento, tengo un problema en este momento.",
    please_repeat="Perdón, no le he entendido. ¿Puede repetirlo?",
)

FRENCH = Language(
    code="fr",
    backchannels=_split_phrases(
        f"{_COMMON_BACKCHANNELS},oui, ouais, d'accord, bien, très bien, voilà, je vois, merci, merci beaucoup"
    ),
    hesitations=_split_phrases("et, mais, ou, euh, heu, mon, ma, mes"),
    connectives=_split_phrases("à, de, en, avec, pour, que, le, la, les, un, une, est, donc, alors"),
    objections=_split_phrases("non, stop, attendez, annulez, annuler"),
    digits=_split_phrases("zéro, un, deux, trois, quatre, cinq, six, sept, huit, neuf"),
    number_cues=_split_phrases("numéro, téléphone, portable"),
    agreements=_split_phrases(
        "oui, ouais, d'accord, exact, exactement, c'est ça, c'est bon, allez-y, je confirme, parfait,"
        "oui s'il vous plaît"
    ),
    reservations=_split_phrases(
        "mais, pas, plutôt, sauf, si, changez, changer, peut-être, jamais, pardon, un instant"
    ),
    farewells=_split_phrases("au revoir, à bientôt, bonne journée, bonne soirée, vous aussi, de même"),
    is_that_right="C'est bien ça ?",
    still_there="Êtes-vous toujours là ?",
    goodbye="Je ne vous entends pas, je vais donc raccrocher. Au revoir.",
    filler="Un instant.",
    still_working="Merci de patienter.",
    trouble="Pardon, j'ai un problème pour le moment.",
    please_repeat="Pardon, je n'ai pas compris. Pouvez-vous répéter ?",
)

GERMAN = Language(
    code="de",
    backchannels=_split_phrases(
        f"{_COMMON_BACKCHANNELS},"
        "ja, genau, gut, klar, alles klar, stimmt, ach so, danke, danke schön, vielen dank"
    ),
    hesitations=_split_phrases("und, aber, weil, äh, ähm, mein, meine"),
    connectives=_split_phrases("oder, der, die, das, ein, eine, zu, mit, für, von, am, um, ist, also"),
    objections=_split_phrases("nein, nicht, stopp, halt, warten, stornieren"),
    digits=_split_phrases("null, eins, zwei, zwo, drei, vier, fünf, sechs, sieben, acht, neun"),
    number_cues=_split_phrases("nummer, telefonnummer, handynummer"),
    agreements=_split_phrases(
        "ja, genau, richtig, stimmt, korrekt, einverstanden, in ordnung, gerne, ja bitte, ok, okay"
    ),
    reservations=_split_phrases(
        "aber, lieber, doch, außer, wenn, falls, ändern, vielleicht, kein, keinen, nie, moment"
    ),
    farewells=_split_phrases(
        "tschüss, auf wiederhören, wiederhören, bis bald, schönen tag, gleichfalls, ihnen auch"
    ),
    is_that_right="Ist das richtig?",
    still_there="Sind Sie noch dran?",
    goodbye="Ich kann Sie nicht hören und lege deshalb auf. Auf Wiederhören.",
    filler="Einen Moment.",
    still_working="Danke für Ihre Geduld.",
    trouble="Entschuldigung, ich habe gerade ein Problem.",
    please_repeat="Entschuldigung, das habe ich nicht verstanden. Können Sie es wiederholen?",
)
