"""Trains a model on a verifiers task, with its rewards. It needs: pip install 'offbeat[serve]' 'verifiers>=0.4'"""

from pathlib import Path

import verifiers.v1 as vf
from openai import AsyncOpenAI

import offbeat

__all__ = ["Chat"]  # this is how verifiers finds a module's harness


class SumData(vf.TaskData):
    answer: str


class Sum(vf.Task[SumData]):
    @vf.reward
    async def correct(self, trace) -> float:
        return float(self.data.answer in trace.last_reply)


class Chat(vf.Harness[vf.HarnessConfig]):
    """This asks once, from this process. The built-in harnesses work through programs that they install with uv."""

    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            await client.chat.completions.create(
                model=ctx.model, messages=[{"role": "user", "content": data.prompt}]
            )
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


async def solve(row, base_url, api_key):
    # By default, verifiers would run the task in Prime Intellect's cloud, and send a key from the environment.
    client = {"type": "eval", "base_url": base_url, "api_key_var": "UNSET", "headers": {"X-Api-Key": api_key}}
    here = {"harness": {"id": Path(__file__).stem}, "runtime": {"type": "subprocess"}}
    async with vf.Agent(vf.AgentConfig(model="policy", client=client, **here)) as agent:
        trace = await agent.run(Sum(SumData(prompt=row["question"], answer=str(row["answer"]))))
    if trace.has_error:
        raise RuntimeError(trace.last_error)
    return trace.reward


if __name__ == "__main__":
    rows = [{"question": f"What is {a} + {b}?", "answer": a + b} for a in range(10, 30) for b in range(10)]
    offbeat.train(model="Qwen/Qwen2.5-0.5B-Instruct", data={"train": rows}, agent=solve, steps=20)
