"""Times offbeat beside its last release, TRL, llama.cpp and the matrix products alone. See docs/performance.md."""
