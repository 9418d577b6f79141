"""These episodes have several turns: with tools, with an environment, with a game, or driven by an agent."""
