"""Abbreviations whose period does not end a sentence. They supplement the segmenter's own lists."""

import functools
from typing import Literal

AbbreviationKind = Literal["prefix", "ambiguous"]
"""A prefix is always followed by more of its sentence. An ambiguous one may also end a sentence."""

# A lowercase entry also matches when it is capitalized. A capitalized entry matches only as written.
_PREFIXES = {
    "en": (
        "Mr Mrs Ms Mx Prof Rev Hon Capt Sgt Lt Col Gen Gov Sen Mt Ft Apt Ste Rm Bldg Attn "
        "approx vs e.g i.e cf"
    ),
    "es": "Sr Sra Srta Sres Dr Dra Dña Lic Ing Prof Sto Sta avda av núm pág aprox ej",
    "fr": "M MM Mme Mlle Mmes Dr Pr Me Mgr St Ste av bd boul apt appt bât env cf",
    "de": "Hr Fr Dr Prof Dipl Ing St nr ca bzw ggf evtl inkl exkl zzgl vgl bspw sog gem lt tel z.B d.h u.a",
    "hi": "डॉ प्रो",
    "ar": "د",
}
_AMBIGUOUS = {
    "en": (
        "St Dr Ave Blvd Rd Ln Ct Pl Sq Hwy Pkwy Fl Jr Sr Inc Ltd Co Corp Bros Mon Tue Tues Wed Thu "
        "Thur Thurs Fri Sat Sun Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec Nos Fig "
        "apt ste ext dept tel ref acct appt amt qty est incl excl max min mins hr hrs sec mo yr yrs "
        "oz lb lbs ft mi sq pt pkg tsp tbsp vol pp misc etc a.m p.m"
    ),
    "es": (
        "Ud Uds Vd Vds Cía dpto depto apto apdo pta izq izda dcha tel tfno ext ref cta máx mín min hrs ene "
        "feb abr jun jul ago sept oct nov dic lun mié jue vie sáb dom etc EE UU"
    ),
    "fr": (
        "tél réf max min ex p janv févr avr juil sept oct nov déc lun jeu ven sam dim "
        "étg esc hab chap vol etc"
    ),
    "de": (
        "Str Pl Whg Zi Abs Abt Art Kto Std Min Mio Mrd Stk MwSt Mo Di Mi Do Sa So Jan Feb Apr Aug Sep "
        "Sept Okt Nov Dez max mind tägl mtl usw etc"
    ),
}


def get_abbreviation_kind(word: str, language: str) -> AbbreviationKind | None:
    """Classify `word`, which is given without its final period."""
    if language == "de" and word.endswith("str"):  # Hauptstr.
        return "ambiguous"
    return _index_abbreviations(language).get(word)


@functools.cache
def _index_abbreviations(language: str) -> dict[str, AbbreviationKind]:
    kinds: dict[str, AbbreviationKind] = {}
    tables: dict[AbbreviationKind, dict[str, str]] = {"ambiguous": _AMBIGUOUS, "prefix": _PREFIXES}
    for kind, table in tables.items():
        for word in table.get(language, "").split():
            kinds[word] = kind
            kinds[word[0].upper() + word[1:]] = kind
    return kinds
