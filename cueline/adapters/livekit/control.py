"""Transfers and removes a room's participant through LiveKit's server API."""

import os
from contextlib import AbstractAsyncContextManager, nullcontext

from loguru import logger

from cueline.extras import require_extra
from cueline.tools.definition import ToolError

with require_extra("livekit"):
    import aiohttp
    from livekit import api

_CREDENTIAL_VARIABLES = ("LIVEKIT_URL", "LIVEKIT_API_KEY", "LIVEKIT_API_SECRET")
_RINGING_TIMEOUT_SECONDS = 25  # so that the response arrives within a tool's default timeout
_REJECTION_MESSAGE = "the phone service refused the transfer"
_FAILURE_MESSAGE_BY_REASON = {
    "STR_REJECTED": "the destination did not take the call",
    "STR_RINGING_TIMEOUT": "nobody answered",
}
# HTTP statuses that LiveKit returns before it dials.
_REQUEST_REJECTION_STATUSES = {400, 401, 403, 501}
_STATE_REJECTION_STATUSES = {404, 412}  # a retry also gets these if an earlier attempt transferred the caller
_MIN_SIP_FAILURE_CODE = 300
_INCONCLUSIVE_SIP_CODES = {408, 500, 502, 504}  # a timeout, or a failure of an intermediate server


class RoomControl:
    """Server API operations, with `client` or else with the `LIVEKIT_*` environment variables."""

    def __init__(self, client: api.LiveKitAPI | None) -> None:
        self._client = client

    async def transfer_participant(self, room_name: str, identity: str, target: str) -> None:
        """Transfer the SIP participant `identity` to `target`, an E.164 number or a SIP URI.

        Raises:
            ToolError: The transfer certainly failed. After any other exception, the result is unknown.
        """
        if configuration_error := self._get_configuration_error():
            logger.warning("Room {}: the caller was not transferred: {}", room_name, configuration_error)
            raise ToolError("transfers are not set up on this line")
        request = api.TransferSIPParticipantRequest(
            room_name=room_name,
            participant_identity=identity,
            transfer_to=f"tel:{target}" if target.startswith("+") else target,
            play_dialtone=True,
        )
        request.ringing_timeout.seconds = _RINGING_TIMEOUT_SECONDS
        may_retry = self._client is not None  # the application's client may have failover enabled
        try:
            async with self._open_client() as client:
                response = await client.sip.transfer_sip_participant(request)
        except api.TwirpError as error:
            failure_message = _get_rejection_message(error, may_have_retried=may_retry)
            if not failure_message:
                raise
            logger.warning("Room {}: the caller was not transferred: {}", room_name, error)
            raise ToolError(failure_message) from error
        except aiohttp.ClientConnectorError as error:
            if may_retry:  # an earlier attempt may have reached the server
                raise
            raise ToolError("the phone service could not be reached") from error
        _check_transfer_response(response)

    async def remove_participant(self, room_name: str, identity: str) -> None:
        """Disconnect `identity` from the room. It is not an error if the participant has already left.

        Raises:
            RuntimeError: There is no client, and a `LIVEKIT_*` environment variable is missing.
        """
        if configuration_error := self._get_configuration_error():
            raise RuntimeError(f"the caller is still in the room: {configuration_error}")
        request = api.RoomParticipantIdentity(room=room_name, identity=identity)
        try:
            async with self._open_client() as client:
                await client.room.remove_participant(request)
        except api.TwirpError as error:
            if error.code != "not_found":
                raise

    def _get_configuration_error(self) -> str | None:
        missing_variables = [name for name in _CREDENTIAL_VARIABLES if not os.environ.get(name)]
        if self._client or not missing_variables:
            return None
        return f"set {', '.join(missing_variables)}, or pass api="

    def _open_client(self) -> AbstractAsyncContextManager[api.LiveKitAPI]:
        if self._client:
            return nullcontext(self._client)
        # A worker exports its own credentials to the environment. Failover could send a transfer twice.
        return api.LiveKitAPI(
            url=os.environ["LIVEKIT_URL"],
            api_key=os.environ["LIVEKIT_API_KEY"],
            api_secret=os.environ["LIVEKIT_API_SECRET"],
            failover=False,
        )


def _check_transfer_response(response: api.TransferSIPParticipantResponse) -> None:
    """Raise `ToolError` if the transfer certainly failed, or `RuntimeError` if its result is unknown."""
    is_empty = response.ByteSize() == 0  # an older server reports success with an empty message
    if is_empty or response.status == api.SIPTransferStatus.STS_TRANSFER_SUCCESSFUL:
        return
    reason = api.SIPTransferReason.Name(response.reason)
    failure_message = _get_sip_failure_message(reason, response.sip_status.code)
    if failure_message and response.status == api.SIPTransferStatus.STS_TRANSFER_FAILED:
        raise ToolError(failure_message)
    raise RuntimeError(f"LiveKit did not confirm the transfer: {reason}")


def _get_rejection_message(error: api.TwirpError, *, may_have_retried: bool) -> str | None:
    """Return why the transfer certainly failed, or None if its result is unknown."""
    reason = error.metadata.get("sip_transfer_reason", "")
    sip_code_text = error.metadata.get("sip_status_code", "")
    sip_code = int(sip_code_text) if sip_code_text.isdecimal() else 0
    if reason:
        return _get_sip_failure_message(reason, sip_code)
    if sip_code >= _MIN_SIP_FAILURE_CODE:
        return _get_sip_failure_message("STR_REJECTED", sip_code)
    if sip_code:
        return None
    if error.status in _REQUEST_REJECTION_STATUSES:
        return _REJECTION_MESSAGE
    if error.status in _STATE_REJECTION_STATUSES and not may_have_retried:
        return _REJECTION_MESSAGE
    return None


def _get_sip_failure_message(reason: str, sip_code: int) -> str | None:
    """Return None if `reason` and `sip_code` (0 if absent) do not prove that the transfer failed."""
    if reason == "STR_REJECTED" and sip_code in _INCONCLUSIVE_SIP_CODES:
        return None
    return _FAILURE_MESSAGE_BY_REASON.get(reason)
