"""One participant's two WebRTC connections to the fake server. Packets are forwarded without decoding."""

import asyncio
import re
from contextlib import suppress

import aioice.ice
from aiortc import RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from aiortc.rtp import RtpPacket
from aiortc.sdp import SessionDescription

from cueline.simulator.fakes import wait_until

# With only loopback addresses, no ICE servers and no client candidates, the server contacts only its clients.
aioice.ice.get_host_addresses = lambda use_ipv4, use_ipv6: ["127.0.0.1"]
OPUS_PAYLOAD_TYPE = 96


def _create_description_without_candidates(sdp, sdp_type):
    return RTCSessionDescription(re.sub(r"a=(candidate:.*|end-of-candidates\r?)\n", "", sdp), sdp_type)


class Uplink:
    """The connection on which the participant publishes. The participant sends the SDP offers."""

    def __init__(self, on_packet, on_data):
        self.connection = RTCPeerConnection(RTCConfiguration(iceServers=[]))
        self.connection.on("datachannel", lambda channel: channel.on("message", on_data))
        self._on_packet = on_packet

    async def answer_offer(self, offer):
        """Return the SDP answer, and the client's IDs of the tracks that it now sends."""
        await self.connection.setRemoteDescription(_create_description_without_candidates(offer, "offer"))
        client_id_by_mid = {
            media.rtp.muxId: media.msid.split()[-1]
            for media in SessionDescription.parse(offer).media
            if media.kind == "audio" and media.msid and media.direction in ("sendonly", "sendrecv")
        }
        for transceiver in self.connection.getTransceivers():
            transceiver.receiver._handle_rtp_packet = self._create_packet_forwarder(
                client_id_by_mid.get(transceiver.mid)
            )
        await self.connection.setLocalDescription(await self.connection.createAnswer())
        return self.connection.localDescription.sdp, set(client_id_by_mid.values())

    def _create_packet_forwarder(self, client_id):
        async def forward_packet(packet, arrival_time_ms):
            await self._on_packet(client_id, packet)

        return forward_packet


class Downlink:
    """The connection on which the participant subscribes. The server sends the SDP offers."""

    def __init__(self, send_offer):
        self.connection = RTCPeerConnection(RTCConfiguration(iceServers=[]))
        self._data_channel = self.connection.createDataChannel("_reliable")
        self._data_channel.on("open", self._flush_data)
        self.connection.createDataChannel("_lossy")
        self._send_offer = send_offer
        self._senders = {}
        self._unsent_data = []
        self._negotiation_lock = asyncio.Lock()
        self._answer_queue = asyncio.Queue()

    async def negotiate(self, publisher_sid=None, track_sid=None):
        """Renegotiate, adding the track `track_sid` if given. Return False if it was already added."""
        async with self._negotiation_lock:
            if track_sid in self._senders:
                return False
            if track_sid:
                sender = self.connection.addTransceiver("audio", "sendonly").sender
                self._senders[track_sid] = sender
                sender._stream_id = f"{publisher_sid}|{track_sid}"
                sender._track_id = track_sid
            await self.connection.setLocalDescription(await self.connection.createOffer())
            await self._send_offer(self.connection.localDescription.sdp)
            await self.connection.setRemoteDescription(
                _create_description_without_candidates(await self._answer_queue.get(), "answer")
            )
            await wait_until(lambda: self.connection.connectionState not in ("new", "connecting"))
            return True

    def handle_answer(self, sdp):
        self._answer_queue.put_nowait(sdp)

    async def send_packet(self, track_sid, packet):
        if sender := self._senders.get(track_sid):
            forwarded_packet = RtpPacket(
                OPUS_PAYLOAD_TYPE, packet.marker, packet.sequence_number, packet.timestamp, sender._ssrc
            )
            forwarded_packet.payload = packet.payload
            with suppress(ConnectionError):
                await sender.transport._send_rtp(forwarded_packet.serialize())

    def send_data(self, data):
        self._unsent_data.append(data)
        self._flush_data()

    def _flush_data(self):
        while self._unsent_data and self._data_channel.readyState == "open":
            self._data_channel.send(self._unsent_data.pop(0))
