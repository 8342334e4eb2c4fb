"""What a scorer's texts are put into: the prompt and the form that a request picks, and the model's chat template."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import takewhile

from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.gateway.text.template import ChatTemplate
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import InputForm, ScoringCard

# What Cohere's and NVIDIA's clients call the two types of input that sentence-transformers knows.
_INPUT_TYPE_BY_ALIAS = {"search_query": "query", "search_document": "document", "passage": "document"}
_MOST_NAMES_LISTED = 20


@dataclass(frozen=True)
class PromptChoice:
    """What a request says about its prompt. Each field is None if the request leaves it out."""

    input_type: str | None = None
    name: str | None = None
    text: str | None = None


class Prompting:
    """A request's choice, for one version of a model. Raises a 400 if the model does not have what it names."""

    def __init__(self, model: ServedModel, choice: PromptChoice, param: str) -> None:
        self._model = model
        self._param = param
        card = model.card.scoring or ScoringCard()
        forms = card.forms or {"": InputForm(model.card.context)}
        asked = choice.input_type or ""
        input_type = asked if asked in forms else _INPUT_TYPE_BY_ALIAS.get(asked, asked)
        if input_type not in forms:
            raise self._lacks("input_type", [name for name in forms if name])
        self.form = forms[input_type]
        if choice.name is not None and choice.name not in card.prompts:
            raise self._lacks("prompt_name", list(card.prompts))
        names = [name for name in (choice.name, asked, input_type) if name in card.prompts]
        # The model's own prompts may hold its special tokens. A caller's never does.
        own_prompt = card.prompts[names[0]] if names else card.prefix
        self.prompt = own_prompt if choice.text is None else model.tokenizer.quote(choice.text)

    def show(self, texts: Sequence[str]) -> str:
        """Returns one text or a pair, already quoted, as the chat template shows it."""
        template = self.form.template
        assert template is not None
        turns = [("system", self.prompt)] if self.prompt else []
        turns += zip(("user",) if len(texts) == 1 else ("query", "document"), texts, strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if template.takes_parts else text}
            for role, text in turns
        ]
        return self._template.render(messages, param=self._param)

    def ending(self, text_count: int) -> list[int]:
        """Returns the tokens that the template writes after any texts. Raises a 400 if it does not show them all."""
        encode = self._model.tokenizer.encode
        short, long = (encode(self.show([filler] * text_count)) for filler in ("0", "1 2 3 4"))
        if short == long:
            message = f'The chat template of model "{self._model.name}" cannot show these texts.'
            raise ServingError(400, message, param=self._param)
        alike = takewhile(lambda tokens: tokens[0] == tokens[1], zip(reversed(short), reversed(long), strict=False))
        return [token for token, _ in alike][::-1]

    @cached_property
    def _template(self) -> ChatTemplate:
        assert self.form.template is not None
        return _compiled(self.form.template.source, json.dumps(self.form.template.variables))

    def _lacks(self, param: str, names: list[str]) -> ServingError:
        listed = ", ".join(names[:_MOST_NAMES_LISTED])
        problem = f"needs one of these: {listed}" if names else "takes none"
        return ServingError(400, f'`{param}`: model "{self._model.name}" {problem}.', code="invalid_value", param=param)


@lru_cache(32)
def _compiled(source: str, variables_json: str) -> ChatTemplate:
    variables = json.loads(variables_json)
    # A chat always ends with the start of an answer. A scorer's input does so only if its files ask for that.
    setting = f"{{% set add_generation_prompt = {bool(variables.get('add_generation_prompt'))} %}}"
    return ChatTemplate(f"{setting}\n{source}", variables)
