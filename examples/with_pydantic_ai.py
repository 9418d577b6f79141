"""Trains the model inside a pydantic-ai agent. It needs: pip install 'offbeat[serve]' 'pydantic-ai-slim[openai]'"""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import offbeat

Agent.instrument_all(False)  # no tracing
agent = Agent(instructions="Use the tool, and then give the number alone.")


@agent.tool_plain
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def solve(row, base_url, api_key):
    model = OpenAIChatModel("policy", provider=OpenAIProvider(base_url=base_url, api_key=api_key))
    return (await agent.run(row["question"], model=model)).output


if __name__ == "__main__":
    rows = [{"question": f"What is {a} + {b}?", "answer": a + b} for a in range(10, 30) for b in range(10)]
    offbeat.train(model="Qwen/Qwen2.5-0.5B-Instruct", data={"train": rows}, agent=solve, steps=20)
