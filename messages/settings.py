"""The timeouts and limits that an application may configure."""

from functools import cached_property
from typing import Any

from msgspec import UNSET, Struct, StructMeta
from msgspec.structs import asdict

from cueline.messages.language import ENGLISH, Language

_NON_SCALAR_FIELDS = ("language", "openers", "keypad_end_keys")
_BOOLEAN_FIELDS = ("keys_interrupt", "private_keys")
_OPTIONAL_FIELDS = ("idle_prompt_ms", "idle_hang_up_ms")


class _UnsetDefaultsMeta(StructMeta):
    """Store `UNSET` in each omitted field, and return the declared default when its attribute is read.

    msgspec's `replace`, encoders and comparisons use the stored values, so they preserve which fields were
    set explicitly. A separate list of field names could not do that, because `replace` would not update it.
    """

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> Any:
        defaults = {
            field_name: value
            for field_name, value in namespace.items()
            if not field_name.startswith("_") and not hasattr(value, "__get__")
        }
        cls = super().__new__(mcs, name, bases, namespace | dict.fromkeys(defaults, UNSET), **options)
        for field_name, default in defaults.items():
            _install_default(cls, field_name, default)
        return cls


def _install_default(cls: type, field_name: str, default: object) -> None:
    slot = vars(cls)[field_name]

    def get_value(instance: object) -> object:
        value = slot.__get__(instance)
        return default if value is UNSET else value

    attribute = cached_property(get_value)
    attribute.__set_name__(cls, field_name)
    setattr(cls, field_name, attribute)


class Settings(Struct, frozen=True, kw_only=True, dict=True, metaclass=_UnsetDefaultsMeta):
    """The timeouts, limits and language of an agent. Pass it as `Agent(settings=Settings(...))`.

    An agent that takes over a session inherits only the fields that it omits. A field that is given
    explicitly applies even if it equals the default. The guarantees are stated for the defaults.

    Raises:
        TypeError: `language`, `openers`, `keypad_end_keys` or a boolean field has the wrong type.
        ValueError: A numeric field is not an integer or is negative, or `attempts` is less than 1.
    """

    language: Language = ENGLISH
    """The word lists for interpreting the caller, and the built-in phrases that the agent speaks."""
    openers: tuple[str, ...] = ()
    """Short phrases such as "Right.", played in rotation when a turn ends before its reply is ready."""

    finished_wait_ms: int = 300
    """The silence that ends a turn whose transcript looks complete."""
    neutral_wait_ms: int = 500
    """The silence that ends a turn whose transcript looks neither complete nor incomplete."""
    trailing_wait_ms: int = 2000
    """The silence that ends a turn whose transcript looks incomplete, such as one that ends in "and"."""
    resume_wait_ms: int = 450
    """The delay from the end of a noise or a backchannel until paused playout resumes."""
    final_wait_ms: int = 2000
    """How long a reply waits for the STT's final transcript."""
    write_wait_ms: int = 700
    """The minimum delay from the caller's last word until a tool with side effects may start."""
    transcript_timeout_ms: int = 6000
    """How long a tool call with side effects waits for the final transcript before it is refused.

    An STT stream that returns nothing for speech is also reopened after this time.
    """

    max_drafts: int = 6
    """The maximum number of speculative replies that are started before a turn has ended."""
    max_rounds: int = 5
    """The maximum number of consecutive rounds of tool calls, after which the LLM must answer in text.

    A round in which every tool call is refused does not count. A refusal in the last round adds one round.
    """

    tool_filler_ms: int = 700
    """How long a tool runs before its own filler, `@tool(filler=...)`, is played."""
    filler_ms: int = 3000
    """The silence after the end of a turn before `Language.filler` is played."""
    still_working_ms: int = 8000
    """The silence after any speech of a busy agent before `Language.still_working` is played."""

    prepare_ms: int = 2000
    """The timeout of the `prepare` hook, and how long an agent's first reply waits for `on_enter`."""
    first_token_ms: int = 4000
    """The timeout for the first output of an LLM request."""
    next_token_ms: int = 3000
    """The timeout for each later output of an LLM request."""
    audio_ms: int = 3000
    """The timeout for each audio chunk of a TTS request."""
    attempts: int = 3
    """The maximum number of attempts for one request. With more providers than this, each gets one."""

    keypad_wait_ms: int = 3000
    """The pause after a DTMF key that ends the entry."""
    keypad_end_keys: str = "#"
    """The keys that end a DTMF entry. Such a key is not part of the entry, unless it is pressed alone."""
    keys_interrupt: bool = True
    """Whether a DTMF key interrupts the agent. If false, keys wait until the agent has finished speaking."""
    private_keys: bool = False
    """If true, the LLM, the history, events, the journal and traces get only the number of DTMF keys.

    The application reads the last entry from `Session.keys`.
    """

    idle_prompt_ms: int | None = None
    """How long the caller may be idle before `Language.still_there` is played. None disables the prompt.

    The time counts only while the agent has nothing to say and no tool is running.
    """
    idle_hang_up_ms: int | None = None
    """How long the caller may be idle before the agent says `Language.goodbye` and hangs up.

    It counts from the idle prompt, if there is one. None disables the hang-up.
    """

    context_chars: int = 100_000
    """The maximum length of the history in one LLM request. Older messages are omitted from the request."""
    close_ms: int = 10_000
    """How long a closing session waits for running tools with side effects."""

    def __post_init__(self) -> None:
        if not isinstance(self.language, Language):
            raise TypeError(f"language must be a Language, such as cueline.ENGLISH, not {self.language!r}")
        if isinstance(self.openers, str):
            raise TypeError("openers must be a tuple of phrases, not one string")
        if not isinstance(self.keypad_end_keys, str):
            raise TypeError(f'keypad_end_keys must be a string such as "#", not {self.keypad_end_keys!r}')
        for name in self.__struct_fields__:
            if name not in _NON_SCALAR_FIELDS:
                _validate_scalar_field(name, getattr(self, name))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._get_explicit_fields().items())
        return f"Settings({arguments})"

    def inherit_from(self, base: Settings) -> Settings:
        """Return settings in which every field is set: from `self` if explicit there, else from `base`."""
        inherited_fields = {name: getattr(base, name) for name in base.__struct_fields__}
        return type(base)(**(inherited_fields | self._get_explicit_fields()))

    def _get_explicit_fields(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not UNSET}


def _validate_scalar_field(name: str, value: object) -> None:
    if name in _BOOLEAN_FIELDS:
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be true or false, not {value!r}")
        return
    if name in _OPTIONAL_FIELDS and value is None:
        return
    min_value = 1 if name == "attempts" else 0
    if not (isinstance(value, int) and value >= min_value):
        raise ValueError(f"{name} must be a whole number, {min_value} or more, not {value!r}")
