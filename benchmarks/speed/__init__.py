"""Times offbeat beside TRL, llama.cpp and the matrix products alone. See docs/performance.md."""
