"""Runs one client's loop of call, result and answer, and prints what happened as JSON.

The client has its default settings, and finds the server through its usual environment variables.
"""

import asyncio
import json
import os
import sys

MODEL = os.environ["MODEL"]
QUESTION = "What is the weather in Paris?"
cities = []


def get_weather(city: str) -> str:
    """Gets the current weather in a city."""
    cities.append(city)
    return "Sunny, 23 degrees."


async def openai_agents(stream):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Forecaster", model=MODEL, tools=[function_tool(get_weather)])
    if not stream:
        return (await Runner.run(agent, QUESTION)).final_output
    result = Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def pydantic_ai(stream, provider="openai"):
    from pydantic_ai import Agent

    async def drain(_, events):
        async for _ in events:
            pass

    agent = Agent(f"{provider}:{MODEL}", tools=[get_weather])
    return (await agent.run(QUESTION, event_stream_handler=drain if stream else None)).output


async def pydantic_ai_anthropic(stream):
    return await pydantic_ai(stream, "anthropic")


async def anthropic(stream):
    from anthropic import Anthropic, beta_tool

    messages = [{"role": "user", "content": QUESTION}]
    runner = Anthropic().beta.messages.tool_runner(
        model=MODEL, max_tokens=1024, messages=messages, tools=[beta_tool(get_weather)], stream=stream
    )
    return runner.until_done().content[-1].text


answer = asyncio.run(globals()[sys.argv[1]](stream=sys.argv[2] == "streamed"))
print(json.dumps({"cities": cities, "answer": answer}))
