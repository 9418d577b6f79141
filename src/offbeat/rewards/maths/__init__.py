"""The `math` reward.

    response -> extraction, prose -> notation, words, lists -> comparison -> numbers, regions, symbolic

`grader` settles plain numbers at once. Everything else goes through `pool` to a `worker` process, the only
place where sympy is imported and where a time limit can be enforced.
"""
