"""This package plays episodes: one answer, a tool loop, a game or an outside agent."""
