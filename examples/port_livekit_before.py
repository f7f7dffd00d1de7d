"""A restaurant's reservation agent on LiveKit Agents. Run it with: python port_livekit_before.py start"""

from livekit.agents import (
    Agent,
    AgentServer,
    AgentSession,
    AudioConfig,
    BackgroundAudioPlayer,
    BuiltinAudioClip,
    JobContext,
    cli,
    function_tool,
)
from livekit.plugins import cartesia, deepgram, openai

FREE_TIMES = ["6 pm", "8 pm"]
server = AgentServer()


@function_tool
async def free_tables() -> list[str]:
    """List tonight's free times."""
    return FREE_TIMES


@function_tool
async def reserve(name: str, time: str) -> str:
    """Reserve a table for tonight."""
    if time not in FREE_TIMES:
        return f"There is no table at {time}."
    FREE_TIMES.remove(time)
    return f"Reserved for {name} at {time}."


@server.rtc_session()
async def entrypoint(ctx: JobContext) -> None:
    """Start the session and the background audio for the job `ctx`."""
    session: AgentSession[None] = AgentSession(
        stt=deepgram.STT(), llm=openai.LLM(model="gpt-4.1-mini"), tts=cartesia.TTS()
    )
    agent = Agent(instructions="You take a restaurant's reservations.", tools=[free_tables, reserve])
    await session.start(agent, room=ctx.room)

    background_player = BackgroundAudioPlayer(ambient_sound=AudioConfig(BuiltinAudioClip.OFFICE_AMBIENCE))
    await background_player.start(room=ctx.room)
    ctx.add_shutdown_callback(background_player.aclose)

    session.say("Good evening, how can I help?")


if __name__ == "__main__":
    cli.run_app(server)
