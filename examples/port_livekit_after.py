"""port_livekit_before.py, ported to Cueline. Run it with: cueline livekit port_livekit_after.py"""

from livekit.agents import AudioConfig, BackgroundAudioPlayer, BuiltinAudioClip, JobContext, function_tool
from livekit.plugins import cartesia, deepgram, openai

from cueline import Agent, tool

FREE_TIMES = ["6 pm", "8 pm"]
stt = deepgram.STT()
llm = openai.LLM(model="gpt-4.1-mini")
tts = cartesia.TTS()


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


async def agent(ctx: JobContext) -> Agent:
    """Start the background audio, and create the agent for the job `ctx`."""
    background_player = BackgroundAudioPlayer(ambient_sound=AudioConfig(BuiltinAudioClip.OFFICE_AMBIENCE))
    await background_player.start(room=ctx.room)
    ctx.add_shutdown_callback(background_player.aclose)

    return Agent(
        instructions="You take a restaurant's reservations.",
        greeting="Good evening, how can I help?",
        tools=[tool(free_tables, read_only=True), reserve],
    )
