"""Counts, without a GPU, the kernels in a layer of a decoding step and the learner's bytes outside its products.

python -m benchmarks.gpu_counts

The real code runs on the tests' pretended GPU, where each of torch's operations counts as a kernel that reads its
inputs and writes its results. A compiled function counts as the kernels that inductor's scheduler makes of it for
Triton. The model is Qwen3-1.7B at an eighth of its width, with an eighth of the tokens in a pass and in a chunk of
logits, so each kind of traffic is an eighth too. Models of one and of two layers give the figures for 28.
"""

import collections
import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import compile_fx, config, debug, decomposition
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves, tree_map_only

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import pretend_gpu
import tiny

from offbeat.kernels import compiled
from offbeat.models import memory
from offbeat.samples import Request, TrainSample

SCALE, LAYERS, TOKENS = 8, 28, 1024
SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 16, "num_key_value_heads": 8}
SHAPE |= {"head_dim": 16, "vocab_size": 151_936 // SCALE, "tie_word_embeddings": True}
PRODUCTS = {"mm", "addmm", "addmm_", "bmm"}
GATHERS = {"embedding", "index_select", "index", "gather"}  # these read only as much as they write
NO_KERNEL = {"empty", "new_empty", "empty_like", "_unsafe_view", "lift_fresh"}
NO_READ = {"zeros_like", "new_zeros", "ones_like"}


class Tally:
    """Counts what runs on the pretended GPU, and notes each call of a compiled function for later."""

    def __init__(self):
        self.kernels, self.bytes, self.calls, self.paused = 0, 0, collections.Counter(), False

    def operation(self, function, arguments, result):
        name, (read, written) = function.overloadpacket.__name__, map(tensors, (arguments, result))
        aliases = not function._schema.is_mutable and {*map(storage, written)} <= {*map(storage, read)}
        if not (self.paused or aliases or name in NO_KERNEL) and any(map(pretend_gpu.on_gpu, written)):
            self.kernels += 1
            read = written if name in GATHERS else [] if name in NO_READ else read
            if name == "index_add_":  # it touches only the rows that it is given
                read, written = [arguments[3]] * 2, [arguments[3]]
            self.bytes += 0 if name in PRODUCTS else sum(map(size, read + written))

    def launch(self, *_, **__):
        self.kernels += 1

    @contextlib.contextmanager
    def pause(self):
        self.paused = True
        yield
        self.paused = False

    def stand_in(self, function):
        """Run a compiled function as it is written, forwards and backwards, without counting its operations."""

        def run(*arguments):
            forms = tree_map_only(torch.Tensor, Form.of, arguments)
            self.calls[function, repr(forms)] += 1
            FORMS[repr(forms)] = forms
            wanted = [one for one in tensors(arguments) if one.requires_grad and torch.is_grad_enabled()]
            if wanted:
                results = Uncounted.apply(self, function, arguments, *wanted)
                return results if len(results) > 1 else results[0]
            with self.pause():
                return function(*arguments)

        return run

    def totals(self):
        fused = [(count, *fused_cost(*call)) for call, count in self.calls.items()]
        return self.kernels + sum(n * k for n, k, _ in fused), self.bytes + sum(n * b for n, _, b in fused)


class Uncounted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tally, function, arguments, *wanted):
        own = tree_map_only(
            torch.Tensor, lambda one: one.detach().requires_grad_(one.requires_grad), arguments
        )
        with tally.pause(), torch.enable_grad():
            ctx.tally, ctx.results = tally, tensors(function(*own))
            ctx.wanted = [one for one in tensors(own) if one.requires_grad]
            return tuple(one.detach().contiguous() for one in ctx.results)

    @staticmethod
    def backward(ctx, *gradients):
        with ctx.tally.pause():
            return None, None, None, *torch.autograd.grad(ctx.results, ctx.wanted, gradients)


class Form(collections.UserDict):
    @classmethod
    def of(cls, one):
        return cls(
            size=one.shape, dtype=one.dtype, requires_grad=one.requires_grad and torch.is_grad_enabled()
        )


FORMS, COSTS = {}, {}


def tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def storage(tensor):
    return id(tensor.untyped_storage())


def size(tensor):
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def fused_cost(function, key):
    """Give the kernels and the bytes of a compiled function, with its backward pass if it has one."""
    if (function, key) not in COSTS:
        nodes = []

        def schedule(graph, inputs):
            mode = torch._guards.detect_fake_mode(inputs)
            compile_fx.view_to_reshape(graph)
            compile_fx.fake_tensor_prop(graph, inputs)
            lowering = GraphLowering(graph, inputs, shape_env=mode.shape_env)
            with (
                V.set_fake_mode(mode),
                V.set_graph_handler(lowering),
                V.set_debug_handler(debug.DebugContext()),
            ):
                lowering.run(*inputs)
                lowering.init_wrapper_code()
                lowering._update_scheduler()
                kernels = [node for node in lowering.scheduler.nodes if "Nop" not in type(node).__name__]
                nodes.extend(node.get_read_write_buffers_sizes() for node in kernels)
            return torch._functorch.aot_autograd.make_boxed_func(graph)

        backend = aot_autograd(
            fw_compiler=schedule,
            decompositions=decomposition.select_decomp_table(),
            partition_fn=lambda *given, **options: min_cut_rematerialization_partition(
                *given, **options, compiler="inductor"
            ),
        )
        arguments = tree_map_only(Form, lambda form: torch.zeros(**form), FORMS[key])
        torch._dynamo.reset()
        with config.patch(compiled._OPTIONS | {"cpu_backend": "triton"}):
            results = tensors(
                torch.compile(function, backend=backend, dynamic=False, fullgraph=True)(*arguments)
            )
            if results[0].requires_grad:
                torch.autograd.backward(results, list(map(torch.ones_like, results)))
        COSTS[function, key] = len(nodes), sum(nodes)
    return COSTS[function, key]


def count(prepare, layers, settings):
    """Count the work that `prepare` returns. Attention's kernels are launched and not run, so nothing is checked."""
    from triton.runtime.interpreter import GridExecutor

    tally, own = Tally(), pretend_gpu._Operations.__torch_dispatch__
    built = tiny.model("qwen3", **SHAPE, num_hidden_layers=layers)

    def watched(mode, function, kinds, arguments=(), options=None):
        if function is torch.ops.aten.mm.default:  # a CPU may take minutes over these in bf16
            result = pretend_gpu._marked(
                arguments[0].new_zeros(len(arguments[0]), arguments[1].shape[1]), "cuda"
            )
        else:
            result = own(mode, function, kinds, arguments, options)
        tally.operation(function, arguments, result)
        return result

    with (
        pretend_gpu.pretend_gpu(),
        mock.patch.object(pretend_gpu._Operations, "__torch_dispatch__", watched),
        mock.patch.object(GridExecutor, "__call__", lambda *_, **__: tally.launch()),
        mock.patch.object(compiled, "_compile", tally.stand_in),
        mock.patch("offbeat.inference.loading.decoding_fault", lambda *_: None),
        mock.patch("offbeat.learner.learner.try_tuned_path", lambda policy: policy.tune() and None),
        mock.patch.dict(memory.LOGITS_PER_CHUNK, cuda=memory.LOGITS_PER_CHUNK["cuda"] // SCALE**2),
    ):
        work = prepare(built, {"device": "cuda", "dtype": "bfloat16", "speed.cuda_graphs": False} | settings)
        tally.__init__()
        work()
    return tally.totals()


def decoding(built, settings):
    engine = tiny.engine(built, **settings)
    engine.add(0, Request([4, 5], [0], 9, 1.0))
    engine.add(1, Request([6, 7], [0], 9, 1.0))
    scheduler = engine.scheduler

    @torch.inference_mode()
    def step():
        planned, rows = scheduler.schedule()
        engine.runner.forward(planned, scheduler.blocks.size, scheduler.most_blocks)
        scheduler.table.length[rows] += 1

    step()
    return step


def learning(built, settings):
    learner = tiny.learner_of(built, **settings, **{"optim.micro_batch_tokens": TOKENS, "log.kl_share": 0})
    learner.policy.zero_gradients()
    samples = [TrainSample([i], [i] * (TOKENS // 8), [-1.0] * (TOKENS // 8), 1.0, 1.0) for i in range(8)]
    return lambda: learner.forward_backward(samples, learner.objective.loss)


def main():
    print(
        "| | Kernels in a layer of a decoding step | The learner's MB a token, outside products |\n|---|---|---|"
    )
    for lora in (None, {}):
        for fused in (True, False):
            settings = {"lora": lora, "speed.compile": fused}
            (one, _), (two, _) = (count(decoding, layers, settings) for layers in (1, 2))
            (_, first), (_, second) = (count(learning, layers, settings) for layers in (1, 2))
            megabytes = (first + (LAYERS - 1) * (second - first)) * SCALE / TOKENS / 1e6
            name = ("All weights" if lora is None else "LoRA") + ("" if fused else ", `speed.compile=false`")
            print(f"| {name} | {two - one} | {megabytes:.1f} |", flush=True)


if __name__ == "__main__":
    main()
