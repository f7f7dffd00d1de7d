"""Resume keys, with which a browser can resume its own session and no other.

The server generates a secret key and sends it to the browser. The call ID is a hash of the key, so the ID
grants no access and is safe to use in logs and file names.
"""

import hashlib
import secrets

from cueline.journal import Journal

BROWSER_CALL_ID_PREFIX = "browser-"
_CALL_ID_HEX_DIGITS = 32
_RESUME_KEY_BYTES = 32


def derive_call_id(resume_key: str) -> str:
    """Return the call ID that `resume_key` gives access to."""
    digest = hashlib.sha256(resume_key.encode()).hexdigest()
    return BROWSER_CALL_ID_PREFIX + digest[:_CALL_ID_HEX_DIGITS]


async def resolve_resume_key(client_key: str, journal: Journal) -> str:
    """Return `client_key` if `journal` has its session, or else a new key.

    An unknown key is replaced, since two clients that chose the same one would otherwise share a session.
    """
    if client_key and await journal.read(derive_call_id(client_key), 0):
        return client_key
    return secrets.token_urlsafe(_RESUME_KEY_BYTES)
