"""The part of vLLM's interface that we use, with the traps that its source shows, over a transformers model."""

from types import SimpleNamespace

import torch
import transformers


class SamplingParams(SimpleNamespace):
    pass


class LLM:
    def __init__(self, model, logprobs_mode="raw_logprobs", **options):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model)
        self.logprobs_mode, self.cache_is_stale = logprobs_mode, False

    @torch.no_grad()
    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        given = dict(kwargs["weights_iterator"])
        assert given.keys() == dict(self.model.named_parameters()).keys()
        self.model.load_state_dict(given, strict=False)
        self.cache_is_stale = True

    def reset_prefix_cache(self):
        self.cache_is_stale = False
        return True

    def generate(self, prompts, settings, use_tqdm):
        assert not self.cache_is_stale
        pairs = zip(prompts, settings, strict=True)
        return [SimpleNamespace(outputs=[self._complete(p["prompt_token_ids"], s)]) for p, s in pairs]

    @torch.no_grad()
    def _complete(self, prompt, settings):
        draws, ids, logprobs = torch.Generator().manual_seed(settings.seed), [], []
        while len(ids) < settings.max_tokens and not set(ids) & set(settings.stop_token_ids):
            raw = self.model(torch.tensor([prompt + ids])).logits[0, -1]
            processed = raw / (settings.temperature or 1e-4)
            ids.append(int(torch.multinomial(processed.softmax(-1), 1, generator=draws)))
            reported = processed if self.logprobs_mode == "processed_logprobs" else raw
            logprobs.append({ids[-1]: SimpleNamespace(logprob=float(reported.log_softmax(-1)[ids[-1]]))})
        reason = "stop" if ids[-1] in settings.stop_token_ids else "length"
        return SimpleNamespace(token_ids=tuple(ids), logprobs=logprobs, finish_reason=reason)
