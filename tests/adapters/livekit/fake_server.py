"""A fake LiveKit server with rooms, agent dispatch and three API methods.

When run as a module, it prints its port and serves until its stdin is closed.
"""

import asyncio
import os
import sys
import uuid
from collections import defaultdict

from aiohttp import web
from livekit import api
from livekit.protocol import agent, models, rtc, sip

from tests.adapters.livekit.fake_media import Downlink, Uplink

API_KEY = os.environ["LIVEKIT_API_KEY"]
API_SECRET = os.environ["LIVEKIT_API_SECRET"]
rooms = defaultdict(dict)
workers = []
background_tasks = set()


def start_task(coroutine):
    task = asyncio.create_task(coroutine)
    background_tasks.add(task)
    task.add_done_callback(background_tasks.discard)


def generate_id(prefix):
    return f"{prefix}_{uuid.uuid4().hex[:12]}"


def verify_token(request):
    token = request.headers.get("Authorization", "").removeprefix("Bearer ")
    try:
        return api.TokenVerifier(API_KEY, API_SECRET).verify(token or request.query["access_token"])
    except Exception:
        raise web.HTTPUnauthorized from None


class Participant:
    def __init__(self, socket, claims, auto_subscribe):
        self.socket = socket
        self.room = rooms[claims.video.room]
        self.auto_subscribe = auto_subscribe
        self.info = models.ParticipantInfo(
            sid=generate_id("PA"),
            identity=claims.identity,
            kind=(claims.kind or "standard").upper(),
            attributes=claims.attributes,
            state="ACTIVE",
            permission={"can_publish": True, "can_subscribe": True, "can_publish_data": True},
        )
        self.uplink = Uplink(self.forward_packet, self.forward_data)
        self.downlink = Downlink(lambda sdp: self.send(offer={"type": "offer", "sdp": sdp}))
        self.track_sids = {}
        self.published_client_ids = set()

    @property
    def other_participants(self):
        return [participant for participant in self.room.values() if participant is not self]

    async def send(self, **response):
        if not self.socket.closed:
            await self.socket.send_bytes(rtc.SignalResponse(**response).SerializeToString())

    async def broadcast_info(self):
        self.info.version += 1
        for participant in list(self.room.values()):
            await participant.send(update={"participants": [self.info]})

    async def join(self, name):
        if previous_participant := self.room.get(self.info.identity):
            await previous_participant.remove(models.DUPLICATE_IDENTITY)
        await self.send(
            join={
                "room": {"sid": f"RM_{name}", "name": name},
                "participant": self.info,
                "other_participants": [participant.info for participant in self.other_participants],
                "subscriber_primary": True,
                "ping_interval": 5,
                "ping_timeout": 20,
                "server_info": {"version": "1.9.0", "protocol": 15},
            }
        )
        self.room[self.info.identity] = self
        await self.broadcast_info()
        start_task(self.downlink.negotiate())
        if not self.auto_subscribe:
            return
        for publisher in self.other_participants:
            for client_id in publisher.published_client_ids:
                start_task(self.subscribe(publisher, publisher.track_sids[client_id]))

    async def remove(self, reason, *, sends_leave=True):
        if self.room.get(self.info.identity) is self:
            del self.room[self.info.identity]
            if sends_leave:
                await self.send(leave={"reason": reason, "action": "DISCONNECT"})
            self.info.state = models.ParticipantInfo.DISCONNECTED
            self.info.disconnect_reason = reason
            await self.broadcast_info()

    async def subscribe(self, publisher, track_sid):
        if await self.downlink.negotiate(publisher.info.sid, track_sid):
            await publisher.send(track_subscribed={"track_sid": track_sid})

    async def forward_packet(self, client_id, packet):
        for participant in self.other_participants:
            await participant.downlink.send_packet(self.track_sids.get(client_id), packet)

    def forward_data(self, data):
        packet = models.DataPacket.FromString(data)
        if self.info.kind != models.ParticipantInfo.AGENT or not packet.participant_identity:
            packet.participant_identity = self.info.identity
        for participant in self.other_participants:
            if (
                not packet.destination_identities
                or participant.info.identity in packet.destination_identities
            ):
                participant.downlink.send_data(packet.SerializeToString())

    async def on_offer(self, offer):
        sdp, published_client_ids = await self.uplink.answer_offer(offer.sdp)
        await self.send(answer={"type": "answer", "sdp": sdp, "id": offer.id})
        added_client_ids = published_client_ids - self.published_client_ids
        removed_client_ids = self.published_client_ids - published_client_ids
        self.published_client_ids = published_client_ids
        for client_id in removed_client_ids:
            self.info.tracks.remove(self.get_track(self.track_sids.pop(client_id)))
        await self.broadcast_info()
        for client_id in added_client_ids:
            for participant in self.other_participants:
                if participant.auto_subscribe:
                    start_task(participant.subscribe(self, self.track_sids[client_id]))

    async def on_answer(self, answer):
        self.downlink.handle_answer(answer.sdp)

    async def on_add_track(self, request):
        sid = generate_id("TR")
        self.track_sids[request.cid] = sid
        track = self.info.tracks.add(
            sid=sid, type=request.type, name=request.name, source=request.source, mime_type="audio/opus"
        )
        await self.send(track_published={"cid": request.cid, "track": track})

    async def on_mute(self, request):
        self.get_track(request.sid).muted = request.muted
        await self.broadcast_info()

    async def on_subscription(self, request):
        if not request.subscribe:
            return
        requested_sids = set(request.track_sids)
        for participant_tracks in request.participant_tracks:
            requested_sids.update(participant_tracks.track_sids)
        for publisher in self.other_participants:
            for sid in requested_sids & set(publisher.track_sids.values()):
                start_task(self.subscribe(publisher, sid))

    async def on_update_metadata(self, request):
        self.info.attributes.update(request.attributes)
        await self.broadcast_info()
        await self.send(request_response={"request_id": request.request_id, "reason": "OK"})

    async def on_ping_req(self, ping):
        await self.send(pong_resp={"last_ping_timestamp": ping.timestamp})

    async def on_leave(self, request):
        await self.remove(request.reason, sends_leave=False)

    def get_track(self, sid):
        return next(track for track in self.info.tracks if track.sid == sid)


class Worker:
    def __init__(self, socket, name):
        self.socket = socket
        self.name = name
        self.availability_by_job_id = defaultdict(asyncio.Future)

    async def send(self, **message):
        await self.socket.send_bytes(agent.ServerMessage(**message).SerializeToString())

    async def offer_job(self, room, metadata):
        job = agent.Job(
            id=generate_id("AJ"),
            room={"sid": f"RM_{room}", "name": room},
            agent_name=self.name,
            metadata=metadata,
        )
        await self.send(availability={"job": job})
        availability = await self.availability_by_job_id[job.id]
        if availability.available:
            token = (
                api.AccessToken(API_KEY, API_SECRET)
                .with_identity(availability.participant_identity)
                .with_kind("agent")
            )
            token.with_grants(api.VideoGrants(room_join=True, room=room, agent=True))
            await self.send(assignment={"job": job, "token": token.to_jwt()})
        return availability.available


async def dispatch_agent(room, dispatch):
    for worker in list(workers):
        if worker.name == dispatch.agent_name and await worker.offer_job(room, dispatch.metadata):
            return


async def handle_participant_socket(request):
    claims = verify_token(request)
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    participant = Participant(socket, claims, request.query.get("auto_subscribe") in ("1", "true"))
    is_first_participant = not participant.room
    await participant.join(claims.video.room)
    if is_first_participant and claims.room_config:
        for dispatch in claims.room_config.agents:
            start_task(dispatch_agent(claims.video.room, dispatch))
    try:
        async for message in socket:
            signal = rtc.SignalRequest.FromString(message.data)
            signal_type = signal.WhichOneof("message")
            if handler := getattr(participant, f"on_{signal_type}", None):
                await handler(getattr(signal, signal_type))
    finally:
        await participant.remove(models.SIGNAL_CLOSE, sends_leave=False)
        start_task(participant.uplink.connection.close())
        start_task(participant.downlink.connection.close())
    return socket


async def handle_worker_socket(request):
    verify_token(request)
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    registration = agent.WorkerMessage.FromString(await socket.receive_bytes()).register
    worker = Worker(socket, registration.agent_name)
    workers.append(worker)
    try:
        await worker.send(register={"worker_id": generate_id("AW"), "server_info": {"protocol": 15}})
        async for message in socket:
            worker_message = agent.WorkerMessage.FromString(message.data)
            if worker_message.HasField("availability"):
                worker.availability_by_job_id[worker_message.availability.job_id].set_result(
                    worker_message.availability
                )
    finally:
        workers.remove(worker)
    return socket


async def delete_room(request):
    verify_token(request)
    room_name = api.DeleteRoomRequest.FromString(await request.read()).room
    for participant in list(rooms[room_name].values()):
        await participant.remove(models.ROOM_DELETED)
    return web.Response(content_type="application/protobuf")


async def remove_participant(request):
    verify_token(request)
    removal_request = api.RoomParticipantIdentity.FromString(await request.read())
    if removal_request.identity not in rooms[removal_request.room]:
        return create_twirp_error(404, "not_found")
    await rooms[removal_request.room][removal_request.identity].remove(models.PARTICIPANT_REMOVED)
    return web.Response(content_type="application/protobuf")


def create_twirp_error(status, code, **meta):
    return web.json_response({"code": code, "msg": "as scripted", "meta": meta}, status=status)


def create_transfer_response(**fields):
    body = sip.TransferSIPParticipantResponse(**fields).SerializeToString()
    return web.Response(body=body, content_type="application/protobuf")


async def transfer_participant(request):
    """`transfer_to` selects the response. On success, the caller disconnects before the response is sent."""
    claims = verify_token(request)
    transfer_request = sip.TransferSIPParticipantRequest.FromString(await request.read())
    assert claims.sip.call
    caller = rooms[transfer_request.room_name][transfer_request.participant_identity]
    if transfer_request.transfer_to in ("tel:+14155550100", "sip:old-server@test", "sip:left@test"):
        await caller.remove(models.CLIENT_INITIATED)
        await asyncio.sleep(0.2)
    return {
        "tel:+14155550100": create_transfer_response(transfer_id="ST_1", status="STS_TRANSFER_SUCCESSFUL"),
        "sip:old-server@test": create_transfer_response(),
        "sip:left@test": create_twirp_error(404, "not_found"),
        "sip:busy@test": create_twirp_error(429, "resource_exhausted", sip_status_code="486"),
        "sip:away@test": create_twirp_error(
            408, "deadline_exceeded", sip_transfer_reason="STR_RINGING_TIMEOUT"
        ),
        "sip:declines@test": create_transfer_response(status="STS_TRANSFER_FAILED", reason="STR_REJECTED"),
        "sip:slow@test": create_twirp_error(408, "deadline_exceeded"),
        "sip:gateway@test": create_twirp_error(504, "deadline_exceeded", sip_status_code="504"),
        "sip:no-response@test": create_transfer_response(
            status="STS_TRANSFER_FAILED", reason="STR_REJECTED", sip_status={"code": 408}
        ),
        "sip:ringing@test": create_transfer_response(
            status="STS_TRANSFER_ONGOING", reason="STR_RINGING_TIMEOUT"
        ),
        "sip:transferring@test": create_twirp_error(412, "failed_precondition"),
        "sip:broken@test": create_twirp_error(500, "internal"),
        "sip:ongoing@test": create_transfer_response(transfer_id="ST_1", status="STS_TRANSFER_ONGOING"),
    }.get(transfer_request.transfer_to, create_twirp_error(400, "invalid_argument"))


async def main():
    app = web.Application()
    app.router.add_get("/rtc", handle_participant_socket)
    app.router.add_get("/agent", handle_worker_socket)
    app.router.add_post("/twirp/livekit.RoomService/DeleteRoom", delete_room)
    app.router.add_post("/twirp/livekit.RoomService/RemoveParticipant", remove_participant)
    app.router.add_post("/twirp/livekit.SIP/TransferSIPParticipant", transfer_participant)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main())
