"""The limits that the documentation specifies. Other bounds come from `Settings` or from a tolerance."""

REPLY_DEADLINE_MS = 5000
"""docs/guarantees.md, no dead air: from the end of a turn to the first audio."""
PROGRESS_INTERVAL_MS = 10_000
"""docs/guarantees.md, no dead air: the longest silence while a tool runs."""
REPORT_RETRY_COUNT = 5
"""docs/guarantees.md, told once: the retries of a report after providers have failed."""
MAX_REFUSED_STEPS = 2
"""docs/tools.md: after this many consecutive refused tool steps, the LLM must respond with text."""
MIN_SPEECH_MS = 100
"""docs/turns.md, Barge-in: shorter audio does not pause playback, and is not treated as possible speech."""
WORDLESS_HOLD_MS = 2000
"""docs/turns.md, Barge-in: how long audio with no transcript keeps the agent from speaking."""
MUTE_TIMEOUT_MS = 450
"""docs/turns.md: a transport that stops sending frames counts as silent after this long at most."""
ANSWER_TIMEOUT_MS = 20_000
"""docs/phone.md: how long a goodbye waits for the answer to a confirmation prompt."""
ON_ENTER_WAIT_MS = 10_000
"""docs/agents.md: how long a write waits for an `on_enter` hook before it fails."""
MAX_CRASH_COUNT = 3
"""docs/journal.md, Supervision: one more crash within `CRASH_WINDOW_MS` closes the session."""
CRASH_WINDOW_MS = 60_000
MIN_RESULT_LIMIT_CHARS = 1000
"""docs/tools.md, Unusual results: the lower bound of the limit on one result's size in a request."""
RESULT_LIMIT_DIVISOR = 4
"""docs/tools.md, Unusual results: that limit is a quarter of `context_chars`, if that is larger."""
EVENT_RESULT_LIMIT_CHARS = 8000
"""docs/tools.md, Unusual results: the maximum size of a result in an event."""
MIN_CARD_DIGITS = 13
"""docs/secrets.md, Card numbers: DTMF input with at least this many digits is always private."""
MIN_RESTATED_WORDS = 2
"""docs/turns.md, Repeated finals: a final that begins with this many earlier words may be cumulative."""
MAX_QUIET_ANSWER_WORDS = 2
"""docs/turns.md, Repeated finals: a late duplicate with this many words or fewer counts as new speech."""
MAX_FINAL_DELAY_MS = 1000
"""docs/guarantees.md: a final that comes later than this after its audio is late."""
