"""Reads the sampling and structured-output fields of a request's body."""

from collections.abc import Iterable
from typing import Any

from meshserve.serving.api.openai.bodies import Body, GenerationBody, SamplingFields
from meshserve.serving.protocol.errors import RequestError
from meshserve.serving.protocol.structured_outputs import KINDS

_SAMPLING_FIELDS = SamplingFields.model_fields.keys() - Body.model_fields.keys()
# Ignoring one of these would give an answer to a different question.
_UNSUPPORTED = (
    *("audio", "functions", "logits_processors", "logprob_token_ids", "prompt_embeds", "structural_tag"),
    *("suffix", "use_beam_search"),
)


def refuse_fields(body: Body, names: Iterable[str]) -> None:
    """Raises RequestError if the request sets one of these fields, which its body does not declare."""
    for name in names:
        if (body.model_extra or {}).get(name):
            raise RequestError(f"{name} is not supported", name)


def check_supported(body: GenerationBody) -> None:
    """Raises RequestError if the request needs a feature of OpenAI's or vLLM's that is missing here."""
    refuse_fields(body, _UNSUPPORTED)
    if (body.model_extra or {}).get("best_of") not in (None, body.n or 1):
        raise RequestError("best_of is supported only where it equals n", "best_of")


def sampling_fields(body: GenerationBody, overrides: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `SamplingParams` that the request sets."""
    given = {name: getattr(body, name) for name in _SAMPLING_FIELDS} | overrides
    if body.kv_transfer_params:
        given["extra_args"] = {"kv_transfer_params": body.kv_transfer_params}
    if given["stop"] == "":
        given["stop"] = None
    return {name: value for name, value in given.items() if value is not None}


def structured_outputs_of(body: GenerationBody) -> dict[str, dict[str, Any]]:
    """The arguments of `StructuredOutputsParams`, by each field of the request that sets them. At most one may."""
    found = {
        f"guided_{kind}": {kind: value}
        for kind in KINDS
        if (value := getattr(body, f"guided_{kind}", None)) is not None
    }
    if fields := {name: value for name, value in (body.structured_outputs or {}).items() if value not in (None, False)}:
        # It could only loosen the bound on whitespace.
        fields.pop("whitespace_pattern", None)
        if unknown := fields.keys() - {*KINDS, "disable_any_whitespace"}:
            raise RequestError(f"structured_outputs.{min(unknown)[:100]} is not supported", "structured_outputs")
        found["structured_outputs"] = fields
    if (form := body.response_format) and form.type == "json_object" and "guided_json" not in found:
        found["response_format"] = {"json_object": True}
    if form and form.type == "json_schema":
        if form.json_schema is None:
            raise RequestError("response_format.json_schema is missing", "response_format")
        found["response_format"] = {"json": form.json_schema.json_schema}
    return found
