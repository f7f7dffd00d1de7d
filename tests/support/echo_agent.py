"""An agent file with fake providers. The agent passes typed text to a tool, and speaks the tool's result."""

import asyncio

from cueline import Agent, tool
from cueline.providers.energy import EnergyVAD
from cueline.simulator.fakes import FakeLLM, FakeSTT, FakeTTS, build_tool_call


class SilentSTT:
    """Opens a separate stream for each session, so that sessions on different event loops can share it."""

    def open(self):
        return FakeSTT()


class EchoToolLLM(FakeLLM):
    def get_response(self, request):
        last_message = request.messages[-1]
        if last_message.role == "user":
            return build_tool_call("echo_text", text=last_message.content)
        return last_message.content


stt = SilentSTT()
llm = EchoToolLLM(latency_ms=0, record_requests=False)
tts = FakeTTS(character_duration_ms=10, record_texts=False)
vad = EnergyVAD()
PROVIDERS = {"stt": stt, "llm": llm, "tts": tts, "vad": vad}


@tool(repeatable=True)
async def echo_text(text: str) -> str:
    await asyncio.sleep(1 if text == "slow" else 0)
    print("echoed", ascii(text), flush=True)
    return text


async def agent(call):
    return Agent(greeting=f"Hello {call.parameters.get('From', 'there')}.", tools=[echo_text])
