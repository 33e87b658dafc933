"""Grammars for a reply: one that forces tool calls, and one that lets reasoning or a call come before an answer."""

import json
import re
from collections.abc import Mapping
from typing import Any

from meshserve.serving.constraints.schemas import with_json_options
from meshserve.serving.frontend.parsers.reply_format import ReplyFormat, Thinking
from meshserve.serving.protocol.structured_outputs import StructuredOutputsParams


def forced_calls(reply: ReplyFormat) -> StructuredOutputsParams:
    """The arguments of the one function that is named, or else a JSON list of calls. Any model can write these."""
    schemas = {name: _arguments_schema(parameters) for name, parameters in reply.functions.items()}
    if reply.names_function:
        return StructuredOutputsParams(json=next(iter(schemas.values())))
    # In Lark, where each schema stands alone and keeps its own references.
    rules = [
        'start: "[" call ' + '(", " call)* ' * reply.parallel_calls + '"]"',
        "call: " + " | ".join(f"call{number}" for number in range(len(schemas))),
    ]
    for number, (name, schema) in enumerate(schemas.items()):
        opening = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
        arguments = json.dumps(with_json_options(schema, one_line=True))
        rules += [f'call{number}: {opening} arguments{number} "}}"', f"arguments{number}: %json {arguments}"]
    return StructuredOutputsParams(grammar="\n".join(rules))


def around_answer(answer: str, reply: ReplyFormat, special_ids: Mapping[str, int], *, may_call: bool) -> str:
    """A grammar in which `answer`, another one, holds only once the reasoning has ended, and only if no call comes.

    `special_ids` has those of the reply's markers that llguidance matches as tokens, and never as text.
    """
    reasoning = reply.reasoning if reply.reasons_before_grammar and reply.thinking is not Thinking.ENDED else None
    tools = reply.tools if may_call else None
    if not (reasoning or tools):
        return answer

    def literal(text: str) -> list[str]:
        parts = re.split(f"({'|'.join(map(re.escape, special_ids)) or '(?!)'})", text)
        return [f"<[{special_ids[part]}]>" if part in special_ids else _quoted(part) for part in parts if part]

    endings = [" ".join([*literal(reasoning.answer_start if reasoning else ""), "@answer"])]
    rules = [r"TEXT: /(?s:.+)/", r"BREAK: /\n{1,2}/"]
    if tools:
        openers = {opener.replace("NAME", name) for opener in tools.openers for name in reply.functions}
        endings.append("opener rest*")
        rules.append("opener: " + " | ".join(" ".join(literal(opener)) for opener in sorted(openers)))
        rules.append("rest: " + " | ".join(["TEXT", *(f"<[{number}]>" for number in special_ids.values())]))
    if tools and tools.has_bare_calls:
        fields = {"name": {"enum": list(reply.functions)}, "parameters": {"type": "object"}}
        call = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        endings.append(f"%json {json.dumps(with_json_options(call))}")
    thought = ""
    if reasoning:
        first, *others = literal(reasoning.end)
        rules.append(f"thought: TEXT? {first}" if first.startswith("<") else f"thought[lazy]: /(?s:.*)/ {first}")
        gap = [] if reasoning.answer_start else ["BREAK?"]
        thought = " ".join(["thought", *others, *gap])
        if reply.thinking is Thinking.MAY_START:
            # GLM puts a line break before the tag.
            thought = " ".join(["(", *gap, *literal(reasoning.start), thought, ")?"])
    outer = "\n".join([f"start: {thought} ({' | '.join(endings)})", *rules])
    first_inner, *other_inner = json.loads(answer)["grammars"] if answer.startswith("{") else [{"lark_grammar": answer}]
    return json.dumps({"grammars": [{"lark_grammar": outer}, first_inner | {"name": "answer"}, *other_inner]})


def _arguments_schema(parameters: dict[str, Any] | None) -> dict[str, Any]:
    return {"type": "object"} | (parameters or {"additionalProperties": False})


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
