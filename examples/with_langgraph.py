"""Trains the model inside a LangGraph graph. It needs: pip install 'offbeat[serve]' langgraph langchain-openai"""

import langsmith
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import offbeat

langsmith.configure(enabled=False)  # no tracing


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def ask(state, config):
    return {"messages": [await config["configurable"]["model"].bind_tools([add]).ainvoke(state["messages"])]}


builder = StateGraph(MessagesState).add_node(ask).add_node(ToolNode([add]))
graph = (
    builder.add_edge(START, "ask")
    .add_conditional_edges("ask", tools_condition)
    .add_edge("tools", "ask")
    .compile()
)


async def solve(row, base_url, api_key):
    model = ChatOpenAI(model="policy", base_url=base_url, api_key=api_key)
    state = await graph.ainvoke({"messages": [("user", row["question"])]}, {"configurable": {"model": model}})
    return state["messages"][-1].content


if __name__ == "__main__":
    rows = [{"question": f"What is {a} + {b}?", "answer": a + b} for a in range(10, 30) for b in range(10)]
    offbeat.train(model="Qwen/Qwen2.5-0.5B-Instruct", data={"train": rows}, agent=solve, steps=20)
