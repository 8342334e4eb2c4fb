"""The engine in the test's own process, on tiny seeded checkpoints."""

import math
from collections import defaultdict
from functools import partial

import torch
import transformers
from msgspec.structs import replace

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.generation.generator import Generator, ModelHistory
from quartet_server.engine.generation.sampler import TokenSampler
from quartet_server.engine.generation.scheduler import SchedulerConfig
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.kernels.reference import TorchBackend
from quartet_server.models.opening import open_checkpoint
from quartet_server.models.registry import family_of
from quartet_server.models.weights import Weights
from quartet_server.wire.engine_events import Handoff
from quartet_server.wire.messages import Failure, Generation, Paused, Sampling, Tokens

GREEDY = Sampling(temperature=0)
TINY = {
    "vocab_size": 211,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    # At the default initialisation, a tiny model gives the same tokens even with every position zeroed.
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def torch_backend(page_size=256, step_tokens=100, device="cpu", dtype=torch.float32, **options):
    return TorchBackend(torch.device(device), dtype, dtype, page_size, step_tokens, **options)


def save_tiny(folder, config, auto=transformers.AutoModelForCausalLM, dtype=torch.float32):
    """Saves a model with seeded weights. Returns transformers' own model, in float32, as read back from the folder."""
    torch.manual_seed(0)
    model = auto.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start at one and biases at zero, which would hide their absence
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def tiny_config(model_type, **changes):
    return transformers.AutoConfig.for_model(model_type, **{**TINY, **changes})


def random_prompt(length, seed=0):
    return torch.randint(3, 200, (length,), generator=torch.Generator().manual_seed(seed + length)).tolist()


def generation(prompt, max_tokens=6, sampling=GREEDY, **fields):
    return Generation("model", "fingerprint", prompt, max_tokens, sampling, **fields)


@torch.inference_mode()
def reference_logits(model, prompt, answer, **inputs):
    """Returns transformers' logits for each token of an answer. It is greedy if it is each row's argmax."""
    ids = torch.tensor([prompt + answer[:-1]])
    return model(input_ids=ids, use_cache=False, logits_to_keep=len(answer), **inputs).logits[0, -len(answer) :]


def reference_answer(model, prompt, length=6):
    """Returns transformers' greedy answer, which no end token stops."""
    return model.generate(torch.tensor([prompt]), max_new_tokens=length, eos_token_id=None)[0, len(prompt) :].tolist()


def load_decoder(folder, backend, tp_group=None):
    checkpoint = open_checkpoint(folder)
    with torch.inference_mode():
        return family_of(checkpoint).decoder.load(Weights(checkpoint, backend, tp_group or TensorParallelGroup()))


class Engine:
    """A `Generator` that a test steps by hand. It records every event, and the logits behind each token."""

    def __init__(
        self,
        decoder,
        tokens=8192,
        kv_dtype=torch.float32,
        end_tokens=frozenset(),
        host_tokens=0,
        sampler=None,
        runner_of=None,
        endpoint=None,
        **scheduler_options,
    ):
        self.events = defaultdict(list)
        self.logits = defaultdict(list)
        self.passes = 0
        self.overlapped_passes = 0
        self._requests = {}
        self._claimants = {}
        self._unemitted_logits = {}
        pages = math.ceil(tokens / decoder.backend.page_size)
        host_pages = math.ceil(host_tokens / decoder.backend.page_size)
        runner_of = runner_of or partial(ModelRunner, TensorParallelGroup(), "model", decoder, endpoint=endpoint)
        model = runner_of(kv_dtype, pages, host_pages)
        self.runners = [model]
        """The model runner of each rank."""
        sampler = sampler or TokenSampler(decoder, end_tokens)
        self._count_passes(model)
        self._record_logits(sampler)
        config = SchedulerConfig(**{"max_running": 64, "cached_pages": pages, **scheduler_options})
        self.generator = Generator(model, config, sampler, self._emit, ModelHistory())

    def _count_passes(self, model):
        forward = model.forward
        forward_sampled = model.forward_sampled

        def counting_forward(step):
            self.passes += 1
            return forward(step)

        def counting_forward_sampled(step, ids):
            self.passes += 1
            self.overlapped_passes += 1
            return forward_sampled(step, ids=ids)

        model.forward = counting_forward
        model.forward_sampled = counting_forward_sampled

    def _record_logits(self, sampler):
        sample = sampler.sample

        def recording_sample(sequences, outputs):
            for sequence, row in zip(sequences, outputs.to("cpu", torch.float32, copy=True), strict=True):
                self._unemitted_logits[sequence.id] = row
            return sample(sequences, outputs)

        sampler.sample = recording_sample

    def _emit(self, request_id, event):
        self.events[request_id].append(event)
        if isinstance(event, Tokens) and request_id in self._unemitted_logits:
            self.logits[request_id].append(self._unemitted_logits.pop(request_id))

    @torch.inference_mode()
    def start(self, request_id, request, handoff=Handoff.NONE, feed=(), skip=0, claimant="", takes_offer=False):
        self._requests[request_id] = request
        self._claimants[request_id] = claimant
        self.generator.start(request_id, request, handoff, skip, claimant, takes_offer)
        self.generator.admit()
        self.feed(request_id, feed)

    @torch.inference_mode()
    def feed(self, request_id, items):
        for item in items:
            self.generator.feed(request_id, item)

    @torch.inference_mode()
    def admit(self):
        self.generator.admit()

    @torch.inference_mode()
    def cancel(self, request_id):
        self.generator.cancel(request_id)

    @torch.inference_mode()
    def step(self):
        self.generator.admit()
        return self.generator.step()

    def run(self, steps=1 << 30):
        """Steps until nothing is left, or `steps` times. Like the gateway, it sends a paused generation again."""
        for _ in range(steps):
            if not self.step():
                return
            paused_ids = [request_id for request_id, events in self.events.items() if events[-1:] == [Paused()]]
            for request_id in paused_ids:
                self.events[request_id].append("sent again")
                resumed = replace(self._requests[request_id], generated=self.answer(request_id))
                self.start(request_id, resumed, claimant=self._claimants[request_id])

    def answer(self, request_id):
        assert self.failure(request_id) is None
        return [token for event in self.events[request_id] if isinstance(event, Tokens) for token in event.ids]

    def failure(self, request_id):
        return next((event for event in self.events[request_id] if isinstance(event, Failure)), None)


def largest_error(decoder, model, lengths=(1, 2, 31, 32, 64, 257, 300), **options):
    """Returns how far any logit is from transformers', over prompts that share steps, cross pages and are chunked."""
    engine = Engine(decoder, **options)
    prompts = [random_prompt(length) for length in lengths]
    for request_id, prompt in enumerate(prompts):
        engine.start(request_id, generation(prompt))
        engine.step()
    engine.run()
    errors = []
    for request_id, prompt in enumerate(prompts):
        expected = reference_logits(model, prompt, engine.answer(request_id))
        errors.append(float((torch.stack(engine.logits[request_id]) - expected).abs().max()))
    return max(errors)
