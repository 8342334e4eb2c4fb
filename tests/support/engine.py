"""The engine in the test's own process, on tiny seeded checkpoints."""

from collections import defaultdict

import torch
import transformers
from msgspec.structs import replace

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.generation.generator import Generator, ModelHistory
from quartet_server.engine.generation.sampler import TokenSampler
from quartet_server.engine.generation.scheduler import SchedulerConfig
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.kernels.reference import TorchBackend
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.registry import family_of
from quartet_server.models.weights import Weights
from quartet_server.wire.engine_events import Handoff
from quartet_server.wire.messages import Failure, Generation, Paused, Sampling, Tokens

GREEDY = Sampling(temperature=0)
# At the default initialisation, a tiny model gives the same tokens even with every position zeroed.
TINY = {
    "vocab_size": 211,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def torch_backend(page_size=256, step_tokens=100, device="cpu", dtype=torch.float32, **options):
    return TorchBackend(torch.device(device), dtype, dtype, page_size, step_tokens, **options)


def save_tiny(folder, config, auto=transformers.AutoModelForCausalLM, dtype=torch.float32):
    """Returns transformers' own model, in float32, as read back from the folder."""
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


def generation(prompt, max_tokens=6, sampling=GREEDY, **more):
    return Generation("model", "fingerprint", prompt, max_tokens, sampling, **more)


@torch.inference_mode()
def reference_logits(model, prompt, answer, **inputs):
    """What transformers makes of each place in the answer. Greedy gives this answer if each argmax does."""
    ids = torch.tensor([prompt + answer[:-1]])
    return model(input_ids=ids, use_cache=False, logits_to_keep=len(answer), **inputs).logits[0, -len(answer) :]


def load_decoder(folder, backend):
    checkpoint = Checkpoint(folder)
    with torch.inference_mode():
        return family_of(checkpoint).decoder.load(Weights(checkpoint, backend, TensorParallelGroup()))


class Engine:
    """A `Generator`, with all that it emits and the logits of each token."""

    def __init__(
        self,
        decoder,
        tokens=8192,
        kv_dtype=torch.float32,
        end_tokens=frozenset(),
        host_tokens=0,
        chooser=None,
        **policy,
    ):
        self.events = defaultdict(list)
        self.logits = defaultdict(list)
        self._rows, self._requests = {}, {}
        pages, host_pages = (-(-count // decoder.backend.page_size) for count in (tokens, host_tokens))
        model = ModelRunner(TensorParallelGroup(), "model", decoder, kv_dtype, pages, host_pages)
        policy = SchedulerConfig(**{"max_running": 64, "cached_pages": pages, **policy})
        chooser, self.passes = chooser or TokenSampler(decoder, end_tokens), 0
        forward, choose = model.forward, chooser.choose

        def counted(step):
            self.passes += 1
            return forward(step)

        def watched(sequences, outputs):
            self._rows.update(
                zip([it.id for it in sequences], outputs.to("cpu", torch.float32, copy=True), strict=True)
            )
            return choose(sequences, outputs)

        model.forward, chooser.choose = counted, watched
        self.generator = Generator(model, policy, chooser, self._emit, ModelHistory())

    def _emit(self, request_id, event):
        self.events[request_id].append(event)
        if isinstance(event, Tokens) and request_id in self._rows:
            self.logits[request_id].append(self._rows.pop(request_id))

    @torch.inference_mode()
    def start(self, request_id, request, handoff=Handoff.NONE, feed=(), skip=0):
        self._requests[request_id] = request
        self.generator.start(request_id, request, handoff, skip)
        self.generator.admit()
        self.feed(request_id, feed)

    @torch.inference_mode()
    def feed(self, request_id, items):
        for item in items:
            self.generator.feed(request_id, item)

    @torch.inference_mode()
    def step(self):
        self.generator.admit()
        return self.generator.step()

    def run(self, steps=1 << 30):
        """Until nothing is left. Like the gateway, it sends a paused generation again."""
        while (steps := steps - 1) >= 0 and self.step():
            for number in [number for number, events in self.events.items() if events[-1:] == [Paused()]]:
                self.events[number].append("sent again")
                self.start(number, replace(self._requests[number], generated=self.answer(number)))

    def answer(self, request_id):
        assert self.failure(request_id) is None
        return [token for event in self.events[request_id] if isinstance(event, Tokens) for token in event.ids]

    def failure(self, request_id):
        return next((event for event in self.events[request_id] if isinstance(event, Failure)), None)


def largest_error(decoder, model, lengths=(1, 2, 31, 32, 64, 257, 300), **options):
    """Against transformers, over prompts that share steps, cross pages and are cut into chunks."""
    engine = Engine(decoder, **options)
    prompts = [random_prompt(length) for length in lengths]
    for index, prompt in enumerate(prompts):
        engine.start(index, generation(prompt))
        engine.step()
    engine.run()
    return max(
        float((torch.stack(engine.logits[i]) - reference_logits(model, prompt, engine.answer(i))).abs().max())
        for i, prompt in enumerate(prompts)
    )
