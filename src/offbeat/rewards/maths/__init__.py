"""This package is the `math` reward, which extracts a response's answer and compares it with the gold.

    response -> extraction, prose -> notation, words, lists -> comparison -> numbers, regions, symbolic

`reward` settles plain numbers at once. Everything else goes through `pool` to a `worker` process, the only
place where sympy is imported and where a time limit can be enforced.
"""
