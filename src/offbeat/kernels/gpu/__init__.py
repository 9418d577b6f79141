"""Triton compiles these GPU kernels on first use. Each has a plain twin in torch.

Products take fp32 or bf16 and add up in fp32, and all other arithmetic is in fp32. No kernel adds atomically, so
each gives the same bits every time. Importing any module here raises where Triton is not installed.
"""
