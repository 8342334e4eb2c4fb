"""The form in which a model writes its answer: a thought, text, and tool calls. No family is known by name.

1. `learning` has the model's chat template write example turns, and finds the `phrases` around each part. The result
   is an `AnswerForm` (`description`), which is kept only as far as it reads the examples back. A checkpoint's
   `response_template` writes examples too (`declared`).
2. `thoughts` and `reading` take an answer apart by that form as it arrives. They are coroutines over a `cursor`, which
   waits whenever more text could change a match. So no result depends on where tokens end.
3. `call_grammar` turns the same form into the grammar for forced and strict calls.
"""
