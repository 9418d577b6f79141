"""A model's path follows from the layers that it has, and fused layers compute what its own do."""

import pytest
import tiny
import torch
import transformers
from runs_support import relative_error

from offbeat.inference import generate
from offbeat.inference.fused import FusedDecoder
from offbeat.models.architectures import gated_mlp, is_dense_llama_like, unsupported_feature
from offbeat.models.self_check import fixed_experts
from offbeat.samples import Request, TrainSample

SCALES = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.2}
SCALES |= {"logits_scaling": 2.0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8}
# As granite-4.0-350m is published. The MLP is wide enough for the learner to fuse it.
GRANITE_4 = SCALES | MAMBA | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
GRANITE_4 |= {"num_local_experts": 0, "shared_intermediate_size": 2048}
FUSED = {
    "granite 3": ("granite", SCALES),
    "granite 3 with experts": ("granitemoe", SCALES | EXPERTS),
    "granite with shared experts": ("granitemoeshared", SCALES | EXPERTS | {"shared_intermediate_size": 16}),
    "granite 4": ("granitemoehybrid", GRANITE_4),
    "granite 4 with no positions": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "nope"}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [2.0] * 4, "long_factor": [8.0] * 4}
PROMPT = [3 + 7 * i % 40 for i in range(34)]
CONTEXT = len(PROMPT) + 6


def assert_tuned_and_right(kind, changes, dtype="float32", tolerance=1e-4):
    """Sample and learn on the tuned path, and compare both with transformers' own pass. Give the engine."""
    engine = tiny.engine(tiny.model(kind, **changes), dtype=dtype)
    learner, plain = (
        tiny.learner(kind, changes, dtype=dtype, speed={"path": path}) for path in ("auto", "plain")
    )
    assert engine.tuned and learner.policy.tuned
    with fixed_experts(engine.model, learner.policy.model, plain.policy.model):
        engine.sleep()
        [group] = generate(engine, [Request(PROMPT, [0, 1], CONTEXT - len(PROMPT), 1.0)])
        learner.accumulate([TrainSample(PROMPT, one.token_ids, weight=1.0, loss="nll") for one in group])
        plain.policy.zero_gradients()
        for one in group:
            with plain.policy.model.autocast():
                expected = tiny.reference_logprobs(plain.policy.model.module, PROMPT, one.token_ids).float()
            (-expected.sum()).backward()
            assert (expected - torch.tensor(one.logprobs)).abs().mean() < tolerance
    sides = ({name: p.grad for name, p in one.policy.parameters.items()} for one in (learner, plain))
    assert relative_error(*sides) < tolerance
    return engine


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.06)])
@pytest.mark.parametrize("name", FUSED)
def test_whole_layers_are_fused(name, dtype, tolerance):
    engine = assert_tuned_and_right(*FUSED[name], dtype, tolerance)
    assert isinstance(decoder := engine.runner._decoder, FusedDecoder)
    dense = "experts" not in name
    assert all(not layer.unfused for layer in decoder.layers) == dense
    assert is_dense_llama_like(engine.model.architecture) == dense


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", DYNAMIC | {"max_position_embeddings": CONTEXT}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": CONTEXT}),
        ("llama", {"index_topk": 4, "lru_width": 8, "attention_chunk_size": 4}),
        ("bamba", MAMBA | {"attn_layer_indices": [0, 1]}),
        ("jamba", {"attn_layer_period": 1, "attn_layer_offset": 0, "num_experts": 1}),
    ],
)
def test_a_setting_that_is_never_used_does_not_cost_the_tuned_path(kind, changes):
    assert_tuned_and_right(kind, changes)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"] * 16}, "linear_attention"),
        ("falcon_h1", {}, "hybrid"),
        ("recurrent_gemma", {}, "linear_attention"),
        ("llama4_text", {}, "chunked_attention"),
        ("doge", {}, "keep_window_size"),
    ],
)
def test_layers_that_the_tuned_path_lacks_are_named(kind, changes, cause):
    architecture = transformers.AutoConfig.for_model(kind, **changes)
    with torch.device("meta"):
        assert cause in unsupported_feature(transformers.AutoModel.from_config(architecture), architecture)


@pytest.mark.parametrize("changes", [DYNAMIC, {"mamba_d_state": 8}])
def test_in_a_strangers_code_the_setting_alone_counts(changes):
    decoder = tiny.model(**changes).model
    assert unsupported_feature(decoder, decoder.config) is None
    decoder.__class__ = type("Stranger", (type(decoder),), {})
    assert unsupported_feature(decoder, decoder.config)


def test_an_mlp_that_gates_with_its_second_half_is_left_alone():
    mlp = tiny.model("granitemoehybrid", **GRANITE_4).model.layers[0].shared_mlp
    assert gated_mlp(mlp) == (("input_linear",), "output_linear")

    class Swapped(type(mlp)):
        def forward(self, states):
            up, gate = self.input_linear(states).chunk(2, -1)
            return self.output_linear(self.activation(gate) * up)

    mlp.__class__ = Swapped
    assert gated_mlp(mlp) is None


def test_an_indexer_counts_where_no_layer_type_names_it():
    decoder = tiny.model(index_topk=4).model
    decoder.layers[0].self_attn.indexer = type("LightningIndexer", (torch.nn.Module,), {})()
    assert "index_topk" in unsupported_feature(decoder, decoder.config)
