"""Transfers and ends a live phone call through Twilio's REST API."""

import functools
import socket
from dataclasses import dataclass, field

from loguru import logger

from cueline.adapters.transfer_target import normalize_transfer_target
from cueline.extras import require_extra
from cueline.runtime.tasks import run_in_thread
from cueline.tools.definition import ToolError

with require_extra("server"):
    from twilio.base.exceptions import TwilioRestException
    from twilio.twiml.voice_response import VoiceResponse

_REQUEST_TIMEOUT_SECONDS = 10
_CALL_NOT_IN_PROGRESS_CODE = 21220
_CLIENT_ERROR_STATUSES = range(400, 500)
_TIMEOUT_STATUSES = (408, 499)  # a gateway may send these after it has forwarded the request


@dataclass(frozen=True)
class CallControl:
    """The REST operations on the phone call `call_sid`."""

    account_sid: str
    call_sid: str
    auth_token: str = field(repr=False)
    api_url: str | None = None

    async def transfer_call(self, target: str) -> None:
        """Replace the phone call's TwiML with a `<Dial>` to `target`.

        Raises:
            ToolError: The transfer certainly failed. After any other exception, the result is unknown.
        """
        twiml = _build_dial_twiml(normalize_transfer_target(target))
        try:
            await run_in_thread(functools.partial(self._update_call, twiml=twiml))
        except TwilioRestException as error:
            if error.status not in _CLIENT_ERROR_STATUSES or error.status in _TIMEOUT_STATUSES:
                raise
            logger.warning("Twilio rejected the transfer of call {}: {}", self.call_sid, error.msg)
            if error.code == _CALL_NOT_IN_PROGRESS_CODE:
                raise ToolError("the call has ended") from error
            raise ToolError("the phone service refused the transfer") from error
        except OSError as error:
            if not _is_connect_failure(error):
                raise
            raise ToolError("the phone service could not be reached") from error

    async def complete_call(self) -> None:
        """End the phone call. It is not an error if it has already ended."""
        try:
            await run_in_thread(functools.partial(self._update_call, status="completed"))
        except TwilioRestException as error:
            if error.code != _CALL_NOT_IN_PROGRESS_CODE:
                raise

    def _update_call(self, **fields: str) -> None:
        # These modules are slow to import, and most sessions never need them.
        from twilio.http.http_client import TwilioHttpClient
        from twilio.rest import Client

        http_client = TwilioHttpClient(timeout=_REQUEST_TIMEOUT_SECONDS)
        client = Client(self.account_sid, self.auth_token, http_client=http_client)
        if self.api_url:
            client.api.base_url = self.api_url
            # The client reads these from the environment, and would use them to rewrite the host.
            client.edge = None
            client.region = None
        with http_client.session:
            client.calls(self.call_sid).update(**fields)


def _build_dial_twiml(target: str) -> str:
    twiml = VoiceResponse()
    if target.startswith("+"):
        twiml.dial().number(target)
    else:
        twiml.dial().sip(target)
    return str(twiml)


def _is_connect_failure(error: BaseException) -> bool:
    """Return whether the exception chain shows that no connection was made, so no request was sent."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ConnectionRefusedError | socket.gaierror):
            return True
        cause = cause.__cause__ or cause.__context__
    return False
